"""How the rate is divided among sub-populations."""

import itertools
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from flowpop.errors import InputError
from flowpop.population.assembly.part import Part
from flowpop.population.assembly.trends import Step, Trend, within_one
from flowpop.population.component import Factor
from flowpop.population.coordinates import Support
from flowpop.population.priors import Hyper, Prior, Uniform
from flowpop.population.shapes import with_remainder

MAIN = "main"
"""The name of the population under [model], which has the share that the others leave."""


class Shares:
    """The parameters NAME_fraction of the sub-populations, with their trends."""

    def __init__(
        self,
        subpopulations: Mapping[str, Mapping[str, Part]],
        trends: Mapping[str, Trend],
        support: Support,
    ) -> None:
        self.names = [f"{name}_fraction" for name in subpopulations if name != MAIN]
        self.trends = {n: trends[n].within((0, 1), support) for n in self.names if n in trends}
        self._is_held = bool(self.trends) and all(trend.limits for trend in self.trends.values())
        self.axes = tuple(sorted({trend.axis for trend in self.trends.values()}))
        self.support = support
        self.priors: dict[str, Prior | None] = dict.fromkeys(self.names, Uniform(0, 1))
        for trend in self.trends.values():
            self.priors |= trend.priors(Uniform(0, 1), support)
        own_masses = any(parts["mass"].prefix for parts in subpopulations.values())
        for name, trend in self.trends.items():
            if own_masses and trend.axis != "redshift":
                raise InputError(
                    f"{name} cannot change with {trend.axis}, since the sub-populations have "
                    "different mass models. It may change with redshift."
                )

    def _at(self, hyper: Hyper, *coordinates: Tensor) -> list[Tensor]:
        places = dict(zip(self.axes, coordinates, strict=True))
        shares = [
            trend.at(hyper[name], hyper, places[trend.axis])
            if (trend := self.trends.get(name))
            else hyper[name]
            for name in self.names
        ]
        return within_one(shares) if self._is_held and len(shares) > 1 else shares

    def allowed(self, hyper: Hyper) -> Tensor | bool:
        """Where no share is negative, for any source in the support."""
        if not self.names:
            return True
        # Held shares need to make sense only at their pivots.
        shares = [hyper[name] for name in self.names]
        if self.trends and not self._is_held:
            along = (
                {
                    x
                    for t in self.trends.values()
                    if t.axis == axis
                    for x in t.extremes(self.support)
                }
                for axis in self.axes
            )
            corners = torch.tensor(list(itertools.product(*along))).to(shares[0])
            shares = self._at(hyper, *corners.T[..., None])
        stacked = torch.stack(torch.broadcast_tensors(*map(torch.atleast_2d, shares)))
        return ((stacked >= 0).all(0) & (stacked.sum(0) <= 1)).all(0)

    def factors(self, hyper: Hyper) -> list[list[Factor]]:
        """For each sub-population, its share as a factor; no factor if there is only one."""

        def share(index: int, *coordinates: Tensor) -> Tensor:
            return with_remainder(self._at(hyper, *coordinates))[index]

        if not self.names:
            return [[]]
        indices = range(len(self.names) + 1)
        smooth = not any(isinstance(trend, Step) for trend in self.trends.values())
        return [[Factor(self.axes, partial(share, index), smooth)] for index in indices]
