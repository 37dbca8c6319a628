"""Turning a user's torch function into a mass, spin or redshift model.

An argument that is named after a source coordinate receives that coordinate. The other arguments
are hyper-parameters, and their defaults are their priors. flowpop normalises the function
numerically, in double precision, so its overall scale does not matter.
"""

import inspect
import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce
from operator import add, mul
from typing import Self, cast

import torch
from torch import Tensor

from flowpop.data.samples import SPINS
from flowpop.errors import InputError
from flowpop.population.assembly.separation import Piece, Terms, separated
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
from flowpop.population.normalisation.batched_integrals import BatchedIntegrals
from flowpop.population.normalisation.pairing import PairedMass, pairing_priors, reciprocal
from flowpop.population.normalisation.quadrature import Edges
from flowpop.population.priors import ArrayPrior, Hyper, Prior, parse_prior
from flowpop.population.shapes import Density, taper

Function = Callable[..., Tensor]
"""A user's function of source coordinates and hyper-parameters, all passed by name."""


def _arguments(function: Function) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(function, "forward", function)).parameters


class _FromFunction(Component):
    """A model that is defined by a function.

    Args:
        function: The user's function.
        own: The coordinates that a model in this role describes.

    Attributes:
        axes: Those of `own` that the function takes. It is normalised over them.
        defaults: The default prior of each of its hyper-parameters, or None.
    """

    broadcasts = True
    is_adaptive = True

    def __init__(self, function: Function, own: Sequence[str]) -> None:
        self.function = function
        arguments = _arguments(function)
        self.axes = tuple(name for name in arguments if name in own)
        self.conditions = tuple(name for name in arguments if name in AXES and name not in own)
        self.defaults = {
            name: None if given.default is given.empty else parse_prior(name, given.default)
            for name, given in arguments.items()
            if name not in AXES
        }
        self._terms: dict[torch.device, Terms] = {}
        self._read_from_hyper = (*self.defaults, *self.conditions)
        if any(isinstance(prior, ArrayPrior) for prior in self.defaults.values()):
            raise InputError(f"To have an array parameter, {self.name} must be a Component.")

    @property
    def name(self) -> str:
        """The function's name."""
        return getattr(self.function, "__name__", type(self.function).__name__)

    def priors(self, support: Support) -> Mapping[str, Prior | None]:
        """The priors that the function's defaults give."""
        return self.defaults

    def placed(self, device: torch.device, dtype: torch.dtype) -> Self:
        """This model on `device`. Like the function, its networks work in double precision."""
        return super().placed(device, torch.float64)

    def shape(self, hyper: Hyper, *coordinates: Tensor) -> Tensor:
        """The unnormalised function at `coordinates`, which are in the order of `axes`."""
        arguments = dict(zip(self.axes, coordinates, strict=True))
        arguments |= {name: hyper[name] for name in self._read_from_hyper}
        values = self.function(**{name: value.double() for name, value in arguments.items()})
        return values.double().expand(torch.broadcast_shapes(values.shape, coordinates[0].shape))

    def terms(self, hyper: Hyper, domain: Domain) -> Terms:
        """The function as a sum of products. It is worked out once for each device."""
        if domain.device not in self._terms:
            point = {name: hyper[name].flatten()[0] for name in self.defaults}
            axes = (*self.axes, *self.conditions)
            self._terms[domain.device] = separated(self.function, axes, point, domain.device)
        return self._terms[domain.device]

    def as_factor(self, hyper: Hyper, domain: Domain, may_be_smooth: bool) -> Factor:
        """The unnormalised function, with its conditions as axes and with its terms."""

        def factor(piece: Piece) -> Factor:
            def density(*coordinates: Tensor) -> Tensor:
                return piece.at(_with(hyper, piece.axes, coordinates), domain.device)

            smooth = may_be_smooth and piece.smooth
            return Factor(piece.axes, density, smooth, fixed=not piece.parameters)

        whole = Piece.whole(self.function, (*self.axes, *self.conditions), tuple(self.defaults))
        terms = self.terms(hyper, domain)
        smooth = all(piece.smooth for term in terms for piece in term)
        parts = [[factor(piece) for piece in term] for term in terms]
        return replace(factor(replace(whole, smooth=smooth)), terms=parts)

    def integrals(self, hyper: Hyper, domain: Domain, *more: str) -> BatchedIntegrals:
        """The integrals for the batch `hyper`. `more` names further values that they need."""
        names = (*self.defaults, *self.conditions, *more)
        return BatchedIntegrals({name: hyper[name].double() for name in names}, domain, self.name)


def _with(hyper: Hyper, axes: Sequence[str], coordinates: Sequence[Tensor]) -> Hyper:
    """`hyper` with these coordinates. It reads no parameter until that is asked for."""
    return ChainMap(dict(zip(axes, coordinates, strict=True)), cast(dict[str, Tensor], hyper))


def _log(mass: Tensor) -> Tensor:
    return mass.clamp(min=1e-30).log()


def _inverse(integral: Tensor) -> Tensor:
    # The gradient of a plain 1/x contains x², which could overflow or underflow.
    inverse = torch.exp(-integral.clamp(min=1e-300).log())
    return inverse.masked_fill(integral < 0, torch.nan)


class _PrimaryMass(_FromFunction, PairedMass):
    """A function of the primary mass alone. It gets the usual taper and mass-ratio distribution."""

    def __init__(self, function: Function) -> None:
        super().__init__(function, MASSES)
        # An argument mmin or delta_m with no default means the taper's parameter of that name.
        for name, prior in self.defaults.items():
            if name == "beta" or (prior and name in pairing_priors()):
                raise InputError(
                    f"The mass function {self.name} has a parameter '{name}', but that name is in "
                    "use: the mass ratio's slope is beta, and the taper has mmin and delta_m. "
                    "Rename it, or take mass_ratio as well and write the whole density."
                )

    def priors(self, support: Support) -> Mapping[str, Prior | None]:
        return {**self.defaults, **pairing_priors()}

    def primary(self, hyper: Hyper, support_max: float) -> Density:
        def density(mass: Tensor) -> Tensor:
            # A function that uses mmin may be infinite or undefined below it.
            return self.shape(hyper, mass.maximum(hyper["mmin"]) if takes_mmin else mass)

        takes_mmin = "mmin" in self.defaults
        return density

    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        return [*hyper.values(), hyper["mmin"] + hyper["delta_m"]]

    def primary_factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        _, shape = super().primary_factors(hyper, domain)
        return [Factor((), lambda: _inverse(self.area(hyper, domain))), shape]

    def area(self, hyper: Hyper, domain: Domain) -> Tensor:
        batch = self.integrals(hyper, domain, *self.primary_taper)
        high = domain.support.mass_max

        def tapered(problems: Tensor, log_mass: Tensor) -> Tensor:
            own, mass = batch[problems], log_mass.exp()
            return self.shape(own, mass) * taper(own["mmin"], own["delta_m"])(mass) * mass

        def edges(problems: Tensor) -> Tensor:
            breaks = [_log(mass) for mass in self.breaks(batch[problems], high)]
            return batch.edges(batch[problems]["mmin"].log(), math.log(high), breaks, 1)

        return batch.integrate(tapered, lambda quadrature: quadrature.nested([edges]))


class _OfBothMasses(_FromFunction):
    """What joint mass functions and pairing functions share."""

    def pair_density(self, hyper: Hyper, first: Tensor, second: Tensor) -> Tensor:
        """The function as a density in q, at the masses `first` and `second`.

        A function that takes `mass_2_source` is a density in m2, so it is multiplied by dm2/dq =
        m1.
        """
        known = {"mass_1_source": first, "mass_2_source": second, "mass_ratio": second / first}
        density = self.shape(hyper, *(known[axis] for axis in self.axes))
        return density * first if "mass_2_source" in self.axes else density

    def secondary_breaks(
        self, batch: BatchedIntegrals, problems: Tensor, log_first: Tensor
    ) -> list[Tensor]:
        """Values of ln m2 at which the function may have a step or a narrow peak.

        A parameter below 1 is treated as a mass ratio, and any other as a mass.
        """
        logs = (_log(value) for value in batch.breaks(problems))
        return [torch.where(log < 0, log + log_first, log) for log in logs]


class _JointMass(_OfBothMasses):
    """A function that is the joint density of the two masses."""

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        low, high = (math.log(end) for end in domain.support.ends("mass_1_source"))

        def normaliser() -> Tensor:
            batch = self.integrals(hyper, domain)

            def in_logs(problems: Tensor, log_first: Tensor, log_second: Tensor) -> Tensor:
                second = log_second.exp()
                return self.pair_density(batch[problems], log_first.exp(), second) * second

            def primaries(problems: Tensor) -> Tensor:
                return batch.edges(low, high, [_log(x) for x in batch.breaks(problems)], 2)

            def secondaries(problems: Tensor, log_first: Tensor) -> Tensor:
                breaks = self.secondary_breaks(batch, problems, log_first)
                return batch.edges(low, log_first, breaks, 2)

            return _inverse(batch.integrate(in_logs, lambda q: q.nested([primaries, secondaries])))

        # A density in m2 becomes one in q through dm2/dq = m1.
        power = int("mass_2_source" in self.axes)
        return [
            Factor((), normaliser, fixed=not self.defaults),
            Factor(("mass_1_source",), lambda first: first**power),
            self.as_factor(hyper, domain, may_be_smooth=False),
        ]


class WithPairing(_OfBothMasses):
    r"""A built-in mass model with a user's function in place of its mass-ratio power law.

    $$
    p(q \mid m_1) \propto f(m_1, q) \, S(q m_1)
    $$

    This is normalised at each $m_1$. The model keeps its $p(m_1)$ and its taper $S$.

    Args:
        model: The mass model.
        function: The pairing function $f$. It takes `mass_ratio` or `mass_2_source`, and may take
            `mass_1_source` and `redshift`.
    """

    def __init__(self, model: PairedMass, function: Function) -> None:
        super().__init__(function, MASSES)
        takes_secondary = {"mass_2_source", "mass_ratio"} & set(self.axes)
        if not takes_secondary or set(self.conditions) - {"redshift"}:
            raise InputError(
                f"The pairing function {super().name} must take mass_2_source or mass_ratio, and "
                "may also take mass_1_source and redshift."
            )
        self.model = model
        self.mass_edges, self.limits, self.shares = model.mass_edges, model.limits, model.shares
        self.pairing_parameters = tuple(self.defaults)
        self.conditions = tuple(sorted({"mass_1_source", *self.conditions, *model.conditions}))

    @property
    def name(self) -> str:
        """The names of the mass model and of the pairing function."""
        return f"{self.model.name} paired by {super().name}"

    def priors(self, support: Support) -> Mapping[str, Prior | None]:
        """The priors of the function, and those of the mass model except `beta`."""
        primary = {n: prior for n, prior in self.model.priors(support).items() if n != "beta"}
        for name in self.defaults.keys() & primary.keys():
            if self.defaults[name]:
                raise InputError(f"{self.name} has two parameters called '{name}'. Rename one.")
        return {**self.defaults, **primary}

    def allowed(self, hyper: Hyper) -> Tensor | bool:
        """Which points of `hyper` meet the mass model's constraints."""
        return self.model.allowed(hyper)

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """The factors of p(m1), the taper, the pairing function and its normalisation."""
        model, (start, width) = self.model, self.model.secondary_taper

        def normaliser() -> Tensor:
            batch = self.integrals(hyper, domain, start, width)

            def tapered(problems: Tensor, log_second: Tensor) -> Tensor:
                own, second = batch[problems], log_second.exp()
                density = self.pair_density(own, own["mass_1_source"], second)
                rise, first = taper(own[start], own[width]), own["mass_1_source"]
                return density * rise(second) * reciprocal(rise(first)) * second / first

            def edges(problems: Tensor) -> Tensor:
                own = batch[problems]
                log_first = own["mass_1_source"].log()
                breaks = [
                    *self.secondary_breaks(batch, problems, log_first),
                    _log(own[start] + own[width]),
                ]
                return batch.edges(own[start].log().minimum(log_first), log_first, breaks, 2)

            total = batch.integrate(tapered, lambda quadrature: quadrature.nested([edges]))
            # A primary too light to have any partner gets a density of zero.
            return _inverse(total.masked_fill(total <= 1e-200, 1)) * (total > 1e-200)

        def density(first: Tensor, ratio: Tensor) -> Tensor:
            return self.pair_density(hyper, first, first * ratio)

        return [
            *model.primary_factors(hyper, domain),
            *model.taper_factors(hyper),
            Factor(("mass_1_source", "mass_ratio"), density),
            Factor((), normaliser, smooth=True),
        ]


class _Spin(_FromFunction):
    """A density in some of the magnitudes and tilts, or in the effective spins."""

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        terms, whole = self.terms(hyper, domain), self.as_factor(hyper, domain, may_be_smooth=True)
        integrated = [[one for one in term if {*one.axes} & {*self.axes}] for term in terms]
        others = [[one for one in term if not {*one.axes} & {*self.axes}] for term in terms]

        @cache
        def integrals() -> list[Tensor]:
            return [self._integral(pieces, hyper, domain) for pieces in integrated]

        # Conditions that stand outside the integrals cost nothing, and are the normaliser's axes.
        # Otherwise it reads them from `hyper`, and is interpolated.
        inside, outside = (
            [a for a in self.conditions if any(a in one.axes for term in own for one in term)]
            for own in (integrated, others)
        )
        axes = () if inside else tuple(outside)

        def normaliser(*conditions: Tensor) -> Tensor:
            values = _with(hyper, axes, conditions)
            areas = (
                math.prod((one.at(values, domain.device) for one in term), start=integral)
                for term, integral in zip(others, integrals(), strict=True)
            )
            return _inverse(reduce(add, areas))

        return [Factor(axes, normaliser, whole.smooth, fixed=whole.fixed, normalises=True), whole]

    def _integral(self, pieces: list[Piece], hyper: Hyper, domain: Domain) -> Tensor:
        """The integral of a product, which is taken for each set of linked spins on its own."""
        # Magnitudes and tilts that the function does not take are uniform.
        links = [{axis} for axis in (SPINS if self.axes[0] in SPINS else self.axes)]
        for piece in pieces:
            touched = [link for link in links if link & {*piece.axes}]
            links = [*(link for link in links if link not in touched), set().union(*touched)]
        total = domain.tensor(torch.ones(1)).double()
        for link in links:
            own = [piece for piece in pieces if link & {*piece.axes}]
            total = total * _over_spins(own, sorted(link), hyper, domain, self.name)
        return total


def _over_spins(
    pieces: list[Piece], axes: list[str], hyper: Hyper, domain: Domain, name: str
) -> Tensor | float:
    """The integral of the product of `pieces` over the spin coordinates `axes`, (batch,)."""
    ends = [domain.support.ends(axis) for axis in axes]
    if not pieces:
        return math.prod(high - low for low, high in ends)
    names = {n for one in pieces for n in (*one.parameters, *one.axes)}.difference(axes)
    batch = BatchedIntegrals({n: hyper[n].double() for n in sorted(names)}, domain, name)

    def shape(problems: Tensor, *spins: Tensor) -> Tensor:
        own = _with(batch[problems], axes, spins)
        values = reduce(mul, (piece.at(own, domain.device) for piece in pieces))
        return values.expand(torch.broadcast_shapes(values.shape, *(x.shape for x in spins)))

    def edges(axis: int, size: int) -> Edges:
        return lambda problems, *_: batch.edges(*ends[axis], batch.breaks(problems), size)

    # The fast likelihood takes the least fineness only if that agrees with the exact one.
    if len(axes) == 1 and domain.fineness == 1 and not domain.is_exact:
        return batch.integrate(shape, lambda quadrature: quadrature.at_once(*ends[0], edges(0, 1)))
    return batch.integrate(shape, lambda quadrature: quadrature.by_groups(ends, edges))


class _Redshift(_FromFunction):
    """The merger rate against redshift."""

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        def relative(redshift: Tensor) -> Tensor:
            return self.shape(hyper, redshift) / self.shape(hyper, redshift.new_zeros(1))

        return [Factor(self.axes, relative)]


def from_function(role: str, function: Function) -> Component:
    """Make a model from a `function`, for the `role` "mass", "spin" or "redshift".

    Raises:
        InputError: If the function does not take the coordinates that the role needs.
    """
    taken = set(_arguments(function)) & set(AXES)
    own = taken - set(EARLIER_AXES[role])
    if role == "mass" and own == {"mass_1_source"}:
        return _PrimaryMass(function)
    if role == "mass" and own and own <= set(MASSES):
        return _JointMass(function, MASSES)
    if role == "spin" and own and (own <= set(SPINS) or own <= set(EFFECTIVE_SPINS)):
        return _Spin(function, OWN_AXES[role])
    if role == "redshift" and own == {"redshift"}:
        return _Redshift(function, OWN_AXES[role])
    needed = {
        "mass": f"any of {', '.join(MASSES)}, and may take redshift",
        "spin": f"any of {', '.join(SPINS)}, or else chi_eff, chi_p or both, and may take the "
        "redshift and the masses",
        "redshift": "redshift alone. To correlate masses with redshift, give the mass function a "
        "redshift argument",
    }
    raise InputError(
        f"The {role} function {getattr(function, '__name__', function)} takes the coordinates "
        f"({', '.join(sorted(taken))}), but must take {needed[role]}."
    )
