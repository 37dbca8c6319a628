"""Sums for models A(m1) · B(m2) · C(z), at a cost that does not grow with the samples.

Each set is projected once onto interpolation nodes. An evaluation is then the model at the nodes
and one matrix product for each group of sets that occupy a similar window of the grid.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csc_array
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.integrals.base import Finish, Integrals, Integrand, cast, in_batches, working_elements
from flowpop.integrals.nodes import Guide, chebyshev_nodes, span, stencil, tabulate, unwarp, warp
from flowpop.integrals.windows import group_windows
from flowpop.population.domain import Domain
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper

_MASSES = ("mass_1_source", "mass_2_source")
_NODES = (176, 64)
_RESOLUTION = 0.015
_REDSHIFT_TOLERANCE = 4e-3
_MAX_REDSHIFT_NODES = 32
_SAMPLES_PER_PASS = 2**17


def factorises(model: PopulationModel, hyper: Hyper) -> bool:
    """Whether the grid can take this model."""
    factors = model.factors(hyper, Domain(model.support))
    return all(factor.axes in [(axis,) for axis in (*_MASSES, "redshift")] for factor in factors)


@dataclass(frozen=True)
class _Block:
    """A group's weights, (sets × m1 nodes, m2 nodes × z nodes), and the nodes that they are at."""

    weights: Tensor
    first: slice
    second: slice
    redshift: slice

    def contract(self, first: Tensor, second: Tensor, redshift: Tensor) -> Tensor:
        first = first[self.first]
        pairs = (second[self.second, None] * redshift[self.redshift]).flatten(0, 1)
        return ((self.weights @ pairs).view(-1, *first.shape) * first).sum(1)


class Grid:
    """`guide` is a batch of typical hyper-parameters; `refinement` multiplies the node counts.

    `batch` is the number of points that calls will bring: the fewer, the fewer the groups.
    """

    def __init__(
        self,
        integrand: Integrand,
        device: torch.device,
        guide: Hyper,
        refinement: float = 1.0,
        batch: int = 1024,
    ) -> None:
        self.model = integrand.model
        self.domain = Domain(self.model.support, torch.float32, device, _RESOLUTION / refinement)
        survey = Guide(integrand, guide, self.domain.resolution)
        points = [warp(axis, integrand.coordinates[axis]) for axis in (*_MASSES, "redshift")]
        fine = [
            survey.place_nodes(axis, 2 * int(refinement * count / 2) + 1, 4)
            for axis, count in zip(_MASSES, _NODES, strict=True)
        ]
        rows = [integrand.rows(index) for index in range(len(integrand))]
        windows = np.array(
            [[_window(n, p[r], 4) for n, p in zip(fine, points, strict=False)] for r in rows]
        )
        groups = group_windows(windows, 1 if device.type == "cuda" else batch)
        self.means: list[_Block] = []
        self.squares: list[_Block] = []
        redshifts: list[float] = []
        for group in groups:
            members = [rows[index] for index in group]
            extent = span(np.concatenate([points[2][member] for member in members]))
            nodes = _redshift_nodes(survey, extent, _REDSHIFT_TOLERANCE / refinement**3)
            place = slice(len(redshifts), len(redshifts) + len(nodes))
            redshifts.extend(nodes)
            # Cubic weights give the sums; the variance needs only linear ones on every other node.
            for blocks, power, taps in ((self.means, 1, 4), (self.squares, 2, 2)):
                grid = [fine[0][::power], fine[1][::power], nodes]
                sets = [([p[m] for p in points], integrand.weights[m] ** power) for m in members]
                weights, first, second = _project(sets, grid, taps)
                blocks.append(_Block(self.domain.tensor(weights), first, second, place))
        self.nodes = {
            axis: self.domain.tensor(unwarp(axis, np.array(nodes)))[:, None]
            for axis, nodes in zip((*_MASSES, "redshift"), (*fine, redshifts), strict=True)
        }
        self.order = torch.tensor(np.argsort(np.concatenate(groups)), device=device)
        self.finish = Finish(integrand, device)
        tallest = max(max(block.weights.shape) for block in self.means)
        self.batch = max(64, working_elements(device, 2**20) // tallest)

    def __call__(self, hyper: Hyper) -> Integrals:
        return in_batches(self._evaluate, hyper, self.batch)

    def _evaluate(self, hyper: Hyper) -> Integrals:
        batch = len(next(iter(hyper.values())))
        factors = self.model.factors(cast(hyper, torch.float32), self.domain)
        first, second, redshift = (tabulate(factors, *axis, batch) for axis in self.nodes.items())
        sums = torch.cat([block.contract(first, second, redshift) for block in self.means])
        squared = first[::2].square(), second[::2].square(), redshift.square()
        squares = torch.cat([block.contract(*squared) for block in self.squares])
        return self.finish(sums[self.order], squares[self.order])


def _window(nodes: Array, points: Array, taps: int) -> tuple[int, int]:
    """The range of nodes that interpolation at `points` reads."""
    first = stencil(
        nodes, np.array([points.min(), points.max()]) if len(points) else nodes[:1], taps
    )[0]
    return int(first[0]), int(first[-1]) + taps


def _redshift_nodes(survey: Guide, extent: tuple[float, float], tolerance: float) -> Array:
    """The fewest Chebyshev nodes that follow the guide's typical R(z) over `extent`."""
    probes = np.linspace(*extent, 33)
    exact = survey.table("redshift", probes)
    for count in range(2, _MAX_REDSHIFT_NODES):
        nodes = chebyshev_nodes(*extent, count)
        estimate = stencil(nodes, probes, count)[1] @ survey.table("redshift", nodes)
        error = np.abs(estimate - exact) / (exact + 0.1 * exact.mean(0) + 1e-300)
        if np.median(error.mean(0)) < tolerance:
            break
    return nodes


def _project(
    sets: Sequence[tuple[list[Array], Array]], grid: list[Array], taps: int
) -> tuple[Array, slice, slice]:
    """Spread each set's weights over the nodes that would interpolate its points."""
    first, second = (
        slice(*_window(grid[axis], np.concatenate([points[axis] for points, _ in sets]), taps))
        for axis in (0, 1)
    )
    height, width = first.stop - first.start, second.stop - second.start
    offsets = (np.arange(taps)[:, None] * width + np.arange(taps)).ravel()
    projected = np.zeros((len(sets), height * width, len(grid[2])))
    for total, (points, weights) in zip(projected, sets, strict=True):
        for start in range(0, len(weights), _SAMPLES_PER_PASS):
            part = slice(start, start + _SAMPLES_PER_PASS)
            (row, across), (column, down) = (
                stencil(grid[a], points[a][part], taps) for a in (0, 1)
            )
            cells = ((row - first.start) * width + column - second.start)[:, None] + offsets
            shares = across[:, :, None] * down[:, None, :]
            starts = np.arange(len(row) + 1) * taps**2
            spread = csc_array((shares.ravel(), cells.ravel(), starts), (height * width, len(row)))
            total += spread @ (
                stencil(grid[2], points[2][part], len(grid[2]))[1] * weights[part, None]
            )
    return projected.reshape(len(sets) * height, -1), first, second
