"""How loud the background gets in each part of the template bank.

For a candidate louder than that, the noise rate was not measured, and p_astro is less certain.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from flowpop.cosmology import Array
from flowpop.pastro.rows import Rows
from flowpop.pastro.templates import TemplateSpace

# A part of the bank holds this fraction of the background's rows, but at least `_LEAST_ROWS`.
_PART = 0.02
_LEAST_ROWS = 200
# The parts are centred on up to this many each of signals, noise triggers and loud noise triggers.
_CENTRES = 512
# The number of triggers of each class from which the parts are measured.
_SAMPLE = 4096
# If no event is seen, the mean of a Poisson distribution is below 3 with 95% confidence.
_UNSEEN = 3


@dataclass(frozen=True, eq=False)
class BackgroundReach:
    """The loudest background in overlapping parts of the bank.

    Each part is a ball in standardised template coordinates.

    Attributes:
        centres: The balls' centres, as (parts, columns). The other arrays are (parts,).
        loudest: The statistic of each part's second loudest background trigger. The very loudest is
            ignored, since it could be an outlier.
        row_weight: The expected count that one of its background rows stands for.
        signals: Its expected number of signals.
    """

    centres: Array
    loudest: Array
    row_weight: Array
    signals: Array

    @classmethod
    def of(cls, foreground: Rows, background: Rows, space: TemplateSpace) -> "BackgroundReach":
        """Measure the parts from the `foreground` and `background`, standardised by `space`.

        It uses a sample of the triggers, which includes all of the loudest noise.
        """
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
        """Find the candidates that are louder than the background, and a floor for their errors.

        Up to three rows' worth of noise could have gone unseen there. The floor is half of the
        fraction that they would make up of all triggers as loud as the candidate.

        Args:
            features: The candidates' standardised templates, as (rows, columns).
            statistic: Their statistics, as (rows,).
            louder: The fraction of all signals that are at least as loud as each.

        Returns:
            Whether each is past the background, and the smallest error of its p_astro (0 if not).
        """
        part = KDTree(self.centres).query(features)[1]
        past, unseen = statistic > self.loudest[part], _UNSEEN * self.row_weight[part]
        return past, past * unseen / (unseen + self.signals[part] * louder) / 2
