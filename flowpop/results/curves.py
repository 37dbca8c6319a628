"""Merger rates against mass, mass ratio and redshift, for posterior draws."""

from functools import partial

import numpy as np

from flowpop.cosmology import Array
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Values
from flowpop.population.summaries.point_sums import Points, point_sums
from flowpop.population.summaries.rates import REFERENCE_REDSHIFT, on_own_device
from flowpop.results.integration import rate_factors
from flowpop.results.marginals import by_subpopulation
from flowpop.results.possible import possible_along, rates_at
from flowpop.results.regions import coordinate_named

# The number of positions along a mass, the mass ratio and the redshift.
_MASSES, _RATIOS, _REDSHIFTS = 160, 50, 64
# The other mass is summed over in `_RATIOS` steps, or in this many for a binned model, which jumps.
_STEPS_WITH_ARRAYS = 400


def rate_curves(
    model: PopulationModel,
    values: Values,
    redshift: float = REFERENCE_REDSHIFT,
    every_spin: bool = False,
) -> dict[str, Array]:
    """dR/dm1, dR/dm2 and dR/dq at one redshift, and R(z), in Gpc⁻³ yr⁻¹ and M☉.

    Args:
        model: The population.
        values: Its hyper-parameters, each (draws,). The model is evaluated on their device.
        redshift: Where the first three are taken.
        every_spin: Count even the pairs of χ_eff and χ_p that no spins give, which is quicker.

    Returns:
        For AXIS in `mass_1`, `mass_2`, `mass_ratio` and `redshift`: the positions under `AXIS`, and
        the rates (draws, positions) under `AXIS_rate`. If there are several sub-populations, each
        one's part is under `AXIS_rate_NAME`.
    """
    hyper, slices = on_own_device(values), _slices(model)
    curves: dict[str, Array] = {}
    grids = {coordinate_named(axis): positions for axis, (positions, *_) in slices.items()}
    shares = (
        [np.ones(())] * len(grids) if every_spin else possible_along(model, hyper, redshift, grids)
    )
    parts = [partial(rate_factors, model, index) for index in range(len(model.subpopulations))]
    for (axis, (positions, first, ratio, weights)), share in zip(
        slices.items(), shares, strict=True
    ):
        sources = {"mass_1_source": first, "mass_ratio": ratio, "redshift": np.array([redshift])}
        sums = [
            point_sums(own, model, Points(sources, weights), hyper, coarse=True) for own in parts
        ]
        curves |= {axis: positions, **by_subpopulation(model, axis, (sums * share).mT)}
    redshifts = np.linspace(0, model.charted.redshift_max, _REDSHIFTS)
    rates = rates_at(model, hyper, redshifts, every_spin)
    return curves | {"redshift": redshifts, **by_subpopulation(model, "redshift", rates.mT)}


def _slices(model: PopulationModel) -> dict[str, tuple[Array, Array, Array, Array]]:
    """For each curve: its positions, and a row of primaries, ratios and weights for each."""
    low, high = model.support.ends("mass_1_source")
    log_step = np.log(high / low) / _MASSES
    masses = low * np.exp(log_step * (np.arange(_MASSES) + 0.5))
    ratios = (np.arange(_RATIOS) + 0.5) / _RATIOS
    # Below a primary, ln m2 is spread over the whole range, so light primaries are resolved too.
    column, steps = masses[:, None], _STEPS_WITH_ARRAYS if model.has_arrays else _RATIOS
    height, room = np.log(column / low), np.log(high / column)
    below, above = (np.exp(-span * (np.arange(steps) + 0.5) / steps) for span in (height, room))
    # A model may be undefined below the lowest mass, so those points are moved and get no weight.
    inside = masses * ratios[:, None] >= low
    moved = np.where(inside, ratios[:, None], 1)
    return {
        "mass_1": (masses, column, below, below * height / steps),
        "mass_2": (masses, column / above, above, room / steps),
        "mass_ratio": (ratios, masses, moved, masses * log_step * inside),
    }


def local_curves(model: PopulationModel, values: Values) -> dict[str, Array]:
    """The total rates against the masses and the mass ratio at z = 0, as `local_AXIS_rate`."""
    curves = rate_curves(model, values, 0.0)
    return {f"local_{a}_rate": curves[f"{a}_rate"] for a in ("mass_1", "mass_2", "mass_ratio")}
