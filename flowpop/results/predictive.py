"""Events reweighted to the inferred population, and set against what it predicts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.data.samples import MASS_REDSHIFT, SPINS, Event
from flowpop.integrals.integrator import Batch, SampleSum
from flowpop.integrals.reduction import thinned
from flowpop.population.coordinates import EFFECTIVE_SPINS, as_columns, coordinate
from flowpop.population.expansion.frame import Shifts, shifted
from flowpop.population.priors import Hyper
from flowpop.results import misfit
from flowpop.results.classes import class_shares
from flowpop.results.statistics import LEVELS, quantiles, resample

# No more than this many of an event's samples, and of the found injections, are used.
_EVENT_SAMPLES, _DETECTED_SAMPLES = 2048, 50_000
# A result keeps at most and at least this many reweighted samples of each event. Between those
# limits, it keeps this many in all.
_MOST_KEPT, _FEWEST_KEPT, _ALL_KEPT = 1000, 100, 300_000
# The predicted distribution is summed in this many bins, and stored at every fourth edge.
_BINS, _STRIDE = 396, 4
_ROWS_AT_ONCE = 4096
_SUFFIXES = ("_q05", "", "_q95")


class Comparison(NamedTuple):
    """The parts of a result that `compare_with_population` gives.

    Attributes:
        events: Each event's medians and 90% intervals, before and after reweighting, and any
            `class_shares`.
        event_samples: For each coordinate, the reweighted samples, (events, samples).
        predictive: For each coordinate, the observed and the predicted counts, and a p-value.
            `coordinates` is the number of those, for which the p-values allow.
    """

    events: pd.DataFrame
    event_samples: dict[str, np.ndarray]
    predictive: dict[str, Array]


def compare_with_population(
    hyper: Hyper, p_astro: Array, events: Sequence[Event], sums: SampleSum, detected: SampleSum
) -> Comparison:
    """Each event before and after reweighting, and a predictive check in each coordinate.

    For every draw of `hyper`, the observed catalogue takes one reweighted sample from each event
    that the draw makes real, and the predicted one as many found sources.

    Args:
        hyper: Posterior draws.
        p_astro: Each event's probability of being a signal under each draw, (draws, events).
        events: The events.
        sums: The sums over their samples.
        detected: The sum over found sources. Only its first set is used.
    """
    random, batch = np.random.default_rng(0), Batch(hyper)
    sums, detected = _at_most(sums, _EVENT_SAMPLES), _at_most(detected, _DETECTED_SAMPLES)
    found_rows = slice(0, int(detected.integrand.starts[1]))
    found = {name: values[found_rows] for name, values in detected.integrand.sources.items()}
    checked = _checked_axes(found)
    count = int(np.clip(_ALL_KEPT // len(events), _FEWEST_KEPT, _MOST_KEPT))
    axes = [a for a in (*MASS_REDSHIFT, *SPINS, "chi_eff") if any(a in _kept(e) for e in events)]
    kept = {axis: np.full((len(events), count), np.nan, dtype=np.float32) for axis in axes}
    observed = {axis: np.full(p_astro.shape, np.nan) for axis in checked}
    found_shares = _shares(detected, batch, found_rows)
    found_mean = _array(found_shares.mean(1))
    edges = {axis: misfit.cell_edges(coordinate(found, axis), found_mean) for axis in checked}
    leanings = np.zeros((*p_astro.shape, len(checked), misfit.WAVES))
    table, moving = [], sums.integrand.model.frame
    shifts = moving.shifts(hyper) if moving else None
    for index, (event, chance) in enumerate(zip(events, p_astro.T, strict=True)):
        samples, rows = event.samples, slice(*map(int, sums.integrand.starts[index : index + 2]))
        table.append(_intervals(samples.coordinates, samples.weight, ""))
        shares = _shares(sums, batch, rows)
        if not (mean := _array(shares @ shares.new_tensor(chance))).any():
            continue
        sources = {axis: x[sums.integrand.rows[rows]] for axis, x in samples.coordinates.items()}
        true = sources
        if shifts:
            true = _at_some_draw(sources, shifts, shares * shares.new_tensor(chance), random)
        table[-1] |= _intervals(true, mean, "_reweighted")
        table[-1] |= class_shares(sums.integrand.model, true, mean)
        chosen = random.permutation(resample(mean, count))
        for axis in _kept(event):
            kept[axis][index] = true[axis][chosen]
        picked = _array(_pick(shares.T, random))
        places = {axis: coordinate(sources, axis) for axis in checked}
        for axis in checked:
            observed[axis][:, index] = places[axis][picked]
        leanings[:, index] = _means(_waves(places, edges), shares)

    real = random.random(p_astro.shape) < p_astro
    predictive = {"coordinates": np.array(len(checked), dtype=float)}
    places = {axis: coordinate(found, axis) for axis in checked}
    predicted = _means(heights := _waves(places, edges), found_shares)
    sizes = _array(found_shares.square().mean(1).sqrt())
    noise = (heights - predicted.mean(0)) * sizes[:, None, None]
    for number, axis in enumerate(checked):
        catalogues = [np.sort(x[own]) for x, own in zip(observed[axis], real, strict=True)]
        predictive |= _counts(axis, catalogues, places[axis], found_shares, found_mean, random)
        covariance = noise[:, number].T @ noise[:, number]
        chance = misfit.p_value(leanings[:, :, number], predicted[:, number], covariance, p_astro)
        predictive[f"{axis}_p_value"] = np.array(misfit.among(len(checked), chance))
    frame = pd.DataFrame(table)
    # An event with no sample inside the population still has its columns.
    blank = {f"{a}_reweighted": np.nan for a in MASS_REDSHIFT if f"{a}_reweighted" not in frame}
    return Comparison(frame.assign(**blank), kept, predictive)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()


def _waves(places: Mapping[str, Array], edges: Mapping[str, Array]) -> Array:
    """The test's waves along each coordinate, (sources, coordinates, waves)."""
    return np.stack([misfit.waves(places[axis], own) for axis, own in edges.items()], axis=1)


def _means(heights: Array, shares: Tensor) -> Array:
    """The mean of `heights`, (sources, ...), under each column of `shares`, as (draws, ...)."""
    return _array(torch.tensordot(shares.T, torch.from_numpy(heights).to(shares), 1))


def _pick(weights: Tensor, random: np.random.Generator) -> Tensor:
    """For each row of `weights`, a column that is drawn in proportion to them."""
    below = weights.cumsum(1)
    levels = below[:, -1:] * below.new_tensor(random.random((len(below), 1)))
    return (below[:, :-1] < levels).sum(1)


def _at_most(sums: SampleSum, count: int) -> SampleSum:
    """`sums`, thinned to about `count` rows of each set if any set has more."""
    is_larger = np.diff(sums.integrand.starts).max() > count
    return sums.on(thinned(sums.integrand, count)) if is_larger else sums


def _at_some_draw(
    sources: Mapping[str, Array], shifts: Shifts, weights: Tensor, random: np.random.Generator
) -> dict[str, Array]:
    """Each source in the cosmology of one draw, which its `weights` (sources, draws) pick."""
    columns = as_columns(sources, sources, weights.device)
    shift = shifts.at(columns["redshift"])[0].gather(1, _pick(weights, random)[:, None])
    return {axis: _array(column[:, 0]) for axis, column in shifted(columns, shift).items()}


def _kept(event: Event) -> list[str]:
    return [a for a in (*MASS_REDSHIFT, *SPINS, "chi_eff") if a in event.samples.coordinates]


def _checked_axes(found: Mapping[str, Array]) -> list[str]:
    """The model's coordinates, and the effective spins where those follow from them."""
    follow = all(axis in found for axis in SPINS)
    effective = [axis for axis in EFFECTIVE_SPINS if axis in found or follow]
    return [*MASS_REDSHIFT, *(axis for axis in SPINS if axis in found), *effective]


def _shares(sums: SampleSum, batch: Batch, rows: slice) -> Tensor:
    """Each of these rows' share of their sum, (rows, draws)."""
    if rows.start == rows.stop:
        return batch["rate"].new_zeros(0, len(batch["rate"]))
    starts = range(rows.start, rows.stop, _ROWS_AT_ONCE)
    parts = [sums.summands(batch, slice(n, min(n + _ROWS_AT_ONCE, rows.stop))) for n in starts]
    weights = torch.cat(parts).double()
    return weights.div_(weights.sum(0) + 1e-300)


def _intervals(sources: Mapping[str, Array], weights: Array, kind: str) -> dict[str, float]:
    spin = ["chi_eff"] if {"chi_eff", "a_1"} & sources.keys() else []
    return {
        f"{axis}{kind}{suffix}": level
        for axis in (*MASS_REDSHIFT, *spin)
        for suffix, level in zip(
            _SUFFIXES, quantiles(coordinate(sources, axis), weights), strict=True
        )
    }


def _counts(
    axis: str,
    catalogues: list[Array],
    found: Array,
    shares: Tensor,
    mean: Array,
    random: np.random.Generator,
) -> dict[str, Array]:
    """Cumulative counts of each draw's sorted catalogue and of a predicted one.

    Args:
        axis: The name of the coordinate.
        catalogues: For each draw, that coordinate of the observed events, in rising order.
        found: That coordinate of the found sources, (sources,).
        shares: Each found source's share of the expected detections, (sources, draws).
        mean: The mean of those shares over the draws, (sources,).
        random: The source of random numbers.
    """
    catalogues = [values[np.isfinite(values)] for values in catalogues]
    # The axis ends at the furthest event, or where all but a thousandth of the found sources do.
    ends = quantiles(found, mean, [1e-3, 1 - 1e-3]) if mean.any() else np.array([0.0, 1.0])
    ends = np.concatenate([ends, *catalogues])
    edges = np.linspace(ends.min(), ends.max(), _BINS + 1)
    bins = np.ceil((found - edges[0]) / (edges[1] - edges[0] or 1)).clip(0, len(edges)).astype(int)
    empty = shares.new_zeros(len(edges) + 1, shares.shape[1])
    binned = _array(empty.index_add_(0, torch.from_numpy(bins).to(shares.device), shares))
    observed, predicted = [], []
    for values, below in zip(catalogues, binned[:-1].cumsum(0).T, strict=True):
        count = len(values)
        observed.append(np.searchsorted(values, edges[::_STRIDE], side="right"))
        predicted.append(np.searchsorted(np.sort(random.random(count)), below[::_STRIDE]))
    return {
        axis: edges[::_STRIDE],
        f"{axis}_observed": np.quantile(observed, LEVELS, axis=0),
        f"{axis}_predicted": np.quantile(predicted, LEVELS, axis=0),
    }
