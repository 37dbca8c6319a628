"""Finding the sums and products in a user's function, so that each part has few coordinates.

A function of four spins costs a great deal to integrate, and no table can hold it. But most are
written as a mixture of products, such as `f · g(a_1) g(a_2) + (1 − f) · h(a_1) h(a_2)`. Its pieces
then have one coordinate each. The exact likelihood still calls the function itself.
"""

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from operator import add, mul, neg, truediv
from typing import Any

import torch
from torch import Tensor

from flowpop.population.coordinates import AXES, MASSES, Support
from flowpop.tracing.formula import Node, formula_of

# Every sample is read once for each term, so more than this many are no gain.
_MOST_TERMS = 8


@dataclass(frozen=True)
class Piece:
    """One factor in one term of a function.

    Attributes:
        axes: The coordinates that it depends on.
        parameters: The hyper-parameters that it depends on.
        smooth: Whether it is known to have no step along the masses.
        function: Takes those by name, in double precision.
    """

    axes: tuple[str, ...]
    parameters: tuple[str, ...]
    smooth: bool
    function: Callable[[Mapping[str, Tensor]], Any]

    @classmethod
    def whole(
        cls, function: Callable[..., Tensor], axes: tuple[str, ...], parameters: tuple[str, ...]
    ) -> "Piece":
        """All of a `function` that takes these arguments by name."""
        return cls(axes, parameters, False, lambda values: function(**values))

    def at(self, values: Mapping[str, Tensor], device: torch.device) -> Tensor:
        """Its value in double precision. It reads only its own inputs from `values`."""
        own = {name: values[name].double() for name in (*self.axes, *self.parameters)}
        return torch.as_tensor(self.function(own), dtype=torch.float64, device=device)


Terms = list[list[Piece]]
"""A function as a sum of products."""


def separated(
    function: Callable[..., Tensor],
    axes: tuple[str, ...],
    point: Mapping[str, Tensor],
    device: torch.device,
) -> Terms:
    """`function` as a sum of products. If nothing simpler is found, it is its own only piece.

    Args:
        function: Takes the coordinates `axes` and its parameters, by name.
        axes: Those coordinates.
        point: One valid value of each parameter.
        device: Where the function is used.
    """
    whole = Piece.whole(function, axes, tuple(point))

    def trial(*shape: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(0)
        unit = torch.rand(len(axes), *shape[:-1], 1, generator=generator, dtype=torch.float64)
        places = {a: Support().from_unit(a, x) for a, x in zip(axes, unit, strict=True)}
        values = places | {name: value.detach().expand(shape[-1]) for name, value in point.items()}
        return {name: x.to(device, torch.float64) for name, x in values.items()}

    # Whatever the function does that cannot be followed, it still works as a whole.
    with suppress(Exception), torch.no_grad():
        terms = [
            [_piece(node) for node in term] for term in _terms(formula_of(function, trial(5, 3)))
        ]
        other = trial(4, 16, 2)
        products = (reduce(mul, (one.at(other, device) for one in term)) for term in terms)
        if reduce(add, products).allclose(whole.at(other, device), 1e-9, 1e-250):
            return terms
    return [[whole]]


def _piece(node: Node) -> Piece:
    parameters = tuple(sorted(node.inputs.difference(AXES)))
    return Piece(_axes(node), parameters, node.jumps.isdisjoint(MASSES), node.value)


def _axes(node: Any) -> tuple[str, ...]:
    return tuple(axis for axis in AXES if isinstance(node, Node) and axis in node.inputs)


def _terms(node: Any) -> list[list[Node]]:
    """A node or a constant as a sum of products. A sum is split only if that makes it simpler."""
    if not isinstance(node, Node):
        return [[Node.of(mul, node, 1)]]
    count = len(_axes(node))
    terms = _split(node) if count > 1 and not node.keywords else []
    is_simpler = all(len(_axes(piece)) < count for term in terms for piece in term)
    return terms if len(terms) == 1 or (is_simpler and 0 < len(terms) <= _MOST_TERMS) else [[node]]


def _split(node: Node) -> list[list[Node]]:
    match node.name, node.arguments:
        case "add", (first, second):
            return [term for one in (first, second) if not _is_zero(one) for term in _terms(one)]
        case "mul", (first, second):
            return [a + b for a, b in itertools.product(_terms(first), _terms(second))]
        case ("div", (above, below)) | ("__rdiv__", (below, above)):
            factors, *others = _terms(below)
            inverses = [Node.of(truediv, 1, one) for one in ([below] if others else factors)]
            return [term + inverses for term in _terms(above)]
        case "exp", (exponent,):
            by_axes: dict[tuple[str, ...], list[Any]] = {}
            for addend in _addends(exponent):
                by_axes.setdefault(_axes(addend), []).append(addend)
            sums = (reduce(partial(Node.of, add), own) for own in by_axes.values())
            return [[Node.of(_exp, total) for total in sums]]
        case "where", arguments if len(arguments) == 3:
            is_method = node.operation is not torch.where
            chosen, first, second = (arguments[n] for n in ((1, 0, 2) if is_method else (0, 1, 2)))
            return [*_masked(chosen, first), *_masked(Node.of(torch.logical_not, chosen), second)]
    return []


def _exp(exponent: Any) -> Tensor:
    return torch.as_tensor(exponent, dtype=torch.float64).exp()


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0


def _masked(mask: Any, branch: Any) -> list[list[Node]]:
    """The terms of a `branch` that counts only where `mask` is true, and may be NaN elsewhere."""

    def safe(piece: Node) -> Node:
        is_affected = {*_axes(mask)} <= {*_axes(piece)} and piece.inputs
        return Node.of(torch.where, mask, piece, 1.0) if is_affected else piece

    terms = [] if _is_zero(branch) else _terms(branch)
    return [[Node.of(mul, mask, 1), *map(safe, term)] for term in terms]


def _addends(node: Any) -> list[Any]:
    """A node as a sum, with any common factor multiplied in."""
    if len(_axes(node)) < 2 or node.keywords:
        return [node]
    match node.name, node.arguments:
        case "add", (first, second):
            return [*_addends(first), *_addends(second)]
        case ("sub", (first, second)) | ("__rsub__", (second, first)):
            return [*_addends(first), *(Node.of(neg, one) for one in _addends(second))]
        case "neg", (only,):
            return [Node.of(neg, one) for one in _addends(only)]
        case "div", (above, below):
            return [Node.of(truediv, one, below) for one in _addends(above)]
        case "mul", factors:
            scale, total = sorted(factors, key=lambda factor: len(_addends(factor)))
            return [Node.of(mul, one, scale) for one in _addends(total)]
    return [node]
