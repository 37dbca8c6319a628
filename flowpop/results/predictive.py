"""Events reweighted to the inferred population, and set against what it predicts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from flowpop.cosmology import Array
from flowpop.data.samples import MASS_REDSHIFT, Event
from flowpop.integrals.integrator import Batch, SampleSum
from flowpop.integrals.reduction import thinned
from flowpop.population.priors import Hyper
from flowpop.results.statistics import LEVELS, quantiles

_EVENT_SAMPLES = 2048
_DETECTED_SAMPLES = 50_000
_POSITIONS = 100


def compare_with_population(
    hyper: Hyper, p_astro: Array, events: Sequence[Event], sums: SampleSum, detected: SampleSum
) -> tuple[pd.DataFrame, dict[str, Array]]:
    """Each event's medians before and after reweighting, and cumulative counts for each axis.

    For every draw of `hyper`, the observed catalogue takes one reweighted sample from each event
    that the draw makes real, and the predicted one as many found sources. The counts are stored as
    their 5, 50 and 95% levels.

    Args:
        hyper: Posterior draws.
        p_astro: Each event's, under each draw: (draws, events).
        events: The events.
        sums: The sums over their samples.
        detected: The sum over found sources. Only its first set is used.
    """
    random, batch = np.random.default_rng(0), Batch(hyper)
    sums = sums.on(thinned(sums.integrand, _EVENT_SAMPLES))
    detected = detected.on(thinned(detected.integrand, _DETECTED_SAMPLES))

    def weigh(own: SampleSum, index: int) -> tuple[dict[str, Array], Array]:
        """One set's sources, and their shares (draws, sources) of its sum."""
        rows = slice(*map(int, own.integrand.starts[index : index + 2]))
        if rows.start == rows.stop:
            return dict.fromkeys(MASS_REDSHIFT, np.full(1, np.nan)), np.zeros((len(p_astro), 1))
        weights = own.summands(batch, rows).T.contiguous().double().cpu().numpy()
        sources = {name: own.integrand.sources[name][rows] for name in MASS_REDSHIFT}
        return sources, weights / (weights.sum(1, keepdims=True) + 1e-300)

    def pick(weights: Array, count: int) -> np.ndarray:
        rows = [np.searchsorted(one, random.random(count)) for one in np.cumsum(weights, axis=1)]
        return np.minimum(rows, weights.shape[1] - 1)

    medians, picked = [], []
    for index, (event, chance) in enumerate(zip(events, p_astro.T, strict=True)):
        sources, weights = weigh(sums, index)
        row, mean = {}, chance @ weights
        for name in MASS_REDSHIFT:
            row[name] = _median(event.samples[name], event.samples.weight)
            row[f"{name}_reweighted"] = _median(sources[name], mean)
        medians.append(row)
        rows = pick(weights, 1)[:, 0]
        picked.append([sources[name][rows] for name in MASS_REDSHIFT])
    sources, weights = weigh(detected, 0)
    rows, real = pick(weights, len(events)), random.random(p_astro.shape) < p_astro

    counts = {}
    for name, observed in zip(MASS_REDSHIFT, np.transpose(picked, (1, 2, 0)), strict=True):
        catalogues = {"observed": observed, "predicted": sources[name][rows]}
        top = np.nanmax([*observed.ravel(), *catalogues["predicted"].ravel(), 0])
        counts[name] = np.linspace(0, top, _POSITIONS)
        for kind, catalogue in catalogues.items():
            below = ((catalogue[..., None] <= counts[name]) & real[..., None]).sum(1)
            counts[f"{name}_{kind}"] = np.quantile(below, LEVELS, axis=0)
    return pd.DataFrame(medians), counts


def _median(values: Array, weights: Array) -> float:
    return float(quantiles(values, weights, 0.5)) if weights.any() else np.nan
