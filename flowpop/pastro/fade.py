"""Finding where triggers fade out below a search's working range, so they can count for less.

Without a hard cut, most rows can lie in a long quiet stretch over which the odds of a signal do not
rise. They would crowd the useful rows out of the fit. Giving both classes less weight there leaves
the odds as they are.
"""

import numpy as np

from flowpop.cosmology import Array
from flowpop.pastro.rows import Rows

# The noise per signal is measured in this many windows of equal noise.
_WINDOWS = 8
# The odds have clearly risen when it falls to this share of its peak.
_FALLEN = 0.7
# The start of the rise is sought in this many bins, between these multiples of the noise that is
# louder than that point, for these powers and first jumps of the rise.
_BINS = 96
_SEARCHED = (6, 0.35)
_POWERS = np.geomspace(0.15, 2.5, 16)
_JUMPS = np.array([0.5, 0.63, 0.8, 1, 1.5, 2.5, 5, 15])
# In ln likelihood: the price of a jump, the doubt about the start, and the evidence for a fade.
_JUMP_PRICE, _DOUBT, _EVIDENCE = 2.0, 1.5, 5.0
# A fade matters if it holds this share of the noise. It is measured on the templates that are open
# before a smaller share, since noisy templates that start higher up would hold the odds down too.
_LONG_STRETCH, _EARLY = 0.3, 0.2
# Its background then counts for this share of the rest.
_QUIET_PART = 0.03


def emphasis(foreground: Rows, background: Rows, cuts: Array, knots: Array) -> Array:
    """How much the triggers count from each of the rising statistics `knots` up to the next.

    It is 1, except in a fade. `cuts` bound the cut at each row's template, foreground first.
    """
    ones = np.ones_like(knots)
    early = cuts <= background.statistic[background.quantiles([_EARLY])]
    signals, noise = foreground[early[: len(foreground)]], background[early[len(foreground) :]]
    if min(len(signals), len(noise)) < _BINS:
        return ones
    found, louder = 1 - signals.share_from(knots), noise.share_from(knots)
    edges = np.searchsorted(1 - louder, np.arange(1, _WINDOWS + 1) / _WINDOWS).clip(
        max=len(knots) - 1
    )
    # One standard deviation more signals keeps chance from making the peak.
    counts = np.diff(found[edges]) * len(signals)
    densities = -np.diff(louder[edges]) * len(signals) / (counts + np.sqrt(counts) + 1)
    peak = edges[densities.argmax()]
    fallen = peak + np.argmin((louder + _FALLEN * densities.max() * found)[peak:])
    start = _start_of_rise(found * len(signals), louder, louder[fallen])
    kept = background.share_from(knots[start : start + 1])
    if 1 - kept < _LONG_STRETCH:
        return ones
    return np.where(knots < knots[start], _QUIET_PART * kept / (1 - kept), ones)


def _start_of_rise(signals: Array, louder: Array, fallen: float) -> int:
    """The knot up to which the odds are flat, and after which they rise as a power of 1/`louder`.

    Args:
        signals: The number of signals below each knot.
        louder: The share of the noise from each knot up.
        fallen: That share at a place where the odds have clearly risen.
    """
    first, last = np.multiply(_SEARCHED, max(fallen, louder[louder > 0].min())).clip(max=1)
    edges = np.unique(np.searchsorted(-louder, -np.geomspace(first, last, _BINS + 1)))
    edges = edges[edges < np.count_nonzero(louder)]
    edges = edges[np.diff(louder[edges], prepend=2) < 0]
    if len(edges) < 3:
        return 0
    counts, noise = np.diff(signals[edges]), -np.diff(louder[edges])
    # The axes are jump, power, the edge at which the rise starts, and bin.
    ratio = louder[edges[:-1], None] / (louder[edges[:-1]] - noise / 2)
    odds = _JUMPS[:, None, None, None] * ratio ** _POWERS[:, None, None]
    expected = noise * np.where(ratio > 1, odds, 1)
    fit = np.log(expected / expected.sum(-1, keepdims=True)) @ counts
    fit = (fit - _JUMP_PRICE * (_JUMPS != 1)[:, None, None]).max((0, 1))
    return edges[np.argmax(fit > fit.max() - _DOUBT)] if fit.max() > fit[0] + _EVIDENCE else 0
