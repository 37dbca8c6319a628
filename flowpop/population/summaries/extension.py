"""A population continued past the redshift at which its injections end."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from flowpop.errors import InputError
from flowpop.population.component import Factor
from flowpop.population.domain import Domain
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper
from flowpop.population.registry import DEFAULTS


class Extended(PopulationModel):
    """A `model` whose support ends at another `redshift_max`.

    Past the model's own end, R(z) follows its formula. The masses, the spins and the shares of the
    sub-populations stay as they are at that end, since a trend would soon make them meaningless.
    """

    def __init__(self, model: PopulationModel, redshift_max: float) -> None:
        vars(self).update(vars(model))
        self._fitted = model.support
        for part in model.parts if redshift_max > model.support.redshift_max else ():
            if part.role == "redshift" and not part.component.extrapolates:
                raise InputError(
                    f"{part} gives no rate past z = {model.support.redshift_max:g}. Ask with that "
                    f"as redshift_max, and not {redshift_max:g}."
                )
        self.support, self.reach, self.covered = (
            replace(own, redshift_max=redshift_max)
            for own in (model.support, model.reach, model.covered)
        )

    def factors(
        self, hyper: Hyper, domain: Domain, roles: Sequence[str] = tuple(DEFAULTS)
    ) -> list[list[Factor]]:
        domain = copy.copy(domain)
        domain.support = self._fitted
        others = super().factors(hyper, domain, [role for role in roles if role != "redshift"])
        evolution = [
            parts["redshift"].factors(hyper, domain) if "redshift" in roles else []
            for parts in self.subpopulations.values()
        ]
        return [[*map(self._held, own), *rate] for own, rate in zip(others, evolution, strict=True)]

    def _held(self, factor: Factor) -> Factor:
        """`factor`, which stops changing at the last redshift that the model was fitted for."""
        if "redshift" not in factor.axes:
            return factor
        last = self._fitted.redshift_max

        def held(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
            return lambda *columns: function(
                *(
                    column.clamp(max=last) if axis == "redshift" else column
                    for axis, column in zip(factor.axes, columns, strict=True)
                )
            )

        basis = factor.basis and factor.basis._replace(functions=held(factor.basis.functions))
        return replace(factor, density=held(factor.density), basis=basis)
