"""gwpopulation on the same data and model: the yardstick for speed, and a check on values."""

import logging

import numpy as np
import pandas as pd

from flowpop.population.coordinates import EFFECTIVE_SPINS, coordinate
from flowpop.population.isotropic_spins import isotropic_density


def gwpopulation_likelihood(analysis, backend="jax"):
    """A function from one dict of hyper-parameters to Σ ln E − n ln VT, up to a constant.

    That is gwpopulation's usual likelihood, with the rate marginalised.
    """
    import gwpopulation

    logging.getLogger("bilby").setLevel(logging.ERROR)
    gwpopulation.set_backend(backend)
    events, injections, _ = analysis.data
    # It needs equally many samples of each event, so identical rows must stay apart.
    unmerged = [event for event in analysis.events if event.name in analysis.names]
    described = analysis.model.describe()
    spins = described["spin"] != "isotropic"

    def model():
        models = gwpopulation.models
        evolution = {
            "power_law": models.redshift.PowerLawRedshift,
            "madau_dickinson": models.redshift.MadauDickinsonRedshift,
        }[described["redshift"]]
        parts = [
            models.mass.SinglePeakSmoothedMassDistribution(),
            evolution(z_max=described["redshift_max"], cosmo_model="Planck15_LAL"),
        ]
        parts += {
            "isotropic": [],
            "gwtc3_default": [
                models.spin.iid_spin_magnitude_beta,
                models.spin.iid_spin_orientation_gaussian_isotropic,
            ],
            "gaussian_chi_eff": [models.spin.gaussian_chi_eff],
            "gaussian_chi_eff_chi_p": [models.spin.GaussianChiEffChiP()],
        }[described["spin"]]
        return gwpopulation.hyperpe.Model(parts, cache=False)

    def columns(samples):
        names = samples.coordinates if spins else ("mass_1_source", "mass_ratio", "redshift")
        table = {name.removesuffix("_source"): samples[name] for name in names}
        isotropic = (2 * 0.998) ** 2 if samples.has_spins and not spins else 1
        if effective := tuple(name for name in EFFECTIVE_SPINS if name in described["spin"]):
            # gwpopulation leaves it to its user to state the prior in these coordinates.
            table |= {name: coordinate(samples.coordinates, name) for name in effective}
            density = isotropic_density(samples.coordinates, effective)
            inside = (np.maximum(samples["a_1"], samples["a_2"]) <= 0.998) & (density > 0)
            isotropic = np.where(inside, density, np.inf)
        return table | {"prior": samples.prior / samples.weight * isotropic}

    selection = gwpopulation.vt.ResamplingVT(
        model(),
        columns(injections.samples)
        | {
            "total_generated": injections.total_generated,
            "analysis_time": injections.analysis_time_yr,
        },
        n_events=len(events),
        enforce_convergence=False,
    )
    likelihood = gwpopulation.hyperpe.HyperparameterLikelihood(
        [pd.DataFrame(columns(event.samples)) for event in unmerged],
        model(),
        selection_function=selection,
    )
    if backend == "jax":
        from gwpopulation.experimental.jax import JittedLikelihood

        likelihood = JittedLikelihood(likelihood)

    def log_likelihood(hyper):
        # Its backend is global, and another peer may have changed it.
        if gwpopulation.backend.__backend__ != backend:
            gwpopulation.set_backend(backend)
        if "spin_covariance" in hyper:
            # Its quadratic form is divided by 1 − ρ, where a bivariate normal's is by 1 − ρ².
            widening = (1 + hyper["spin_covariance"]) ** 0.5
            hyper = hyper | {n: hyper[n] * widening for n in ("sigma_chi_eff", "sigma_chi_p")}
        if "mu_chi" in hyper:
            hyper = hyper | {"amax": 1.0, "mu_spin": 1.0}
            hyper = gwpopulation.conversions.convert_to_beta_parameters(hyper)[0]
        with np.errstate(all="ignore"):
            return float(likelihood.log_likelihood_ratio(dict(hyper)))

    return log_likelihood
