"""Models from one torch function. Its arguments are coordinates, by name, and parameters.

A function is always evaluated in double precision, so its scale does not matter.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from flowpop.data.samples import SPINS
from flowpop.errors import InputError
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
from flowpop.population.pairing import PairedMass, pairing_priors, reciprocal
from flowpop.population.priors import ArrayPrior, Hyper, Prior, parse_prior
from flowpop.population.quadrature import Edges, Integrand, Quadrature, TooRough
from flowpop.population.shapes import Density, taper

Function = Callable[..., Tensor]

# The cells along an axis that quadrature starts from, at the lowest fineness, in 1 to 4 dimensions.
_FIRST_CELLS = (8, 4, 2, 1)
_MOST_EVALUATIONS = 20_000_000


class _FromFunction(Component):
    """`axes` are the function's own coordinates, over which it is normalised."""

    broadcasts = True

    def __init__(self, function: Function, own: Sequence[str]) -> None:
        self.function = function
        arguments = inspect.signature(function).parameters
        self.axes = tuple(name for name in arguments if name in own)
        self.conditions = tuple(name for name in arguments if name in AXES and name not in own)
        self.defaults = {
            name: None if given.default is given.empty else parse_prior(name, given.default)
            for name, given in arguments.items()
            if name not in AXES
        }
        if any(isinstance(prior, ArrayPrior) for prior in self.defaults.values()):
            raise InputError(f"To have an array parameter, {self.name} must be a Component.")

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def priors(self, support: Support) -> Mapping[str, Prior | None]:
        return self.defaults

    def shape(self, hyper: Hyper, *coordinates: Tensor) -> Tensor:
        """The function itself, at its own `coordinates`."""
        arguments = dict(zip(self.axes, coordinates, strict=True))
        arguments |= {name: hyper[name] for name in (*self.defaults, *self.conditions)}
        values = self.function(**{name: value.double() for name, value in arguments.items()})
        return values.double().expand(torch.broadcast_shapes(values.shape, coordinates[0].shape))

    def parameters(self, hyper: Hyper, domain: Domain, *more: str) -> "_Problems":
        """The values that the function reads from `hyper`, and `more`, ready for quadrature."""
        names = (*self.defaults, *self.conditions, *more)
        return _Problems({name: hyper[name].double() for name in names}, domain, self.name)


class _Problems:
    """One integral for each point of a batch of parameters."""

    def __init__(self, values: dict[str, Tensor], domain: Domain, name: str) -> None:
        self.values, self.domain, self.name = values, domain, name
        self.count = max((len(column) for column in values.values()), default=1)

    def __getitem__(self, problems: Tensor) -> dict[str, Tensor]:
        return {name: column[problems] for name, column in self.values.items()}

    def edges(
        self, low: Tensor | float, high: Tensor | float, breaks: Sequence[Tensor], dimensions: int
    ) -> Tensor:
        """Even cells from `low` to `high`, cut again at `breaks`, as (edges, problems)."""
        cells = round(_FIRST_CELLS[dimensions - 1] * self.domain.fineness ** (1 / dimensions))
        unit = torch.linspace(0, 1, cells + 1, dtype=torch.float64).to(self.domain.device)
        even = (low + (high - low) * unit[:, None]).expand(-1, len(breaks[0]))
        inside = torch.stack(list(breaks)).maximum(even[0]).minimum(even[-1])
        return torch.cat([even, inside]).sort(0).values

    def breaks(self, problems: Tensor) -> list[Tensor]:
        """Steps and narrow peaks usually sit at some parameter's value, so cells end at each."""
        return [*self[problems].values(), problems.double() * 0 - 1]

    def integrate(self, function: Integrand, method: Callable[[Quadrature], Tensor]) -> Tensor:
        tolerance = 1e-5 if self.domain.is_exact else 5e-4
        device = self.domain.device
        try:
            return method(Quadrature(function, self.count, device, tolerance, _MOST_EVALUATIONS))
        except TooRough:
            raise InputError(
                f"The function {self.name} has too many sharp features, in too many coordinates at "
                "once, to be normalised. Write it as a flowpop.Component that is normalised."
            ) from None


def _log(mass: Tensor) -> Tensor:
    return mass.clamp(min=1e-30).log()


def _inverse(integral: Tensor) -> Tensor:
    # A plain reciprocal's gradient squares the integral, which may be of any scale.
    return torch.exp(-integral.clamp(min=1e-300).log())


class _PrimaryMass(_FromFunction, PairedMass):
    """A function of m1, which gets the standard taper and pairing."""

    def __init__(self, function: Function) -> None:
        super().__init__(function, MASSES)
        # Without a prior of its own, mmin or delta_m plainly means the taper's.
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
            # Below the taper's foot the function may be infinite or undefined.
            return self.shape(hyper, mass.maximum(hyper["mmin"]) if takes_foot else mass)

        takes_foot = "mmin" in self.defaults
        return density

    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        return [*hyper.values(), hyper["mmin"] + hyper["delta_m"]]

    def primary_factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        _, shape = super().primary_factors(hyper, domain)
        return [Factor((), lambda: _inverse(self.area(hyper, domain))), shape]

    def area(self, hyper: Hyper, domain: Domain) -> Tensor:
        given = self.parameters(hyper, domain, *self.primary_taper)
        high = domain.support.mass_max

        def tapered(problems: Tensor, log_mass: Tensor) -> Tensor:
            own, mass = given[problems], log_mass.exp()
            return self.shape(own, mass) * taper(own["mmin"], own["delta_m"])(mass) * mass

        def edges(problems: Tensor) -> Tensor:
            breaks = [_log(mass) for mass in self.breaks(given[problems], high)]
            return given.edges(given[problems]["mmin"].log(), math.log(high), breaks, 1)

        return given.integrate(tapered, lambda quadrature: quadrature.nested([edges]))


class _OfBothMasses(_FromFunction):
    """What joint mass functions and pairing functions share."""

    def pair_density(self, hyper: Hyper, first: Tensor, second: Tensor) -> Tensor:
        """The function as a density in q. One that takes mass_2_source is a density in that."""
        known = {"mass_1_source": first, "mass_2_source": second, "mass_ratio": second / first}
        density = self.shape(hyper, *(known[axis] for axis in self.axes))
        return density * first if "mass_2_source" in self.axes else density

    def secondary_breaks(
        self, given: _Problems, problems: Tensor, log_first: Tensor
    ) -> list[Tensor]:
        """A parameter below 1 may be a mass ratio, and any other a mass."""
        logs = (_log(value) for value in given.breaks(problems))
        return [torch.where(log < 0, log + log_first, log) for log in logs]


class _JointMass(_OfBothMasses):
    """The whole density of the two masses."""

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        low, high = (math.log(end) for end in domain.support.ends("mass_1_source"))

        def normaliser() -> Tensor:
            given = self.parameters(hyper, domain)

            def in_logs(problems: Tensor, log_first: Tensor, log_second: Tensor) -> Tensor:
                second = log_second.exp()
                return self.pair_density(given[problems], log_first.exp(), second) * second

            def primaries(problems: Tensor) -> Tensor:
                return given.edges(low, high, [_log(x) for x in given.breaks(problems)], 2)

            def secondaries(problems: Tensor, log_first: Tensor) -> Tensor:
                breaks = self.secondary_breaks(given, problems, log_first)
                return given.edges(low, log_first, breaks, 2)

            return _inverse(given.integrate(in_logs, lambda q: q.nested([primaries, secondaries])))

        def density(first: Tensor, ratio: Tensor) -> Tensor:
            return self.pair_density(hyper, first, first * ratio)

        return [Factor((), normaliser), Factor(("mass_1_source", "mass_ratio"), density)]


class WithPairing(_OfBothMasses):
    """A mass model whose q^beta is replaced by a function of both masses, normalised at each m1."""

    def __init__(self, model: PairedMass, function: Function) -> None:
        super().__init__(function, MASSES)
        if not {"mass_2_source", "mass_ratio"} & set(self.axes) or set(self.conditions) - {
            "redshift"
        }:
            raise InputError(
                f"The pairing function {super().name} must take mass_2_source or mass_ratio, and "
                "may also take mass_1_source and redshift."
            )
        self.model = model
        self.mass_edges, self.limits, self.shares = model.mass_edges, model.limits, model.shares
        self.pairing_parameters = tuple(self.defaults)
        self.own_conditions = self.conditions
        self.conditions = tuple({"mass_1_source", *self.conditions, *model.conditions})

    @property
    def name(self) -> str:
        return f"{self.model.name} paired by {super().name}"

    def priors(self, support: Support) -> Mapping[str, Prior | None]:
        primary = {n: prior for n, prior in self.model.priors(support).items() if n != "beta"}
        for name in self.defaults.keys() & primary.keys():
            if self.defaults[name]:
                raise InputError(f"{self.name} has two parameters called '{name}'. Rename one.")
        return {**self.defaults, **primary}

    def allowed(self, hyper: Hyper) -> Tensor | bool:
        return self.model.allowed(hyper)

    def shape(self, hyper: Hyper, *coordinates: Tensor) -> Tensor:
        arguments = dict(zip(self.axes, coordinates, strict=True))
        arguments |= {name: hyper[name] for name in (*self.defaults, *self.own_conditions)}
        return self.function(**{name: value.double() for name, value in arguments.items()}).double()

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        model, (foot, width) = self.model, self.model.secondary_taper

        def normaliser() -> Tensor:
            given = self.parameters(hyper, domain, foot, width)

            def tapered(problems: Tensor, log_second: Tensor) -> Tensor:
                own, second = given[problems], log_second.exp()
                density = self.pair_density(own, own["mass_1_source"], second)
                rise, first = taper(own[foot], own[width]), own["mass_1_source"]
                return density * rise(second) * reciprocal(rise(first)) * second / first

            def edges(problems: Tensor) -> Tensor:
                own = given[problems]
                log_first = own["mass_1_source"].log()
                breaks = [
                    *self.secondary_breaks(given, problems, log_first),
                    _log(own[foot] + own[width]),
                ]
                return given.edges(own[foot].log().minimum(log_first), log_first, breaks, 2)

            total = given.integrate(tapered, lambda quadrature: quadrature.nested([edges]))
            return _inverse(total.masked_fill(total <= 1e-200, 1)) * (total > 1e-200)

        def density(first: Tensor, ratio: Tensor) -> Tensor:
            return self.pair_density(hyper, first, first * ratio)

        return [
            *model.primary_factors(hyper, domain),
            *model.taper_factors(hyper),
            Factor(("mass_1_source", "mass_ratio"), density),
            Factor((), normaliser),
        ]


class _Spin(_FromFunction):
    """A density in some of the magnitudes and tilts, or in the effective spins."""

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        ends = [domain.support.ends(axis) for axis in self.axes]
        # Magnitudes and tilts that the function leaves out are uniform. A tilt spans 2.
        left_out = {"cos_tilt_1", "cos_tilt_2"} - set(self.axes) if self.axes[0] in SPINS else ()

        def normaliser() -> Tensor:
            given = self.parameters(hyper, domain)

            def shape(problems: Tensor, *spins: Tensor) -> Tensor:
                values = self.shape(given[problems], *spins)
                return values.expand(
                    torch.broadcast_shapes(values.shape, *(x.shape for x in spins))
                )

            def edges(axis: int, size: int) -> Edges:
                return lambda problems, *_: given.edges(*ends[axis], given.breaks(problems), size)

            total = given.integrate(shape, lambda quadrature: quadrature.by_groups(ends, edges))
            return _inverse(total * 2 ** len(left_out))

        return [Factor((), normaliser), Factor(self.axes, lambda *x: self.shape(hyper, *x))]


class _Redshift(_FromFunction):
    """The merger rate against redshift."""

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        def relative(redshift: Tensor) -> Tensor:
            return self.shape(hyper, redshift) / self.shape(hyper, redshift.new_zeros(1))

        return [Factor(self.axes, relative)]


def from_function(role: str, function: Function) -> Component:
    """Wrap `function` as a 'mass', 'spin' or 'redshift' model, which is normalised for it."""
    taken = set(inspect.signature(function).parameters) & set(AXES)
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
