"""gwpopulation on the same data and model: the yardstick for speed, and a check on values."""

import logging

import numpy as np
import pandas as pd


def gwpopulation_likelihood(analysis, backend="jax"):
    """A function from one dict of hyper-parameters to Σ ln E − n ln VT, up to a constant.

    That is gwpopulation's usual likelihood, with the rate marginalised.
    """
    import gwpopulation

    logging.getLogger("bilby").setLevel(logging.ERROR)
    gwpopulation.set_backend(backend)
    study = analysis.study
    spins = not study.model.has_isotropic_spins

    def model():
        models = gwpopulation.models
        evolution = {
            "power_law": models.redshift.PowerLawRedshift,
            "madau_dickinson": models.redshift.MadauDickinsonRedshift,
        }[study.model.redshift.name]
        parts = [
            models.mass.SinglePeakSmoothedMassDistribution(),
            evolution(z_max=study.model.support.redshift_max, cosmo_model="Planck15_LAL"),
        ]
        if spins:
            parts += [
                models.spin.iid_spin_magnitude_beta,
                models.spin.iid_spin_orientation_gaussian_isotropic,
            ]
        return gwpopulation.hyperpe.Model(parts, cache=False)

    def columns(samples):
        names = samples.coordinates if spins else ("mass_1_source", "mass_ratio", "redshift")
        table = {name.removesuffix("_source"): samples[name] for name in names}
        isotropic = (2 * 0.998) ** 2 if samples.has_spins and not spins else 1
        return table | {"prior": samples.prior / samples.weight * isotropic}

    injections = study.injections
    selection = gwpopulation.vt.ResamplingVT(
        model(),
        columns(injections.samples)
        | {
            "total_generated": injections.total_generated,
            "analysis_time": injections.analysis_time_yr,
        },
        n_events=len(study.events),
        enforce_convergence=False,
    )
    likelihood = gwpopulation.hyperpe.HyperparameterLikelihood(
        [pd.DataFrame(columns(event.samples)) for event in study.events],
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
        if spins:
            hyper = hyper | {"amax": 1.0, "mu_spin": 1.0}
            hyper = gwpopulation.conversions.convert_to_beta_parameters(hyper)[0]
        with np.errstate(all="ignore"):
            return float(likelihood.log_likelihood_ratio(dict(hyper)))

    return log_likelihood
