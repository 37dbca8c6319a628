"""The statistic on a standard scale, which depends only on the order of the triggers."""

from dataclasses import dataclass

import numpy as np

from flowpop.cosmology import Array
from flowpop.pastro.fade import emphasis
from flowpop.pastro.rows import Rows

# The number of signals louder than ρ̃² falls as (ρ̃²)^−3/2, since volume grows as distance³.
_SIGNAL_SLOPE = 1.5
# The background's part in the count keeps apart quiet triggers that have no signal between them.
_BACKGROUND_PART = 0.03
# The weight of a signal at statistics where its template is not known to be open.
_ANY_TEMPLATE = 0.02
_KNOTS = 1024
# Knots are merged in groups of this many to measure a density.
_GROUP = 32


@dataclass(frozen=True, eq=False)
class Ranking:
    """Maps a statistic to its *excess*, S^−2/3 − 1, where S is the share of louder signals.

    The excess is close to ρ̃²/threshold − 1, whichever rising function of ρ̃² the search wrote. It
    is constant from one knot to the next, since interpolating would bring that function back.

    Attributes:
        knots: The statistics of a few thousand triggers, rising.
        foreground: The share of the foreground that is at least as loud as each knot.
        background: The same for the background.
        emphasis: How much the triggers at each knot count in a fit. It is 1, but less where they
            fade out below the search's working range, so that those cannot crowd out the others.
        uncut: What `foreground` would be if all templates had the same cut.
    """

    knots: Array
    foreground: Array
    background: Array
    emphasis: Array
    uncut: Array

    @classmethod
    def of(cls, foreground: Rows, background: Rows, cuts: Array) -> "Ranking":
        """Rank the triggers. `cuts` bound the cut at each row's template, foreground first."""
        # Knots lie evenly in each class's count, and evenly in its logarithm for the tails.
        knots = []
        for rows in foreground, background:
            louder = rows.share_from(rows.statistic)
            marks = np.r_[np.linspace(louder[-1], 1, _KNOTS), np.geomspace(louder[-1], 1, _KNOTS)]
            knots.append(rows.statistic[np.searchsorted(-louder, -marks).clip(max=len(rows) - 1)])
        values = np.unique(np.concatenate(knots))
        shares = foreground.share_from(values), background.share_from(values)
        uncut = _without_cuts(foreground, cuts[: len(foreground)], values)
        return cls(values, *shares, emphasis(foreground, background, cuts, values), uncut)

    @property
    def excesses(self) -> Array:
        """The excess from each knot up to the next."""
        signals = self.thinned(self.uncut)
        louder = (1 - _BACKGROUND_PART) * signals + _BACKGROUND_PART * self.thinned(self.background)
        return _middles(louder) ** (-1 / _SIGNAL_SLOPE) - 1

    @property
    def quantiles(self) -> Array:
        """The share of quieter triggers at each knot, with the two classes counting equally."""
        return 1 - _middles((self.foreground + self.background) / 2)

    @property
    def unit(self) -> float:
        """The background's median excess."""
        return float(self.excesses[np.count_nonzero(self.thinned(self.background) > 0.5) - 1])

    def thinned(self, louder: Array) -> Array:
        """What shares from each knot up become once the triggers are weighted by `emphasis`."""
        weighted = (-np.diff(louder, append=0) * self.emphasis)[::-1].cumsum()[::-1]
        return weighted / weighted[0]

    def place(self, statistic: Array) -> np.ndarray:
        """The number of the knot at or below each statistic; 0 below the first."""
        return np.maximum(np.searchsorted(self.knots, statistic, "right") - 1, 0)

    def excess(self, statistic: Array) -> Array:
        """The excess of each statistic. Past either end of the triggers, it is that end's."""
        return self.excesses[self.place(statistic)]

    def density(self, statistic: Array) -> Array:
        """d quantile / d statistic, as a histogram. It is zero past the loudest trigger."""
        last = len(self.knots) - 1
        kept = np.append(np.arange(0, max(1, last - _GROUP // 2), _GROUP), last)
        louder = np.append((self.foreground + self.background)[kept[:-1]] / 2, 0)
        heights = np.append(-np.diff(louder) / np.diff(self.knots[kept]), 0)
        return heights[np.maximum(np.searchsorted(self.knots[kept], statistic) - 1, 0)]


def _without_cuts(signals: Rows, cuts: Array, knots: Array) -> Array:
    """The share of signals from each knot up, had no template been cut (Lynden-Bell's estimator).

    From one knot to the next, it falls as it does among the signals whose templates were open.
    """
    last = np.searchsorted(knots, signals.statistic, "right") - 1
    first = np.searchsorted(knots, cuts)
    # Near the threshold few templates are known to be open, so all signals count a little.
    weight = signals.weight * (first <= last), signals.weight * _ANY_TEMPLATE
    leaving = np.bincount(last, weight[0] + weight[1], len(knots))
    entering = np.bincount(first, weight[0], len(knots) + 1)[:-1]
    entering[0] += weight[1].sum()
    present = leaving[::-1].cumsum()[::-1] - (entering[::-1].cumsum()[::-1] - entering)
    staying = 1 - leaving / np.maximum(present, np.finfo(float).tiny)
    return np.r_[1, staying[:-1].clip(0).cumprod()]


def _middles(louder: Array) -> Array:
    return (louder + np.append(louder[1:], 0)) / 2
