"""VT as an integral over a p_det emulator, and the variance of that VT."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from flowpop.integrals.direct import Direct
from flowpop.integrals.integrand import Indices, Integrand
from flowpop.integrals.integrator import Batch, Integrals, Integrator, SampleSum
from flowpop.population.priors import Hyper

# The emulator's errors are averaged over this many points. Most are picked where the populations of
# the guide are detected, and about this share of them is spread evenly.
_PROBE_ROWS, _EVEN_SHARE = 1024, 0.15
# The errors at those points are adjusted by a ridge regression. This is the weight of its penalty.
_RIDGE = 1e-2

SAMPLER_SETS = 4
"""A sampler gets this many of a quadrature's sets. Any others are for its judges."""


@dataclass(frozen=True, eq=False)
class Quadrature:
    """Quasi-random points, weighted by p_det.

    Attributes:
        integrand: Several independent sets of points. The sum over each estimates VT.
        guide: The hyper-parameters of the populations that the points were adapted to.
        errors: Gives the independent errors of ln p_det, (points, errors), at points of the first
            set. It takes their `rows`, as `integrand` numbers them.
    """

    integrand: Integrand
    guide: Hyper
    errors: Callable[[Indices], Tensor]

    def for_sampler(self) -> Integrand:
        """The first `SAMPLER_SETS` sets."""
        return self.integrand.of_sets(np.arange(SAMPLER_SETS))

    @cached_property
    @torch.no_grad()
    def probe(self) -> tuple[Integrand, Tensor]:
        """A few of the points, and the errors of ln p_det there, (points, errors).

        The error of ln VT is the mean of those errors, weighted by each point's share of VT. They
        are adjusted so that, at `guide`, this mean is the same as over the whole first set.
        """
        size = self.integrand.starts[1]
        first = self.integrand.take(np.arange(size), np.ones(size), np.array([0, size]))
        shares = row_shares(first, self.guide)
        errors = self.errors(first.rows).double()
        importance = shares.mean(1).numpy() + _EVEN_SHARE / size
        cumulative = np.cumsum(importance / importance.sum())
        rows = np.searchsorted(cumulative, (np.arange(_PROBE_ROWS) + 0.5) / _PROBE_ROWS)
        chance = _PROBE_ROWS * importance[rows] / importance.sum()

        kept = _shares(shares[rows] / torch.from_numpy(chance)[:, None])
        gram, misses = kept.T @ kept, shares.T @ errors - kept.T @ errors[rows]
        ridge = (_RIDGE * gram.diagonal().median() + 1e-12) * torch.eye(len(gram))
        adjusted = errors[rows] + kept @ torch.linalg.solve(gram + ridge, misses)
        return first.take(rows, chance, np.array([0, _PROBE_ROWS])), adjusted


@torch.no_grad()
def row_shares(integrand: Integrand, guide: Hyper) -> Tensor:
    """Each row's share of the sum over all of them, (rows, points of the `guide`)."""
    sums = Direct(integrand, torch.device("cpu"), torch.float32)
    return _shares(sums.all_summands(Batch(guide)).double())


def _shares(summands: Tensor) -> Tensor:
    summands = summands.nan_to_num(0, 0, 0)
    return summands / summands.sum(0).clamp(min=1e-300)


class PDetSums:
    """The selection's integrator for a p_det emulator.

    VT is the mean over the sets of `sums`. Its variance has two parts: the emulator's own error,
    and the error of that mean, which the scatter between the sets shows. For reduced sums that
    scatter also holds the reduction's error, so it marks the places where they do not hold.

    The scatter is always that of the sampler's sets, which overstates the error of a judge that has
    more. A variance limit must cut both in the same place, and two scatters would differ by chance.

    Args:
        sums: The sums over some sets of `quadrature`, or reduced sums that stand for them.
        quadrature: The points.
    """

    def __init__(self, sums: SampleSum, quadrature: Quadrature) -> None:
        self.sums, self.most_points = sums, sums.most_points
        self._integrator: Integrator = sums
        probe, errors = quadrature.probe
        self._probe, self._errors = sums.on(probe), errors.float().to(sums.device)

    def through(self, integrator: Integrator) -> "PDetSums":
        """A copy whose sums are computed by `integrator`, which must give the same values."""
        other = copy.copy(self)
        other._integrator = integrator
        return other

    def __call__(self, batch: Batch) -> Integrals:
        """ln VT and its variance, each (batch, 1)."""
        # −10⁴ stands in for −inf, which would make the scatter NaN.
        each = self._integrator(batch).log_value.clamp(min=-1e4)
        mean = each.logsumexp(1, keepdim=True) - math.log(each.shape[1])
        scatter = SAMPLER_SETS * each[:, :SAMPLER_SETS].softmax(1).var(1)
        variance = scatter + self.errors(batch).square().sum(1)
        return Integrals(torch.where(mean > -9e3, mean, -torch.inf), variance[:, None])

    def errors(self, batch: Batch) -> Tensor:
        """The emulator's independent errors of ln VT, (batch, errors), with their signs.

        Their squares add up to the variance of ln VT. For a population that none of the probe's
        points reach, that variance is set to 1.
        """
        summands = self._probe.summands(batch, slice(0, _PROBE_ROWS))
        total = summands.sum(0)
        reached = total > self._probe.least_sum
        errors = (summands / torch.where(reached, total, 1.0)).float().T @ self._errors
        return torch.where(reached[:, None], errors, errors.shape[1] ** -0.5).double()

    def all_errors(self, batch: Batch) -> Tensor:
        """`errors`, followed by those of the quadrature: one for each of its sets."""
        each = self._integrator(batch).log_value.clamp(min=-1e4)
        sets = each.shape[1]
        deviations = (sets * each.softmax(1) - 1) / math.sqrt(sets * (sets - 1))
        return torch.cat([self.errors(batch), deviations], 1)
