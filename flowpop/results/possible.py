"""The share of a model's mergers whose spins are possible.

A model of χ_eff and χ_p together is normalised on a rectangle, as LVK's is. No two spins reach the
corners in which both are large. The likelihood counts no mergers there, so nor does a result.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from flowpop.cosmology import Array
from flowpop.population.coordinates import EFFECTIVE_SPINS
from flowpop.population.isotropic_spins import are_possible
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, batch_size
from flowpop.population.summaries.point_sums import Points
from flowpop.population.summaries.rates import (
    REFERENCE_REDSHIFT,
    reference_rates,
    subpopulation_evolution,
)
from flowpop.results.classes import class_rates
from flowpop.results.integration import RegionRate, points_needed, spin_basis
from flowpop.results.regions import Region, values_of

# The impossible mergers are summed over at least this many points.
_FEWEST_POINTS = 2**9
# Along a mass, their share is found in this many bins, from this many points.
_BINS, _BINNED_POINTS = 16, 2**15


def _affected(model: PopulationModel, hyper: Hyper) -> list[int]:
    indices = range(len(model.subpopulations))
    return [index for index in indices if spin_basis(model, hyper, index) == EFFECTIVE_SPINS]


def possible_shares(model: PopulationModel, hyper: Hyper, redshifts: Array) -> Array:
    """The share of mergers with possible spins, as (sub-populations, redshifts, draws)."""

    def share(lost: RegionRate, draws: Hyper, count: int, skip: int = 0) -> Array:
        sources, weights = lost.points(count, skip)
        rates = lost.sums(Points({**sources, "redshift": redshifts[:, None]}, weights), draws)
        whole = subpopulation_evolution(model, redshifts, draws)[lost.index] * draws["rate"].cpu()
        return (1 - rates / (whole.numpy() + 1e-300)).clip(min=0)

    shares = np.ones((len(model.subpopulations), len(redshifts), batch_size(hyper)))
    for index in _affected(model, hyper):
        # The impossible mergers are usually few, so a rough sum over them is enough.
        lost = RegionRate(model, index, Region(), hyper, possible=False)
        count = points_needed(partial(share, lost, lost.trial), 1.0, _FEWEST_POINTS)
        shares[index] = share(lost, hyper, count)
    return shares


def possible_along(
    model: PopulationModel, hyper: Hyper, redshift: float, grids: Mapping[str, Array]
) -> list[Array]:
    """That share at one redshift, along each of `grids`, as (sub-populations, positions, draws)."""
    size, region = len(model.subpopulations), Region(redshift=(redshift, redshift))
    shares = [np.ones((size, len(places), batch_size(hyper))) for places in grids.values()]
    for index in _affected(model, hyper):
        rate = RegionRate(model, index, region, hyper, EFFECTIVE_SPINS, possible=None)
        points, steps = rate.points(_BINNED_POINTS), np.linspace(0, 1, 2 * _BINS + 1)
        values = [values_of(points.sources, axis) for axis in grids]
        # The bins' edges and middles lie halfway between equal widths and equal numbers of points.
        levels = [(np.quantile(x, steps) + x.min() + np.ptp(x) * steps) / 2 for x in values]
        bins = [np.searchsorted(own[2:-1:2], x) for own, x in zip(levels, values, strict=True)]
        bins = [own + _BINS * are_possible(points.sources) for own in bins]
        sums = rate.binned(points, hyper, bins, 2 * _BINS).reshape(len(grids), 2, _BINS, -1)
        for share, places, own, (lost, kept) in zip(
            shares, grids.values(), levels, sums, strict=True
        ):
            for draw, (part, whole) in enumerate(zip(kept.T, (lost + kept).T, strict=True)):
                if (filled := whole > 0).any():
                    found = part[filled] / whole[filled]
                    share[index, :, draw] = np.interp(places, own[1::2][filled], found)
    return shares


def rates_at(
    model: PopulationModel, hyper: Hyper, redshifts: Array, every_spin: bool = False
) -> Array:
    """R(z) with possible spins or with `every_spin`, (sub-populations, redshifts, draws)."""
    rates = subpopulation_evolution(model, redshifts, hyper) * hyper["rate"].cpu()
    return rates.numpy() * (1 if every_spin else possible_shares(model, hyper, redshifts))


def quoted_rates(model: PopulationModel, hyper: Hyper) -> dict[str, Array]:
    """`reference_rates` and `class_rates` at the draws `hyper`, of mergers with possible spins."""
    shares = possible_shares(model, hyper, np.array([0, REFERENCE_REDSHIFT]))
    return reference_rates(model, hyper, shares) | class_rates(model, hyper)
