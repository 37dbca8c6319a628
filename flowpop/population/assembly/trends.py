"""Trends, which make a hyper-parameter depend on a source's redshift or masses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from flowpop.errors import InputError, suggestion
from flowpop.population.coordinates import EARLIER_AXES, Support
from flowpop.population.priors import Fixed, Hyper, Prior, Uniform, is_number

_MOST_NODES = 50
# A spline may overshoot anywhere, so a model's constraints are checked at this many places.
_CHECKED_PLACES = 33


@dataclass(frozen=True)
class Trend:
    r"""A rule by which a hyper-parameter $\theta$ changes with a coordinate $x$ of the source.

    $$
    \theta(x) = \theta_0 + s \, (x - x_0) \qquad \text{or} \qquad
    \theta(x) = \theta_0 \exp[s \, (x - x_0)]
    $$

    $\theta_0$ keeps the hyper-parameter's own name. The subclasses have other shapes than a line.

    Attributes:
        axis: The name of the coordinate $x$, such as "redshift".
        slope: The name of the hyper-parameter that holds the slope $s$.
        pivot: $x_0$, in the units of $x$.
        log: Whether to use the exponential form, which keeps $\theta$ positive.
        hold: Whether a share or an edge stays at its limit once it gets there. Otherwise the prior
            is cut to where it never does.
        limits: The lowest and the highest value, for a hyper-parameter that is held.
        levels: The names of further values of $\theta$ itself. A line has none.
    """

    axis: str
    slope: str = ""
    pivot: float = 0.0
    log: bool = False
    hold: bool = True
    limits: tuple[float, float] | None = None
    levels: tuple[str, ...] = ()

    keys: ClassVar[tuple[str, ...]] = ("pivot", "log", "hold")

    @staticmethod
    def parse(name: str, spec: Any) -> "Trend":
        """Read the trend of the hyper-parameter `name` from `spec`, its entry in [model.trends].

        Raises:
            InputError: If `spec` is not a table of `with` and, optionally, its shape's other keys.
        """
        if not isinstance(spec, Mapping) or "with" not in spec:
            raise InputError(
                f'The trend of {name} must be like {{ with = "redshift", pivot = 0.5 }}, '
                f"not {spec!r}."
            )
        axis, shape = str(spec["with"]), str(spec.get("shape", "line")).lower()
        if shape not in _SHAPES:
            raise InputError(f"No trend has the shape '{shape}'. {suggestion(shape, _SHAPES)}")
        keys = ("with", "shape", *_SHAPES[shape].keys)
        for key in spec.keys() - keys:
            hint = suggestion(key, keys)
            raise InputError(f"The trend of {name}, a {shape}, has no key '{key}'. {hint}")
        if axis not in EARLIER_AXES["spin"]:
            choices = ", ".join(EARLIER_AXES["spin"])
            raise InputError(f"{name} cannot change with '{axis}', only with one of {choices}.")
        switches = (spec.get(key, True) for key in ("log", "hold"))
        if not (is_number(spec.get("pivot", 0)) and all(isinstance(x, bool) for x in switches)):
            raise InputError(
                f"In the trend of {name}, pivot is a number, and log and hold are true or false."
            )
        return _SHAPES[shape].from_table(name, axis, spec)

    @classmethod
    def from_table(cls, name: str, axis: str, spec: Mapping[str, Any]) -> "Trend":
        """The trend of `name` along `axis`, from a table whose common keys have been checked."""
        pivot = float(spec.get("pivot", 0))
        return cls(axis, f"{name}_slope", pivot, spec.get("log", False), spec.get("hold", True))

    def priors(self, own: Prior | None, support: Support) -> dict[str, Prior | None]:
        """The parameters that the trend adds, with default priors. `own` is that of θ."""
        return {self.slope: None}

    def within(self, limits: tuple[float, float] | None, support: Support) -> Self:
        """This trend, for a hyper-parameter with these `limits` and sources in `support`.

        Only one that is bounded on both sides is held. A width that stayed at zero would make the
        density a spike.
        """
        is_held = self.hold and limits and all(map(math.isfinite, limits))
        return replace(self, limits=limits if is_held else None)

    def at(self, value: Tensor, hyper: Hyper, coordinate: Tensor) -> Tensor:
        r"""$\theta(x)$ for $\theta_0$ = `value` and $x$ = `coordinate`.

        `hyper` holds the parameters that the trend adds. All of them broadcast against each other.
        """
        moved = self._moved(value, hyper, coordinate)
        return moved.clamp(*self.limits) if self.limits else moved

    def _moved(self, value: Tensor, hyper: Hyper, coordinate: Tensor) -> Tensor:
        change = hyper[self.slope] * (coordinate - self.pivot)
        return value * torch.exp(change) if self.log else value + change

    def extremes(self, support: Support) -> list[float]:
        """The places at which to look for the lowest and the highest θ."""
        return list(support.ends(self.axis))

    def to_spec(self) -> dict[str, Any]:
        """The trend as a result stores it. It has the key `hold` only if it is held."""
        spec = {"with": self.axis, "pivot": self.pivot, "log": self.log}
        return spec | ({"hold": True} if self.limits else {})


@dataclass(frozen=True, kw_only=True)
class Step(Trend):
    """A trend that has the parameter's own value below an edge, and `NAME_above` from there on.

    Attributes:
        edge: The name of the parameter that says where the step is.
        place: Its value, if the trend's table fixes it.
    """

    edge: str
    place: float | None = None

    keys = ("at", "hold")

    @classmethod
    def from_table(cls, name: str, axis: str, spec: Mapping[str, Any]) -> Trend:
        at = spec.get("at", f"{name}_step")
        if is_number(at):
            return cls(axis, levels=(f"{name}_above",), edge=f"{name}_step", place=float(at))
        if not (isinstance(at, str) and at.isidentifier()):
            raise InputError(f"In the trend of {name}, at is a number or a name, not {at!r}.")
        return cls(axis, levels=(f"{name}_above",), edge=at)

    def priors(self, own: Prior | None, support: Support) -> dict[str, Prior | None]:
        edge = Uniform(*support.ends(self.axis)) if self.place is None else Fixed(self.place)
        return {self.levels[0]: own, self.edge: edge}

    def _moved(self, value: Tensor, hyper: Hyper, coordinate: Tensor) -> Tensor:
        return torch.where(coordinate < hyper[self.edge], value, hyper[self.levels[0]])

    def to_spec(self) -> dict[str, Any]:
        at = self.edge if self.place is None else self.place
        return {"with": self.axis, "shape": "step", "at": at}


@dataclass(frozen=True, kw_only=True)
class SplineTrend(Trend):
    """A natural cubic spline in ln x, or in ln(1 + z), which is level beyond its end nodes.

    Its value at the first node keeps the parameter's name, and the others are `NAME_node2` and on.

    Attributes:
        nodes: Where the nodes are. If none are given, they are spread evenly over the support.
        chooses_log: Whether `log` is left open. It then becomes true for a positive parameter.
    """

    nodes: tuple[float, ...] = ()
    chooses_log: bool = False

    keys = ("nodes", "log", "hold")

    @classmethod
    def from_table(cls, name: str, axis: str, spec: Mapping[str, Any]) -> Trend:
        nodes = spec.get("nodes", 4)
        is_list = isinstance(nodes, list | tuple) and all(map(is_number, nodes))
        places = tuple(map(float, nodes)) if is_list else ()
        count = len(places) if is_list else nodes
        floor = -1.0 if axis == "redshift" else 0.0
        is_rising = all(low < high for low, high in pairwise((floor, *places)))
        if not (isinstance(count, int) and 2 <= count <= _MOST_NODES and is_rising):
            raise InputError(
                f"In the trend of {name}, nodes is a count from 2 to {_MOST_NODES}, or a rising "
                f"list of that many values of {axis}, not {nodes!r}."
            )
        return cls(
            axis,
            log=spec.get("log", False),
            hold=spec.get("hold", True),
            levels=tuple(f"{name}_node{number}" for number in range(2, count + 1)),
            nodes=places,
            chooses_log="log" not in spec,
        )

    def priors(self, own: Prior | None, support: Support) -> dict[str, Prior | None]:
        return dict.fromkeys(self.levels, own)

    def within(self, limits: tuple[float, float] | None, support: Support) -> Self:
        is_positive = limits is not None and limits[0] >= 0 and limits[1] == math.inf
        return replace(
            super().within(limits, support),
            log=is_positive if self.chooses_log else self.log,
            nodes=self.nodes or tuple(self._even(*support.ends(self.axis), len(self.levels) + 1)),
        )

    @property
    def _shift(self) -> float:
        return float(self.axis == "redshift")

    def _even(self, low: float, high: float, count: int) -> list[float]:
        return (np.geomspace(low + self._shift, high + self._shift, count) - self._shift).tolist()

    @cached_property
    def _pieces(self) -> CubicSpline:
        """For each node, the spline that is 1 there and 0 at the others."""
        knots = np.log(np.add(self.nodes, self._shift))
        return CubicSpline(knots, np.eye(len(knots)), bc_type="natural")

    def _moved(self, value: Tensor, hyper: Hyper, coordinate: Tensor) -> Tensor:
        knots, cubics = (torch.tensor(x).to(coordinate) for x in (self._pieces.x, self._pieces.c))
        place = (coordinate.clamp(self.nodes[0], self.nodes[-1]) + self._shift).log()
        piece = (place[..., None] >= knots[1:-1]).sum(-1).flatten()
        offset = place.reshape(-1, 1) - knots.index_select(0, piece)[:, None]
        weights, *lower = cubics.index_select(1, piece)
        for coefficient in lower:
            weights = weights * offset + coefficient
        levels = [value, *(hyper[name] for name in self.levels)]
        total = value.new_zeros(())
        for weight, level in zip(weights.T, levels, strict=True):
            height = level.clamp(min=1e-30).log() if self.log else level
            total = total + weight.reshape(place.shape) * height
        return total.exp() if self.log else total

    def extremes(self, support: Support) -> list[float]:
        return self._even(self.nodes[0], self.nodes[-1], _CHECKED_PLACES)

    def to_spec(self) -> dict[str, Any]:
        spec = {"with": self.axis, "shape": "spline", "nodes": list(self.nodes), "log": self.log}
        return spec | ({"hold": True} if self.limits else {})


_SHAPES: dict[str, type[Trend]] = {"line": Trend, "spline": SplineTrend, "step": Step}


def within_one(shares: Sequence[Tensor]) -> list[Tensor]:
    """`shares`, scaled down together wherever their sum passes 1."""
    total = sum(shares[1:], shares[0]).clamp(min=1)
    return [share / total for share in shares]
