"""The Monte Carlo error of a result: the scatter that other samples and injections would give."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowpop.cosmology import Array

# Noise can make a product of two halves negative. No variance goes below this share of the square.
_FLOOR = 0.5


@dataclass(frozen=True, eq=False)
class MonteCarloError:
    """How far other posterior samples and injections, as many again, would move a result.

    Attributes:
        log_evidence: The standard deviation of ln Z.
        medians: That of each parameter's median, in the parameter's own unit.
        sketch: Random projections of each sample's effect on ln Z, (2, projections). The data
            alone decide the projections, so two results of the same data can be compared.
    """

    log_evidence: float
    medians: dict[str, float]
    sketch: Array

    def of_bayes_factor(self, other: "MonteCarloError") -> float:
        """The standard deviation of ln Z − ln Z′, for a result `other` of the same data.

        Two models share most of their noise, so it is far below either's `log_evidence`.
        """
        return math.sqrt(sum_of_squares(self.sketch - other.sketch))

    def to_dict(self) -> dict[str, Any]:
        """Plain numbers and lists, as a result file holds them."""
        return vars(self) | {"sketch": self.sketch.tolist()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "MonteCarloError":
        """The inverse of `to_dict`."""
        return cls(stored["log_evidence"], stored["medians"], np.array(stored["sketch"]))


def sum_of_squares(halves: Array) -> Array:
    """The sum of squares along the second axis, from two independent estimates along the first."""
    first, second = halves
    return np.maximum((first * second).sum(0), _FLOOR * np.square((first + second) / 2).sum(0))
