"""Merger rates against mass, mass ratio and redshift, for posterior draws."""

import numpy as np

from flowpop.cosmology import Array
from flowpop.population.component import product
from flowpop.population.domain import Domain
from flowpop.population.model import PopulationModel, Values, as_columns, as_hyper

REFERENCE_REDSHIFT = 0.2
AXES = ("mass_1", "mass_2", "mass_ratio", "redshift")

_MASSES = 160
_RATIOS = 50
_DRAWS_AT_ONCE = 16


def rate_curves(model: PopulationModel, values: Values) -> dict[str, Array]:
    """For each of `AXES`: its positions, and as `<axis>_rate` the (draw, position) rates.

    dR/dm1, dR/dm2 and dR/dq are at z = 0.2, and the last is R(z). The unit is Gpc⁻³ yr⁻¹.
    """
    hyper, support = as_hyper(values), model.support
    log_step = np.log(support.mass_max / support.mass_min) / _MASSES
    masses = support.mass_min * np.exp(log_step * (np.arange(_MASSES) + 0.5))
    ratios = (np.arange(_RATIOS) + 0.5) / _RATIOS
    redshifts = np.linspace(0, support.redshift_max, 64)
    # Below a primary, ln m2 is spread over the whole range, so light primaries are resolved too.
    height = np.log(masses / support.mass_min)[:, None]
    below = np.exp(-height * ratios)
    above = np.exp(-np.log(support.mass_max / masses)[:, None] * ratios)
    primaries = masses[:, None] / above

    def integral(first: Array, ratio: Array, weights: Array) -> Array:
        """Σ over the last axis of weights · p(m1, q), as (draw, position)."""
        first, ratio, weights = np.broadcast_arrays(first, ratio, weights)
        places = {"mass_1_source": first.ravel(), "mass_ratio": ratio.ravel()}
        columns = as_columns(places | {"redshift": np.full(first.size, REFERENCE_REDSHIFT)})
        domain, sums = Domain(support), []
        for start in range(0, len(hyper["rate"]), _DRAWS_AT_ONCE):
            part = {name: column[start : start + _DRAWS_AT_ONCE] for name, column in hyper.items()}
            density = product(model.mass.factors(part, domain), columns).numpy()
            density = np.broadcast_to(density, (first.size, len(part["rate"])))
            sums.append(np.einsum("pn,pnd->dp", weights, density.reshape(*first.shape, -1)))
        return np.concatenate(sums)

    rate = hyper["rate"].numpy()[:, None]
    local = rate * model.evolution(np.array([REFERENCE_REDSHIFT]), hyper).numpy().T
    return {
        "mass_1": masses,
        "mass_1_rate": local * integral(masses[:, None], below, below * height / _RATIOS),
        "mass_2": masses,
        "mass_2_rate": local
        * integral(primaries, above, np.log(support.mass_max / masses)[:, None] / _RATIOS),
        "mass_ratio": ratios,
        "mass_ratio_rate": local * integral(masses, ratios[:, None], masses * log_step),
        "redshift": redshifts,
        "redshift_rate": rate * model.evolution(redshifts, hyper).numpy().T,
    }
