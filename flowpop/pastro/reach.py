"""How loud the background gets in each part of the bank, and what that leaves unknown."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from flowpop.cosmology import Array
from flowpop.pastro.rows import Rows
from flowpop.pastro.templates import TemplateSpace

# A part of the bank holds this share of the background's rows, but at least this many.
_PART = 0.02
_LEAST_ROWS = 200
_CENTRES = 512
_SAMPLE = 4096
# Where none was seen, a Poisson mean is below 3 with 95% confidence.
_UNSEEN = 3


@dataclass(frozen=True, eq=False)
class BackgroundReach:
    """Overlapping parts of the bank, each a ball in standardised template coordinates.

    Attributes:
        centres: The balls' centres, as (parts, columns).
        loudest: The statistic of each part's second loudest background trigger. The loudest of all
            might be a stray row.
        row_weight: The expected count that one of its background rows stands for.
        signals: Its expected number of signals.
    """

    centres: Array
    loudest: Array
    row_weight: Array
    signals: Array

    @classmethod
    def of(cls, foreground: Rows, background: Rows, space: TemplateSpace) -> "BackgroundReach":
        """Measure the parts on samples of the triggers, which include all the loudest noise."""
        signals = space.features(
            foreground.templates[foreground.quantiles((np.arange(_SAMPLE) + 0.5) / _SAMPLE)]
        )
        spread = np.unique(np.linspace(0, len(background) - 1, _SAMPLE).astype(int))
        noise = space.features(background.templates[spread])
        loud = background[np.union1d(spread, np.arange(len(background))[-_SAMPLE:])]
        loud_points = space.features(loud.templates)
        samples = signals, noise, loud_points[-_CENTRES:]
        centres = np.concatenate([points[:: -(-len(points) // _CENTRES)] for points in samples])
        centres = np.unique(centres, axis=0)
        share = min(max(_PART, _LEAST_ROWS / len(background)), 1)
        # The margin keeps in the ball every row of a template that lies on its surface.
        radius = KDTree(noise).query(centres, [round(share * len(noise))])[0] + 1e-9
        inside = cdist(centres, loud_points[::-1]) <= radius
        second = (inside.cumsum(1, dtype=np.int32) >= 2).argmax(1)
        found = KDTree(signals).query_ball_point(centres, radius[:, 0], return_length=True)
        return cls(
            centres,
            loud.statistic[::-1][second],
            np.array([loud.weight[::-1][rows].mean() for rows in inside]),
            foreground.weight.sum() * np.maximum(found, 0.5) / _SAMPLE,
        )

    def judge(self, features: Array, statistic: Array, louder: Array) -> tuple[np.ndarray, Array]:
        """Whether each candidate is past the background, and the least error of its p_astro.

        There, up to three rows' worth of noise could have gone unseen. Two errors span the share
        that they would make up of the triggers at least as loud as the candidate.

        Args:
            features: The candidates' standardised templates, as (rows, columns).
            statistic: Their statistics.
            louder: The share of all signals that are at least as loud as each.
        """
        part = KDTree(self.centres).query(features)[1]
        past, unseen = statistic > self.loudest[part], _UNSEEN * self.row_weight[part]
        return past, past * unseen / (unseen + self.signals[part] * louder) / 2
