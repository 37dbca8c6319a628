"""One class of triggers, foreground or background, as sorted arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowpop.cosmology import Array
from flowpop.data.tables import numeric_column
from flowpop.data.triggers import Triggers
from flowpop.weights import kish_size

# The number of knots on each of a linear and a logarithmic scale.
_KNOTS = 1024


@dataclass(frozen=True, eq=False)
class Rows:
    """The triggers of one class, sorted from the quietest to the loudest. It can be indexed.

    Attributes:
        templates: The template columns, as (rows, columns).
        statistic: The ranking statistic, as (rows,).
        weight: The expected count that each row stands for, as (rows,).
    """

    templates: Array
    statistic: Array
    weight: Array

    @classmethod
    def of(cls, sets: Sequence[Triggers], columns: Sequence[str]) -> "Rows":
        """The rows of all `sets` with a positive weight and a finite statistic.

        `columns` names the template columns.
        """
        templates = [
            np.concatenate([numeric_column(part.table, name, part.source) for part in sets])
            for name in columns
        ]
        statistic = np.concatenate([part.statistic for part in sets])
        weight = np.concatenate([part.weight for part in sets])
        order = np.lexsort([weight, *templates, statistic])
        order = order[np.isfinite(statistic[order]) & (weight[order] > 0)]
        return cls(np.column_stack(templates)[order], statistic[order], weight[order])

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, rows: slice | np.ndarray) -> "Rows":
        return Rows(self.templates[rows], self.statistic[rows], self.weight[rows])

    @property
    def effective_size(self) -> float:
        """The number of equally weighted rows that would be as informative (Kish's formula)."""
        return kish_size(self.weight)

    def starting_at(self, statistic: float) -> "Rows":
        """The rows whose statistic is at least `statistic`."""
        return self[np.searchsorted(self.statistic, statistic) :]

    def share_from(self, statistic: Array) -> Array:
        """The fraction of the total weight in rows at least as loud as each `statistic`."""
        louder = np.append(np.cumsum(self.weight[::-1])[::-1], 0)
        return louder[np.searchsorted(self.statistic, statistic)] / louder[0]

    def knots(self) -> Array:
        """Statistics that lie evenly in the count of louder rows, and evenly in its logarithm."""
        louder = self.share_from(self.statistic)
        marks = np.r_[np.linspace(louder[-1], 1, _KNOTS), np.geomspace(louder[-1], 1, _KNOTS)]
        return self.statistic[np.searchsorted(-louder, -marks).clip(max=len(self) - 1)]

    def quantiles(self, shares: Array | Sequence[float]) -> np.ndarray:
        """The indices of the rows below which the fractions `shares` of the total weight lie."""
        cumulative = np.cumsum(self.weight)
        return np.searchsorted(cumulative, np.multiply(shares, cumulative[-1]))
