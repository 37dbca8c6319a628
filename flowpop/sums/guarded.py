"""Fast likelihoods that go back to every sample where reduced sums do not hold."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flowpop.integrals.integrator import Integrals, SampleSum, integrate_all
from flowpop.likelihood import Likelihood, Terms
from flowpop.population.priors import Hyper, select
from flowpop.sums.slopes import WithMeanSlopes

# A sampler uses reduced sums where their rms error is below this many nats. The certificate allows
# 0.3 over the whole posterior.
_TRUSTED_ERROR = 0.2


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GuardedLikelihood(WithMeanSlopes, ABC):
    """A likelihood that uses reduced sums where they hold, and every sample elsewhere.

    Attributes:
        far: The same likelihood, on every sample.
        least_fit: Nine in ten of the points that the sums were fitted at have a higher ln L than
            this, at the rate that explains the events.
    """

    far: Likelihood
    least_fit: float = -torch.inf

    @abstractmethod
    def near(self, hyper: Hyper) -> tuple[Integrals, Integrals, Tensor]:
        """The reduced sums' integrals, and the points at which they hold, (batch,)."""

    def _plain_integrals(self, hyper: Hyper) -> tuple[Integrals, Integrals]:
        if self.far.events is self.events:
            return super()._plain_integrals(hyper)
        events, selection, is_near = self.near(hyper)
        if is_near.all():
            return events, selection
        rows = (~is_near).nonzero()[:, 0]
        far_events, far_selection = self.far.integrals(select(hyper, rows))
        return events.with_rows(rows, far_events), selection.with_rows(rows, far_selection)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GuardedTails(GuardedLikelihood):
    """A user's likelihood, which uses reduced sums only in the region that they were fitted for.

    Attributes:
        most_variance: The variance of ln L is lower than this at nine in ten of the fitted points.
    """

    most_variance: float

    @classmethod
    @torch.no_grad()
    def of(cls, near: Likelihood, far: Likelihood, guide: Hyper) -> "GuardedTails":
        """Combine `near`, whose sums were fitted at the points `guide`, with `far`."""
        terms = _explaining(near, *near.integrals(guide))
        fit, variance = terms.log_likelihood.nan_to_num(), terms.variance.nan_to_num()
        least_fit, most_variance = fit.quantile(0.1).item(), variance.quantile(0.9).item()
        return cls.like(near, far=far, least_fit=least_fit, most_variance=most_variance)

    def near(self, hyper: Hyper) -> tuple[Integrals, Integrals, Tensor]:
        """They hold where ln L is as high, and its variance as low, as at most fitted points."""
        events, selection = integrate_all([self.events, self.selection], hyper)
        terms = _explaining(self, events, selection)
        holds = (terms.log_likelihood >= self.least_fit) & (terms.variance <= self.most_variance)
        return events, selection, holds


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GuardedPeaks(GuardedLikelihood):
    """A sampler's likelihood, which uses every sample where reduced sums could make a false peak.

    A narrow feature of the population rests on a few of their rows. Where those happen to favour
    it, ln L is far too high, and chains seek such places out. The variance that the reduced sums
    report does not show that, since it imitates that of all the rows. The variance that the
    events' few rows have on their own does.

    Attributes:
        own: The reduced sums of the events, with that variance.
        most_own_variance: Up to there, the reduced sums are trusted.
    """

    own: SampleSum
    most_own_variance: float = torch.inf

    @classmethod
    @torch.no_grad()
    def of(cls, near: Likelihood, far: Likelihood, guide: Hyper) -> "GuardedPeaks":
        """Trust `near` up to the variance at which its error reaches `_TRUSTED_ERROR`.

        Up to there it grows about in proportion to the variance. Their ratio is measured against
        `far`, at the points `guide`.
        """
        own = near.events.on(near.events.integrand.on_its_own())
        guard = cls.like(near, far=far, own=own)
        fit, noise = guard._reduced(guide)[2:]
        true = _explaining(far, *far.integrals(guide)).log_likelihood
        errors = (fit - true).nan_to_num()
        ratios = ((errors - errors.median()).abs() / noise).nan_to_num()
        # This quantile is one standard deviation, whatever the few worst points do.
        ratio = ratios.quantile(0.68)
        least_fit, most = true.nan_to_num().quantile(0.1), _TRUSTED_ERROR / ratio
        return replace(guard, least_fit=least_fit.item(), most_own_variance=most.item())

    def near(self, hyper: Hyper) -> tuple[Integrals, Integrals, Tensor]:
        """They hold at an ordinary variance, or at too low an ln L to be a peak."""
        events, selection, fit, noise = self._reduced(hyper)
        return events, selection, (noise <= self.most_own_variance) | (fit < self.least_fit)

    def _reduced(self, hyper: Hyper) -> tuple[Integrals, Integrals, Tensor, Tensor]:
        """The reduced sums' integrals, their ln L, and the variance of the rows on their own."""
        events, selection, own = integrate_all([self.events, self.selection, self.own], hyper)
        terms = _explaining(self, own, selection)
        return events, selection, terms.log_likelihood, terms.event_variance.sum(1)


def _explaining(likelihood: Likelihood, events: Integrals, selection: Integrals) -> Terms:
    """The terms of ln L at the rate that explains the number of events, with no gradient."""
    events, selection = (Integrals(*(x.detach() for x in own)) for own in (events, selection))
    rate = likelihood.p_astro.sum().clamp(min=1) * torch.exp(-selection.log_value[:, 0])
    return likelihood.combine(events, selection, rate)
