"""Sums for models A(m1) · B(m2) · C(z), at a cost that does not grow with the samples.

Each set is projected once onto its own few nodes along each axis. An evaluation is then the model
at the nodes and a small matrix product per set, done together for sets of similar size.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csc_array
from torch import Tensor
from torch.nn.functional import embedding

from flowpop.cosmology import Array
from flowpop.integrals.base import Finish, Integrals, Integrand, cast, in_batches, working_elements
from flowpop.integrals.nodes import Axis, cubic_stencil, tabulate
from flowpop.integrals.placement import Guide, place_nodes, rough_sums
from flowpop.population.domain import Domain
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper

_AXES = ("mass_1_source", "mass_2_source", "redshift")
_CANDIDATES = (2049, 2049, 257)
_MOST_NODES = (192, 96, 20)
_PIECES = 8
_RESOLUTION = 0.003
_SAMPLES_PER_PASS = 2**17

# Costs in multiply-adds, from profiles on a CPU: one element of a temporary, and one kernel launch.
_ELEMENT = 20
_LAUNCH = 4e6
_LARGEST_GROUP = 32


def factorises(model: PopulationModel, hyper: Hyper) -> bool:
    """Whether the grid can take this model."""
    factors = model.factors(hyper, Domain(model.support))
    return all(factor.axes in [(axis,) for axis in _AXES] for factor in factors)


@dataclass(frozen=True)
class _Group:
    """Each set's nodes along each axis, and its weights (sets, m1 nodes, m2 nodes × z nodes)."""

    nodes: list[Tensor]
    weights: Tensor
    squared_weights: Tensor

    def contract(self, tables: Sequence[Tensor]) -> Tensor:
        """Σw and Σw², (2, sets, batch)."""
        first, second, redshift = map(embedding, self.nodes, tables)
        pairs = (second[:, :, None] * redshift[:, None]).flatten(1, 2)
        sums = (self.weights @ pairs * first).sum(1)
        return torch.stack([sums, (self.squared_weights @ pairs.square() * first.square()).sum(1)])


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
            Axis(name, integrand.coordinates[name], n)
            for name, n in zip(_AXES, _CANDIDATES, strict=True)
        ]
        on_host = Domain(self.model.support, torch.float32, resolution=self.domain.resolution)
        candidates = [on_host.tensor(axis.nodes)[:, None] for axis in axes]
        whole = self._tables(guide.hyper, on_host, candidates)
        tables = {n: [table[:, ::n].contiguous().numpy() for table in whole] for n in (1, 3)}
        most = [int(refinement * count) for count in _MOST_NODES]
        nodes, projections, owners = [], [], []
        for index, tolerance in enumerate(integrand.tolerances / refinement**2):
            rows = integrand.rows(index)
            positions = [axis.position(integrand.coordinates[axis.name][rows]) for axis in axes]
            pieces = _pieces(positions, integrand.weights[rows], integrand.wide[index])
            # An event is narrow, and a third of the guide shows enough of what it will meet.
            stride = 1 if integrand.wide[index] else 3
            own, importance = tables[stride], stride * guide.importance[::stride]
            totals = np.sum([rough_sums(*piece, own) for piece in pieces], axis=0)
            for piece in pieces:
                nodes.append(place_nodes(*piece, own, totals, importance, tolerance, most))
                projections.append(_project(*piece, nodes[-1]))
                owners.append(index)
        used = [np.unique(np.concatenate(chosen)) for chosen in zip(*nodes, strict=True)]
        self.nodes = [
            column[rows].to(device) for column, rows in zip(candidates, used, strict=True)
        ]
        nodes = [list(map(np.searchsorted, used, chosen)) for chosen in nodes]
        shapes = np.array([projection.shape[1:] for projection in projections])
        members = _group_by_shape(shapes, 1 if device.type == "cuda" else batch)
        self.groups = [
            self._stack([nodes[n] for n in group], [projections[n] for n in group])
            for group in members
        ]
        self.owners = torch.tensor(np.array(owners)[np.concatenate(members)], device=device)
        self.set_count = len(integrand)
        self.finish = Finish(integrand, device)
        largest = max(len(group.weights) * max(group.weights.shape[1:]) for group in self.groups)
        self.batch = max(128, working_elements(device, 2**19) // largest // 16 * 16)

    def _stack(
        self, nodes: Sequence[list[np.ndarray]], projections: Sequence[np.ndarray]
    ) -> _Group:
        shape = np.max([projection.shape for projection in projections], axis=0)
        padded = np.stack(
            [np.pad(p, [(0, n) for n in shape - p.shape]) for p in projections], axis=1
        )
        indices = [
            np.stack([np.pad(one, (0, size - len(one)), "edge") for one in along])
            for along, size in zip(zip(*nodes, strict=True), shape[1:], strict=True)
        ]
        on_device = [torch.tensor(index, device=self.domain.device) for index in indices]
        return _Group(on_device, *self.domain.tensor(padded).flatten(3))

    def _tables(self, hyper: Hyper, domain: Domain, nodes: Sequence[Tensor]) -> list[Tensor]:
        factors = self.model.factors(cast(hyper, torch.float32), domain)
        batch = len(next(iter(hyper.values())))
        return [tabulate(factors, *along, batch) for along in zip(_AXES, nodes, strict=True)]

    def __call__(self, hyper: Hyper) -> Integrals:
        return in_batches(self._evaluate, hyper, self.batch)

    def _evaluate(self, hyper: Hyper) -> Integrals:
        tables = self._tables(hyper, self.domain, self.nodes)
        sums = torch.cat([group.contract(tables) for group in self.groups], dim=1)
        totals = sums.new_zeros(2, self.set_count, sums.shape[2])
        return self.finish(*totals.index_add_(1, self.owners, sums))


def _pieces(positions: list[Array], weights: Array, wide: bool) -> list[tuple[list[Array], Array]]:
    """A set that spans all masses is cut in m1: no one piece then needs every node in m2 and z."""
    if not len(weights):
        return [([np.zeros(1)] * len(positions), np.full(1, 1e-300))]
    if not wide:
        return [(positions, weights)]
    band = positions[0] * _PIECES // _CANDIDATES[0]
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
    return projected.reshape(height, width, 2, depth).transpose(2, 0, 1, 3).astype(np.float32)


def _group_by_shape(shapes: np.ndarray, batch: int) -> list[np.ndarray]:
    """The cheapest split into groups, each padded to its largest shape and launched once."""
    order = np.lexsort([shapes[:, 0], np.log2(shapes[:, 1] * shapes[:, 2]) * 2 // 1])
    # One point is limited by memory traffic, which costs as much as a few dozen multiply-adds.
    launch = _LAUNCH / max(batch, 32)
    best, previous = np.zeros(len(order) + 1), np.zeros(len(order) + 1, dtype=int)
    for stop in range(1, len(order) + 1):
        tail = shapes[order[max(stop - _LARGEST_GROUP, 0) : stop][::-1]]
        height, width, depth = np.maximum.accumulate(tail).T
        sizes, pairs = np.arange(1, len(tail) + 1), width * depth
        cost = sizes * (2 * height * pairs + _ELEMENT * (6 * height + 2 * pairs)) + launch
        total = best[stop - sizes] + cost
        best[stop], previous[stop] = total.min(), stop - sizes[total.argmin()]
    groups, stop = [], len(order)
    while stop:
        groups.append(order[previous[stop] : stop])
        stop = previous[stop]
    return groups
