"""The rank correlation of a density that is given in the cells of a plane."""

import numpy as np

from flowpop.cosmology import Array


def spearman(cells: Array) -> Array:
    """Spearman's rank correlation, for densities that are even within each of their `cells`.

    Args:
        cells: The probability in each, up to a factor, as (draws, rows, columns).

    Examples:
        >>> spearman(np.eye(2)[None]).tolist()
        [0.75]
    """
    cells = cells / cells.sum((1, 2), keepdims=True)
    # The mean rank in a row or a column is the cumulative probability at its middle.
    rows, columns = (own.cumsum(1) - own / 2 - 0.5 for own in (cells.sum(2), cells.sum(1)))
    return 12 * np.einsum("dij,di,dj->d", cells, rows, columns)


def fullest_rectangle(counts: Array) -> tuple[slice, slice] | None:
    """The rectangle of positive `counts` with the largest sum, if there is one of 2 × 2 or more."""
    if len(counts) > counts.shape[1]:
        turned = fullest_rectangle(counts.T)
        return turned and (turned[1], turned[0])
    best, most = None, 0.0
    for top in range(len(counts)):
        for bottom in range(top + 2, len(counts) + 1):
            is_full = np.pad((counts[top:bottom] > 0).all(0), 1)
            for left, right in np.flatnonzero(np.diff(is_full)).reshape(-1, 2):
                if right - left > 1 and (total := counts[top:bottom, left:right].sum()) > most:
                    best, most = (slice(top, bottom), slice(left, right)), total
    return best
