"""Sums for models A(m1) · B(m2) · C(z), at a cost that does not grow with the samples.

Each set is projected once onto its own few nodes along each axis, and compressed. An evaluation is
then the model at the nodes and a small matrix product per set.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse import csc_array
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.integrals.base import Finish, Integrals, Integrand, cast, in_batches, working_elements
from flowpop.integrals.compression import Compressed, compress, projected_sums
from flowpop.integrals.contraction import Contraction
from flowpop.integrals.nodes import Axis, cubic_stencil, tabulate
from flowpop.integrals.placement import Guide, place_nodes, rough_sums
from flowpop.population.component import Factor
from flowpop.population.domain import Domain
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper

_AXES = ("mass_1_source", "mass_2_source", "redshift")
_INTERVALS = (2048, 2048, 256)
_MOST_NODES = (192, 96, 20)
_PIECES = 8
_RESOLUTION = 0.003
_SAMPLES_PER_PASS = 2**17
_VARIANCE_TOLERANCE = 0.01


def factorises(model: PopulationModel, hyper: Hyper) -> bool:
    """Whether the grid can take this model."""
    return all(factor.axes in [(axis,) for axis in _AXES] for factor in model.structure(hyper))


class Grid:
    """Holds each set's tolerance, divided by the square of `refinement`, at the `guide`.

    `batch` is the number of points that calls will bring: the fewer, the larger the groups.
    """

    def __init__(
        self,
        integrand: Integrand,
        device: torch.device,
        guide: Guide,
        refinement: float = 1.0,
        batch: int = 1024,
    ) -> None:
        self.model = integrand.model
        self.domain = Domain(self.model.support, torch.float32, device, _RESOLUTION / refinement)
        axes = [
            Axis(name, integrand.coordinates[name], n * round(refinement) + 1)
            for name, n in zip(_AXES, _INTERVALS, strict=True)
        ]
        on_host = Domain(self.model.support, torch.float32, resolution=self.domain.resolution)
        candidates = [on_host.tensor(axis.nodes)[:, None] for axis in axes]
        factors = self.model.factors(cast(guide.hyper, torch.float32), on_host)
        whole = _tables(factors, guide.hyper, candidates)
        # An event is narrow, and a third of the guide shows enough of what it will meet.
        guides = {
            wide: ([t[:, ::n].contiguous().numpy() for t in whole], n * guide.importance[::n])
            for wide, n in ((True, 1), (False, 3))
        }
        values: list[Compressed] = []
        squares, starts = [], []
        for index, wide in enumerate(integrand.wide):
            rows = integrand.rows(index)
            positions = [axis.position(integrand.coordinates[axis.name][rows]) for axis in axes]
            bands = positions[0] * (_PIECES if wide else 1) // axes[0].count
            pieces = _pieces(positions, integrand.weights[rows], bands)
            own = _reduce(pieces, *guides[wide], integrand.tolerances[index], refinement)
            starts.append(len(values))
            values += own[0]
            squares += own[1]
        used = [np.unique(np.concatenate([piece.nodes[n] for piece in values])) for n in range(3)]
        self.nodes = [
            column[rows].to(device) for column, rows in zip(candidates, used, strict=True)
        ]
        self.sums, self.squares = (
            Contraction(part, starts, used, self.domain, 1 if device.type == "cuda" else batch)
            for part in (values, squares)
        )
        self.finish = Finish(integrand, device)
        widest = max(self.sums.widest, self.squares.widest)
        self.batch = max(128, working_elements(device, 2**21) // widest // 16 * 16)

    def __call__(self, hyper: Hyper) -> Integrals:
        return in_batches(self._evaluate, hyper, self.batch)

    def _evaluate(self, hyper: Hyper) -> Integrals:
        factors = self.model.factors(cast(hyper, torch.float32), self.domain)
        tables = _tables(factors, hyper, self.nodes)
        squares = [table.square() for table in tables]
        for factor in factors:
            if factor.roughness:
                axis = _AXES.index(factor.axes[0])
                squares[axis] = squares[axis] * factor.roughness(self.nodes[axis])
        return self.finish(self.sums(tables), self.squares(squares))


def _tables(factors: Sequence[Factor], hyper: Hyper, nodes: Sequence[Tensor]) -> list[Tensor]:
    batch = len(next(iter(hyper.values())))
    return [tabulate(factors, {a: n}, batch) for a, n in zip(_AXES, nodes, strict=True)]


def _reduce(
    pieces: Sequence[tuple[list[Array], Array]],
    tables: Sequence[np.ndarray],
    importance: Array,
    tolerance: float,
    refinement: float,
) -> list[list[Compressed]]:
    """The pieces of one set, ready to give Σw and to give Σw²."""
    most = [int(refinement * count) for count in _MOST_NODES]
    totals = np.sum([rough_sums(*piece, tables) for piece in pieces], axis=0)
    tolerance /= refinement**2
    nodes = [place_nodes(*piece, tables, totals, importance, tolerance, most) for piece in pieces]
    projections = [_project(*piece, own) for piece, own in zip(pieces, nodes, strict=True)]
    reduced = []
    for power, allowed in ((1, tolerance / 3), (2, _VARIANCE_TOLERANCE / refinement**2)):
        parts = [
            (
                weights[power - 1],
                [t[rows].astype(float) ** power for t, rows in zip(tables, own, strict=True)],
            )
            for weights, own in zip(projections, nodes, strict=True)
        ]
        totals = np.sum([projected_sums(*part) for part in parts], axis=0)
        reduced.append(
            [
                compress(own, *part, totals, importance, allowed)
                for own, part in zip(nodes, parts, strict=True)
            ]
        )
    return reduced


def _pieces(positions: list[Array], weights: Array, band: Array) -> list[tuple[list[Array], Array]]:
    """A set that spans all masses is cut in m1: no one piece then needs every node in m2 and z."""
    if not len(weights):
        return [([np.zeros(1)] * len(positions), np.full(1, 1e-300))]
    return [([p[band == n] for p in positions], weights[band == n]) for n in np.unique(band)]


def _project(positions: Sequence[Array], weights: Array, nodes: Sequence[np.ndarray]) -> np.ndarray:
    """Spread weights, and their squares, over the nodes that interpolate them: (2, m1, m2, z)."""
    height, width, depth = map(len, nodes)
    projected = np.zeros((height * width, 2 * depth))
    for start in range(0, len(weights), _SAMPLES_PER_PASS):
        part = slice(start, start + _SAMPLES_PER_PASS)
        (row, across), (column, down), (layer, deep) = map(
            cubic_stencil, nodes, [p[part] for p in positions]
        )
        cells, shares = (
            row[:, :, None] * width + column[:, None],
            across[:, :, None] * down[:, None],
        )
        starts = 16 * np.arange(len(row) + 1)
        spread = csc_array((shares.ravel(), cells.ravel(), starts), (height * width, len(row)))
        layers = np.zeros((len(row), 2 * depth))
        for power in (1, 2):
            np.put_along_axis(
                layers, layer + (power - 1) * depth, deep * weights[part, None] ** power, 1
            )
        projected += spread @ layers
    return projected.reshape(height, width, 2, depth).transpose(2, 0, 1, 3)
