"""Priors on hyper-parameters, as maps from the unit cube."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowpop.errors import InputError, suggestion

Hyper = Mapping[str, Tensor]
"""A batch of hyper-parameters: a tensor (batch,) each, or (batch, size) for an array."""

Box = Mapping[str, tuple[float, float]]

Values = Mapping[str, Any]
"""Hyper-parameters as users hold them: numbers, arrays or tensors."""


def as_hyper(values: Values, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """Float64 tensors, (batch,) or for an array (batch, size), which keep their gradients."""
    tensors = [
        torch.atleast_1d(v if isinstance(v, Tensor) else torch.tensor(np.array(v, dtype=float)))
        for v in values.values()
    ]
    counts = {len(t) for t in tensors} - {1}
    if any(t.ndim > 2 or t.shape[1:] == (1,) for t in tensors) or len(counts) > 1:
        shapes = {name: tuple(t.shape) for name, t in zip(values, tensors, strict=True)}
        raise InputError(f"Hyper-parameters must share one shape (batch,), but have {shapes}.")
    count, moved = max(counts, default=1), (t.to(device, torch.float64) for t in tensors)
    spread = (t if len(t) == count else t.expand(count, *t.shape[1:]) for t in moved)
    return dict(zip(values, spread, strict=True))


def batch_size(hyper: Hyper) -> int:
    """The number of points in `hyper`."""
    return len(next(iter(hyper.values())))


def select(hyper: Hyper, rows: Tensor | slice) -> dict[str, Tensor]:
    """The points of `hyper` at `rows`."""
    return {name: values[rows] for name, values in hyper.items()}


class Prior(ABC):
    """The prior of one parameter, which lies between `low` and `high`."""

    low: float | str
    high: float | str

    @abstractmethod
    def quantile(self, unit: Tensor, earlier: Hyper) -> Tensor:
        """The values below which these shares of the prior lie, given `earlier` parameters."""

    @abstractmethod
    def log_density(self, values: Tensor, others: Hyper) -> Tensor:
        """The logarithm of the density at `values`, which is −inf outside the bounds."""

    @abstractmethod
    def to_spec(self) -> Any:
        """The prior as a configuration writes it."""

    def renamed(self, prefix: str, names: Collection[str]) -> "Prior":
        """The same prior, for a model whose parameters `names` have gained a `prefix`."""
        return self

    @property
    def needs(self) -> list[str]:
        """The parameters that this prior depends on."""
        return [end for end in (self.low, self.high) if isinstance(end, str)]


class ArrayPrior(Prior):
    """The prior of a parameter that is an array, which models receive as (batch, size).

    `quantile` takes (batch, dimension), and `log_density` gives (batch,).

    Attributes:
        size: The number of elements.
        dimension: The number of the cube's coordinates that they are made from.
    """

    low, high = -math.inf, math.inf
    size: int
    dimension: int


def _between(values: Tensor, low: Tensor | float, high: Tensor | float, log: Tensor) -> Tensor:
    return torch.where((values >= low) & (values <= high), log, -torch.inf)


@dataclass(frozen=True)
class Fixed(Prior):
    """A parameter that is held at `value`."""

    value: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "low", self.value)
        object.__setattr__(self, "high", self.value)

    def quantile(self, unit: Tensor, earlier: Hyper) -> Tensor:
        return torch.full_like(unit, self.value)

    def log_density(self, values: Tensor, others: Hyper) -> Tensor:
        return torch.zeros_like(values)

    def to_spec(self) -> float:
        return self.value


@dataclass(frozen=True)
class Uniform(Prior):
    """Uniform from `low` to `high`. A bound may be the name of another parameter."""

    low: float | str
    high: float | str

    def quantile(self, unit: Tensor, earlier: Hyper) -> Tensor:
        low, high = (earlier[end] if isinstance(end, str) else end for end in (self.low, self.high))
        return low + (high - low) * unit

    def log_density(self, values: Tensor, others: Hyper) -> Tensor:
        low, high = (others[end] if isinstance(end, str) else end for end in (self.low, self.high))
        return _between(values, low, high, -(torch.zeros_like(values) + (high - low)).log())

    def renamed(self, prefix: str, names: Collection[str]) -> Prior:
        return Uniform(
            *(f"{prefix}{end}" if end in names else end for end in (self.low, self.high))
        )

    def to_spec(self) -> dict[str, list[float | str]]:
        return {"uniform": [self.low, self.high]}


@dataclass(frozen=True)
class LogUniform(Prior):
    """Uniform in the logarithm, from `low` to `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if self.low <= 0:
            raise InputError(f"A log-uniform prior needs positive bounds, not {self.low:g}.")

    def quantile(self, unit: Tensor, earlier: Hyper) -> Tensor:
        return self.low * torch.exp(unit * math.log(self.high / self.low))

    def log_density(self, values: Tensor, others: Hyper) -> Tensor:
        log = -(values * math.log(self.high / self.low)).log()
        return _between(values, self.low, self.high, log)

    def to_spec(self) -> dict[str, list[float]]:
        return {"log_uniform": [self.low, self.high]}


@dataclass(frozen=True)
class Normal(Prior):
    """A normal prior, cut at five standard deviations, so that every prior has a box."""

    mean: float
    deviation: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "low", self.mean - 5 * self.deviation)
        object.__setattr__(self, "high", self.mean + 5 * self.deviation)

    def quantile(self, unit: Tensor, earlier: Hyper) -> Tensor:
        tail = NormalDist().cdf(-5)
        return self.mean + self.deviation * torch.special.ndtri(tail + (1 - 2 * tail) * unit)

    def log_density(self, values: Tensor, others: Hyper) -> Tensor:
        score = (values - self.mean) / self.deviation
        area = self.deviation * math.sqrt(2 * math.pi) * (1 - 2 * NormalDist().cdf(-5))
        return _between(score, -5, 5, -0.5 * score.square() - math.log(area))

    def to_spec(self) -> dict[str, list[float]]:
        return {"normal": [self.mean, self.deviation]}


_KINDS: dict[str, Callable[..., Prior]] = {
    "uniform": Uniform,
    "log_uniform": LogUniform,
    "normal": Normal,
}


def is_number(value: object) -> bool:
    """Whether `value` is a finite number, and not true or false."""
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def parse_prior(name: str, spec: Any) -> Prior:
    """A `Prior` from a number, from `{kind: [a, b]}`, or from itself."""
    if isinstance(spec, Prior):
        return spec
    if is_number(spec):
        return Fixed(float(spec))
    if isinstance(spec, Mapping) and len(spec) == 1:
        ((kind, values),) = spec.items()
        if kind not in _KINDS:
            raise InputError(f"The prior of {name} is of no known kind. {suggestion(kind, _KINDS)}")
        if (
            isinstance(values, list | tuple)
            and len(values) == 2
            and all(is_number(v) or (kind == "uniform" and isinstance(v, str)) for v in values)
        ):
            return _KINDS[kind](*(v if isinstance(v, str) else float(v) for v in values))
    raise InputError(
        f"The prior of {name} must be a number or like {{ uniform = [0, 1] }}, not {spec!r}."
    )


class JointPrior:
    """The product of `priors`, renormalised to the region where `allowed` holds.

    Args:
        priors: The prior of each parameter.
        allowed: Says which points meet the model's constraints.
        shares: Groups of parameters whose sum `allowed` keeps at or below 1. Where all of a group
            are uniform from 0 to 1, the cube is mapped straight onto that simplex, so that a
            sampler meets no wall.

    Attributes:
        sampled: The names of the numbers that are not fixed. They come first in the cube.
        fixed: The values of the others.
        arrays: The priors of the parameters that are arrays.
        dimension: That of the cube.
        box: The lowest and the highest value of each parameter.
    """

    def __init__(
        self,
        priors: Mapping[str, Prior],
        allowed: Callable[[Hyper], Tensor] | None = None,
        shares: Sequence[Sequence[str]] = (),
    ) -> None:
        self._simplexes = [g for g in shares if all(priors[n] == Uniform(0, 1) for n in g)]
        self.arrays = {name: p for name, p in priors.items() if isinstance(p, ArrayPrior)}
        self.priors = {n: p for n, p in priors.items() if n not in self.arrays} | self.arrays
        self.sampled = [n for n, p in priors.items() if not isinstance(p, Fixed | ArrayPrior)]
        self._widths = [len(self.sampled), *(prior.dimension for prior in self.arrays.values())]
        self.dimension = sum(self._widths)
        self.fixed = {name: p.value for name, p in priors.items() if isinstance(p, Fixed)}
        self._allowed = allowed
        self._order = _dependency_order(priors)
        self.box: dict[str, tuple[float, float]] = {}
        for name in self._order:
            low, high = priors[name].low, priors[name].high
            self.box[name] = (
                self.box[low][0] if isinstance(low, str) else low,
                self.box[high][1] if isinstance(high, str) else high,
            )
            if name in self.sampled and not self.box[name][0] < self.box[name][1]:
                raise InputError(f"The prior of {name} is empty: it runs from {low} to {high}.")

    def transform(self, unit: Tensor) -> dict[str, Tensor]:
        """Points (batch, dimension) in the unit cube, to every parameter."""
        numbers, *blocks = unit.split(self._widths, dim=1) if self.arrays else [unit]
        columns = dict(
            zip([*self.sampled, *self.arrays], [*numbers.unbind(1), *blocks], strict=True)
        )
        blank = unit.new_zeros(len(unit))
        for names in self._simplexes:
            left = blank + 1
            for index, name in enumerate(names):
                # Each share takes a Beta-distributed part of what the earlier ones left.
                rest = (1 - columns[name]).clamp(min=1e-100)
                columns[name] = left * (1 - rest ** (1 / (len(names) - index)))
                left = left - columns[name]
        hyper: dict[str, Tensor] = {}
        for name in self._order:
            hyper[name] = self.priors[name].quantile(columns.get(name, blank), hyper)
        return {name: hyper[name] for name in self.priors}

    def shaped(self, values: Values) -> Values:
        """`values` with each array as (batch, size), where it is given for one point as (size,)."""
        shaped = dict(values)
        for name in shaped.keys() & self.priors.keys():
            shape, array = tuple(np.shape(shaped[name])), self.arrays.get(name)
            if shape[-1:] != (array.size,) if array else len(shape) > 1:
                wanted = f"(batch, {array.size})" if array else "(batch,)"
                raise InputError(f"{name} must have the shape {wanted}, not {shape}.")
            if array and len(shape) == 1:
                shaped[name] = torch.as_tensor(shaped[name], dtype=torch.float64)[None]
        return shaped

    def log_density(self, hyper: Hyper) -> Tensor:
        """The logarithm of the normalised density of the sampled parameters, (batch,)."""
        logs = [
            self.priors[name].log_density(hyper[name], hyper)
            for name in (*self.sampled, *self.arrays)
        ]
        simplexes = sum(math.lgamma(len(names) + 1) for names in self._simplexes)
        total = torch.stack(logs).sum(0) + simplexes - math.log(self.allowed_fraction)
        return torch.where(self.allowed(hyper), total, -torch.inf)

    def allowed(self, hyper: Hyper) -> Tensor:
        """Which points meet the model's constraints."""
        allowed = next(iter(hyper.values())).new_ones(batch_size(hyper), dtype=torch.bool)
        return allowed & self._allowed(hyper) if self._allowed else allowed

    @cached_property
    def allowed_fraction(self) -> float:
        """The share of the cube that the constraints leave."""
        points = self._sobol(2**15 if self.dimension < 200 else 2**10, 0)
        fraction = self.allowed(self.transform(points)).double().mean().item()
        if fraction < 1e-3:
            raise InputError("The priors leave almost nothing that the model's constraints allow.")
        return fraction

    def sample_cube(self, count: int, seed: int = 0) -> Tensor:
        """Quasi-random allowed points of the cube."""
        unit = self._sobol(int(1.2 * (count + 64) / self.allowed_fraction), seed)
        return unit[self.allowed(self.transform(unit))][:count]

    def sample(self, count: int, seed: int = 0) -> dict[str, Tensor]:
        """`count` quasi-random draws of every parameter."""
        return self.transform(self.sample_cube(count, seed))

    def to_spec(self) -> dict[str, Any]:
        """The priors as a configuration writes them."""
        return {name: prior.to_spec() for name, prior in self.priors.items()}

    def _sobol(self, count: int, seed: int) -> Tensor:
        engine = torch.quasirandom.SobolEngine(self.dimension + 1, scramble=True, seed=seed)
        return engine.draw(count, dtype=torch.float64)[:, :-1]


def _dependency_order(priors: Mapping[str, Prior]) -> list[str]:
    needs = {name: prior.needs for name, prior in priors.items()}
    for name, ends in needs.items():
        for end in set(ends) - set(priors):
            raise InputError(
                f"The prior of {name} is bounded by '{end}', which is neither a number nor a "
                f"parameter. {suggestion(end, priors)}"
            )
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise InputError(
            f"The priors of {', '.join(error.args[1][1:])} bound each other."
        ) from None
