"""Giving less weight to a long tail of quiet triggers, where a search has no sharp threshold.

Without a sharp threshold, triggers fade out gradually towards low statistics. Most rows can then
lie in that fade, where the odds of a signal are flat, and they would dominate the fit. Lowering the
weight of both classes there by the same factor leaves the odds unchanged.
"""

import numpy as np

from flowpop.cosmology import Array
from flowpop.pastro.cuts import cut_bounds
from flowpop.pastro.rows import Rows

# The ratio of noise to signals is measured in this many windows, each with equal noise.
_WINDOWS = 8
# The odds have clearly risen where that ratio has fallen to this fraction of its peak.
_CLEAR_FALL = 0.7
# The end of the fade is searched for in this many bins around that point.
_BINS = 96
# The range searched, as the noise louder than each end over the noise louder than that point.
_SEARCHED = (6, 0.35)
# After the fade, the odds are modelled as a jump followed by a power law. These values are tried.
_POWERS = np.geomspace(0.15, 2.5, 16)
_JUMPS = np.array([0.5, 0.63, 0.8, 1, 1.5, 2.5, 5, 15])
# All in log likelihood: the penalty for a jump, how far below the best fit an earlier end is still
# preferred, and how much better than no fade the best fit must be.
_JUMP_PENALTY, _START_TOLERANCE, _EVIDENCE = 2.0, 1.5, 5.0
# A fade is reweighted only if it holds the first fraction of the noise. It is measured on templates
# whose cut lies within the second, lowest fraction of the noise, because noisy templates that start
# higher up would also keep the odds flat.
_LEAST_FADE, _EARLY = 0.3, 0.2
# After reweighting, the fade's background weighs this much relative to all the rest.
_FADE_WEIGHT = 0.03


def emphasis(background: Rows, end: float, knots: Array) -> Array:
    """The weight in the fit of the triggers from each of the `knots` to the next, (knots,).

    It is 1, except below the `end` of a fade in the `background`.
    """
    kept = background.share_from(np.array([end]))
    return np.where(knots < end, _FADE_WEIGHT * kept / np.maximum(1 - kept, _LEAST_FADE), 1.0)


def cuts_and_fade(foreground: Rows, background: Rows, features: Array) -> tuple[Array, float]:
    """The `cut_bounds` of every row, and the statistic at which a fade ends, or −inf if none does.

    Each depends on the other. A trigger in the fade does not show that its template's louder ones
    were kept, and templates that were cut above the fade make it seem to end later. So the cuts are
    found above a rough end, which is then measured again without such templates.

    Args:
        foreground: The injection triggers.
        background: The time-slide triggers.
        features: The standardised templates of both, foreground first.
    """
    statistic = np.r_[foreground.statistic, background.statistic]
    is_noise = np.arange(len(statistic)) >= len(foreground)
    cuts = cut_bounds(features, statistic, is_noise)
    early = _is_early(cuts, background)
    if (rough := _end_of_fade(foreground, background, early)) == -np.inf:
        return cuts, rough
    cuts = cut_bounds(features, statistic, is_noise & (statistic >= rough))
    early &= _is_early(cuts, background.starting_at(rough))
    end = _end_of_fade(foreground, background, early)
    return cuts, rough if end == -np.inf else end


def _is_early(cuts: Array, noise: Rows) -> np.ndarray:
    return cuts <= noise.statistic[noise.quantiles([_EARLY])]


def _end_of_fade(foreground: Rows, background: Rows, early: np.ndarray) -> float:
    """Where the odds of the `early` rows start to rise. It is −inf if few triggers are quieter."""
    knots = np.union1d(foreground.knots(), background.knots())
    signals, noise = foreground[early[: len(foreground)]], background[early[len(foreground) :]]
    if min(len(signals), len(noise)) < _BINS:
        return -np.inf
    found, louder = 1 - signals.share_from(knots), noise.share_from(knots)
    edges = np.searchsorted(1 - louder, np.arange(1, _WINDOWS + 1) / _WINDOWS).clip(
        max=len(knots) - 1
    )
    # Adding one standard deviation to the signal counts keeps a chance dip from setting the peak.
    counts = np.diff(found[edges]) * len(signals)
    densities = -np.diff(louder[edges]) * len(signals) / (counts + np.sqrt(counts) + 1)
    peak = edges[densities.argmax()]
    fallen = peak + np.argmin((louder + _CLEAR_FALL * densities.max() * found)[peak:])
    start = _start_of_rise(found * len(signals), louder, louder[fallen])
    kept = background.share_from(knots[start : start + 1])
    return -np.inf if 1 - kept < _LEAST_FADE else float(knots[start])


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
    fit = (fit - _JUMP_PENALTY * (_JUMPS != 1)[:, None, None]).max((0, 1))
    return (
        edges[np.argmax(fit > fit.max() - _START_TOLERANCE)]
        if fit.max() > fit[0] + _EVIDENCE
        else 0
    )
