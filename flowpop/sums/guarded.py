"""Fast likelihoods that go back to every sample where they must, and have useful gradients."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from flowpop.integrals.integrator import Integrals, SampleSum, integrate_all
from flowpop.likelihood import Likelihood, Terms
from flowpop.population.priors import Hyper, select
from flowpop.population.summaries.steps import step_parameters

# A finite difference across a step of the density reaches this share of the parameter's value.
_REACH = 0.04
# A sampler uses reduced sums where their rms error is below this many nats. The certificate allows
# 0.3 over the whole posterior.
_TRUSTED_ERROR = 0.2


@dataclass(frozen=True, eq=False, repr=False)
class GuardedLikelihood(Likelihood):
    """A likelihood that uses reduced sums near the posterior, and every sample elsewhere.

    Reduced sums are accurate only in the region that they were fitted for. A point counts as inside
    it if its ln L is as high, and its variance as low, as at nine in ten of the fitted points.

    Attributes:
        far: The same likelihood, on every sample.
        least_fit: The lowest ln L inside that region, at the rate that explains the events.
        most_noise: The highest variance of ln L there.
    """

    far: Likelihood = field(kw_only=True)
    least_fit: float = -torch.inf
    most_noise: float = torch.inf

    @classmethod
    @torch.no_grad()
    def of(cls, near: Likelihood, far: Likelihood, guide: Hyper) -> "GuardedLikelihood":
        """Combine `near`, whose sums were fitted at the points `guide`, with `far`."""
        terms = _explaining(near, *near.integrals(guide))
        fit, noise = terms.log_likelihood.nan_to_num(), terms.variance.nan_to_num()
        least_fit, most_noise = fit.quantile(0.1).item(), noise.quantile(0.9).item()
        return cls(**_fields_of(near), far=far, least_fit=least_fit, most_noise=most_noise)

    def integrals(self, hyper: Hyper) -> tuple[Integrals, Integrals]:
        moving = [name for name, x in hyper.items() if x.requires_grad and torch.is_grad_enabled()]
        steps = [name for name in moving if name in self._steps]
        still = {name: x.detach() if name in steps else x for name, x in hyper.items()}
        events, selection = self._near_or_far(still)
        for name in steps:
            # This is zero, but its gradient is the slope.
            change = (hyper[name] - still[name])[:, None]
            events, selection = (
                Integrals(own.log_value + change * slope, own.variance)
                for own, slope in zip((events, selection), self._slopes(still, name), strict=True)
            )
        return events, selection

    def near(self, hyper: Hyper) -> tuple[Integrals, Integrals, Tensor]:
        """The reduced sums' integrals, and the points at which they hold, (batch,)."""
        events, selection = super().integrals(hyper)
        terms = _explaining(self, events, selection)
        holds = (terms.log_likelihood >= self.least_fit) & (terms.variance <= self.most_noise)
        return events, selection, holds

    def _near_or_far(self, hyper: Hyper) -> tuple[Integrals, Integrals]:
        if self.far.events is self.events:
            return super().integrals(hyper)
        events, selection, is_near = self.near(hyper)
        if is_near.all():
            return events, selection
        rows = (~is_near).nonzero()[:, 0]
        far_events, far_selection = self.far.integrals(select(hyper, rows))
        return events.with_rows(rows, far_events), selection.with_rows(rows, far_selection)

    @cached_property
    def _steps(self) -> list[str]:
        return step_parameters(self.model, self.prior)

    @torch.no_grad()
    def _slopes(self, hyper: Hyper, name: str) -> list[Tensor]:
        """How the integrals' logarithms change with a parameter that moves a step of the density.

        A sum over samples jumps each time the step passes one, and autograd sees only the flat
        stretches in between. A difference over many samples follows the real trend.
        """
        low, high = self.prior.box[name]
        reach = (_REACH * hyper[name].abs()).clamp(min=0.01 * (high - low))
        below, above = (hyper[name] - reach).clamp(min=low), (hyper[name] + reach).clamp(max=high)
        both = {n: torch.cat([x, x]) for n, x in hyper.items()} | {name: torch.cat([below, above])}
        pairs = (own.log_value.chunk(2) for own in self._near_or_far(both))
        return [((up - down) / (above - below)[:, None]).nan_to_num(0, 0, 0) for down, up in pairs]


@dataclass(frozen=True, eq=False, repr=False)
class GuardedPeaks(GuardedLikelihood):
    """A sampler's likelihood, which uses every sample where reduced sums could make a false peak.

    A narrow feature of the population rests on a few of their rows. Where those happen to favour
    it, ln L is far too high, and chains seek such places out. The variance that the reduced sums
    report does not show that, since it imitates that of all the rows. So here `most_noise` bounds
    the variance that the events' few rows have on their own.

    Attributes:
        own: The reduced sums of the events, with that variance.
    """

    own: SampleSum = field(kw_only=True)

    @classmethod
    @torch.no_grad()
    def of(cls, near: Likelihood, far: Likelihood, guide: Hyper) -> "GuardedPeaks":
        """Trust `near` up to the variance at which its error reaches `_TRUSTED_ERROR`.

        Up to there it grows about in proportion to the variance. Their ratio is measured against
        `far`, at the points `guide`.
        """
        own = near.events.on(near.events.integrand.on_its_own())
        guard = cls(**_fields_of(near), far=far, own=own)
        fit, noise = guard._reduced(guide)[2:]
        true = _explaining(far, *far.integrals(guide)).log_likelihood
        errors = (fit - true).nan_to_num()
        ratios = ((errors - errors.median()).abs() / noise).nan_to_num()
        # This quantile is one standard deviation, whatever the few worst points do.
        ratio = ratios.quantile(0.68)
        least_fit, most_noise = true.nan_to_num().quantile(0.1), _TRUSTED_ERROR / ratio
        return replace(guard, least_fit=least_fit.item(), most_noise=most_noise.item())

    def near(self, hyper: Hyper) -> tuple[Integrals, Integrals, Tensor]:
        """They hold at an ordinary variance, or at too low an ln L to be a peak."""
        events, selection, fit, noise = self._reduced(hyper)
        return events, selection, (noise <= self.most_noise) | (fit < self.least_fit)

    def _reduced(self, hyper: Hyper) -> tuple[Integrals, Integrals, Tensor, Tensor]:
        """The reduced sums' integrals, their ln L, and the variance of the rows on their own."""
        events, selection, own = integrate_all([self.events, self.selection, self.own], hyper)
        terms = _explaining(self, own, selection)
        return events, selection, terms.log_likelihood, terms.event_variance.sum(1)


def with_mean_slopes(likelihood: Likelihood) -> Likelihood:
    """`likelihood`, with the mean slope as its gradient in any parameter that moves a hard edge."""
    has_steps = step_parameters(likelihood.model, likelihood.prior)
    if isinstance(likelihood, GuardedLikelihood) or not has_steps:
        return likelihood
    return GuardedLikelihood(**_fields_of(likelihood), far=likelihood)


def _fields_of(likelihood: Likelihood) -> dict[str, Any]:
    return {one.name: getattr(likelihood, one.name) for one in fields(Likelihood)}


def _explaining(likelihood: Likelihood, events: Integrals, selection: Integrals) -> Terms:
    """The terms of ln L at the rate that explains the number of events, with no gradient."""
    events, selection = (Integrals(*(x.detach() for x in own)) for own in (events, selection))
    rate = likelihood.p_astro.sum().clamp(min=1) * torch.exp(-selection.log_value[:, 0])
    return likelihood.combine(events, selection, rate)
