"""The merger rate integrated over a region, for any model and many posterior draws.

Quasi-random points fill the region, and crowd where the rate is high, as in the VEGAS algorithm.
The same points serve every draw, and `point_sums` adds up the model's density at them.
"""

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from scipy.ndimage import gaussian_filter, maximum_filter
from torch.quasirandom import SobolEngine

from flowpop.cosmology import Array
from flowpop.data.samples import SPINS
from flowpop.population.component import Factor, axes_of
from flowpop.population.coordinates import EFFECTIVE_SPINS, MAX_SPIN
from flowpop.population.domain import Domain
from flowpop.population.isotropic_spins import are_possible
from flowpop.population.model import PopulationModel, spin_measure
from flowpop.population.priors import Hyper, batch_size, select
from flowpop.population.summaries.drawing import AdaptiveBins, Coordinates, SpinMap
from flowpop.population.summaries.point_sums import Points, point_sums
from flowpop.population.summaries.spanning import ROUGH_POINTS, corrected
from flowpop.results.regions import Region

_ALL_SPINS = (*SPINS, *EFFECTIVE_SPINS)
# The points adapt to the rate at about this many posterior draws. They do so with this many points,
# this many times, on this many cells along each axis.
_TRIAL_DRAWS, _TRIAL_POINTS, _ADAPTATIONS, _CELLS = 12, 2**12, 2, 64
# The points follow this power of the rate, which leaves more of them in its tails, and this share
# of them is spread evenly.
_TEMPERING, _EVEN_SHARE = 0.7, 0.1
# ln q is this power of a uniform number, which crowds the points towards q = 1.
_CROWDING = 5
# `RegionRate.along` integrates over one other coordinate with this many nodes.
_EVEN_NODES = 64
# A rate has enough points when two doublings move it by less than this share, at each trial draw.
_TOLERANCE, _FEWEST_POINTS, _MOST_POINTS = 2.5e-3, 2**12, 2**20
LEFT_OVER = _TOLERANCE / 2
"""The Monte Carlo error that the shortcut of `spanning` may add to a rate, at the worst draw."""

logger = logging.getLogger(__name__)


def spread_draws(hyper: Hyper, count: int) -> Hyper:
    """About `count` points, spread over `hyper`."""
    return select(hyper, slice(None, None, max(batch_size(hyper) // count, 1)))


def _trial_draws(hyper: Hyper) -> Hyper:
    """A few points of `hyper`, and those where a parameter is lowest or highest."""
    spread = torch.linspace(0, batch_size(hyper) - 1, _TRIAL_DRAWS).long()
    values = torch.stack([own for own in hyper.values() if own.ndim == 1]).cpu()
    return select(hyper, torch.cat([spread, values.argmin(1), values.argmax(1)]).unique())


def spin_basis(model: PopulationModel, hyper: Hyper, index: int) -> tuple[str, ...]:
    """The spin coordinates that one sub-population's density is written in."""
    own = model.axes(hyper)[index]
    return tuple(axis for axis in _ALL_SPINS if axis in own)


def rate_factors(
    model: PopulationModel, index: int, hyper: Hyper, domain: Domain, spins: bool = False
) -> list[Factor]:
    """The factors of one sub-population's rate. Without `spins`, it is summed over all of them."""
    roles = ("mass", "redshift", "spin") if spins else ("mass", "redshift")
    return [Factor((), lambda: hyper["rate"]), *model.factors(hyper, domain, roles)[index]]


class RegionRate:
    """One sub-population's merger rate in a region.

    At one redshift, it is in Gpc⁻³ yr⁻¹. Over a range, it is in mergers per year of our time.

    Args:
        model: The population.
        index: Which of its sub-populations.
        region: Where to integrate.
        hyper: Posterior draws, to which the points adapt.
        axes: Coordinates that the points must have, besides those that the region bounds.
        per_volume: Integrate R(z) over a range of redshifts, and not the mergers in their volume.
        possible: Which pairs of χ_eff and χ_p to count: those that some spins give (True), those
            that none do (False), or all (None).

    Attributes:
        dimension: The number of coordinates that vary.
        trial: The few draws that the points are fitted to.
        own_spins: The spin coordinates in which the points are placed and the model is a density.
    """

    def __init__(
        self,
        model: PopulationModel,
        index: int,
        region: Region,
        hyper: Hyper,
        axes: Iterable[str] = (),
        per_volume: bool = False,
        possible: bool | None = True,
    ) -> None:
        self._over_volume = region.spans_redshift and not per_volume
        self.model, self.index, self.region = model, index, region
        self.trial, self._possible = _trial_draws(hyper), possible
        self._basis = spin_basis(model, hyper, index)
        wanted = {*axes, *region.ranges} & {*_ALL_SPINS}
        self._in_effective_spins = bool({*self._basis} & {*EFFECTIVE_SPINS})
        # A spin model is normalised, so it is left out unless the question is about spins.
        self._spins: tuple[str, ...] = SPINS if wanted else ()
        # But a model of both effective spins also covers pairs of them that no merger has.
        needs_spins = wanted or (self._basis == EFFECTIVE_SPINS and possible is not None)
        if needs_spins and self._in_effective_spins and wanted <= {*self._basis}:
            self._spins = self._basis
        self.own_spins = () if self._in_effective_spins and self._spins == SPINS else self._spins
        self.dimension = 2 + len(self._spins) + region.spans_redshift
        self._sign, self._bins = 1, AdaptiveBins.even(self.dimension)
        for seed in range(_ADAPTATIONS):
            self._adapt(self._sobol(_TRIAL_POINTS, seed + 1))

    def with_member(self, member: int) -> "RegionRate":
        """The same points, under another `member` of each channel's ensemble of flows."""
        other = copy.copy(self)
        other.model = self.model.with_member(member)
        return other

    def subtracted(self) -> "RegionRate":
        """The same points, whose rate counts as negative."""
        other = copy.copy(self)
        other._sign = -1
        return other

    def points(self, count: int, skip: int = 0) -> Points:
        """`count` quasi-random points after the first `skip`, less those outside the region.

        Powers of two are best.
        """
        return self.place(self._sobol(count, skip=skip))[0]

    def place(self, unit: Array) -> tuple[Points, np.ndarray]:
        """The points in the region that uniform numbers `unit`, (dimension, count), lead to.

        Returns:
            The points, and the column of `unit` that each came from. The others fell outside.
        """
        unit, weights = self._bins.place(unit)
        with np.errstate(divide="ignore", invalid="ignore"):
            sources, volume = self._masses(unit[:2])
            weights = weights * volume / len(weights)
            if self._spins:
                spins, volume = self._place_spins(unit[2 : 2 + len(self._spins)], sources)
                sources, weights = sources | spins, weights * volume
        low, high = self.region.redshift
        sources["redshift"] = z = low + (high - low) * unit[-1]
        weights = weights * ((high - low) or 1)
        if self._over_volume:
            weights = weights * self.model.cosmology.differential_volume(z) / (1 + z)
        if self._spins == EFFECTIVE_SPINS and self._possible is not None:
            weights = weights * (are_possible(sources) == self._possible)
        rows = np.flatnonzero((weights > 0) & self.region.holds(sources))
        sources, weights = {name: values[rows] for name, values in sources.items()}, weights[rows]
        if self._spins == SPINS and len(rows):
            weights = weights * spin_measure(sources, self._basis)
        return Points(sources, self._sign * weights), rows

    def sums(
        self,
        points: Points,
        hyper: Hyper,
        bins: Sequence[np.ndarray] = (),
        count: int = 1,
        coarse: bool = False,
    ) -> Array:
        """`point_sums` of this sub-population's rate."""
        return point_sums(self._factors, self.model, points, hyper, bins, count, coarse=coarse)

    def binned(self, points: Points, hyper: Hyper, bins: Sequence[np.ndarray], count: int) -> Array:
        """Histograms of the rate, (len(bins), count, draws). `bins` are as for `point_sums`."""
        return self.sums(points, hyper, bins, count, coarse=True)[:, 0]

    def total(self, hyper: Hyper, count: int, skip: int = 0) -> Array:
        """The rate at each draw, from `count` points after the first `skip`."""
        return self.sums(self.points(count, skip), hyper)[0]

    def terms(self, points: Points, hyper: Hyper) -> Array:
        """What each of `points` adds to the rate, (points, draws)."""
        count = len(points.weights)
        return self.sums(points, hyper, [np.arange(count)], count)[0, 0]

    def along(self, axis: str, positions: Array, hyper: Hyper, count: int) -> Array:
        """The density in one of `own_spins` up to a factor for each draw, as (positions, draws).

        Each of `count` points is moved to all of the `positions` along `axis`, so that even a few
        give a smooth curve. With both effective spins, `possible` must be None.
        """
        # The coordinates that share a factor with `axis`, and those that share one with them.
        factors = self._factors(self.trial, Domain(self.model.support, device=hyper["rate"].device))
        linked = {axis}
        for _ in range(2):
            linked |= axes_of(one for one in factors if linked & {*one.axes}) - {"redshift"}

        def linked_factors(batch: Hyper, domain: Domain) -> list[Factor]:
            return [one for one in self._factors(batch, domain) if linked & {*one.axes}]

        moved = {axis: positions[:, None]}
        if len(linked) <= 2 and linked <= {*self.own_spins} and self._spins != EFFECTIVE_SPINS:
            # The other factors only scale the curve, so their coordinates need no points.
            unit, ends = (np.arange(_EVEN_NODES) + 0.5) / _EVEN_NODES, self.model.support.ends
            nodes = {other: np.interp(unit, (0, 1), ends(other)) for other in linked}
            sources = nodes | moved | {"redshift": np.array(self.region.redshift[:1])}
            return point_sums(linked_factors, self.model, Points(sources, np.ones(1)), hyper)
        others, weights = self.points(count)
        sources = {**others, **moved}
        weights = weights * are_possible(sources) if self._spins == EFFECTIVE_SPINS else weights
        return self.sums(Points(sources, weights), hyper, coarse=True)

    def _factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        factors = rate_factors(self.model, self.index, hyper, domain, bool(self._spins))
        if (frame := self.model.frame) and self._over_volume:
            factors.append(Factor(("redshift",), lambda z: frame.volume_ratio(z, hyper)))
        return factors

    def _sobol(self, count: int, seed: int = 0, skip: int = 0) -> Array:
        engine = SobolEngine(self.dimension, scramble=True, seed=seed).fast_forward(skip)
        return engine.draw(count, dtype=torch.float64).numpy().T

    def _adapt(self, unit: Array) -> None:
        """Move the points so that, along each axis, they cover the rate of every trial draw."""
        points, rows = self.place(unit)
        cells = (self._bins.place(unit[:, rows])[0] * _CELLS).astype(int).clip(max=_CELLS - 1)
        rates = self.binned(points, self.trial, list(cells), _CELLS)
        if rates.any():
            highest = (rates / (rates.sum(1, keepdims=True) + 1e-300)).max(2)
            # Widening comes before smoothing, so that no sharp edge is left with few points.
            density = gaussian_filter(maximum_filter(highest, (1, 3)), (0, 1)) ** _TEMPERING
            self._bins = AdaptiveBins.following(density + _EVEN_SHARE * density.mean(1)[:, None])

    def _masses(self, unit: Array) -> tuple[Coordinates, Array]:
        """Points in ln m2 and then in ln q, between the region's ends; and dm1 dq for each.

        The rate is often highest at the lowest m2, and an edge along an axis does the least harm.
        """
        primary, secondary, ratio = (
            self.region.ends(axis, self.model.support)
            for axis in ("mass_1_source", "mass_2_source", "mass_ratio")
        )
        low = max(secondary[0], primary[0] * ratio[0])
        height = np.log(np.maximum(min(secondary[1], primary[1] * ratio[1]) / low, 1))
        second = low * np.exp(height * unit[0])
        most = np.minimum(ratio[1], second / primary[0])
        width = np.log(most / np.maximum(ratio[0], second / primary[1])).clip(min=0)
        # The lightest primaries have only equal partners, so the points crowd towards q = 1.
        ratios = most * np.exp(-width * unit[1] ** _CROWDING)
        volume = second * height * width * _CROWDING * unit[1] ** (_CROWDING - 1)
        return {"mass_1_source": second / ratios, "mass_ratio": ratios}, volume

    def _place_spins(self, unit: Array, masses: Coordinates) -> tuple[Coordinates, Array]:
        """Spins between the region's ends, and the volume that each stands for."""
        ratio = masses["mass_ratio"]
        if not self.own_spins:
            return SpinMap(MAX_SPIN, by_effective_spin=True).place(unit, ratio)
        spins: Coordinates = {}
        volume = np.ones_like(ratio)
        # The first tilt goes last, so that it can keep χ_eff inside its range.
        order = sorted(self._spins, key=lambda axis: axis == "cos_tilt_1")
        for axis, row in zip(order, unit, strict=True):
            low, high = np.array(self.region.ends(axis, self.model.support))
            if axis == "cos_tilt_1" and "chi_eff" in self.region.ranges:
                other = ratio * spins["a_2"] * spins["cos_tilt_2"]
                least, most = (
                    (end * (1 + ratio) - other) / spins["a_1"]
                    for end in self.region.ranges["chi_eff"]
                )
                low, high = np.maximum(low, least), np.minimum(high, most)
            spins[axis] = low + (high - low) * row
            volume = volume * (high - low).clip(min=0)
        return spins, volume


def region_rates(
    model: PopulationModel,
    region: Region,
    hyper: Hyper,
    axes: Iterable[str] = (),
    only: str | None = None,
    per_volume: bool = False,
) -> list[RegionRate]:
    """A `RegionRate` for each sub-population, or for the one that `only` names."""
    return [
        RegionRate(model, index, region, hyper, axes, per_volume)
        for index, name in enumerate(model.subpopulations)
        if only in (None, name)
    ]


def signed_rates(
    build: Callable[..., RegionRate], model: PopulationModel, hyper: Hyper, only: str | None = None
) -> list[RegionRate]:
    """Parts whose `total_rate` is that of every sub-population, or of the one that `only` names.

    `build(index, possible=...)` makes one, for a region that bounds no spin. A model of χ_eff and
    χ_p gets two: all its mergers, which need no points in the spins, less the few impossible ones.
    """
    parts = []
    for index, name in enumerate(model.subpopulations):
        if only in (None, name):
            parts.append(build(index, possible=None))
            if spin_basis(model, hyper, index) == EFFECTIVE_SPINS:
                parts.append(build(index, possible=False).subtracted())
    return parts


def summed_rates(
    model: PopulationModel, region: Region, hyper: Hyper, axes: Sequence[str], only: str | None
) -> list[RegionRate]:
    """Like `region_rates`, but only for sums, since `signed_rates` are used where they can be."""
    if {*axes, *region.ranges} & {*_ALL_SPINS}:
        return region_rates(model, region, hyper, axes, only)
    return signed_rates(partial(RegionRate, model, region=region, hyper=hyper), model, hyper, only)


def total_rate(parts: Sequence[RegionRate], hyper: Hyper, count: int | None = None) -> Array:
    """The summed rate of `parts` at each draw of `hyper`, (draws,).

    It takes `count` points, or by default enough for a precision of 0.25%.
    """
    if count:
        return np.sum([part.total(hyper, count) for part in parts], axis=0)
    each = np.mean([part.total(part.trial, _FEWEST_POINTS) for part in parts], axis=0)
    counts = [points_needed(partial(part.total, part.trial), each) for part in parts]
    few = rough_count(parts)
    terms = np.concatenate([part.terms(part.points(few), hyper) for part in parts])
    rough = terms.sum(0)
    scale = np.maximum(rough, rough.mean() / 100) + 1e-300

    def precise(rows: np.ndarray) -> Array:
        chosen = select(hyper, torch.from_numpy(rows))
        totals = [part.total(chosen, n) for part, n in zip(parts, counts, strict=True)]
        return np.sum(totals, axis=0) / scale[rows]

    if max(counts) <= few:
        return rough
    terms /= scale
    return scale * corrected(rough / scale, terms, precise, LEFT_OVER).clip(min=0)


def rough_count(parts: Sequence[RegionRate]) -> int:
    """The points of each part in a rough sum: a power of two, and few enough to fit in memory."""
    return ROUGH_POINTS >> max((len(parts) - 1).bit_length() - 1, 0)


def points_needed(
    estimate: Callable[[int, int], Array], whole: Array | float = 0.0, count: int = _FEWEST_POINTS
) -> int:
    """How many points make a rate precise enough.

    Args:
        estimate: A function that gives the rate at some draws. It takes a number of points,
            and how many to skip before them.
        whole: Roughly the rate that the error is measured against, if that is the larger.
        count: The fewest points.
    """
    estimates = [best := estimate(count, 0)]
    while True:
        # A draw with next to no rate here need not be as precise.
        scale = np.maximum(np.maximum(best, whole), np.mean(whole) / 100) + 1e-300
        change = [(abs(earlier - best) / scale).max() for earlier in estimates[-3:]]
        if len(change) == 3 and max(change) < _TOLERANCE:
            return count // 4
        if count >= _MOST_POINTS:
            if change[1] > 2 * _TOLERANCE:
                logger.warning("Some draws of this rate are good only to %.1f%%.", 100 * change[1])
            return count // (2 if change[1] < _TOLERANCE else 1)
        estimates.append(best := (best + estimate(count, count)) / 2)
        count *= 2
