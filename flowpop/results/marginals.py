"""The rate against each spin coordinate, against pairs of coordinates, and along each trend."""

import itertools

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from flowpop.cosmology import Array
from flowpop.data.samples import SPINS
from flowpop.population.component import axes_of
from flowpop.population.coordinates import EFFECTIVE_SPINS, MASSES, OWN_AXES, Support
from flowpop.population.domain import Domain
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, as_hyper, select
from flowpop.population.summaries.point_sums import Points
from flowpop.population.summaries.rates import REFERENCE_REDSHIFT
from flowpop.results.integration import RegionRate, region_rates, spin_basis, spread_draws
from flowpop.results.possible import rates_at
from flowpop.results.regions import Region, values_of
from flowpop.results.statistics import LEVELS

SPIN_AXES = ("a_1", "cos_tilt_1", "chi_eff", "a_2", "cos_tilt_2", "chi_p")
"""The spin coordinates, in the order in which they are shown."""

# A spin curve has this many bins, and is summed from this many points for this many draws.
_CURVE_BINS, _CURVE_POINTS, _CURVE_DRAWS = 80, 2**15, 150
# A point that is moved along a whole curve does the work of this many in a histogram.
_POINTS_PER_MOVED = 16
# A derived coordinate's histogram is smoothed over this share of its standard deviation.
_SMOOTHING = 0.25
# The same for a map, whose bins are counted along one side.
_MAP_BINS, _MAP_POINTS, _MAP_DRAWS = 48, 2**16, 24
_MOST_MAPS = 9
_TREND_POSITIONS = 50


def spin_axes(model: PopulationModel, hyper: Hyper) -> list[str]:
    """The spin coordinates that the model describes. Magnitudes and tilts imply χ_eff and χ_p."""
    own = set().union(*model.axes(hyper))
    return [axis for axis in SPIN_AXES if axis in own or own & {*SPINS}]


def marginals(model: PopulationModel, hyper: Hyper) -> tuple[dict[str, Array], dict[str, Array]]:
    """The rate against each spin coordinate, and against pairs of coordinates.

    Args:
        model: The population.
        hyper: Equally weighted posterior draws.

    Returns:
        The spins' entries of a result's `curves`, and its `maps`.
    """
    axes = spin_axes(model, hyper)
    rates = region_rates(model, Region(), hyper, axes)
    pairs = _pairs(model, hyper, axes)
    maps = _maps(rates, hyper, [pair for pair in pairs if "redshift" not in pair])
    if evolving := [pair for pair in pairs if "redshift" in pair]:
        everywhere = Region(redshift=model.charted.ends("redshift"))
        wanted = {axis for pair in evolving for axis in pair}
        over_redshift = region_rates(model, everywhere, hyper, wanted, per_volume=True)
        maps |= _maps(over_redshift, hyper, evolving)
    return spin_curves(rates, spread_draws(hyper, _CURVE_DRAWS), axes) if axes else {}, maps


def _edges(support: Support, axis: str, count: int) -> Array:
    spaced = np.geomspace if axis in ("mass_1_source", "mass_2_source") else np.linspace
    return spaced(*support.ends(axis), count + 1)


def _bins(points: Points, axis: str, edges: Array) -> np.ndarray:
    return np.searchsorted(edges[1:-1], values_of(points.sources, axis))


def spin_curves(
    rates: list[RegionRate],
    hyper: Hyper,
    axes: list[str],
    count: int = _CURVE_POINTS,
    every_spin: bool = False,
) -> dict[str, Array]:
    """The summed `rates` against each of the spins `axes`, as a result's `curves` hold them.

    A derived spin's curve is a histogram of `count` points. `every_spin` is as for `rates_at`.
    """
    model = rates[0].model
    edges = {axis: _edges(model.support, axis, _CURVE_BINS) for axis in axes}
    curves = {axis: (own[1:] + own[:-1]) / 2 for axis, own in edges.items()}
    parts: dict[str, list[Array]] = {axis: [] for axis in axes}
    totals = rates_at(model, hyper, np.array([REFERENCE_REDSHIFT]), every_spin)
    for rate, total in zip(rates, totals, strict=True):
        basis = spin_basis(model, hyper, rate.index)
        own = rate
        if not rate.own_spins or basis == EFFECTIVE_SPINS:
            own = RegionRate(model, rate.index, Region(), hyper, basis, possible=None)
        moved = count // _POINTS_PER_MOVED
        shapes = {a: own.along(a, curves[a], hyper, moved) for a in axes if a in own.own_spins}
        if derived := [axis for axis in axes if axis not in shapes]:
            points = rate.points(count)
            bins = [_bins(points, axis, edges[axis]) for axis in derived]
            histograms = rate.binned(points, hyper, bins, _CURVE_BINS)
            shapes |= dict(zip(derived, map(_smoothed, histograms), strict=True))
        for axis, shape in shapes.items():
            parts[axis].append((shape * total / (np.diff(edges[axis]) @ shape + 1e-300)).T)
    for axis in axes:
        curves |= by_subpopulation(model, axis, np.array(parts[axis]))
    return curves


def _smoothed(histograms: Array) -> Array:
    """Histograms (bins, draws), smoothed to remove their points' scatter but not made wider."""
    bins, mean = np.arange(len(histograms)), histograms.sum(1) + 1e-300
    width = _SMOOTHING * np.sqrt(np.cov(bins, aweights=mean, ddof=0))
    once = gaussian_filter(histograms, (width, 0))
    # Adding back what a second smoothing removes undoes the widening: Tukey's "twicing".
    return (2 * once - gaussian_filter(once, (width, 0))).clip(min=0)


def by_subpopulation(model: PopulationModel, axis: str, rates: Array) -> dict[str, Array]:
    """Rates (sub-populations, draws, positions), under the names that `curves` gives them."""
    named = zip(model.subpopulations, rates, strict=True) if len(rates) > 1 else ()
    return {f"{axis}_rate": rates.sum(0), **{f"{axis}_rate_{name}": own for name, own in named}}


def _pairs(model: PopulationModel, hyper: Hyper, spins: list[str]) -> list[tuple[str, str]]:
    """The pairs worth a map: the usual ones, and any other in which the model is correlated."""
    pairs = [("mass_1_source", "mass_2_source"), ("mass_1_source", "mass_ratio")]
    leading = [axis for axis in spins if axis in EFFECTIVE_SPINS][:1]
    point, domain = as_hyper(select(hyper, slice(1))), Domain(model.support)
    for part in model.parts:
        axes = axes_of(part.factors(point, domain))
        own = [axis for axis in OWN_AXES[part.role] if axis in axes]
        own = ["mass_1_source", "mass_ratio"] if part.role == "mass" else own
        pairs += itertools.product(sorted(axes - {*OWN_AXES[part.role]}), own)
    # A mixture correlates whatever its sub-populations differ in.
    differ = {part.role for part in model.parts if part.prefix}
    if "redshift" in differ or "redshift" in model.shares.axes:
        pairs += [("redshift", axis) for axis in ("mass_1_source", *leading)]
    pairs += itertools.product([axis for axis in model.shares.axes if axis in MASSES], leading)
    pairs += itertools.product(["mass_1_source", "mass_ratio"], leading)
    pairs += [pair for pair in (EFFECTIVE_SPINS, ("a_1", "cos_tilt_1")) if {*pair} <= {*spins}]
    return list(dict.fromkeys(pairs))[:_MOST_MAPS]


def _maps(rates: list[RegionRate], hyper: Hyper, pairs: list[tuple[str, str]]) -> dict[str, Array]:
    model = rates[0].model
    edges = {axis: _edges(model.charted, axis, _MAP_BINS) for pair in pairs for axis in pair}
    means = np.zeros((len(pairs), _MAP_BINS**2))
    for rate in rates:
        points = rate.points(_MAP_POINTS)
        bins = {axis: _bins(points, axis, edges[axis]) for axis in edges}
        cells = [bins[across] * _MAP_BINS + bins[up] for across, up in pairs]
        draws = spread_draws(hyper, _MAP_DRAWS)
        means += rate.binned(points, draws, cells, _MAP_BINS**2).mean(2)
    squares = means.reshape(-1, _MAP_BINS, _MAP_BINS)
    return edges | {",".join(pair): square for pair, square in zip(pairs, squares, strict=True)}


def trend_bands(model: PopulationModel, hyper: Hyper) -> dict[str, Array]:
    """A result's `trends`: each trend's median and 90% band, over the equally weighted `hyper`."""
    trends = {part.prefix + n: trend for part in model.parts for n, trend in part.trends.items()}
    bands, hyper = {}, as_hyper(hyper)
    for name, trend in (trends | model.shares.trends).items():
        positions = _edges(model.charted, trend.axis, _TREND_POSITIONS)
        values = trend.at(hyper[name], hyper, torch.from_numpy(positions)[:, None])
        levels = np.quantile(values.numpy(), LEVELS, axis=1)
        bands[f"{trend.axis},{name}"] = np.vstack([positions, levels])
    return bands
