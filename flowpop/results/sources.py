"""The inferred population's mergers: percentiles of a coordinate, and random draws."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from flowpop.cosmology import Array
from flowpop.errors import InputError
from flowpop.population.priors import Hyper, batch_size, select
from flowpop.population.summaries.drawing import Coordinates, accept
from flowpop.population.summaries.spanning import corrected
from flowpop.results.integration import RegionRate, rough_count
from flowpop.results.regions import values_of
from flowpop.results.symbols import COORDINATES

# A percentile is read from a histogram of this many points in this many bins.
_PERCENTILE_POINTS, _PERCENTILE_BINS = 2**18, 1024
# The shortcut of `spanning` may add this error to the rate of a tail, at the worst draw. The
# percentile itself moves by less.
_TAIL_ERROR = 5e-3
# Sources come from this many posterior draws, each normalised with this many points.
_SOURCE_DRAWS, _NORMALISING_POINTS = 200, 2**13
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

    def rates_below(rows: np.ndarray) -> Array:
        chosen, rates = select(hyper, torch.from_numpy(rows)), np.zeros((len(edges), len(rows)))
        for part, own, places in zip(parts, points, values, strict=True):
            bins = np.searchsorted(edges[1:-1], places)
            rates[1:] += part.binned(own, chosen, [bins], _PERCENTILE_BINS)[0]
        return rates.cumsum(0) / scale[rows]

    few = [part.points(rough_count(parts)) for part in parts]
    places = np.concatenate([values_of(own.sources, axis) for own in few])
    order = np.argsort(places)
    terms = np.concatenate([p.terms(own, hyper) for p, own in zip(parts, few, strict=True)])[order]
    if not (scale := terms.sum(0)).all():
        raise InputError(_EMPTY)
    terms /= scale
    sums = np.pad(terms, ((1, 0), (0, 0))).cumsum(0)
    # A point matters by its share of the nearer tail, whose rate is what must be precise.
    tails = np.minimum(mean := sums[1:].mean(1), 1 - mean).clip(min=min(share, 1 - share))
    rough = sums[np.searchsorted(places[order], edges)]
    below = corrected(rough, terms / tails[:, None], rates_below, _TAIL_ERROR)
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

    def propose(size: int) -> tuple[Coordinates, Array]:
        each, blocks, weights = -(-size // len(chosen) // len(parts)), [], []
        for index, total in enumerate(totals):
            for part in parts:
                points, _ = part.place(random.random((part.dimension, each)))
                terms = part.terms(points, select(few, slice(index, index + 1)))[:, 0]
                weights.append(terms * each / total)
                labels = {"draw": chosen[index], "subpopulation": part.index}
                blocks.append(
                    {**points.sources} | {n: np.full(len(terms), x) for n, x in labels.items()}
                )
        sources = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
        return sources, np.concatenate(weights)

    sources, names = accept(propose, count, random), list(parts[0].model.subpopulations)
    table = pd.DataFrame({axis: values_of(sources, axis) for axis in COORDINATES})
    if len(names) > 1:
        table["subpopulation"] = np.array(names)[sources["subpopulation"].astype(int)]
    return table.assign(draw=sources["draw"].astype(int))
