"""An upper bound on the search's cut at each trigger's template.

A search may cut each template, or each group of templates, at its own statistic. A noise trigger
shows that the cut at its template is no higher than its statistic, so a trigger's neighbours bound
its cut without any model of how the cut varies.
"""

import numpy as np
from scipy.ndimage import minimum_filter1d
from scipy.spatial import KDTree

from flowpop.cosmology import Array

# More neighbours give a tighter bound, but may reach across to templates with a lower cut.
_NEAREST = 4
_ALONG_A_COLUMN = 24
_MOST_NOISE = 50_000


def cut_bounds(features: Array, loudness: Array, is_noise: np.ndarray) -> Array:
    """For each trigger, a loudness at which its template is not cut.

    It is the highest of several bounds: the quietest of the nearest noise triggers, and the same
    along each column alone, which follows a step in that column exactly.

    Args:
        features: Standardised templates, as (rows, columns).
        loudness: The statistic, on any rising scale.
        is_noise: Which rows are background.
    """
    bounds, order = np.zeros(len(features)), np.random.default_rng(0).permutation(len(features))
    # Each half takes its neighbours from the other, so no bound depends on the row's own statistic.
    for rows, others in (order[::2], order[1::2]), (order[1::2], order[::2]):
        noise = others[is_noise[others]][:_MOST_NOISE]
        # A tolerant search keeps many columns affordable.
        nearest = KDTree(features[noise]).query(features[rows], _NEAREST, eps=0.5)[1]
        found = [loudness[noise][nearest].min(1)]
        for column in features.T:
            ranked = noise[np.argsort(column[noise], kind="stable")]
            # The window starts at its place, so that it stays among equal values where they repeat.
            least = minimum_filter1d(
                loudness[ranked], _ALONG_A_COLUMN, origin=-_ALONG_A_COLUMN // 2
            )
            found.append(least.take(np.searchsorted(column[ranked], column[rows]), mode="clip"))
        bounds[rows] = np.max(found, axis=0)
    return bounds
