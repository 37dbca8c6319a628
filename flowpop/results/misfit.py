"""A test of whether the events follow the inferred population along one coordinate.

Suppose that the model's density were multiplied by 1 + ε φ(x), for a smooth wave φ. The slope of
ln L in ε is the events' mean of φ less the mean that the model predicts, and is zero on average if
the model is right. This is Neyman's smooth test, as a score test of the whole likelihood.

A poorly measured event follows the model when it is reweighted, so it adds little to that slope.
It adds as little to the slope's variance, which is why the test can fail where a comparison of
reweighted samples cannot. The part of the variance that the fit has absorbed is taken out too.
"""

import numpy as np
from scipy.special import chdtrc

from flowpop.cosmology import Array

WAVES = 4
"""The number of waves. The last has this many half periods across the predicted detections."""

# The waves are steps on this many cells, each with an equal share of the predicted detections.
_CELLS = 64
_HEIGHTS = np.cos(np.pi * np.outer((np.arange(_CELLS) + 0.5) / _CELLS, np.arange(1, WAVES + 1)))
# A mixture of waves is not tested if the fit leaves less than this share of its variance, since
# that share is then poorly known.
_LEAST_LEFT = 0.3


def cell_edges(found: Array, shares: Array) -> Array:
    """The edges between the cells, for `found` sources with these `shares` of the detections."""
    order = np.argsort(found)
    below = np.cumsum(shares[order])
    return found[order[np.searchsorted(below, below[-1] * np.arange(1, _CELLS) / _CELLS)]]


def waves(values: Array, edges: Array) -> Array:
    """The waves at these `values` of the coordinate, (values, WAVES)."""
    return _HEIGHTS[np.searchsorted(edges, values)]


def p_value(observed: Array, predicted: Array, noise: Array, p_astro: Array) -> float:
    """The chance that a catalogue from the right model would lean further towards the waves.

    Args:
        observed: Each event's mean of each wave under each posterior draw, (draws, events, WAVES).
        predicted: The mean of each wave over the predicted detections, (draws, WAVES).
        noise: The Monte Carlo covariance of `predicted`, (WAVES, WAVES).
        p_astro: Each event's probability of being a signal under each draw, (draws, events).
    """
    terms = p_astro[..., None] * (observed - predicted[:, None])
    slopes, flat = terms.sum(1), terms.reshape(-1, WAVES)
    variance = flat.T @ flat / len(terms) + p_astro.sum(1).mean() ** 2 * noise
    # Much of a variance can come from well measured events so rare that the catalogue has none. So
    # it is given one perfectly measured event more.
    sizes, axes = np.linalg.eigh(variance + _HEIGHTS.T @ _HEIGHTS / _CELLS)
    standard = slopes @ (axes / np.sqrt(sizes))
    deviations = standard - (mean := standard.mean(0))
    # The slopes vary over the posterior by what the fit absorbs.
    absorbed, axes = np.linalg.eigh(deviations.T @ deviations / len(terms))
    if not (tested := 1 - absorbed > _LEAST_LEFT).any():
        return 1.0
    return float(chdtrc(tested.sum(), ((mean @ axes)[tested] ** 2 / (1 - absorbed[tested])).sum()))


def among(count: int, chance: float) -> float:
    """The chance that any of `count` independent tests gives a p-value as low as `chance`."""
    return 1.0 if chance >= 1 else float(-np.expm1(count * np.log1p(-chance)))
