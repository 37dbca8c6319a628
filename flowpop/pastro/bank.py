"""Counting the triggers on each template, for a search whose bank has a discrete set of them.

Neighbouring templates can have very different noise rates, which no smooth function of their
parameters can follow. So the network is also given the numbers of quiet and of loud triggers on
each template. The counts pool both classes, so they cannot reveal which class a trigger belongs to.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from flowpop.cosmology import Array

# The bank counts as discrete if at most this fraction of the background is alone on its template,
_MOST_ALONE = 0.05
# and at most this fraction of the foreground is on a template that the background lacks.
_MOST_OFF = 0.2
# Files round differently, so a row is on a template if within this fraction of the bank's spacing.
_ROUNDING = 0.02


@dataclass(frozen=True, eq=False)
class Bank:
    """The distinct templates of the background, with their trigger counts.

    Any other template is treated as the nearest of them.

    Attributes:
        templates: The standardised templates, as (templates, columns).
        counts: The numbers of quiet and of loud triggers on each, as (templates, 2).
        typical: The mean of ln(1 + counts) over all triggers, as (2,).
    """

    templates: Array
    counts: Array
    typical: Array

    @classmethod
    def of(cls, noise: Array, features: Array, loudness: Array) -> "Bank | None":
        """Find the bank. Return None if the templates do not repeat, so that there is none.

        Args:
            noise: The background's standardised templates, as (rows, columns).
            features: The standardised templates of both classes, as (triggers, columns).
            loudness: For each of those triggers, the fraction of signals among triggers with a
                similar statistic. It counts as that much of a loud trigger, and the rest of a quiet
                one.
        """
        templates, repeats = np.unique(noise, axis=0, return_counts=True)
        if np.count_nonzero(repeats == 1) > _MOST_ALONE * len(noise):
            return None
        tree = KDTree(templates)
        distance, nearest = tree.query(features)
        spacing = np.median(tree.query(templates, k=2)[0][:, 1])
        # Repeats in the background alone are not enough: injections must use the same templates.
        off_bank = np.count_nonzero(distance > _ROUNDING * spacing)
        if off_bank > _MOST_OFF * (len(features) - len(noise)):
            return None
        counts: Array = np.column_stack(
            [np.bincount(nearest, part, len(templates)) for part in (1 - loudness, loudness)]
        )
        return cls(templates, counts, np.log1p(counts[nearest]).mean(0))

    def nearest(self, features: Array) -> np.ndarray:
        """The index of the template that is nearest to each row of `features` (rows, columns)."""
        return KDTree(self.templates).query(features)[1]

    def activity(self, features: Array, loudness: Array | None = None) -> Array:
        """The log of the quiet and loud counts on each row's template, relative to typical ones.

        Args:
            features: Standardised templates, as (rows, columns).
            loudness: As in `of`, if the rows are the counted triggers themselves. Each is then
                taken out of its own count, so that it is treated as a new candidate would be.

        Returns:
            An array of shape (rows, 2).
        """
        counts = self.counts[self.nearest(features)]
        if loudness is not None:
            counts = counts - np.column_stack([1 - loudness, loudness])
        return np.log1p(counts) - self.typical
