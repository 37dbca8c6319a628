"""Giving each sample set the fewest nodes that keep its sum within tolerance.

The error is measured, not assumed: it is that of the set's own sum, under the model at a guide
of hyper-parameters. So nodes crowd where an event's samples meet a step, and nowhere else.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array

from flowpop.cosmology import Array
from flowpop.integrals.nodes import cubic_stencil
from flowpop.population.priors import Hyper

# An error past this is in a sum that the draw has all but emptied, which no sampler will visit.
LARGEST_ERROR = 0.25
_MAX_SAMPLES = 4000


@dataclass(frozen=True)
class Guide:
    """Hyper-parameters at which a grid must hold, and how much an error matters at each."""

    hyper: Hyper
    importance: Array

    @classmethod
    def of(cls, *parts: tuple[Hyper, float]) -> "Guide":
        """Each part's rms error is to stay below the tolerance divided by its strictness."""
        hyper = {n: torch.cat([part[n].detach().cpu() for part, _ in parts]) for n in parts[0][0]}
        counts = [len(next(iter(part.values()))) for part, _ in parts]
        strictness = np.array([strictness for _, strictness in parts])
        return cls(hyper, np.repeat(strictness**2 / counts, counts))


def place_nodes(
    positions: Sequence[Array],
    weights: Array,
    tables: Sequence[np.ndarray],
    totals: np.ndarray,
    importance: Array,
    tolerance: float,
    limits: Sequence[int],
) -> list[np.ndarray]:
    """For each axis, the rows of its table (2ⁿ + 1, guide) to interpolate these samples from.

    Errors count against `totals`. `limits` caps each axis's nodes.
    """
    rows, weights, values = _thinned(positions, weights, tables)
    inverse = np.where(totals > 1e-25, 1 / np.maximum(totals, 1e-25), 0)
    chosen = []
    for axis, (table, row, most) in enumerate(zip(tables, rows, limits, strict=True)):
        occupied, place = np.unique(row, return_inverse=True)
        gather = csr_array((weights, (place, np.arange(len(row)))))
        leverage = gather @ (values[axis - 1] * values[axis - 2]) * inverse
        nodes = _covering(positions[axis], len(table) - 1)
        while len(nodes) < most:
            splits = _worst_intervals(nodes, occupied, table, leverage, importance, tolerance)
            if not len(splits):
                break
            nodes = np.union1d(nodes, splits[: most - len(nodes)])
        chosen.append(nodes)
    return chosen


def rough_sums(
    positions: Sequence[Array], weights: Array, tables: Sequence[np.ndarray]
) -> np.ndarray:
    _, weights, (first, second, third) = _thinned(positions, weights, tables)
    return weights @ (first * second * third)


def _thinned(
    positions: Sequence[Array], weights: Array, tables: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], np.ndarray, list[np.ndarray]]:
    """Enough samples to judge errors by: their nearest rows, weights and factors."""
    rows = [position.round().astype(int) for position in positions]
    # Tails keep all their samples: a narrow population may rest on nothing else.
    rarity = np.max([1 / np.bincount(row)[row] for row in rows], axis=0)
    chance = np.maximum(_MAX_SAMPLES / len(weights), 2 * rarity).clip(max=1)
    kept = np.random.default_rng(0).random(len(weights)) < chance
    rows, scaled = [row[kept] for row in rows], (weights / chance)[kept]
    return rows, scaled.astype(np.float32), [t[row] for t, row in zip(tables, rows, strict=True)]


def _covering(positions: Array, last: int) -> np.ndarray:
    """Nodes on a power-of-two lattice, so that different sets share most of theirs."""
    low, high = positions.min(), positions.max()
    step = min(2 ** int(np.log2(max((high - low) / 2, 1))), last // 4)
    first = min(int(low // step), last // step - 3)
    return step * np.arange(first, max(int(np.ceil(high / step)), first + 3) + 1)


def _worst_intervals(
    nodes: np.ndarray,
    occupied: np.ndarray,
    table: np.ndarray,
    leverage: np.ndarray,
    importance: Array,
    tolerance: float,
) -> np.ndarray:
    """Midpoints of the intervals to halve next, worst first; none once the error is small."""
    index, weights = cubic_stencil(nodes, occupied)
    interpolation = np.zeros((len(occupied), len(nodes)), np.float32)
    np.put_along_axis(interpolation, index, weights, axis=1)
    errors = (interpolation @ table[nodes] - table[occupied]) * leverage
    interval = np.searchsorted(nodes[1:-1], occupied, side="right")
    membership = (interval == np.arange(len(nodes) - 1)[:, None]).astype(np.float32)
    errors = np.nan_to_num(membership @ errors)
    # Scaled down together, an emptied sum's errors still point at the right intervals.
    errors /= np.maximum(np.abs(errors).sum(0) / LARGEST_ERROR, 1)
    harm = np.square(errors) @ importance * (np.diff(nodes) > 1)
    if not harm.any() or max(harm.sum(), np.square(errors.sum(0)) @ importance) < tolerance**2:
        return nodes[:0]
    worst = np.argsort(-harm)[: (harm > harm.max() / 6).sum()]
    return (nodes[worst] + nodes[worst + 1]) // 2
