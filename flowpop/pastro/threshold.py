"""Choosing the lowest statistic to fit: above vetoed rows, and above the cut of every file.

The fit does not need a sharp threshold, but it does need the odds of a signal to change smoothly
with the statistic. This module finds the places where they jump. It looks only at the order of the
triggers, so it chooses the same rows on any scale of the statistic.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree
from scipy.special import xlogy

from flowpop.cosmology import Array
from flowpop.pastro.rows import Rows

# This many of the quietest triggers are always left out, since so few could be outliers.
_ALWAYS_LEFT_OUT = 10

# A jump is sought between windows of this many foreground triggers on either side of it.
_WINDOWS = (10, 40, 160, 640)
# For a jump, the odds must fall by this factor, with this log likelihood ratio, which is 5.7σ.
_LEAST_JUMP = 1.5
_SIGNIFICANT = 16.0
# A jump may lie wherever the log likelihood ratio is within this of its peak.
_PLAUSIBLE = 6.0
# No jump is looked for in this loudest fraction of the background, where it would be glitches.
_LEAST_KEPT = 0.1
# A foreground file was cut higher than the background if the noise that lies below one of its first
# rows is `_LATE` times more than the noise among its `_NEXT_ROWS` following ones.
_LATE = 3
_NEXT_ROWS = 10
# The most jumps that are examined.
_MOST_TRIES = 20


def find_threshold(
    foreground: Rows, background: Rows, sets: Sequence[Array]
) -> tuple[float, float]:
    """Choose the lowest statistic to fit.

    Args:
        foreground: The injection triggers of all files.
        background: The time-slide triggers.
        sets: The sorted statistics of each foreground file.

    Returns:
        That threshold, and how far below it a candidate may lie and still be treated as on it.
    """
    quietest = np.sort(
        np.r_[
            foreground.statistic[: _ALWAYS_LEFT_OUT + 1],
            background.statistic[: _ALWAYS_LEFT_OUT + 1],
        ]
    )
    threshold, slack = -np.inf, 0.0
    for _ in range(_MOST_TRIES):
        signals, noise = foreground.starting_at(threshold), background.starting_at(threshold)
        late = (_late_start(values[values >= threshold], noise) for values in sets)
        found = _end_of_unranked_rows(signals, noise) or max(filter(None, late), default=None)
        if found is None or found[0] <= threshold:
            break
        threshold, slack = found
    threshold = max(threshold, float(quietest[: _ALWAYS_LEFT_OUT + 1][-1]))
    return threshold, max(slack, least_slack(foreground, background, threshold))


def least_slack(foreground: Rows, background: Rows, threshold: float) -> float:
    """The smallest margin below `threshold` in which a candidate is still accepted.

    It is the range of statistics that the quietest 1% of `foreground` and `background` span.
    """
    pooled = np.concatenate([r.starting_at(threshold).statistic for r in (foreground, background)])
    if not len(pooled):
        return 0.0
    row = min(max(6 * _ALWAYS_LEFT_OUT, len(pooled) // 100), len(pooled) - 1)
    return float(np.partition(pooled, row)[row] - pooled.min())


def _rows_below(signals: Array, noise: Array) -> Array:
    """How many noise rows are quieter than each signal. Ties are spread evenly among each other."""
    first, last = (np.searchsorted(signals, signals, side) for side in ("left", "right"))
    below, through = (np.searchsorted(noise, signals, side) for side in ("left", "right"))
    return below + (through - below) * (np.arange(len(signals)) - first + 0.5) / (last - first)


def _worth(rows: Array, noise: Rows) -> Array:
    """What so many of the quietest `rows` weigh, in units of a typical row of the `noise`.

    A search may keep only one in many of its quiet triggers, so their number alone would mislead.
    """
    below = np.r_[0, np.cumsum(noise.weight)]
    return np.interp(rows, np.arange(len(below)), below * noise.effective_size / below[-1])


def _late_start(signals: Array, noise: Rows) -> tuple[float, float] | None:
    """The start of a foreground file, and the margin below it, if it was cut above the noise."""
    if len(signals) <= 2 * (_ALWAYS_LEFT_OUT + _NEXT_ROWS):
        return None
    below = _worth(np.r_[0, _rows_below(signals, noise.statistic)], noise)
    rows = np.arange(_ALWAYS_LEFT_OUT + 1)
    skipped, following = (
        below[rows + 1] - below[rows],
        below[rows + 1 + _NEXT_ROWS] - below[rows + 1],
    )
    (late,) = np.nonzero(skipped > _LATE * (following + _NEXT_ROWS))
    if not late.size:
        return None
    start = signals[late[-1]]
    return float(start), float(signals[late[-1] + 2 * _NEXT_ROWS] - start)


def _end_of_unranked_rows(foreground: Rows, background: Rows) -> tuple[float, float] | None:
    """The top of a block of quiet rows that is richer in signals than the rows just above it.

    The odds of a signal should rise with the statistic. Such a block therefore consists of vetoed
    rows, or shows that the background was cut higher than the foreground. The second number is the
    uncertainty of its top.
    """
    places = np.r_[0, _rows_below(foreground.statistic, background.statistic)]
    below = _worth(places, background)
    # Row j is the first foreground trigger above the jump.
    rows = np.arange(1, np.searchsorted(below[1:], (1 - _LEAST_KEPT) * background.effective_size))
    evidence = np.zeros((len(_WINDOWS), len(rows)))
    for strength, window in zip(evidence, _WINDOWS, strict=True):
        first, last = np.maximum(rows - window, 0), np.minimum(rows + window, len(foreground))
        above = last - rows, below[last] - below[rows]
        strength[:] = _drop_in_odds(rows - first, below[rows] - below[first], *above)
        strength *= _drop_in_odds(rows, below[rows], *above) > 0
    for _ in range(_MOST_TRIES):
        if evidence.max(initial=0) < _SIGNIFICANT:
            break
        scale, best = np.unravel_index(evidence.argmax(), evidence.shape)
        window, row = _WINDOWS[int(scale)], int(rows[best])
        low, high = max(row - window, 0), min(row + window, len(foreground))
        sides = [
            (foreground[start:end], background[round(places[start]) : round(places[end])])
            for start, end in ((low, row), (row, high))
        ]
        if _drops_for_like_templates(*sides):
            # Within one fixed span, the likelihood places the jump better than sliding windows do.
            inner = np.arange(low + 1, high)
            before = inner - low, below[inner] - below[low]
            profile = _drop_in_odds(*before, high - inner, below[high] - below[inner])
            plausible = inner[profile > profile.max() - _PLAUSIBLE]
            top, uncertain_rows = plausible[-1], 2 * (_NEXT_ROWS + plausible[-1] - plausible[0])
            start, further = foreground.statistic.take([top, top + uncertain_rows], mode="clip")
            return float(start), float(further - start)
        evidence[:, np.abs(rows - row) <= window] = 0
    return None


def _drop_in_odds(
    signals: np.ndarray, noise: Array, signals_above: np.ndarray, noise_above: Array
) -> Array:
    """The log likelihood ratio for two groups having different odds; 0 unless they drop enough."""

    def fit(first: Array, second: Array) -> Array:
        return xlogy(first, first) + xlogy(second, second) - xlogy(first + second, first + second)

    apart = fit(signals, noise) + fit(signals_above, noise_above)
    ratio = apart - fit(signals + signals_above, noise + noise_above)
    return np.where(signals * noise_above > _LEAST_JUMP * signals_above * noise, ratio, 0)


def _drops_for_like_templates(below: tuple[Rows, Rows], above: tuple[Rows, Rows]) -> bool:
    """False if the odds drop only because noisier templates, with a higher cut, start here."""
    known = np.concatenate([rows.templates for rows in below])
    scale = np.where(np.ptp(known, axis=0) > 0, known.std(0), 1)
    tree = KDTree(np.unique(known, axis=0) / scale)
    reach = np.median(tree.query(tree.data, k=2)[0][:, 1])
    alike = [np.count_nonzero(tree.query(rows.templates / scale)[0] <= reach) for rows in above]
    counts = np.array([*map(len, below), *alike], dtype=float)
    return bool(sum(alike) < _NEXT_ROWS or _drop_in_odds(*counts) > 0)
