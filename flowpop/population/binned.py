"""Populations with a free log rate in each bin, tied to its neighbours. See arXiv:2406.16813."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowpop.data.samples import SPINS
from flowpop.errors import InputError, suggestion
from flowpop.population.arrays.array_priors import MOST_ELEMENTS, Autoregressive
from flowpop.population.arrays.lattice import Lattice
from flowpop.population.component import Component, Factor
from flowpop.population.coordinates import (
    AXES,
    EARLIER_AXES,
    EFFECTIVE_SPINS,
    MASSES,
    OWN_AXES,
    Support,
)
from flowpop.population.domain import Domain
from flowpop.population.normalisation.pairing import pairing_priors
from flowpop.population.priors import Hyper, LogUniform, Prior, is_number

NAME = "binned"
"""What a configuration calls the model."""

SHARED_NAME = "binned with the masses"
"""What a result calls the redshift or spin model, if the mass model's bins include its axis."""

_DEFAULT_AXES = {"mass": MASSES[:2], "spin": ("chi_eff",), "redshift": ("redshift",)}
_DEFAULT_BINS = 20
# The most bins in the mass plane or along one axis. The prior diagonalises a matrix of that size.
_MOST_IN_ONE_BLOCK = 2500
# ln(rate) may differ between neighbours by anything from almost nothing to a hundredfold.
_SCATTER = LogUniform(0.05, 5.0)
# Bins that the detectors cannot see may hold any rate, so the total needs a wide prior.
_RATE = LogUniform(1e-3, 1e7)
# Log rates are kept within this distance of the highest, so that no ratio becomes 0/0.
_LOG_RANGE = 200.0


@dataclass(frozen=True, eq=False)
class BinnedFactor(Factor):
    """A factor of a density that is constant within each cell.

    Attributes:
        lattice: The cells.
        table: The value in each cell, (cells, batch).
    """

    lattice: Lattice = field(kw_only=True)
    table: Tensor = field(kw_only=True)


class Binned(Component):
    r"""A mass, spin or redshift model with a free log rate in each bin.

    In bin $b$ the rate per unit of the binned coordinates, with masses in their logarithm, is
    proportional to $\exp x_b$, and $x$ has an `Autoregressive` prior (Heinzel et al.,
    arXiv:2406.16813). If m1 is the only binned mass, the density within a bin goes as $q^\beta$.

    A population is a product R(z) · p(masses | z) · p(spins | masses, z). So bins in m1 and z, say,
    make two components which share one array: one gives R(z), and the other p(masses | z).

    Args:
        role: Which factor this one gives: "redshift", "mass" or "spin".
        owner: The role under which the bins were configured. Its component holds the parameters
            `OWNER_bins`, the log rates, and `OWNER_scatter`, the scale of their prior.
        lattice: The bins.

    Attributes:
        array: The name of the log rates. It has an element for each cell inside the support.
    """

    broadcasts = True
    extrapolates = False
    rate_prior = _RATE

    def __init__(self, role: str, owner: str, lattice: Lattice) -> None:
        self.role, self.owner, self.lattice, self.array = role, owner, lattice, f"{owner}_bins"
        self.borrowed = () if role == owner else (self.array,)
        self._read = lattice.only(EARLIER_AXES[role] + OWN_AXES[role])
        volumes = lattice.volumes()
        self._volumes = torch.from_numpy(volumes.ravel())
        # For each cell, its element of the array. One outside the support may take any.
        self._elements = torch.from_numpy(((volumes > 0).cumsum() - 1).clip(min=0))
        self._own_volumes = torch.from_numpy(lattice.only(OWN_AXES[role]).volumes().ravel())
        self._pairs_by_power_law = role == "mass" and len(lattice.only(MASSES).axes) == 1

    @property
    def name(self) -> str:
        """The model's name with its axes and their numbers of bins, as results store it."""
        bins = (f"{axis}: {self.lattice.count(axis)}" for axis in self.lattice.axes)
        return SHARED_NAME if self.borrowed else f"{NAME}({', '.join(bins)})"

    def to_options(self) -> dict[str, Any]:
        """The axes, their numbers of bins and any edges, as a configuration gives them."""
        lattice = self.lattice
        edges = {axis: lattice.edges(axis).tolist() for axis, _ in lattice.inner_edges}
        options = {"axes": list(lattice.axes), "bins": list(lattice.shape)}
        return options | ({"edges": edges} if edges else {})

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The priors of the scatter, of the log rates and, if m1 is the only mass, of `beta`."""
        if self.borrowed:
            return {}
        shape: list[Any] = list(self.lattice.shape)
        if (plane := self.lattice.mass_plane()) is not None:
            first = self.lattice.axes.index("mass_1_source")
            shape[first : first + 2] = [plane > 0]
        scatter = f"{self.owner}_scatter"
        pairing = {"beta": pairing_priors()["beta"]} if self._pairs_by_power_law else {}
        return {scatter: _SCATTER, **pairing, self.array: Autoregressive(shape, scatter)}

    def cell_rates(self, log_rates: Tensor) -> Tensor:
        """Each cell's unnormalised rate (batch, cells), from the log rates (batch, size)."""
        relative = (log_rates - log_rates.detach().amax(1, keepdim=True)).clamp(min=-_LOG_RANGE)
        spread = relative.exp().index_select(1, self._elements.to(log_rates.device))
        return spread * self._volumes.to(log_rates)

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """The density of this role's coordinates, given those of earlier roles."""
        # The rates may span more than single precision holds.
        rates = self.cell_rates(hyper[self.array].double())
        # As (batch, cells of the earlier roles, cells of this role), with later roles summed over.
        rates = rates.unflatten(1, (math.prod(self._read.shape), -1)).sum(2)
        rates = rates.unflatten(1, (-1, len(self._own_volumes)))
        volumes = self._own_volumes.to(rates)
        if self.role == "redshift":
            return [self._factor(rates / volumes / (rates / volumes)[..., :1], domain)]
        # A cell outside the support has no rate, so its table stays zero.
        table = rates / rates.sum(2, keepdim=True).clamp(min=1e-150) / volumes.clamp(min=1e-30)
        if self.role == "spin":
            return [self._factor(table / self._unbinned_spin_volume(), domain)]
        # The bins hold a density in the logarithm of a mass.
        mass = "mass_2_source" if "mass_2_source" in self.lattice.axes else "mass_1_source"
        jacobian = Factor((mass,), torch.reciprocal, fixed=True)
        if not self._pairs_by_power_law:
            return [self._factor(table, domain), jacobian]
        beta = hyper["beta"]
        pairing = Factor(("mass_ratio",), lambda ratio: torch.exp(beta * ratio.log()))
        table = table / self._pairing_areas(beta, domain)[:, None]
        return [self._factor(table, domain), jacobian, pairing]

    def _pairing_areas(self, beta: Tensor, domain: Domain) -> Tensor:
        """∫ q^β dq above m_min/m1, averaged over ln m1 in each bin, as (batch, bins)."""
        widths = domain.constant(self.lattice.widths("mass_1_source"))
        widths, power = widths.double(), beta.double()[:, None] + 1
        power = torch.where(power.abs() < 1e-6, 1e-6, power)
        at_start = torch.exp(-power * (widths.cumsum(0) - widths))
        return (1 + at_start * torch.expm1(-power * widths) / (power * widths)) / power

    def _factor(self, table: Tensor, domain: Domain) -> BinnedFactor:
        table, lattice = table.flatten(1).T.to(domain.dtype), self._read

        def density(*coordinates: Tensor) -> Tensor:
            columns = dict(zip(lattice.axes, coordinates, strict=True))
            cells = lattice.locate(columns, domain.constant)
            if cells.shape[-1] > 1:
                return table[cells, torch.arange(table.shape[1], device=table.device)]
            return table.index_select(0, cells.ravel()).view(*cells.shape[:-1], -1)

        return BinnedFactor(lattice.axes, density, lattice=lattice, table=table)

    def _unbinned_spin_volume(self) -> float:
        """If some magnitudes or tilts are binned, the others are uniform over this volume."""
        axes = self.lattice.axes
        if not set(axes) & set(SPINS):
            return 1.0
        ranges = (self.lattice.support.ends(axis) for axis in SPINS if axis not in axes)
        return math.prod(high - low for low, high in ranges)


def is_binned(spec: Any) -> bool:
    """Whether `spec`, as given for a role, names the binned model."""
    name = spec.get("name") if isinstance(spec, Mapping) else spec
    return isinstance(name, str) and name.lower() == NAME


def with_binned_components(
    specs: Mapping[str, Any], defaults: Mapping[str, str], support: Support
) -> dict[str, Any]:
    """`specs`, with a `Binned` component in each role that some bins describe.

    Bins under `mass` describe all their axes jointly. So if one is the redshift or a spin, they
    also replace that role's model. Bins under `spin` are conditional on masses and redshift.

    Args:
        specs: The model of each role, as a configuration gives it.
        defaults: The default model of each role. Only these may be replaced.
        support: The masses and redshifts that the bins span.
    """
    resolved = dict(specs)
    for owner in (role for role, spec in specs.items() if is_binned(spec)):
        lattice = _lattice(owner, specs[owner], support)
        roles = [role for role, own in OWN_AXES.items() if set(own) & set(lattice.axes)]
        for role in roles if owner == "mass" else [owner]:
            if role != owner and specs.get(role, defaults[role]) != defaults[role]:
                raise InputError(
                    f"The mass model's bins already describe the {role}, so leave the {role} model "
                    "out, or take its coordinate out of their axes."
                )
            resolved[role] = Binned(role, owner, lattice)
    return resolved


def _lattice(role: str, spec: Any, support: Support) -> Lattice:
    options = dict(spec) if isinstance(spec, Mapping) else {}
    known = ("axes", "bins", "edges")
    for option in options.keys() - {"name", *known}:
        raise InputError(f"The binned model has no option '{option}'. {suggestion(option, known)}")
    edges, bins = options.get("edges", {}), options.get("bins", _DEFAULT_BINS)
    axes = options.get("axes", _DEFAULT_AXES[role])
    axes = [axes] if isinstance(axes, str) else axes
    _require_axes(role, axes)
    counts = bins if isinstance(bins, list | tuple) else [bins] * len(axes)
    if len(counts) != len(axes) or not all(isinstance(n, int) and n >= 2 for n in counts):
        raise InputError(
            f"bins must be a whole number, at least 2, or one for each axis, not {bins!r}."
        )
    along = dict(sorted(zip(axes, counts, strict=True), key=lambda pair: AXES.index(pair[0])))
    inner = _inner_edges(edges, axes, support)
    along |= {axis: len(own) + 1 for axis, own in inner.items()}
    counts = list(along.values())
    if len({along[axis] for axis in MASSES[:2] if axis in along}) > 1:
        raise InputError("mass_1_source and mass_2_source must have equally many bins.")
    plane = math.prod(count for axis, count in along.items() if axis in MASSES)
    if max(plane, *counts) > _MOST_IN_ONE_BLOCK or math.prod(counts) > MOST_ELEMENTS:
        raise InputError(
            f"{' × '.join(map(str, counts))} bins are too many. The most is {MOST_ELEMENTS:,} in "
            f"all, and {_MOST_IN_ONE_BLOCK:,} in the masses or along one axis."
        )
    return Lattice(tuple(along), tuple(along.values()), support, tuple(sorted(inner.items())))


def _inner_edges(edges: Any, axes: Sequence[str], support: Support) -> dict[str, tuple[float, ...]]:
    """Those of the user's `edges` that lie inside the support. Its own ends are always edges."""
    if not isinstance(edges, Mapping) or edges.keys() - {*axes}:
        raise InputError(
            f"edges must be a table with a list for any of the axes {', '.join(axes)}, such as "
            f"{{ {axes[0]} = [...] }}, not {edges!r}."
        )
    inner = {}
    for axis, given in edges.items():
        values = np.asarray(given).tolist() if isinstance(given, np.ndarray) else given
        is_list = isinstance(values, list | tuple) and all(map(is_number, values))
        if not is_list or any(low >= high for low, high in pairwise(values)):
            raise InputError(
                f"The edges of {axis} must be a rising list of numbers, not {given!r}."
            )
        low, high = support.ends(axis)
        # An edge that differs from an end only by rounding would leave a sliver of a bin.
        margin = 1e-6 * (high - low)
        inner[axis] = tuple(float(x) for x in values if low + margin < x < high - margin)
        if not inner[axis]:
            raise InputError(f"No edge of {axis} lies inside its range, from {low:g} to {high:g}.")
    if len(plane := {inner[axis] for axis in MASSES[:2] if axis in inner}) > 1:
        raise InputError("mass_1_source and mass_2_source must have the same edges.")
    return inner | {axis: own for own in plane for axis in MASSES[:2] if axis in axes}


def _require_axes(role: str, axes: Any) -> None:
    if not isinstance(axes, Sequence) or not 1 <= len(axes) <= 3:
        raise InputError(f"axes must be a list of one to three coordinates, not {axes!r}.")
    for axis in axes:
        if axis not in AXES:
            raise InputError(f"There is no coordinate '{axis}'. {suggestion(str(axis), AXES)}")
        if axes.count(axis) > 1:
            raise InputError(f"axes names {axis} twice.")
    chosen, masses = set(axes), set(axes) & set(MASSES)
    if role == "redshift" and chosen != {"redshift"}:
        raise InputError("Bins under redshift have that one axis. Put others under mass or spin.")
    if not chosen & set(OWN_AXES[role]):
        raise InputError(f"Bins under {role} need one of the axes {', '.join(OWN_AXES[role])}.")
    if len(masses) > 2:
        raise InputError("Two of mass_1_source, mass_2_source and mass_ratio fix the third.")
    if "mass_1_source" not in masses and (role == "mass" or len(masses) == 2):
        raise InputError(
            "These axes need mass_1_source among them. To bin a spin against mass_ratio or "
            "mass_2_source alone, put the bins under spin."
        )
    if chosen & set(SPINS) and chosen & set(EFFECTIVE_SPINS):
        raise InputError("Bin magnitudes and tilts, or chi_eff and chi_p, not both.")
