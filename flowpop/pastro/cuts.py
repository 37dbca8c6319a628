"""Bounding the threshold that the search applied at each trigger's template.

A search may keep triggers above a different statistic for each template: its cut there. A noise
trigger shows that the cut at its template is no higher than its own statistic. A trigger's
neighbours therefore give an upper bound on its cut, with no model of how the cut varies.
"""

import numpy as np
from scipy.ndimage import minimum_filter1d
from scipy.spatial import KDTree

from flowpop.cosmology import Array

# How many neighbours are used: in all columns together, and along a single column. More would give
# a tighter bound, but might include templates with a lower cut.
_NEAREST = 4
_ALONG_A_COLUMN = 24
# At most this many noise triggers are searched, which bounds the time.
_MOST_NOISE = 50_000


def cut_bounds(features: Array, loudness: Array, is_noise: np.ndarray) -> Array:
    """For each trigger, a statistic above which its template's triggers are known to be kept.

    One bound is the quietest of the nearest noise triggers. Others are found in the same way along
    each column alone, which follows a step in that column exactly. The highest is returned.

    Args:
        features: Standardised templates, as (rows, columns).
        loudness: The statistic, or any rising function of it, as (rows,).
        is_noise: Which rows are background, as (rows,).

    Returns:
        The bounds, on the scale of `loudness`, as (rows,).
    """
    bounds, order = np.zeros(len(features)), np.random.default_rng(0).permutation(len(features))
    # Each half takes its neighbours from the other, so no bound depends on the row's own statistic.
    for rows, others in (order[::2], order[1::2]), (order[1::2], order[::2]):
        noise = others[is_noise[others]][:_MOST_NOISE]
        # An approximate search (eps) stays fast with many columns.
        nearest = KDTree(features[noise]).query(features[rows], _NEAREST, eps=0.5)[1]
        found = [loudness[noise][nearest].min(1)]
        for column in features.T:
            ranked = noise[np.argsort(column[noise], kind="stable")]
            # The window runs forwards from the row, so it stays among equal values if they repeat.
            least = minimum_filter1d(
                loudness[ranked], _ALONG_A_COLUMN, origin=-_ALONG_A_COLUMN // 2
            )
            found.append(least.take(np.searchsorted(column[ranked], column[rows]), mode="clip"))
        bounds[rows] = np.max(found, axis=0)
    return bounds
