"""Finding rows that are identical, quickly enough for millions of them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flowpop.cosmology import Array


def row_keys(columns: Sequence[NDArray]) -> Array:
    """One number for each row. Equal rows have equal keys, and other rows almost never do."""
    keys = np.zeros(len(columns[0]))
    for position, column in enumerate(columns):
        # Powers of an irrational number keep round values in different columns from cancelling.
        keys += np.multiply(column, np.pi ** (position / 2), dtype=float)
    return keys


def merge_rows(
    coordinates: Sequence[Array], others: Sequence[Array], weight: Array
) -> tuple[NDArray[np.intp], Array] | None:
    """The first row of each group of identical rows and the group's total `weight`.

    Rows are identical when they agree in all `coordinates` and `others`. The result keeps the rows'
    order, and is None if no row repeats.
    """
    keys = row_keys(coordinates)
    if np.diff(np.sort(keys)).all():
        return None
    order = np.argsort(keys)
    tied = np.flatnonzero(np.diff(keys[order]) == 0)
    for column in (*coordinates, *others):
        tied = tied[column[order[tied]] == column[order[tied + 1]]]
    if not len(tied):
        return None
    starts_group = np.ones(len(order), dtype=bool)
    starts_group[tied + 1] = False
    starts = np.flatnonzero(starts_group)
    firsts = np.minimum.reduceat(order, starts)
    totals = np.full(len(order), -1.0)
    totals[firsts] = np.add.reduceat(weight[order], starts)
    rows = np.flatnonzero(totals >= 0)
    return rows, totals[rows]
