"""How often each template of a discrete bank fires.

Neighbouring templates can have very different rates of noise, which no smooth function of their
columns follows. The number of quiet and of loud triggers on a template tells the network about it.
The counts ignore which file a trigger is from, so they cannot give away its class.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from flowpop.cosmology import Array

# The bank is discrete if at most this share of the background is alone on its template, and at most
# this share of the foreground is on none of the background's.
_MOST_ALONE = 0.05
_MOST_OFF = 0.2
# Files round differently, so a row is on a template within this share of the bank's spacing.
_ROUNDING = 0.02


@dataclass(frozen=True, eq=False)
class Bank:
    """The distinct templates of the background. Any other template counts as the nearest of them.

    Attributes:
        templates: Standardised templates, as (templates, columns).
        counts: The quiet and the loud triggers on each, as (templates, 2).
        typical: The mean of ln(1 + counts) over the triggers, as (2,).
    """

    templates: Array
    counts: Array
    typical: Array

    @classmethod
    def of(cls, noise: Array, features: Array, loudness: Array) -> "Bank | None":
        """The bank, or None if the templates do not repeat.

        Args:
            noise: The background's standardised templates, as (rows, columns).
            features: Those of the triggers of both classes.
            loudness: For each of the latter, the share of signals among triggers of its statistic.
        """
        templates, repeats = np.unique(noise, axis=0, return_counts=True)
        if np.count_nonzero(repeats == 1) > _MOST_ALONE * len(noise):
            return None
        tree = KDTree(templates)
        distance, nearest = tree.query(features)
        spacing = np.median(tree.query(templates, k=2)[0][:, 1])
        # Repeated background rows make no bank: the injections must fall on the same templates.
        if np.count_nonzero(distance > _ROUNDING * spacing) > _MOST_OFF * (
            len(features) - len(noise)
        ):
            return None
        counts: Array = np.column_stack(
            [np.bincount(nearest, part, len(templates)) for part in (1 - loudness, loudness)]
        )
        return cls(templates, counts, np.log1p(counts[nearest]).mean(0))

    def activity(self, features: Array, loudness: Array | None = None) -> Array:
        """ln of the counts on each template over the typical ones, as (rows, 2).

        With their `loudness`, the rows are triggers, which must not count themselves: a candidate
        is not counted either.
        """
        counts = self.counts[KDTree(self.templates).query(features)[1]]
        if loudness is not None:
            counts = counts - np.column_stack([1 - loudness, loudness])
        return np.log1p(counts) - self.typical
