"""What every way to compute the sums offers: a fast likelihood, its judges, and a finer one."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.vt import VTEmulator
from flowpop.integrals.integrator import SampleSum
from flowpop.likelihood import Likelihood, Terms
from flowpop.population.priors import Hyper
from flowpop.posterior import Evaluation, Posterior
from flowpop.sums.slopes import with_mean_slopes
from flowpop.sums.study import Study

# Sums are checked at this many particles. A first fit passes with an rms error of up to this many
# nats. That is half of what the certificate allows, since the worst places are the last to fill.
CHECKED_POINTS, MOST_ERROR = 512, 0.15
_LEAST_CHECKED = 32


class Check(NamedTuple):
    """How a fast likelihood compared with an independent one.

    Attributes:
        good: Whether it is accurate enough.
        points: Where it was compared, on the unit cube, (points, dimension).
        fast: The fast posterior there.
        true: The independent terms of ln L there.
        refutes_pdet: Whether the injections disagree with a p_det emulator that both use.
    """

    good: bool
    points: Tensor
    fast: Evaluation
    true: Terms
    refutes_pdet: bool = False

    @property
    def errors(self) -> Tensor:
        """The error of the fast ln L, (points,)."""
        return (self.fast.terms.log_likelihood - self.true.log_likelihood).nan_to_num()

    @property
    def vt_errors(self) -> Tensor:
        """The part of that which comes from VT, (points,)."""
        return (self.true.expected - self.fast.terms.expected).nan_to_num()


def scatter(errors: Tensor) -> float:
    """The rms of `errors` in ln L. A constant does no harm, and none counts for more than 1 nat."""
    return (errors - errors.median()).clamp(-1, 1).std().item()


@dataclass(frozen=True, eq=False, kw_only=True)
class Sums:
    """One way to compute an analysis's likelihood. This base class is the exact way.

    Attributes:
        study: The analysis.
        selection: The name of this way.
        fast: The likelihood that a sampler uses.
        full: Its judge: other sums, over every sample and in single precision.
        exact: The judge of that, in double precision and with no tables.
        detected: The weighted sources whose sum is VT in `full`.
        key: A fingerprint of `fast`.
        limit: The highest variance of ln L that a sampler accepts.
        level: How many refinements led to these sums.
        guide: The points around the posterior that `fast` was fitted to, if any.
        emulator: The network behind VT, if there is one.
        slack: A sampler's variance limit is this much looser than the exact one. It is about the
            error of the fast variance.
    """

    study: Study
    selection: str
    fast: Likelihood
    full: Likelihood
    exact: Likelihood
    detected: SampleSum
    key: str
    limit: float
    level: int = 0
    guide: Hyper = field(default_factory=dict)
    emulator: VTEmulator | PDetEmulator | None = None
    slack: float = 1.005

    def __str__(self) -> str:
        return f"{self.selection} ({self.emulator.source})" if self.emulator else self.selection

    @property
    def finest(self) -> bool:
        """Whether `refined` has nothing better to offer, or may not be asked again."""
        return self.fast is self.exact or self.level >= self.study.refinements

    @torch.no_grad()
    def check(self, points: Tensor) -> Check:
        """Compare `fast` with `full` at some of these shuffled `points` of the unit cube."""
        points = points[:CHECKED_POINTS]
        fast = self.posterior.evaluate(points)
        # Just after the limit is lowered, some points are still past it. Their errors do no harm.
        if _LEAST_CHECKED <= (is_within := fast.penalty < 1).sum() < len(points):
            points = points[is_within]
            fast = self.posterior.evaluate(points)
        # Each further refinement doubles the cost, so it is made only to save the certificate.
        nats = MOST_ERROR * (2 if self.level else 1)
        check = Check(False, points, fast, self.full.terms(fast.hyper))
        return check._replace(good=scatter(check.errors) <= nats)

    def refined(self, points: Tensor, check: Check) -> "Sums":
        """Better sums, for the posterior that `points` cover and the errors that `check` found."""
        return self

    @cached_property
    def posterior(self) -> Posterior:
        """`fast` times the prior, on the unit cube and under the `limit`."""
        smooth, fast = self.study.smooth, replace(self.fast, max_variance=self.limit)
        return Posterior(with_mean_slopes(fast) if smooth else fast, self.slack, smooth)

    @cached_property
    def everywhere(self) -> Likelihood:
        """`fast` as users get it: under the `limit`, and accurate far from the posterior too."""
        return replace(self.fast, max_variance=self.limit)

    def with_limit(self, limit: float) -> "Sums":
        """The same sums, under another limit on the variance of ln L."""
        return self if limit == self.limit else replace(self, limit=limit)
