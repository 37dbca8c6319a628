"""gwpopulation on the same data and model: the yardstick for speed, and a check on values."""

import logging

import numpy as np
import pandas as pd

from flowpop.population.coordinates import EFFECTIVE_SPINS, MAX_SPIN, coordinate
from flowpop.population.expansion.frame import values_of
from flowpop.population.isotropic_spins import isotropic_density


def gwpopulation_likelihood(analysis, backend="jax"):
    """gwpopulation's usual likelihood, with the rate marginalised, for a flowpop `analysis`.

    The mass model must be Power Law + Peak. If the cosmology is free, `CosmoModel` is used.

    Returns:
        A function from one dict of hyper-parameters to Σ ln E − n ln VT, up to a constant.
    """
    import gwpopulation

    logging.getLogger("bilby").setLevel(logging.ERROR)
    gwpopulation.set_backend(backend)
    injections = analysis.data.injections
    # gwpopulation needs equally many samples of each event, so identical rows must stay apart.
    events = [event for event in analysis.events if event.name in analysis.names]
    exposure = {
        "total_generated": injections.total_generated,
        "analysis_time": injections.analysis_time_yr,
    }
    selection = gwpopulation.vt.ResamplingVT(
        _model(analysis.model),
        _columns(injections.samples, analysis.model) | exposure,
        n_events=len(events),
        enforce_convergence=False,
    )
    likelihood = gwpopulation.hyperpe.HyperparameterLikelihood(
        [pd.DataFrame(_columns(event.samples, analysis.model)) for event in events],
        _model(analysis.model),
        selection_function=selection,
    )
    if backend == "jax":
        from gwpopulation.experimental.jax import JittedLikelihood

        likelihood = JittedLikelihood(likelihood)
    cosmology = values_of(analysis.cosmology) if analysis.model.frame else {}

    def log_likelihood(hyper):
        # gwpopulation's backend is global, and another of these functions may have changed it.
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
            return float(likelihood.log_likelihood_ratio(cosmology | hyper))

    return log_likelihood


def _model(model):
    """The gwpopulation model that corresponds to flowpop's `model`."""
    from gwpopulation import hyperpe
    from gwpopulation.models import mass, redshift, spin

    described = model.describe()
    evolution = {
        "power_law": redshift.PowerLawRedshift,
        "madau_dickinson": redshift.MadauDickinsonRedshift,
    }[described["redshift"]]
    spins = {
        "isotropic": [],
        "gwtc3_default": [
            spin.iid_spin_magnitude_beta,
            spin.iid_spin_orientation_gaussian_isotropic,
        ],
        "gaussian_chi_eff": [spin.gaussian_chi_eff],
        "gaussian_chi_eff_chi_p": [spin.GaussianChiEffChiP()],
    }[described["spin"]]
    cosmology = "FlatwCDM" if model.frame else "Planck15_LAL"
    parts = [
        # Its cache holds the samples' source masses, which a free cosmology changes.
        mass.SinglePeakSmoothedMassDistribution(mmax=model.reach.mass_max, cache=not model.frame),
        evolution(z_max=model.support.redshift_max, cosmo_model=cosmology),
        *spins,
    ]
    if not model.frame:
        return hyperpe.Model(parts, cache=False)
    from gwpopulation.experimental.cosmo_models import CosmoModel

    return CosmoModel(parts, cosmo_model=cosmology)


def _columns(samples, model):
    """`samples` as gwpopulation takes them. An infinite prior gives a row no weight."""
    spin = model.describe()["spin"]
    names = ("mass_1_source", "mass_ratio", "redshift")
    if spin != "isotropic":
        names = samples.coordinates
    table = {name.removesuffix("_source"): samples[name] for name in names}
    prior = samples.prior / samples.weight
    effective = tuple(name for name in EFFECTIVE_SPINS if name in spin)
    if effective or (spin == "isotropic" and samples.has_spins):
        # gwpopulation leaves it to its user to state the prior in the model's spin coordinates.
        table |= {name: coordinate(samples.coordinates, name) for name in effective}
        density = (
            isotropic_density(samples.coordinates, effective) if effective else (2 * MAX_SPIN) ** 2
        )
        inside = (np.maximum(samples["a_1"], samples["a_2"]) <= MAX_SPIN) & (density > 0)
        prior = np.where(inside, prior * density, np.inf)
    if model.frame:
        mass, redshift, files = table.pop("mass_1"), table.pop("redshift"), model.cosmology
        table["mass_1_detector"] = mass * (1 + redshift)
        table["luminosity_distance"] = files.luminosity_distance(redshift)
        prior = prior / (1 + redshift) / files.distance_derivative(redshift)
        # It also leaves it to its user to keep the samples to the injections' region.
        prior = np.where(model.covered.holds(samples.coordinates), prior, np.inf)
    return table | {"prior": prior}


def popstock_background(point, frequency, count=20_000):
    """popstock's Ω_GW for Power Law + Peak with Madau and Dickinson's rate, and IMRPhenomB.

    Its sources are quasi-random and crowd where the background comes from, so few are needed.
    """
    from gwpopulation.models.mass import SinglePeakSmoothedMassDistribution
    from gwpopulation.models.redshift import MadauDickinsonRedshift
    from popstock.constants import z_to_dL_interpolant
    from popstock.PopulationOmegaGW import PopulationOmegaGW
    from scipy.stats import qmc

    unit = qmc.Halton(4, seed=0).random(count).T
    height = np.log(100 / point["mmin"])
    mass, redshift = point["mmin"] * np.exp(height * unit[0]), np.expm1(np.log(11) * unit[2])
    lowest = point["mmin"] / mass
    sources = {
        "mass_1_source": mass,
        "mass_ratio": lowest + (1 - lowest) * unit[1],
        "redshift": redshift,
        "luminosity_distance": z_to_dL_interpolant(redshift),
        "theta_jn": np.arccos(2 * unit[3] - 1),
        "pdraw": 1 / (mass * height * (1 - lowest) * (1 + redshift) * np.log(11)),
    }
    masses = SinglePeakSmoothedMassDistribution(mmin=2, mmax=100)
    models = {"mass_model": masses, "redshift_model": MadauDickinsonRedshift(z_max=10)}
    peer = PopulationOmegaGW(models, frequency_array=np.array([frequency]))
    peer.set_proposal_samples(sources)
    waveform = {"waveform_approximant": "IMRPhenomB", "waveform_duration": 1}
    peer.calculate_omega_gw(point, multiprocess=False, waveform_minimum_frequency=1, **waveform)
    return peer.omega_gw.item()
