"""A set's weights on its nodes, with the redshift axis reduced to a few basis functions.

The mass axes stay whole: their factors span many decades that offset each other, and mixing their
nodes would cancel to nothing in single precision.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flowpop.cosmology import Array
from flowpop.integrals.placement import LARGEST_ERROR


class Compressed(NamedTuple):
    """The sum is Σ core[i, j, k] · A[i] · B[j] · (basis @ C)[k], over `nodes`."""

    nodes: Sequence[np.ndarray]
    core: Array
    basis: Array


def projected_sums(weights: Array, tables: Sequence[Array]) -> Array:
    """`weights` are (m1, m2, z), and each of `tables` is (its axis's nodes, guide)."""
    first, second, third = tables
    return np.einsum("jkg,jg,kg->g", np.tensordot(weights, first, (0, 0)), second, third)


def compress(
    nodes: Sequence[np.ndarray],
    weights: Array,
    tables: Sequence[Array],
    totals: Array,
    importance: Array,
    tolerance: float,
) -> Compressed:
    """The lowest rank at which the error, against `totals`, is within `tolerance` at the guide."""
    first, second, third = tables
    inverse = np.where(totals > 1e-50, 1 / np.maximum(totals, 1e-50), 0)
    leverage = np.einsum("jkg,jg->kg", np.tensordot(weights, first * inverse, (0, 0)), second)
    reduction, basis = _basis(third, leverage, importance, tolerance)
    return Compressed(nodes, weights @ reduction, basis)


def _basis(
    table: Array, leverage: Array, importance: Array, tolerance: float
) -> tuple[Array, Array]:
    """Matrices (nodes, rank) and (rank, nodes) whose product keeps Σ leverage · table."""
    # Measured where the leverage lies, what a basis leaves out enters the sum at second order.
    shares = np.abs(leverage) / (np.abs(leverage).sum(0) + 1e-300) @ importance
    scale = np.sqrt(shares + 1e-3 * shares.mean() + 1e-300)[:, None]
    scale /= scale.max()
    shapes = scale * table
    unit = shapes / (np.linalg.norm(shapes, axis=0) + 1e-300)
    modes = np.linalg.eigh(unit * importance @ unit.T).eigenvectors[:, ::-1]
    parts = (modes.T @ (leverage / scale)) * (modes.T @ shapes)
    left_out = np.cumsum(parts[::-1], axis=0)[::-1]
    harm = np.square(left_out.clip(-LARGEST_ERROR, LARGEST_ERROR)) @ importance
    rank = max(1, len(np.trim_zeros(harm > tolerance**2, "b")))
    return modes[:, :rank] / scale, (modes[:, :rank] * scale).T
