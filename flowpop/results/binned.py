"""The rates of a binned model: in its bins, along each axis and in each plane."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from scipy.ndimage import convolve1d

from flowpop.cosmology import Array
from flowpop.integrals.integrator import SampleSum, batches
from flowpop.population.assembly.part import Part
from flowpop.population.binned import Binned
from flowpop.population.coordinates import EARLIER_AXES, as_columns
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, as_hyper
from flowpop.population.summaries.rates import REFERENCE_REDSHIFT, subpopulation_evolution
from flowpop.results.statistics import LEVELS, equally_weighted

# Whether the data inform a bin is judged on a neighbourhood, so that the answer does not depend on
# how fine the bins are. It reaches this share of each axis to either side.
_REACH = 0.05
# The data inform a bin if its neighbourhood might hold this many detections, at the 95% level.
_LEAST_DETECTIONS = 1.0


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
            owner = [part in parts.values() for parts in model.subpopulations.values()].index(True)
            totals = subpopulation_evolution(model, redshifts, hyper)[owner] * hyper["rate"]
            shares = shares * totals.T.numpy()[..., None]
        self._cells = shares.reshape(-1, *lattice.shape)

    def over(self, axes: Sequence[str]) -> Array:
        """The rate per unit of `axes` (of a mass, per unit of its logarithm), (draws, *bins).

        The other axes are summed over, except that a rate is taken at z = 0.2, and a probability is
        averaged over the conditions.
        """
        lattice, cells = self.lattice, self._cells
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
            exists = np.any(cells > 0, axis=spin_axes, keepdims=True) * 1.0
            totals = totals / _summed(exists, lattice.axes, axes).clip(min=1)
        return np.divide(totals, volumes, out=np.zeros_like(totals), where=volumes > 0)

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
        for axes in rates.views():
            key, near = f"{name}:{','.join(axes)}", _summed(counts, lattice.axes, axes)
            kind = "density" if rates.conditions else "rate"
            maps[f"{key}:{kind}"] = np.quantile(rates.over(axes), LEVELS, axis=0)
            maps[f"{key}:detections"] = own = near.mean(0)
            for index, axis in enumerate(axes):
                window = np.ones(2 * round(_REACH * lattice.count(axis)) + 1)
                near = convolve1d(near, window, axis=1 + index, mode="constant")
            possible = np.quantile(near, LEVELS[-1], axis=0)
            maps[f"{key}:informed"] = (possible >= _LEAST_DETECTIONS) & (own > 0)
    return maps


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
