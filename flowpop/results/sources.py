"""The inferred population's mergers: percentiles of a coordinate, and random draws."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from flowpop.cosmology import Array
from flowpop.errors import InputError
from flowpop.population.priors import Hyper, batch_size, select
from flowpop.population.summaries.drawing import Coordinates, accept
from flowpop.population.summaries.point_sums import Points
from flowpop.population.summaries.spanning import corrected
from flowpop.results.integration import RegionRate, rough_count
from flowpop.results.regions import values_of
from flowpop.results.symbols import COORDINATES

# A percentile is read from a histogram of this many points in this many bins.
_PERCENTILE_POINTS, _PERCENTILE_BINS = 2**18, 1024
# What `spanning` leaves over may have this error in the rate of a tail, on its own few points.
_TAIL_ERROR = 1e-2
# Its rough sum has this many times fewer points than the precise one.
_ROUGH_DIVISOR = 8
# Sources come from this many posterior draws, each normalised with this many points.
_SOURCE_DRAWS, _NORMALISING_POINTS = 200, 2**13
# Each proposed source is tried under this many of them, since a call costs more than its points.
_DRAWS_AT_ONCE = 10
_EMPTY = "At some posterior draws the population has no mergers in this region."


def percentiles(
    parts: Sequence[RegionRate],
    hyper: Hyper,
    axis: str,
    share: float,
    count: int = _PERCENTILE_POINTS,
) -> Array:
    """At each draw of `hyper`, the value of `axis` below which a `share` of the rate lies.

    The rate is the sum over `parts`, at `count` points each. The result is (draws,).
    """
    points = [part.points(count) for part in parts]
    values = [values_of(own.sources, axis) for own in points]
    if not any(map(len, values)):
        raise InputError(_EMPTY)
    edges = np.quantile(np.concatenate(values), np.linspace(0, 1, _PERCENTILE_BINS + 1))

    def rates_below(chosen: Hyper, sets: Sequence[Points]) -> Array:
        rates = np.zeros((len(edges), batch_size(chosen)))
        for part, own in zip(parts, sets, strict=True):
            bins = np.searchsorted(edges[1:-1], values_of(own.sources, axis))
            rates[1:] += part.binned(own, chosen, [bins], _PERCENTILE_BINS)[0]
        return rates.cumsum(0)

    def precise(rows: np.ndarray) -> Array:
        return rates_below(select(hyper, torch.from_numpy(rows)), points) / scale[rows]

    # A tail holds few points, and a sharp edge may lie between them. So this rough sum has more.
    rough = rates_below(hyper, [part.points(count // _ROUGH_DIVISOR) for part in parts])
    scale = np.where(rough[-1] > 0, rough[-1], 1)
    rough /= scale
    few = [part.points(rough_count(parts)) for part in parts]
    terms = np.concatenate([part.terms(own, hyper) for part, own in zip(parts, few, strict=True)])
    # A point matters by its part of the least tail that holds it, whose rate must be precise.
    tails = np.minimum(rough.min(1), 1 - rough.max(1)).clip(min=min(share, 1 - share))
    places = np.concatenate([values_of(own.sources, axis) for own in few])
    terms /= scale
    terms /= np.interp(places, edges, tails)[:, None]
    below = corrected(rough, terms, precise, _TAIL_ERROR)
    if not (below[-1] > 0).all():
        raise InputError(_EMPTY)
    return np.array([np.interp(share * x[-1], x, edges) for x in np.maximum.accumulate(below).T])


def draw_population(
    parts: Sequence[RegionRate], hyper: Hyper, count: int, random: np.random.Generator
) -> pd.DataFrame:
    """`count` mergers of `parts`. The column `draw` gives the point of `hyper` behind each."""
    chosen = random.permutation(batch_size(hyper))[:_SOURCE_DRAWS]
    few = {name: values[chosen] for name, values in hyper.items()}
    totals = np.sum([part.total(few, _NORMALISING_POINTS) for part in parts], axis=0)
    if not totals.all():
        raise InputError(_EMPTY)

    groups = np.array_split(np.arange(len(chosen)), max(len(chosen) // _DRAWS_AT_ONCE, 1))

    def propose(size: int) -> tuple[Coordinates, Array]:
        each, blocks, weights = -(-size // len(groups) // len(parts)), [], []
        for group, part in itertools.product(groups, parts):
            points, _ = part.place(random.random((part.dimension, each)))
            terms = part.terms(points, select(few, torch.from_numpy(group))) / totals[group]
            # A source is weighted by the group's whole density, and belongs to one of its draws.
            below = terms.cumsum(1)
            owners = (below[:, :-1] < below[:, -1:] * random.random((len(terms), 1))).sum(1)
            labels = {
                "draw": chosen[group[owners]],
                "subpopulation": np.full(len(terms), part.index),
            }
            weights.append(below[:, -1] * each)
            blocks.append({**points.sources} | labels)
        sources = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
        return sources, np.concatenate(weights)

    sources, names = accept(propose, count, random), list(parts[0].model.subpopulations)
    table = pd.DataFrame({axis: values_of(sources, axis) for axis in COORDINATES})
    if len(names) > 1:
        table["subpopulation"] = np.array(names)[sources["subpopulation"].astype(int)]
    return table.assign(draw=sources["draw"].astype(int))
