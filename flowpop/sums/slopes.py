"""Useful gradients in a parameter that moves a hard edge of the density, such as `mmax`."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from flowpop.integrals.integrator import Integrals
from flowpop.likelihood import Likelihood
from flowpop.population.priors import Hyper
from flowpop.population.summaries.steps import step_parameters

# A finite difference across a step of the density reaches this share of the parameter's value.
_REACH = 0.04


@dataclass(frozen=True, eq=False, repr=False)
class WithMeanSlopes(Likelihood):
    """A likelihood whose gradient in such a parameter is the mean slope over many samples."""

    @classmethod
    def like(cls, likelihood: Likelihood, **further: Any) -> Self:
        """One with the sums of `likelihood`, and any `further` fields of a subclass."""
        own = {one.name: getattr(likelihood, one.name) for one in fields(Likelihood)}
        return cls(**own, **further)

    def integrals(self, hyper: Hyper) -> tuple[Integrals, Integrals]:
        moving = [name for name, x in hyper.items() if x.requires_grad and torch.is_grad_enabled()]
        steps = [name for name in moving if name in self._steps]
        still = {name: x.detach() if name in steps else x for name, x in hyper.items()}
        events, selection = self._plain_integrals(still)
        for name in steps:
            # This is zero, but its gradient is the slope.
            change = (hyper[name] - still[name])[:, None]
            events, selection = (
                Integrals(own.log_value + change * slope, own.variance)
                for own, slope in zip((events, selection), self._slopes(still, name), strict=True)
            )
        return events, selection

    def _plain_integrals(self, hyper: Hyper) -> tuple[Integrals, Integrals]:
        return super().integrals(hyper)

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
        pairs = (own.log_value.chunk(2) for own in self._plain_integrals(both))
        return [((up - down) / (above - below)[:, None]).nan_to_num(0, 0, 0) for down, up in pairs]


def with_mean_slopes(likelihood: Likelihood) -> Likelihood:
    """`likelihood`, as a `WithMeanSlopes`."""
    return likelihood if isinstance(likelihood, WithMeanSlopes) else WithMeanSlopes.like(likelihood)
