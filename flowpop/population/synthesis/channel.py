"""A trained channel as a model of the redshift, the masses and the spins at once."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.errors import InputError
from flowpop.population.component import Basis, Component, Factor
from flowpop.population.coordinates import Support
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper, Prior, Uniform, as_hyper, batch_size
from flowpop.population.synthesis.emulator import CENTRAL, KIND, ChannelEmulator

_MASS_AXES = "redshift", "mass_1_source", "mass_ratio"
# A setting may pass the table's edge by this share of its range, which allows for rounding.
_SLACK = 1e-6


class Channel(Component):
    r"""A formation channel, learnt from simulated mergers.

    $$
    \frac{R(z \mid s)}{R(0 \mid s)} \; p(m_1, q \mid z, s) \; p(\chi_\mathrm{eff} \mid m_1, q, z, s)
    $$

    The parameters are the simulation's settings s.

    Args:
        emulator: The trained flows.
        prefix: What the population puts before the names of its parameters.
        member: Which of the flows to use.
    """

    broadcasts = True
    extrapolates = False

    def __init__(self, emulator: ChannelEmulator, prefix: str, member: int = CENTRAL) -> None:
        self.emulator, self.card, self.prefix, self.member = emulator, emulator.card, prefix, member
        self.coordinates = _MASS_AXES + ("chi_eff",) * self.card.has_spins

    @property
    def name(self) -> str:
        return f"{KIND}({self.card.source})"

    def to_options(self) -> dict[str, Any]:
        return {"card": self.card.model_dump(mode="json")}

    def placed(self, device: torch.device, dtype: torch.dtype) -> Self:
        """The flow is defined by its values in single precision, whatever `dtype` is."""
        held = self.emulator.evolution
        is_placed = held.device == device and held.dtype == torch.float32
        return self if is_placed else super().placed(device, torch.float32)

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """Each setting is uniform over the table's range."""
        return {one.name: Uniform(*one.ends) for one in self.card.settings}

    def allowed(self, hyper: Hyper) -> Tensor | bool:
        """Where the settings lie among those that were simulated."""
        unit = self._unit(hyper).unbind(1)
        allowed: Tensor | bool = True
        for *normal, offset in self.card.faces:
            height = sum(slope * column for slope, column in zip(normal, unit, strict=True))
            allowed = allowed & (height + offset <= _SLACK)
        return allowed

    def require_simulated(self, values: Hyper) -> None:
        """Refuse the population's `values` if a setting is outside the table."""
        for one in self.card.settings:
            (low, high), own = one.ends, values[self.prefix + one.name]
            if (beyond := (own - own.clamp(low, high)).abs() > _SLACK * (high - low)).any():
                raise InputError(
                    f"{self.prefix}{one.name} reaches {own[beyond][0].item():g}, but "
                    f"{self.card.source} was simulated only from {low:g} to {high:g}."
                )

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """R(z)/R(0), the density of the masses and that of χ_eff."""
        weights = self.emulator.node_weights(self._unit(hyper))
        factors = [
            Factor(
                ("redshift",), partial(self.emulator.growth, weights=weights, member=self.member)
            )
        ]
        for axes, links in {_MASS_AXES: (0, 1), (*_MASS_AXES, "chi_eff"): (2,)}.items():
            if len(axes) <= len(self.coordinates):
                basis = Basis(
                    f"{self.prefix}{links}", partial(self._at_nodes, links, slice(None)), weights
                )
                factors.append(Factor(axes, partial(self._density, links, weights), basis=basis))
        return factors

    def predicted_rate(self, hyper: Hyper) -> Array:
        """The R(0) that a table with absolute yields predicts at the population's `hyper`."""
        emulator = self.placed(torch.device("cpu"), torch.float32).emulator
        weights = emulator.node_weights(self._unit(as_hyper(hyper), self.prefix))
        rates = (emulator.evolution[self.member, :, 0].to(weights) @ weights).exp()
        return rates.expand(batch_size(hyper)).numpy()

    def _unit(self, hyper: Hyper, prefix: str = "") -> Tensor:
        """The settings from 0 to 1, (batch, settings). With none, one row serves all."""
        columns = [
            ((hyper[prefix + one.name] - one.ends[0]) / (one.ends[1] - one.ends[0])).clamp(0, 1)
            for one in self.card.settings
        ]
        return torch.stack(columns, 1) if columns else next(iter(hyper.values())).new_zeros(1, 0)

    def _at_nodes(self, links: Sequence[int], nodes: Tensor | slice, *columns: Tensor) -> Tensor:
        """The flow's density, with the shape of the `columns` and then an axis for the `nodes`."""
        redshift, *others = torch.broadcast_tensors(*columns)
        sources = torch.stack(others, -1).flatten(0, -2)
        values = self.emulator.at_nodes(redshift.flatten(), sources, links, self.member, nodes)
        return values.unflatten(0, redshift.shape)

    def _density(self, links: Sequence[int], weights: Tensor, *columns: Tensor) -> Tensor:
        # A posterior's draws, and above all a single one, need only a few of the nodes.
        nodes = weights.any(1).nonzero()[:, 0]
        values, weights = self._at_nodes(links, nodes, *columns).to(weights.dtype), weights[nodes]
        if values.shape[-2] == 1:
            return values[..., 0, :] @ weights
        return (values * weights.T).sum(-1)
