"""Summaries of weighted draws."""

import numpy as np
from numpy.typing import ArrayLike

from flowpop.cosmology import Array

LEVELS = (0.05, 0.5, 0.95)


def quantiles(values: Array, weights: Array, levels: ArrayLike = LEVELS) -> Array:
    return np.quantile(values, levels, weights=weights, method="inverted_cdf")


def resample(weights: Array, count: int) -> np.ndarray:
    """Indices of `count` equally weighted draws, by systematic resampling."""
    return np.searchsorted(np.cumsum(weights / weights.sum()), (np.arange(count) + 0.5) / count)


def kish_size(weights: Array) -> float:
    return float(weights.sum() ** 2 / np.square(weights).sum())
