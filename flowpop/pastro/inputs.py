"""Converting a campaign's triggers into the arrays that the flows are trained on."""

import math
from dataclasses import dataclass

import numpy as np

from flowpop.cosmology import Array
from flowpop.pastro.bank import Bank
from flowpop.pastro.campaign import Campaign
from flowpop.pastro.ranking import Ranking


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The triggers of both classes, foreground first. Arrays are (rows,) unless stated.

    An excess is a statistic on the standard scale of `Ranking`.

    Attributes:
        features: The standardised templates and, for a discrete bank, `Bank.activity`, as (rows,
            inputs).
        position: Each row's excess, as a fractional index into `grid`.
        cut: An index into `grid` above which the search keeps the triggers of the row's template.
        is_signal: Whether each row is in the foreground.
        ranked: Whether it lies above any fade: see `fade`.
        count: Each row's weight, scaled so that each class sums to its effective number of rows,
            and then multiplied by `Ranking.emphasis`.
        loudness: The foreground's fraction of `count` among the rows with a similar statistic.
        grid: Rising excesses, spaced most closely where the odds change, as (grid points,).
        bank: The discrete bank, if the templates repeat.
        offset: The log of the ratio of the foreground's effective size to the background's.
    """

    features: Array
    position: Array
    cut: Array
    is_signal: np.ndarray
    ranked: np.ndarray
    count: Array
    loudness: Array
    grid: Array
    bank: Bank | None
    offset: float

    @classmethod
    def of(cls, campaign: Campaign, grid_points: int) -> "TrainingSet":
        """Prepare the triggers of `campaign`, with a grid of `grid_points` excesses."""
        classes, ranking = campaign.classes, campaign.ranking
        grid = _grid(ranking, grid_points)
        knot = ranking.place(np.concatenate([rows.statistic for rows in classes]))
        positions = np.interp(ranking.excesses, grid, np.arange(grid_points))
        position, cut = positions[knot], positions[ranking.place(campaign.cuts)]
        is_signal = np.arange(len(knot)) < len(campaign.foreground)
        count = np.concatenate([r.weight * (r.effective_size / r.weight.sum()) for r in classes])
        count, ranked = count * ranking.emphasis[knot], ranking.emphasis[knot] == 1
        offset = math.log(classes[0].effective_size / classes[1].effective_size)
        cell = position.astype(int)
        # Adding half a row of each class keeps the fraction away from exactly 0 and 1.
        shares = (np.bincount(cell, count * is_signal) + 0.5) / (np.bincount(cell, count) + 1)
        loudness = shares[cell]
        features = campaign.coverage.space.features(np.concatenate([r.templates for r in classes]))
        bank = Bank.of(features[~is_signal], features, loudness)
        if bank is not None:
            features = np.column_stack([features, bank.activity(features, loudness)])
        return cls(features, position, cut, is_signal, ranked, count, loudness, grid, bank, offset)


def _grid(ranking: Ranking, points: int) -> Array:
    """Excesses that resolve the bulk of the triggers, the background's tail, and loud signals.

    They are evenly spaced in a weighted sum of three scales, one for each of those: the cumulative
    count of triggers, the log of the louder background's count, and ln(1 + excess).
    """
    signals, noise = (
        np.r_[1, ranking.thinned(s)] for s in (ranking.foreground, ranking.background)
    )
    log_noise = np.log(np.maximum(noise, noise[noise > 0].min() / 2))
    logs = np.log1p(np.r_[0, ranking.excesses])
    blend = 0.45 * (1 - (signals + noise) / 2) + 0.4 * log_noise / log_noise[-1]
    blend += 0.15 * logs / logs[-1]
    return np.expm1(np.interp(np.linspace(0, blend[-1], points), blend, logs))
