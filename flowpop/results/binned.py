"""The rates of a binned model: in its bins, along each axis and in each plane."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from scipy.ndimage import convolve1d

from flowpop.cosmology import Array
from flowpop.integrals.integrator import SampleSum, batches
from flowpop.population.arrays.lattice import Lattice
from flowpop.population.assembly.part import Part
from flowpop.population.binned import Binned
from flowpop.population.coordinates import EARLIER_AXES, as_columns
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, as_hyper
from flowpop.population.summaries.rates import REFERENCE_REDSHIFT, subpopulation_evolution
from flowpop.results.integration import RegionRate
from flowpop.results.ranks import fullest_rectangle, spearman
from flowpop.results.regions import Region
from flowpop.results.statistics import LEVELS, equally_weighted

# Whether the data inform a bin is judged on a neighbourhood, so that the answer does not depend on
# how fine the bins are. It reaches this share of each axis to either side.
_REACH = 0.05
# The data inform a bin if its neighbourhood might hold this many detections, at the 95% level.
_LEAST_DETECTIONS = 1.0
# Otherwise the prior decides it, as it does a sum of which such bins are less than this share.
_LEAST_MEASURED = 0.5
_CONDITION_POINTS = 2**13


def binned_parts(model: PopulationModel) -> dict[str, Part]:
    """The mass, spin and redshift models of `model` that are binned, by their array's name."""
    return {
        part.prefix + part.component.array: part
        for part in model.parts
        if isinstance(part.component, Binned) and not part.component.borrowed
    }


class BinnedRates:
    """The merger rate in each cell of a binned model, in Gpc⁻³ yr⁻¹, at some posterior draws.

    With sub-populations, it is the rate of the one that the bins belong to. Bins under `spin` that
    are conditional on masses or redshift give a probability, not a rate.

    Args:
        model: The population.
        part: One of its `binned_parts`.
        hyper: The draws, on the CPU.

    Attributes:
        lattice: The bins.
        conditions: The axes that the probability is conditional on. A rate has none.
    """

    def __init__(self, model: PopulationModel, part: Part, hyper: Hyper) -> None:
        component = part.component
        assert isinstance(component, Binned)
        self.lattice = lattice = component.lattice
        self.conditions = lattice.only(EARLIER_AXES["spin"]).axes if part.role == "spin" else ()
        cells = component.cell_rates(hyper[part.prefix + component.array]).numpy()
        # As (draws, slices, cells of a slice). Each slice is normalised on its own.
        slices = lattice.only(self.conditions or ["redshift"])
        cells = cells.reshape(len(cells), math.prod(slices.shape), -1)
        shares = cells / cells.sum(2, keepdims=True).clip(min=1e-300)
        if not self.conditions:
            redshifts = np.array([REFERENCE_REDSHIFT])
            if slices.axes:
                redshifts = slices.edges("redshift")[1:] - slices.widths("redshift") / 2
            owner = _owner(model, part)
            totals = subpopulation_evolution(model, redshifts, hyper)[owner] * hyper["rate"]
            shares = shares * totals.T.numpy()[..., None]
        self._cells = shares.reshape(-1, *lattice.shape)

    def over(self, axes: Sequence[str], kept: np.ndarray | bool = True) -> Array:
        """The rate per unit of `axes` (of a mass, per unit of its logarithm), (draws, *bins).

        The other axes are summed over, except that a rate is taken at z = 0.2, and a probability is
        averaged over the conditions. Only the cells that are `kept` add to it.
        """
        lattice, cells = self.lattice, self._cells * kept
        if "redshift" in lattice.axes and "redshift" not in (*axes, *self.conditions):
            index = np.searchsorted(lattice.edges("redshift")[1:-1], REFERENCE_REDSHIFT, "right")
            cells = cells[:, index : index + 1]
        per_unit = lattice.only([a for a in axes if a not in ("redshift", *self.conditions)])
        volumes = per_unit.volumes().reshape(
            [per_unit.count(a) if a in per_unit.axes else 1 for a in lattice.only(axes).axes]
        )
        totals = _summed(cells, lattice.axes, axes)
        if self.conditions:
            spin_axes = tuple(range(1 + len(self.conditions), cells.ndim))
            exists = np.any(self._cells > 0, axis=spin_axes, keepdims=True) * 1.0
            totals = totals / _summed(exists, lattice.axes, axes).clip(min=1)
        return np.divide(totals, volumes, out=np.zeros_like(totals), where=volumes > 0)

    def joint(self, axes: Sequence[str], conditions: Array | float) -> Array:
        """The mergers in each cell of the plane `axes`, up to a factor, as (draws, *bins).

        Along redshift they are per unit volume. `conditions` are the shares of the cells of the
        conditions, (draws, *their bins), which a density lacks.
        """
        cells = self._cells
        if self.conditions:
            cells = (cells.T * np.transpose(conditions)).T
        elif "redshift" not in axes:
            return self.over(axes) * self.lattice.only(axes).volumes()
        else:
            cells = (cells.T * self.lattice.widths("redshift")[:, None]).T
        return _summed(cells, self.lattice.axes, axes)

    def views(self) -> list[tuple[str, ...]]:
        """The sets of axes that a result shows: all that have an axis which is not a condition."""
        axes = self.lattice.axes
        subsets = (own for count in (1, 2, 3) for own in itertools.combinations(axes, count))
        return [own for own in subsets if not set(own) <= set(self.conditions)]


def _summed(cells: Array, axes: Sequence[str], kept: Sequence[str]) -> Array:
    return cells.sum(tuple(1 + index for index, axis in enumerate(axes) if axis not in kept))


@torch.no_grad()
def binned_summaries(
    model: PopulationModel,
    draws: Mapping[str, Array],
    weights: Array,
    some: Hyper,
    detected: SampleSum,
) -> dict[str, Array]:
    """The bands and maps of every binned part, as `Result.binned` holds them.

    Args:
        model: The population.
        draws: Posterior draws of each parameter, (draws,) or (draws, size).
        weights: Their weights, (draws,).
        some: A few hundred equally weighted draws, which show where the data say nothing.
        detected: The sum over the found injections.
    """
    maps: dict[str, Array] = {}
    for name, part in binned_parts(model).items():
        rows = equally_weighted(weights)
        rates = BinnedRates(model, part, as_hyper({n: x[rows] for n, x in draws.items()}))
        lattice, counts = rates.lattice, _detections(rates, some, detected)
        maps |= {f"{name}:{axis}:edges": lattice.edges(axis) for axis in lattice.axes}
        seen = _is_seen(lattice, counts)
        for axes in rates.views():
            key, own = f"{name}:{','.join(axes)}", _summed(counts, lattice.axes, axes)
            kind, values = "density" if rates.conditions else "rate", rates.over(axes)
            maps[f"{key}:{kind}"] = np.quantile(values, LEVELS, axis=0)
            maps[f"{key}:detections"] = own.mean(0)
            # A sum over other axes may have detections, and yet be mostly of bins that have none.
            measured = np.median(rates.over(axes, seen) / (values + 1e-300), axis=0)
            informed = _is_seen(lattice.only(axes), own) & (measured > _LEAST_MEASURED)
            maps[f"{key}:informed"] = informed
            if len(axes) == 2:
                maps |= _correlation(model, part, some, key, axes, informed * own.mean(0))
    return maps


def _is_seen(lattice: Lattice, counts: Array) -> np.ndarray:
    """Which cells have or might have detections nearby, from the `counts` (draws, *bins)."""
    near = counts
    for index, count in enumerate(lattice.shape, start=1):
        near = convolve1d(near, np.ones(2 * round(_REACH * count) + 1), index, mode="constant")
    return (np.quantile(near, LEVELS[-1], axis=0) >= _LEAST_DETECTIONS) & (counts.mean(0) > 0)


def _correlation(
    model: PopulationModel, part: Part, hyper: Hyper, key: str, axes: Sequence[str], counts: Array
) -> dict[str, Array]:
    """Spearman's correlation in a plane, within the cells whose `counts` are not zero.

    The outline of those cells would itself feign a correlation, so only a rectangle is used.
    """
    if not (rectangle := fullest_rectangle(counts)):
        return {}
    rates = BinnedRates(model, part, as_hyper(hyper))
    shares = _condition_shares(model, part, rates, hyper) if rates.conditions else 1.0
    edges = (rates.lattice.edges(axis) for axis in axes)
    ends = [own[[cut.start, cut.stop]] for own, cut in zip(edges, rectangle, strict=True)]
    levels = np.quantile(spearman(rates.joint(axes, shares)[:, *rectangle]), LEVELS)
    return {f"{key}:correlation": levels.astype(float), f"{key}:ranges": np.array(ends)}


def _condition_shares(
    model: PopulationModel, part: Part, rates: BinnedRates, hyper: Hyper
) -> Array:
    """The rate in each cell of the masses and redshift that a spin is given, (draws, *bins)."""
    cells = rates.lattice.only(rates.conditions)
    region = (
        Region(redshift=model.support.ends("redshift")) if "redshift" in cells.axes else Region()
    )
    rate = RegionRate(model, _owner(model, part), region, hyper, per_volume=True, possible=None)
    points = rate.points(_CONDITION_POINTS)
    index = cells.locate(as_columns(points.sources, cells.axes)).numpy().ravel()
    return rate.binned(points, hyper, [index], math.prod(cells.shape))[0].T.reshape(
        -1, *cells.shape
    )


def _owner(model: PopulationModel, part: Part) -> int:
    """The index of the first sub-population that has this `part`."""
    return [part in parts.values() for parts in model.subpopulations.values()].index(True)


def _detections(rates: BinnedRates, hyper: Hyper, detected: SampleSum) -> Array:
    """The expected number of detected signals in each cell, as (draws, *bins)."""
    lattice, integrand, parts = rates.lattice, detected.integrand, []
    cells = lattice.locate(as_columns(integrand.sources, lattice.axes)).ravel().to(detected.device)
    for batch in batches(as_hyper(hyper, detected.device), detected.most_points):
        sums = batch["rate"].new_zeros(math.prod(lattice.shape), len(batch["rate"]))
        for rows in detected.chunks(batch):
            sums.index_add_(0, cells[rows], detected.summands(batch, rows) * batch["rate"])
        parts.append(sums.T.cpu().numpy() * np.exp(integrand.log_scale[0]) / detected.unit)
    return np.concatenate(parts).reshape(-1, *lattice.shape)
