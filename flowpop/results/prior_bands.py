"""What the prior alone says of each curve of a result."""

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d

from flowpop.cosmology import Array
from flowpop.population.expansion.frame import expansion
from flowpop.population.model import PopulationModel
from flowpop.population.priors import JointPrior, as_hyper
from flowpop.results.curves import rate_curves
from flowpop.results.integration import region_rates
from flowpop.results.marginals import spin_axes, spin_curves, trend_bands
from flowpop.results.regions import Region
from flowpop.results.statistics import LEVELS

HUBBLE_POSITIONS = 64
"""The number of redshifts at which a free cosmology's H(z) is shown."""

_DRAWS = 100
# A band is only a backdrop, so a few points are enough for a derived spin's histogram.
_SPIN_POINTS, _SMOOTHING_BINS = 2**13, 1.5


def prior_bands(model: PopulationModel, prior: JointPrior) -> dict[str, Array]:
    """The 5, 50 and 95% levels of each curve under the prior, as (3, positions).

    The names are those of the grids in a result's `curves`, and of its `trends`, and "H(z)".
    The curves of the spins are normalised. Rates count every χ_eff and χ_p, as `rate` does.
    """
    hyper = as_hyper(prior.sample(_DRAWS), model.device)
    curves = rate_curves(model, hyper, every_spin=True)
    if axes := spin_axes(model, hyper):
        rates = region_rates(model, Region(), hyper, axes)
        spins = spin_curves(rates, hyper, axes, _SPIN_POINTS, every_spin=True)
        for axis in axes:
            areas = spins[f"{axis}_rate"].sum(1, keepdims=True) * np.diff(spins[axis])[0]
            curves |= {axis: spins[axis], f"{axis}_rate": spins[f"{axis}_rate"] / (areas + 1e-300)}
    bands = {
        axis: np.quantile(np.nan_to_num(curves[f"{axis}_rate"]), LEVELS, axis=0)
        for axis in curves
        if f"{axis}_rate" in curves
    }
    if frame := model.frame:
        values = frame.values(as_hyper(hyper))
        stretch = (
            torch.linspace(0, frame.covered.redshift_max, HUBBLE_POSITIONS)
            .double()
            .log1p()[:, None]
        )
        bands["H(z)"] = np.quantile(values["H0"] * expansion(stretch, values), LEVELS, axis=1)
    # Each of a few narrow draws would show as a bump.
    bands |= {
        axis: gaussian_filter1d(bands[axis], _SMOOTHING_BINS, mode="nearest") for axis in axes
    }
    return bands | {key: levels[1:] for key, levels in trend_bands(model, hyper).items()}
