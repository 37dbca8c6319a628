"""Summaries of weighted draws."""

from collections.abc import Sequence

import numpy as np

from flowpop.cosmology import Array

LEVELS = (0.05, 0.5, 0.95)


def quantiles(values: Array, weights: Array, levels: float | Sequence[float] = LEVELS) -> Array:
    """The quantiles of weighted `values`, (N,), at `levels`: by default 5, 50 and 95%."""
    return np.quantile(values, np.array(levels), weights=weights, method="inverted_cdf").astype(
        float
    )


def _resample(weights: Array, count: int) -> np.ndarray:
    """Indices of `count` equally weighted draws, by systematic resampling."""
    return np.searchsorted(np.cumsum(weights / weights.sum()), (np.arange(count) + 0.5) / count)


def kish_size(weights: Array) -> float:
    """How many equally weighted draws these weights are worth: (Σw)² / Σw²."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def equally_weighted(weights: Array, count: int | None = None) -> np.ndarray:
    """As many indices as the weights are worth, or `count` spread evenly among those."""
    rows = _resample(weights, round(kish_size(weights)))
    return rows if count is None else rows[np.arange(count) * len(rows) // count]
