"""Priors on hyper-parameters, which are the parameters of a population model.

Samplers work in the unit cube, where every coordinate is uniform from 0 to 1. Each prior therefore
has a quantile function, which turns such a coordinate into a value of the hyper-parameter.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowpop.data.prior_files import NORMAL_CUT, FromFile
from flowpop.errors import InputError, suggestion
from flowpop.population.assembly.simplex import Simplex

Hyper = Mapping[str, Tensor]
"""A batch of hyper-parameters, by name.

Each is a tensor of shape (batch,), or (batch, size) if the hyper-parameter is an array.
"""

Box = Mapping[str, tuple[float, float]]
"""The lowest and the highest value of each hyper-parameter, by name."""


Values = Mapping[str, Any]
"""Hyper-parameters by name, in any form that a user may give: numbers, arrays or tensors."""


# A prior that is cut by less than this share counts as whole.
_LEAST_CUT = 2e-3


class Mapped(Mapping[str, Tensor]):
    """Hyper-parameters that pass through `change(name, values)` when they are read."""

    def __init__(self, hyper: Hyper, change: Callable[[str, Tensor], Tensor]) -> None:
        self.hyper, self.change = hyper, change

    def __getitem__(self, name: str) -> Tensor:
        return self.change(name, self.hyper[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.hyper)

    def __len__(self) -> int:
        return len(self.hyper)


class BadPrior(InputError):
    """The prior of the hyper-parameter `name` cannot be used."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def as_hyper(values: Values, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """Convert hyper-parameters to a batch of float64 tensors on `device`, keeping gradients.

    Args:
        values: For each name, a number or an array of shape (batch,) or (batch, size). Numbers are
            repeated to fill the batch.
        device: Where the tensors should be.

    Returns:
        A tensor of shape (batch,) or (batch, size) for each name.
    """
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
    """The part of the batch `hyper` that `rows` picks, by a slice, indices or a mask."""
    return {name: values[rows] for name, values in hyper.items()}


class Prior(ABC):
    """The prior of one hyper-parameter.

    Attributes:
        low: The lowest value, or the name of another hyper-parameter that sets it.
        high: The same for the highest value.
    """

    low: float | str
    high: float | str

    @abstractmethod
    def quantile(self, unit: Tensor, earlier: Hyper) -> Tensor:
        """The inverse of the cumulative distribution function.

        Args:
            unit: Probabilities from 0 to 1, of shape (batch,).
            earlier: The values of the hyper-parameters in `needs`.

        Returns:
            Values of this hyper-parameter, of shape (batch,).
        """

    @abstractmethod
    def log_density(self, values: Tensor, others: Hyper) -> Tensor:
        """The natural logarithm of the density, which is −inf outside the bounds.

        Args:
            values: Values of this hyper-parameter, of shape (batch,).
            others: The values of the hyper-parameters in `needs`.

        Returns:
            A tensor of shape (batch,).
        """

    @abstractmethod
    def to_spec(self) -> Any:
        """The prior as an entry of [priors]: the inverse of `parse_prior`."""

    def renamed(self, prefix: str, names: Collection[str]) -> "Prior":
        """The same prior, after the hyper-parameters in `names` have been given a `prefix`.

        A sub-population needs this when a bound of the prior names another of its hyper-parameters.
        """
        return self

    @property
    def needs(self) -> list[str]:
        """The names of the hyper-parameters that this prior depends on."""
        return [end for end in (self.low, self.high) if isinstance(end, str)]


class ArrayPrior(Prior):
    """The prior of a hyper-parameter that is an array, such as the heights of a model's bins.

    `quantile` takes (batch, dimension) and returns (batch, size). `log_density` takes (batch, size)
    and returns (batch,).

    Attributes:
        size: The number of elements in the array.
        dimension: The number of unit-cube coordinates from which they are computed.
    """

    low, high = -math.inf, math.inf
    size: int
    dimension: int


def _between(values: Tensor, low: Tensor | float, high: Tensor | float, log: Tensor) -> Tensor:
    return torch.where((values >= low) & (values <= high), log, -torch.inf)


@dataclass(frozen=True)
class Fixed(Prior):
    """The prior of a hyper-parameter that is not sampled, but held at `value`."""

    value: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "low", self.value)
        object.__setattr__(self, "high", self.value)

    def quantile(self, unit: Tensor, earlier: Hyper) -> Tensor:
        """`value`, repeated to the shape of `unit`."""
        return torch.full_like(unit, self.value)

    def log_density(self, values: Tensor, others: Hyper) -> Tensor:
        """Zeros, since a fixed hyper-parameter adds nothing to the log prior."""
        return torch.zeros_like(values)

    def to_spec(self) -> float:
        """`value`: a plain number fixes a hyper-parameter in [priors]."""
        return self.value


@dataclass(frozen=True)
class Uniform(Prior):
    """A uniform prior from `low` to `high`. Either may be the name of another hyper-parameter."""

    low: float | str
    high: float | str

    def bounds(self, others: Hyper) -> list[Tensor | float]:
        """`low` and `high`, with a name replaced by its values in `others`, of shape (batch,)."""
        return [others[end] if isinstance(end, str) else end for end in (self.low, self.high)]

    def quantile(self, unit: Tensor, earlier: Hyper) -> Tensor:
        """The values that lie a fraction `unit` of the way from `low` to `high`, as (batch,)."""
        low, high = self.bounds(earlier)
        return low + (high - low) * unit

    def log_density(self, values: Tensor, others: Hyper) -> Tensor:
        """−ln(high − low) for `values` between the bounds, and otherwise −inf, as (batch,)."""
        low, high = self.bounds(others)
        return _between(values, low, high, -(torch.zeros_like(values) + (high - low)).log())

    def renamed(self, prefix: str, names: Collection[str]) -> Prior:
        """The same prior, with `prefix` added to any bound that is one of `names`."""
        return Uniform(
            *(f"{prefix}{end}" if end in names else end for end in (self.low, self.high))
        )

    def to_spec(self) -> dict[str, list[float | str]]:
        """The entry `{"uniform": [low, high]}`."""
        return {"uniform": [self.low, self.high]}


@dataclass(frozen=True)
class LogUniform(Prior):
    """A prior that is uniform in the logarithm, from `low` to `high`, which must be positive."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if self.low <= 0:
            raise InputError(f"A log-uniform prior needs positive bounds, not {self.low:g}.")

    def quantile(self, unit: Tensor, earlier: Hyper) -> Tensor:
        """The values a fraction `unit` of the way from `low` to `high` in log, as (batch,)."""
        return self.low * torch.exp(unit * math.log(self.high / self.low))

    def log_density(self, values: Tensor, others: Hyper) -> Tensor:
        """The log of a density ∝ 1/`values` between the bounds, and otherwise −inf, as (batch,)."""
        log = -(values * math.log(self.high / self.low)).log()
        return _between(values, self.low, self.high, log)

    def to_spec(self) -> dict[str, list[float]]:
        """The entry `{"log_uniform": [low, high]}`."""
        return {"log_uniform": [self.low, self.high]}


@dataclass(frozen=True)
class Normal(Prior):
    """A normal prior with this `mean` and standard `deviation`, from `minimum` to `maximum`.

    Tables and emulators need finite bounds. So it also ends where its density has fallen by as much
    as it does at five standard deviations.
    """

    mean: float
    deviation: float
    minimum: float = -math.inf
    maximum: float = math.inf

    def __post_init__(self) -> None:
        if not (self.deviation > 0 and self.minimum < self.maximum):
            raise InputError("A normal prior is empty without a positive deviation and range.")
        outside = max(self.minimum - self.mean, self.mean - self.maximum, 0) / self.deviation
        if outside > 30:
            raise InputError("A normal prior's range must be within 30 deviations of its mean.")
        reach = math.hypot(outside, NORMAL_CUT) * self.deviation
        object.__setattr__(self, "low", max(self.minimum, self.mean - reach))
        object.__setattr__(self, "high", min(self.maximum, self.mean + reach))

    def _tails(self) -> tuple[float, float, float]:
        """The deviation, and the uncut normal's cumulative probabilities at both bounds.

        A range above the mean is reflected, by a negative deviation, to keep their precision.
        """
        scale = -self.deviation if self.minimum > self.mean else self.deviation
        scores = ((float(end) - self.mean) / scale for end in (self.low, self.high))
        start, stop = (math.erfc(-score / math.sqrt(2)) / 2 for score in scores)
        return scale, start, stop

    def quantile(self, unit: Tensor, earlier: Hyper) -> Tensor:
        """The values below which a fraction `unit` of the prior lies, as (batch,)."""
        scale, start, stop = self._tails()
        values = self.mean + scale * torch.special.ndtri(start + (stop - start) * unit)
        return values.clamp(float(self.low), float(self.high))

    def log_density(self, values: Tensor, others: Hyper) -> Tensor:
        """The log of the truncated normal density at `values`, as (batch,)."""
        scale, start, stop = self._tails()
        area = scale * math.sqrt(2 * math.pi) * (stop - start)
        log = -0.5 * ((values - self.mean) / scale).square() - math.log(area)
        return _between(values, float(self.low), float(self.high), log)

    def to_spec(self) -> dict[str, list[float]]:
        """The entry `{"normal": [mean, deviation]}`, or a "truncated_normal" with its bounds."""
        if self == Normal(self.mean, self.deviation):
            return {"normal": [self.mean, self.deviation]}
        return {"truncated_normal": [self.mean, self.deviation, float(self.low), float(self.high)]}


_KINDS: dict[str, Callable[..., Prior]] = {
    "uniform": Uniform,
    "log_uniform": LogUniform,
    "normal": Normal,
    "truncated_normal": Normal,
}


def is_number(value: object) -> bool:
    """Whether `value` is a finite int or float. True and False do not count."""
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def parse_prior(name: str, spec: Any) -> Prior:
    """Read one entry of [priors].

    Args:
        name: The hyper-parameter's name, for error messages.
        spec: A number, which fixes it; `{kind: [a, b]}`, where the kind is "uniform", "log_uniform"
            or "normal"; `{"truncated_normal": [mean, deviation, low, high]}`; or a `Prior`, which
            is returned as it is.

    Examples:
        >>> parse_prior("beta", {"uniform": [-2, 7]})
        Uniform(low=-2.0, high=7.0)
    """
    if isinstance(spec, Prior):
        return spec
    if isinstance(spec, FromFile) and spec.fault:
        raise BadPrior(f"{spec.fault}.", name)
    if is_number(spec):
        return Fixed(float(spec))
    example = "{ uniform = [0, 1] }"
    if isinstance(spec, Mapping) and len(spec) == 1:
        ((kind, values),) = spec.items()
        if kind not in _KINDS:
            hint = suggestion(kind, _KINDS)
            raise BadPrior(f"The prior of {name} is of no known kind. {hint}", name)
        if _are_arguments(kind, values):
            try:
                return _KINDS[kind](*(v if isinstance(v, str) else float(v) for v in values))
            except InputError as error:
                raise BadPrior(f"The prior of {name} cannot be used. {error}", name) from None
        if "normal" in kind:
            example = "{ normal = [mean, σ] } or { truncated_normal = [mean, σ, low, high] }"
    raise BadPrior(f"The prior of {name} must be a number or like {example}, not {spec!r}.", name)


def _are_arguments(kind: str, values: Any) -> bool:
    count = 4 if kind == "truncated_normal" else 2
    if not isinstance(values, list | tuple) or len(values) != count:
        return False
    leading = (is_number(v) or (kind == "uniform" and isinstance(v, str)) for v in values[:2])
    return all(leading) and all(is_number(v) or v in (-math.inf, math.inf) for v in values[2:])


class JointPrior:
    """The prior of all of a model's hyper-parameters.

    It is the product of the separate priors, restricted to the points that meet the model's
    constraints and normalised again. `PopulationModel.prior` builds one.

    Args:
        priors: The prior of each hyper-parameter.
        allowed: A function that says which points of a batch meet the constraints.
        shares: Groups of fractions whose sum `allowed` keeps at or below 1. `transform` aims those
            with uniform priors at such sums, so that few proposals of a sampler are wasted.

    Attributes:
        priors: The prior of each hyper-parameter, with the arrays last.
        sampled: The names of the scalar hyper-parameters that are not fixed, in the order of the
            unit cube's first coordinates.
        fixed: The values of the fixed hyper-parameters.
        arrays: The priors of the hyper-parameters that are arrays.
        dimension: The number of coordinates of the unit cube.
        box: The lowest and the highest value of each hyper-parameter.

    Examples:
        >>> prior = JointPrior({"high": Uniform(1, 2), "low": Uniform(0, "high")})
        >>> draws = prior.sample(100)
        >>> bool((draws["low"] <= draws["high"]).all())
        True
    """

    def __init__(
        self,
        priors: Mapping[str, Prior],
        allowed: Callable[[Hyper], Tensor] | None = None,
        shares: Sequence[Sequence[str]] = (),
    ) -> None:
        self.arrays = {name: p for name, p in priors.items() if isinstance(p, ArrayPrior)}
        self.priors = {n: p for n, p in priors.items() if n not in self.arrays} | self.arrays
        self.sampled = [n for n, p in priors.items() if not isinstance(p, Fixed | ArrayPrior)]
        self._widths = [len(self.sampled), *(prior.dimension for prior in self.arrays.values())]
        self.dimension = sum(self._widths)
        self.fixed = {name: p.value for name, p in priors.items() if isinstance(p, Fixed)}
        self._allowed = allowed
        self._bounded_by_others = [p for p in priors.values() if isinstance(p, Uniform) and p.needs]
        self._order = _dependency_order(priors)
        self.box: dict[str, tuple[float, float]] = {}
        for name in self._order:
            low, high = priors[name].low, priors[name].high
            self.box[name] = (
                self.box[low][0] if isinstance(low, str) else low,
                self.box[high][1] if isinstance(high, str) else high,
            )
            if name in self.sampled and not self.box[name][0] < self.box[name][1]:
                raise BadPrior(f"The prior of {name} is empty: it runs from {low} to {high}.", name)
        self._simplexes = [one for one in map(self._simplex, shares) if one.widths]
        # These are equally likely to be any division of the whole, which is no cut.
        self._flat = {n for g in shares if all(priors[m] == Uniform(0, 1) for m in g) for n in g}

    def _simplex(self, group: Sequence[str]) -> Simplex:
        even = (n for n in group if isinstance(p := self.priors[n], Uniform) and not p.needs)
        widths = {name: self.box[name][1] - self.box[name][0] for name in even}
        return Simplex.tightest(widths, 1 - sum(self.box[name][0] for name in group))

    def transform(self, unit: Tensor) -> dict[str, Tensor]:
        """Map points of the unit cube, (batch, dimension), to values of every hyper-parameter.

        Fixed hyper-parameters are included. The points need not meet the constraints: see
        `allowed`.
        """
        return self._values(self._places(unit), unit.new_zeros(len(unit)))

    def _places(self, unit: Tensor) -> dict[str, Tensor]:
        """Where each hyper-parameter lies in its own prior, as the argument of its quantile."""
        numbers, *blocks = unit.split(self._widths, dim=1) if self.arrays else [unit]
        columns = dict(
            zip([*self.sampled, *self.arrays], [*numbers.unbind(1), *blocks], strict=True)
        )
        for simplex in self._simplexes:
            columns |= simplex.spread(columns)
        return columns

    def _values(self, places: Hyper, blank: Tensor) -> dict[str, Tensor]:
        hyper: dict[str, Tensor] = {}
        for name in self._order:
            hyper[name] = self.priors[name].quantile(places.get(name, blank), hyper)
        return {name: hyper[name] for name in self.priors}

    def shaped(self, values: Values) -> Values:
        """Check the shapes of `values`, and turn an array of shape (size,) into (1, size)."""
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
        """The natural log of the normalised prior density at `hyper`, as (batch,)."""
        logs = [
            self.priors[name].log_density(hyper[name], hyper)
            for name in (*self.sampled, *self.arrays)
        ]
        simplexes = sum(simplex.log_gain for simplex in self._simplexes)
        total = torch.stack(logs).sum(0) + simplexes - math.log(self.allowed_fraction)
        return torch.where(self.allowed(hyper), total, -torch.inf)

    def allowed(self, hyper: Hyper) -> Tensor:
        """Which points of `hyper` meet the model's constraints, as (batch,) booleans.

        A point is also ruled out if it leaves a prior with its lower bound above its upper one,
        which can happen where a bound is another hyper-parameter.
        """
        allowed = next(iter(hyper.values())).new_ones(batch_size(hyper), dtype=torch.bool)
        for prior in self._bounded_by_others:
            low, high = prior.bounds(hyper)
            allowed = allowed & (low <= high)
        for simplex in self._simplexes:
            for name in (name for name, width in simplex.widths.items() if width < simplex.room):
                allowed = allowed & (hyper[name] <= self.box[name][1])
        return allowed & self._allowed(hyper) if self._allowed else allowed

    @cached_property
    def allowed_fraction(self) -> float:
        """The fraction of the unit cube that meets the constraints, from quasi-random points."""
        points = self._sobol(2**15 if self.dimension < 200 else 2**10, 0)
        fraction = self.allowed(self.transform(points)).double().mean().item()
        if fraction < 1e-3:
            raise InputError("The priors leave almost nothing that the model's constraints allow.")
        return fraction

    def removed_shares(self) -> dict[str, float]:
        """The share that the constraints remove from each prior that they cut.

        It is how often a draw is ruled out when that one hyper-parameter is drawn again, from its
        stated prior.
        """
        if self.allowed_fraction == 1 and not self._simplexes:
            return {}
        unit = self.sample_cube(2**10)
        places, blank = self._places(unit), unit.new_zeros(len(unit))
        again = (
            torch.randperm(len(unit), generator=torch.Generator().manual_seed(0)) + 0.5
        ).double()
        removed = {}
        for name in (name for name in self.sampled if name not in self._flat):
            hyper = self._values(places | {name: again / len(unit)}, blank)
            removed[name] = 1 - self.allowed(hyper).double().mean().item()
        return {name: share for name, share in removed.items() if share > _LEAST_CUT}

    def sample_cube(self, count: int, seed: int = 0) -> Tensor:
        """Quasi-random points of the unit cube that meet the constraints, as (count, dimension)."""
        # Draw more than are needed on average, so that enough are left after the constraints.
        unit = self._sobol(int(1.2 * (count + 64) / self.allowed_fraction), seed)
        return unit[self.allowed(self.transform(unit))][:count]

    def sample(self, count: int, seed: int = 0) -> dict[str, Tensor]:
        """`count` quasi-random draws from the prior, as a batch. `seed` makes them repeatable."""
        return self.transform(self.sample_cube(count, seed))

    def to_spec(self) -> dict[str, Any]:
        """The priors as a [priors] table."""
        return {name: prior.to_spec() for name, prior in self.priors.items()}

    def _sobol(self, count: int, seed: int) -> Tensor:
        # The spare coordinate lets this work when every hyper-parameter is fixed.
        engine = torch.quasirandom.SobolEngine(self.dimension + 1, scramble=True, seed=seed)
        return engine.draw(count, dtype=torch.float64)[:, :-1]


def _dependency_order(priors: Mapping[str, Prior]) -> list[str]:
    """The names of `priors`, ordered so that each comes after those that it depends on."""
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
