"""A model's factors read from tables, which is quick and accurate enough for pictures."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.population.component import Factor, product
from flowpop.population.coordinates import MASSES

# The cells along each axis, for a table of one coordinate and for a table of two. With 1,024 cells
# from 2 to 100 M☉, no mass is further than 0.2% from the middle of its cell.
_CELLS = {1: 1024, 2: 128}
# Much of the rate may lie just above a sharp edge in mass, so such factors get far smaller cells.
_SHARP_CELLS = {1: 2**14}


class Cells(NamedTuple):
    """Equal cells along one coordinate. For a mass they are equal in its logarithm.

    Attributes:
        in_logs: Whether they are equal in the logarithm.
        low: Where the first cell starts, on that scale.
        width: The width of a cell, on that scale.
        size: The number of cells.
    """

    in_logs: bool
    low: float
    width: float
    size: int

    @classmethod
    def spanning(cls, axis: str, values: Tensor, size: int) -> "Cells":
        """`size` cells from the lowest to the highest of these `values` of a coordinate."""
        in_logs = axis in MASSES
        low, high = (end.item() for end in (values.log() if in_logs else values).aminmax())
        return cls(in_logs, low, (high - low) / size, size)

    def middles(self) -> Tensor:
        """The middle of each cell, as float32 (size,)."""
        middles = self.low + self.width * (torch.arange(self.size, dtype=torch.float32) + 0.5)
        return middles.exp() if self.in_logs else middles

    def locate(self, values: Tensor) -> Tensor:
        """The index of the cell that each of `values` is in."""
        places = ((values.log() if self.in_logs else values) - self.low) / (self.width or 1)
        return places.long().clamp(0, self.size - 1)


def from_tables(factors: Sequence[Factor], columns: Mapping[str, Tensor]) -> list[Factor]:
    """`factors`, with those of one or two coordinates replaced by their values in small cells.

    Args:
        factors: The factors of a density in single precision, for a batch of posterior draws.
        columns: The coordinates that may have tables, each with the values, (..., 1), at which
            the factors will be evaluated.
    """
    groups: dict[tuple[tuple[str, ...], bool], list[Factor]] = {}
    replaced = []
    for factor in factors:
        is_sharp = {*factor.axes} <= {*MASSES} and not factor.smooth
        groups.setdefault((tuple(sorted(set(factor.axes))), is_sharp), []).append(factor)
    for (axes, is_sharp), own in groups.items():
        size = (_SHARP_CELLS if is_sharp else _CELLS).get(len(axes))
        if not (size and {*axes} <= {*columns} and columns[axes[0]].numel() > size ** len(axes)):
            replaced += own
            continue
        cells = [Cells.spanning(axis, columns[axis], size) for axis in axes]
        nodes = {
            axis: one.middles().view(-1, *[1] * (len(axes) - position))
            for position, (axis, one) in enumerate(zip(axes, cells, strict=True))
        }
        table = product(own, nodes)
        table = table.expand(*[size] * len(axes), math.prod(table.shape[-1:])).flatten(0, -2)
        replaced.append(Factor(axes, partial(_read, table, cells)))
    return replaced


def _read(table: Tensor, cells: Sequence[Cells], *columns: Tensor) -> Tensor:
    """The rows of `table`, (cells, batch), for the cells in which the points lie."""
    rows = torch.zeros((), dtype=torch.long)
    for own, column in zip(cells, columns, strict=True):
        rows = rows * own.size + own.locate(column[..., 0])
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)
