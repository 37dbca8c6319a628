"""Putting any ranking statistic on one standard scale, using only the order of the triggers."""

from dataclasses import dataclass

import numpy as np

from flowpop.cosmology import Array
from flowpop.pastro.fade import emphasis
from flowpop.pastro.rows import Rows

# The number of signals louder than ρ̃² falls as (ρ̃²)^−3/2, since volume grows as distance³.
_SIGNAL_SLOPE = 1.5
# The background's weight in the count of louder triggers. It separates quiet triggers that have no
# signal between them.
_BACKGROUND_PART = 0.03
# The small weight that a signal has at statistics where the search may have cut its template.
_ANY_TEMPLATE = 0.02
# Knots are merged in groups of this many to measure a density.
_GROUP = 32


@dataclass(frozen=True, eq=False)
class Ranking:
    r"""The map from a search's ranking statistic to a standard scale, called the *excess*.

    $$
    \text{excess} = S^{-2/3} - 1
    $$

    $S$ is the fraction of signals that are louder. For sources spread evenly in space, the excess
    is SNR² / threshold − 1, whichever rising function of SNR² the search reports. It is constant
    between knots, because interpolating would make it depend on that function again.

    Attributes:
        knots: The statistics of a few thousand triggers, rising. The other arrays have its shape.
        foreground: The fraction of the foreground that is at least as loud as each knot.
        background: The same for the background.
        emphasis: The weight that the triggers at each knot get in a fit: see `fade`.
        uncut: What `foreground` would be if the search had the same threshold at every template.
    """

    knots: Array
    foreground: Array
    background: Array
    emphasis: Array
    uncut: Array

    @classmethod
    def of(cls, foreground: Rows, background: Rows, cuts: Array, fade_end: float) -> "Ranking":
        """Build the map from the `foreground` and `background` triggers.

        `cuts` is an upper bound on the search's cut at each row's template, foreground first.
        Triggers quieter than `fade_end` get little weight.
        """
        values = np.union1d(foreground.knots(), background.knots())
        shares = foreground.share_from(values), background.share_from(values)
        uncut = _without_cuts(foreground, cuts[: len(foreground)], values)
        return cls(values, *shares, emphasis(background, fade_end, values), uncut)

    @property
    def excesses(self) -> Array:
        """The excess between each knot and the next, as (knots,)."""
        signals = self.thinned(self.uncut)
        louder = (1 - _BACKGROUND_PART) * signals + _BACKGROUND_PART * self.thinned(self.background)
        return _middles(louder) ** (-1 / _SIGNAL_SLOPE) - 1

    @property
    def quantiles(self) -> Array:
        """The fraction of triggers quieter than each knot, with both classes counting equally."""
        return 1 - _middles((self.foreground + self.background) / 2)

    @property
    def unit(self) -> float:
        """The background's median excess, which sets the scale of the noise."""
        return float(self.excesses[np.count_nonzero(self.thinned(self.background) > 0.5) - 1])

    def thinned(self, louder: Array) -> Array:
        """Recompute the fractions `louder` than each knot, with triggers weighted by `emphasis`."""
        weighted = (-np.diff(louder, append=0) * self.emphasis)[::-1].cumsum()[::-1]
        return weighted / weighted[0]

    def place(self, statistic: Array) -> np.ndarray:
        """The index of the knot at or below each `statistic`. It is 0 below the first knot."""
        return np.maximum(np.searchsorted(self.knots, statistic, "right") - 1, 0)

    def excess(self, statistic: Array) -> Array:
        """The excess of each `statistic`. It stays constant beyond the range of the triggers."""
        return self.excesses[self.place(statistic)]

    def density(self, statistic: Array) -> Array:
        """The slope of `quantiles` at each `statistic`. It is zero past the loudest trigger."""
        last = len(self.knots) - 1
        kept = np.append(np.arange(0, max(1, last - _GROUP // 2), _GROUP), last)
        louder = np.append((self.foreground + self.background)[kept[:-1]] / 2, 0)
        heights = np.append(-np.diff(louder) / np.diff(self.knots[kept]), 0)
        return heights[np.maximum(np.searchsorted(self.knots[kept], statistic) - 1, 0)]


def _without_cuts(signals: Rows, cuts: Array, knots: Array) -> Array:
    """The fraction of signals louder than each knot, had no template been cut.

    This is Lynden-Bell's estimator for truncated data. From one knot to the next, the fraction
    falls as it does among those signals whose templates' cuts lie below the knot.
    """
    last = np.searchsorted(knots, signals.statistic, "right") - 1
    first = np.searchsorted(knots, cuts)
    # Near the threshold few templates are known to be uncut, so every signal counts a little.
    weight = signals.weight * (first <= last), signals.weight * _ANY_TEMPLATE
    leaving = np.bincount(last, weight[0] + weight[1], len(knots))
    entering = np.bincount(first, weight[0], len(knots) + 1)[:-1]
    entering[0] += weight[1].sum()
    present = leaving[::-1].cumsum()[::-1] - (entering[::-1].cumsum()[::-1] - entering)
    staying = 1 - leaving / np.maximum(present, np.finfo(float).tiny)
    return np.r_[1, staying[:-1].clip(0).cumprod()]


def _middles(louder: Array) -> Array:
    return (louder + np.append(louder[1:], 0)) / 2
