r"""Flexible models: the exponential of a cubic B-spline, in the pairing, a spin or the redshift.

A spline in the coordinate $x$ is $s(x) = \sum_k f_k B_k(x)$. The $B_k$ are cubic B-splines with
evenly spaced knots, and the coefficients $f_k$ are parameters.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from flowpop.errors import InputError, suggestion
from flowpop.population.component import Component, Factor
from flowpop.population.coordinates import OWN_AXES, Support
from flowpop.population.domain import Domain
from flowpop.population.normalisation.pairing import PairedMass
from flowpop.population.priors import Hyper, Normal, Prior, Uniform
from flowpop.population.shapes import pick, taper_logit

_FEWEST, _MOST = 4, 200


@dataclass(frozen=True)
class Spline:
    """A cubic B-spline on [0, 1], whose `count` coefficients are named `prefix` and a number."""

    prefix: str
    count: int

    def __post_init__(self) -> None:
        if not (isinstance(self.count, int) and _FEWEST <= self.count <= _MOST):
            raise InputError(
                f"A spline takes {_FEWEST} to {_MOST} coefficients, not {self.count!r}."
            )

    @property
    def names(self) -> list[str]:
        """The names of the coefficients."""
        return [f"{self.prefix}{index}" for index in range(self.count)]

    @property
    def intervals(self) -> int:
        """The number of intervals between its knots."""
        return self.count - 3

    def at(self, hyper: Hyper, unit: Tensor) -> Tensor:
        """Its value at `unit`. Beyond 0 and 1 it is constant."""
        coefficients = torch.stack(torch.broadcast_tensors(*(hyper[n] for n in self.names)))
        position = unit.clamp(0, 1) * self.intervals
        start = position.detach().nan_to_num().clamp(max=self.intervals - 1).floor()
        index, t = start.long(), position - start
        # Six times the four cubic B-splines that are not zero in this interval.
        bases = ((1 - t) ** 3, (3 * t - 6) * t * t + 4, ((3 - 3 * t) * t + 3) * t + 1, t**3)
        total = pick(coefficients, index) * (bases[0] / 6)
        for shift, basis in enumerate(bases[1:], start=1):
            total = torch.addcmul(total, pick(coefficients, index + shift), basis / 6)
        return total

    def mean_exponential(self, hyper: Hyper, domain: Domain) -> Tensor:
        """The mean of exp s over [0, 1], by Gauss–Legendre quadrature between each two knots."""
        starts = torch.arange(self.intervals, device=domain.device)[:, None, None]
        unit = ((starts + domain.unit_nodes) / self.intervals).flatten(0, 1)
        weights = domain.unit_weights.repeat(self.intervals, 1) / self.intervals
        return (self.at(hyper, unit).exp() * weights).sum(0)


def _require_axis(role: str, axis: Any, choices: Sequence[str]) -> None:
    if axis not in choices:
        hint = suggestion(str(axis), choices)
        raise InputError(f"A spline under {role} cannot have the axis {axis!r}. {hint}")


class SplinePairing(Component):
    r"""A mass model whose power law in the mass ratio is multiplied by a flexible spline.

    $$
    p(q \mid m_1) \propto q^\beta \exp[s(x)] \, S(q m_1), \qquad x = q \text{ or } \ln m_2
    $$

    It is normalised at each $m_1$, so the model keeps its $p(m_1)$. The coefficients are named
    after the axis: `mass_ratio_f_0`, `mass_ratio_f_1`, ...

    Args:
        model: The mass model.
        axis: "mass_ratio" or "mass_2_source".
        coefficients: The number of coefficients, from 4 to 200.
    """

    broadcasts = True

    def __init__(self, model: PairedMass, axis: str = "mass_ratio", coefficients: int = 6) -> None:
        _require_axis("pairing", axis, ("mass_ratio", "mass_2_source"))
        self.model, self.axis, self.spline = model, axis, Spline(f"{axis}_f_", coefficients)
        self.mass_edges, self.limits, self.shares = model.mass_edges, model.limits, model.shares
        self.pairing_parameters = (*model.pairing_parameters, *self.spline.names)
        self.conditions = ("mass_1_source", *model.conditions)
        self.is_adaptive = model.is_adaptive

    @property
    def name(self) -> str:
        """The names of the mass model and of the spline."""
        return f"{self.model.name} paired by spline({self.axis}: {self.spline.count})"

    def to_options(self) -> dict[str, Any]:
        """The axis and the number of coefficients."""
        return {"axis": self.axis, "coefficients": self.spline.count}

    def priors(self, support: Support) -> Mapping[str, Prior | None]:
        """The mass model's priors. Each coefficient is standard normal."""
        return {**self.model.priors(support), **dict.fromkeys(self.spline.names, Normal(0, 1))}

    def allowed(self, hyper: Hyper) -> Tensor | bool:
        """Which points of `hyper` meet the mass model's constraints."""
        return self.model.allowed(hyper)

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """The mass model's factors, exp s, and 1 over its mean among the partners of each m1."""

        def shape(x: Tensor) -> Tensor:
            unit = x if self.axis == "mass_ratio" else domain.support.to_unit(self.axis, x)
            return self.spline.at(hyper, unit).exp()

        def normaliser() -> Tensor:
            low, width = (hyper[name] for name in self.model.secondary_taper)
            first = hyper["mass_1_source"].maximum(low * 1.001)
            edges = torch.stack([low, first.minimum(low + width), first])[:, None]
            lengths = edges.diff(dim=0)
            second = torch.addcmul(edges[:-1], lengths, domain.unit_nodes).flatten(0, 1)
            sizes = (lengths * domain.unit_weights).flatten(0, 1).clamp(min=1e-30).log()
            rise = logsigmoid(taper_logit((second - low) / width.clamp(min=1e-9)))
            weights = (sizes + rise + hyper["beta"] * second.log()).softmax(0)
            values = shape(second / first if self.axis == "mass_ratio" else second)
            return (weights * values).sum(0).reciprocal()

        own = [Factor((self.axis,), shape, smooth=True), Factor((), normaliser, smooth=True)]
        return [*self.model.factors(hyper, domain), *own]


# For each axis of a spin spline, the coordinates that follow it.
_SPIN_AXES: dict[str, tuple[str, ...]] = {axis: (axis,) for axis in OWN_AXES["spin"]}
_SPIN_AXES |= {"a": ("a_1", "a_2"), "cos_tilt": ("cos_tilt_1", "cos_tilt_2")}


class SplineSpin(Component):
    r"""Each of some spin coordinates has the density $p(x) \propto \exp s(x)$, independently.

    Magnitudes and tilts that are not named are uniform. The coefficients are named after their
    axis: `chi_eff_f_0`, `chi_eff_f_1`, ...

    Source: after Edelman, Farr and Doctor, arXiv:2210.12834.

    Args:
        axis: A spin coordinate, or a list of them. "a" and "cos_tilt" give both bodies one spline.
        coefficients: The number of coefficients along each axis, from 4 to 200. By default it is
            12 for χ_eff, which is the best measured, and 6 for the others.
    """

    broadcasts = True

    def __init__(
        self, axis: str | Sequence[str] = "chi_eff", coefficients: int | None = None
    ) -> None:
        axes = list(axis) if isinstance(axis, list | tuple) and axis else [axis]
        for one in axes:
            _require_axis("spin", one, list(_SPIN_AXES))
        self._coefficients, self.splines = coefficients, {}
        for one in map(str, axes):
            count = (12 if one == "chi_eff" else 6) if coefficients is None else coefficients
            self.splines[one] = Spline(f"{one}_f_", count)
        followers = [own for one in axes for own in _SPIN_AXES[str(one)]]
        if len(set(followers)) < len(followers):
            raise InputError(f"The axes {', '.join(self.splines)} name one spin coordinate twice.")
        is_effective = {"chi_eff", "chi_p"}.intersection(followers)
        self._uniform = 0 if is_effective else len({*_SPIN_AXES["cos_tilt"]}.difference(followers))

    @property
    def name(self) -> str:
        """The model's name with its axes, such as "spline(chi_eff: 12)"."""
        return f"spline({', '.join(f'{a}: {own.count}' for a, own in self.splines.items())})"

    def to_options(self) -> dict[str, Any]:
        """The axes, and the number of coefficients if it was given."""
        given = {} if self._coefficients is None else {"coefficients": self._coefficients}
        return {"axis": list(self.splines), **given}

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors. They are wide, since no other shape is there to give the peak."""
        return {name: Normal(0, 2) for spline in self.splines.values() for name in spline.names}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """A factor for each coordinate, and their normalising constants."""

        def of_axis(spline: Spline, coordinates: tuple[str, ...]) -> list[Factor]:
            low, high = domain.support.ends(coordinates[0])

            def shape(x: Tensor) -> Tensor:
                return spline.at(hyper, (x - low) / (high - low)).exp()

            def normaliser() -> Tensor:
                return ((high - low) * spline.mean_exponential(hyper, domain)) ** -len(coordinates)

            return [Factor((), normaliser), *(Factor((own,), shape) for own in coordinates)]

        factors = [f for a, own in self.splines.items() for f in of_axis(own, _SPIN_AXES[a])]
        # The cosine of a tilt that is left uniform has the density 1/2.
        return [
            *factors,
            Factor((), lambda: domain.unit_weights.new_full((1,), 0.5**self._uniform)),
        ]


class SplineRedshift(Component):
    r"""A power law in $1 + z$, multiplied by a flexible spline.

    $$
    R(z) / R(0) = (1 + z)^\kappa \exp[s(\ln(1 + z)) - s(0)]
    $$

    The parameters are `lamb` ($\kappa$) and the coefficients `redshift_f_0`, `redshift_f_1`, ...
    The knots run from z = 0 to `end`, past which only the power law is left.

    Source: after Edelman, Farr and Doctor, arXiv:2210.12834.

    Args:
        axis: It can only be "redshift".
        coefficients: The number of coefficients, from 4 to 200.
        end: The redshift of the last knot.
    """

    broadcasts = True

    def __init__(self, axis: str = "redshift", coefficients: int = 6, end: float = 1.9) -> None:
        _require_axis("redshift", axis, ["redshift"])
        self.spline, self.end = Spline("redshift_f_", coefficients), end
        if not 0 < end < 100:
            raise InputError(f"A spline takes an end from z = 0 to 100, not {end!r}.")

    @property
    def name(self) -> str:
        """The model's name with its two options, such as "spline(6, 1.9)"."""
        return f"spline({self.spline.count}, {self.end:g})"

    def to_options(self) -> dict[str, float]:
        """The number of coefficients, and the redshift of the last knot."""
        return {"coefficients": self.spline.count, "end": self.end}

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors. Each coefficient is standard normal."""
        return {"lamb": Uniform(-10, 10), **dict.fromkeys(self.spline.names, Normal(0, 1))}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """$R(z) / R(0)$, as one factor in `redshift`."""

        def evolution(redshift: Tensor) -> Tensor:
            log = redshift.log1p()
            now, then = (self.spline.at(hyper, x) for x in (log.new_zeros(1, 1), log / span))
            return torch.exp(hyper["lamb"] * log + then - now)

        span = math.log1p(self.end)
        return [Factor(("redshift",), evolution)]
