"""The Monte Carlo error of a result: the scatter that other samples and injections would give."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowpop.cosmology import Array

# The product of two noisy estimates can come out too small, or even negative. So a variance is
# never taken to be less than this share of the square of their mean.
_FLOOR = 0.5


@dataclass(frozen=True, eq=False)
class MonteCarloError:
    """How far a result would move with a new set of posterior samples and injections.

    The new set is taken to be as large as the one that was used.

    Attributes:
        log_evidence: The standard deviation of ln Z.
        medians: The standard deviation of each parameter's median, in the parameter's own unit.
        sketch: Random projections of each sample's effect on ln Z, (2, projections). The two rows
            are estimates from two halves of the posterior draws. The projections depend only on
            the data, so two results of the same data can be compared.
    """

    log_evidence: float
    medians: dict[str, float]
    sketch: Array

    def of_bayes_factor(self, other: "MonteCarloError") -> float:
        """The Monte Carlo error of the ln Bayes factor between this result and another.

        Two models of the same data share most of their noise, so this is far below the error of
        either ln Z.

        Args:
            other: The errors of a result with the same events and injections.
        """
        return math.sqrt(sum_of_squares(self.sketch - other.sketch))

    def to_dict(self) -> dict[str, Any]:
        """The attributes as plain numbers and lists, as a result file holds them."""
        return vars(self) | {"sketch": self.sketch.tolist()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "MonteCarloError":
        """Rebuild the errors from the dictionary that `to_dict` gave."""
        return cls(stored["log_evidence"], stored["medians"], np.array(stored["sketch"]))


def sum_of_squares(halves: Array) -> Array:
    """Estimate Σ x² from two independent, noisy estimates of x, without adding their noise.

    Args:
        halves: The two estimates, (2, terms, ...).

    Returns:
        The sum over the terms, with the shape of the remaining axes.
    """
    first, second = halves
    return np.maximum((first * second).sum(0), _FLOOR * np.square((first + second) / 2).sum(0))
