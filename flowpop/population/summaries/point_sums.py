"""A population's density summed over weighted points, for many posterior draws.

A result's curves, maps, percentiles and rates in regions are all such sums, over different points.
The points are chosen on the CPU, and the model is evaluated on the device that holds the draws.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.population.component import Factor, axes_of, product
from flowpop.population.coordinates import MASSES, coordinate
from flowpop.population.domain import Domain
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, batch_size, select

# The work is cut into pieces of so many draws, and of so many points times draws. On a CPU they fit
# the processor's cache. Another device needs large pieces to keep it busy.
_CPU_PIECE, _DEVICE_PIECE = (160, 2**18), (1024, 2**24)
# The cells along each axis, for a factor of one coordinate and of two. With 1,024 cells from 2 to
# 100 M☉, no mass is further than 0.2% from the middle of its cell.
_CELLS = {1: 1024, 2: 160}


class Points(NamedTuple):
    """Sources and their weights. Each array is (points,), or broadcasts to (positions, points).

    Attributes:
        sources: Their coordinates, by name. For a curve, each position has a row.
        weights: What the density is multiplied by, so that the sum along a row is an integral.
    """

    sources: Mapping[str, Array]
    weights: Array


@torch.no_grad()
def point_sums(
    factors_of: Callable[[Hyper, Domain], Sequence[Factor]],
    model: PopulationModel,
    points: Points,
    hyper: Hyper,
    bins: Sequence[np.ndarray] = (),
    count: int = 1,
    *,
    coarse: bool = False,
) -> Array:
    """The weighted sums of a density over `points`, at each draw of `hyper`, in single precision.

    Args:
        factors_of: A function that gives the density's factors for some of the draws.
        model: The population that they come from.
        points: The points to sum over.
        hyper: The posterior draws.
        bins: Some ways to bin the points. Each gives every point's bin, (points,).
        count: The number of bins in each way.
        coarse: Whether points that are close together may share one value of a factor. That is
            quicker, and accurate enough for a distribution.

    Returns:
        The sums as (positions, draws), or with `bins` as (len(bins), positions, count, draws).
    """
    domain = Domain(model.support, torch.float32, next(iter(hyper.values())).device)
    shape = np.broadcast_shapes((1, 1), *map(np.shape, (points.weights, *points.sources.values())))
    draws, piece = _CPU_PIECE if domain.device.type == "cpu" else _DEVICE_PIECE
    draws = max(draws, piece // (math.prod(shape) or 1))
    indices = [torch.from_numpy(one).to(domain.device) for one in bins]
    weights = domain.tensor(np.atleast_2d(points.weights))[..., None].expand(-1, shape[1], 1)
    columns, parts = _Columns(points.sources, domain), []
    for start in range(0, batch_size(hyper), draws):
        batch = {n: domain.tensor(x) for n, x in select(hyper, slice(start, start + draws)).items()}
        size = (len(bins) or 1, shape[0], count, batch_size(batch))
        parts.append(sums := torch.zeros(size, dtype=torch.float64, device=domain.device))
        if not shape[1]:
            continue
        factors = factors_of(batch, domain)
        # Shared values would blur the edges of a binned model's bins.
        factors = columns.tabulated(factors) if coarse and not model.has_arrays else factors
        # A factor that is the same all along a row can wait until the row is summed.
        inner = [one for one in factors if any(columns[a].shape[1] > 1 for a in one.axes)]
        outer = [one for one in factors if one not in inner]
        moving = {axis: columns[axis] for axis in axes_of(inner)}
        # With several batches of draws, it pays to evaluate a basis's functions only once.
        moving |= columns.bases(inner) if batch_size(hyper) > draws else {}
        step = max(piece // (max(map(len, (weights, *moving.values()))) * size[-1]), 1)
        for first in range(0, shape[1], step):
            rows = slice(first, first + step)
            some = {axis: x[:, rows] if x.shape[1] > 1 else x for axis, x in moving.items()}
            terms = product(inner, some) * weights[:, rows]
            if not bins:
                sums += terms.sum(1, keepdim=True)
            for total, index in zip(sums, indices, strict=False):
                total.index_add_(1, index[rows], terms.double().expand(shape[0], -1, size[-1]))
        sums *= product(outer, columns)
    whole = torch.cat(parts, dim=-1).cpu().numpy()
    return whole if bins else whole[0, :, 0]


class _Columns(dict[str, Tensor]):
    """Coordinates on a device, each (positions or 1, points or 1, 1), made when first read."""

    def __init__(self, sources: Mapping[str, Array], domain: Domain) -> None:
        self._sources, self._domain = sources, domain
        self._values, self._cells = cache(self._find_values), cache(self._find_cells)

    def __missing__(self, axis: str) -> Tensor:
        self[axis] = self._domain.tensor(self._values(axis))[..., None]
        return self[axis]

    def bases(self, factors: Sequence[Factor]) -> dict[str, Tensor]:
        """The functions of each `Basis` among `factors`, as (positions or 1, points, size)."""
        for factor in factors:
            if factor.basis and factor.basis.key not in self:
                places = (self[axis][..., 0] for axis in factor.axes)
                self[factor.basis.key] = factor.basis.functions(*places)
        return {one.basis.key: self[one.basis.key] for one in factors if one.basis}

    def tabulated(self, factors: Sequence[Factor]) -> list[Factor]:
        """`factors`, with those of one or two coordinates replaced by tables of their values."""
        groups: dict[tuple[str, ...], list[Factor]] = {}
        replaced = []
        for factor in factors:
            axes = tuple(sorted({axis for axis in factor.axes if self._values(axis).size > 1}))
            # Much of the rate may lie just above a sharp edge in mass, which a table would blur.
            if len(axes) in _CELLS and (factor.smooth or {*axes} - {*MASSES}):
                groups.setdefault(axes, []).append(factor)
            else:
                replaced.append(factor)
        for axes, own in groups.items():
            name, means = self._cells(axes)
            table = product(own, {a: means[a] if a in means else self[a][0] for a in axes_of(own)})
            replaced.append(Factor((name,), partial(_read, table.expand(len(means[axes[0]]), -1))))
        return replaced

    def _find_values(self, axis: str) -> Array:
        values = np.atleast_2d(coordinate(self._sources, axis))
        return values[:, :1].copy() if (values == values[:, :1]).all() else values

    def _find_cells(self, axes: tuple[str, ...]) -> tuple[str, dict[str, Tensor]]:
        """Add a column that gives each point's cell. Return its name, and the cells' mean points.

        For a mass, the cells are equal in its logarithm. Empty ones are left out, and a point that
        is alone in its cell is evaluated exactly.
        """
        columns, size = np.broadcast_arrays(*map(self._values, axes)), _CELLS[len(axes)]
        cells = np.zeros(columns[0].shape, dtype=int)
        for axis, values in zip(axes, columns, strict=True):
            scale = np.log(values) if axis in MASSES else values
            places = (scale - scale.min()) / (np.ptp(scale) or 1) * (size - 1)
            cells = cells * size + places.round().astype(int)
        cells = (np.cumsum(np.bincount(cells.ravel()) > 0) - 1)[cells]
        name, counts = f"cells in {axes}", np.bincount(cells.ravel())
        self[name] = torch.from_numpy(cells[..., None]).to(self._domain.device)
        means = (np.bincount(cells.ravel(), values.ravel()) / counts for values in columns)
        return name, {a: self._domain.tensor(x[:, None]) for a, x in zip(axes, means, strict=True)}


def _read(table: Tensor, cells: Tensor) -> Tensor:
    return table.index_select(0, cells.flatten()).unflatten(0, cells.shape[:2])
