"""Events reweighted to the inferred population, and set against what it predicts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from flowpop.cosmology import Array
from flowpop.data.samples import MASS_REDSHIFT, Samples
from flowpop.population.component import product
from flowpop.population.domain import Domain
from flowpop.population.model import PopulationModel, Values, as_columns, as_hyper
from flowpop.results.statistics import LEVELS, quantiles

_EVENT_SAMPLES = 2000
_DETECTED_SAMPLES = 50_000
_PIECE = 2000
_POSITIONS = 100


def compare_with_population(
    model: PopulationModel,
    values: Values,
    p_astro: Array,
    events: Sequence[Samples],
    detected: Samples,
) -> tuple[pd.DataFrame, dict[str, Array]]:
    """Each event's medians before and after reweighting, and cumulative counts for each axis.

    `p_astro` is (draw, event). For every draw, the observed catalogue takes one reweighted sample
    from each event that the draw makes real, and the predicted one as many found sources. The
    counts are stored as their 5, 50 and 95% levels.
    """
    factors = model.factors(as_hyper(values), Domain(model.support))
    random, draws = np.random.default_rng(0), len(p_astro)

    def weigh(samples: Samples, limit: int) -> tuple[Samples, Array]:
        if len(samples) > limit:
            samples = samples.select(random.choice(np.flatnonzero(samples.weight), limit))
        pieces = (samples.select(slice(n, n + _PIECE)) for n in range(0, len(samples), _PIECE))
        density = np.concatenate(
            [product(factors, as_columns(p.coordinates)).numpy() for p in pieces]
        )
        weights = (
            density * (model.measure(samples.coordinates) * samples.weight / samples.prior)[:, None]
        )
        return samples, np.broadcast_to(weights / (weights.sum(0) + 1e-300), (len(samples), draws))

    def pick(weights: Array, count: int) -> np.ndarray:
        rows = [np.searchsorted(np.cumsum(column), random.random(count)) for column in weights.T]
        return np.minimum(rows, len(weights) - 1)

    medians, picked = [], []
    for event, chance in zip(events, p_astro.T, strict=True):
        samples, weights = weigh(event, _EVENT_SAMPLES)
        row = {}
        for name in MASS_REDSHIFT:
            row[name] = _median(event[name], event.weight)
            row[f"{name}_reweighted"] = _median(samples[name], weights @ chance)
        medians.append(row)
        rows = pick(weights, 1)[:, 0]
        picked.append([samples[name][rows] for name in MASS_REDSHIFT])
    samples, weights = weigh(detected, _DETECTED_SAMPLES)
    rows, real = pick(weights, len(events)), random.random(p_astro.shape) < p_astro

    counts = {}
    for name, observed in zip(MASS_REDSHIFT, np.transpose(picked, (1, 2, 0)), strict=True):
        catalogues = {"observed": observed, "predicted": samples[name][rows]}
        counts[name] = np.linspace(0, max(one.max() for one in catalogues.values()), _POSITIONS)
        for kind, catalogue in catalogues.items():
            below = ((catalogue[..., None] <= counts[name]) & real[..., None]).sum(1)
            counts[f"{name}_{kind}"] = np.quantile(below, LEVELS, axis=0)
    return pd.DataFrame(medians), counts


def _median(values: Array, weights: Array) -> float:
    return float(quantiles(values, weights, 0.5)) if weights.any() else np.nan
