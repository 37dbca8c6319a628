"""Binned populations: GWTC-3 in (m1, m2), the same beside pixelpop, and a simulated correlation.

The parts that need pixelpop (`pip install pixelpop`) import it when they run.
"""

import time
from dataclasses import replace

import numpy as np
import torch
from common import Figure

import flowpop
from flowpop.population.priors import select
from flowpop.results.statistics import LEVELS
from flowpop.samplers.diagnostics import r_hat_and_effective_size
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog, simulate_search

M1, M2 = "mass_1_source", "mass_2_source"
BINS = 40
MODEL = {"mass": {"name": "binned", "axes": [M1, M2], "bins": BINS}}


def _chains(result):
    return next(found.values for found in result.certificate.findings if found.kind == "chains")


def binned_gradient(bench):
    """One gradient of the posterior, for one chain and for eight."""
    analysis = bench.analysis("gwtc3", model=MODEL)
    posterior = analysis.choice().posterior
    for count in (1, 8):
        points = analysis.prior.sample_cube(count).to(bench.device).requires_grad_()
        seconds = bench.seconds(lambda p=points: torch.autograd.grad(posterior(p).sum(), p))
        yield Figure(f"40 × 40 bins: ms for a gradient, batch of {count}", 1e3 * seconds)


def binned_gwtc3(bench):
    """The whole run from the command line, and then pixelpop on the same bins, data and prior."""
    run = bench.command("run", bench.configuration("gwtc3", model=MODEL))
    result, chains = run.result, _chains(run.result)
    # Reweighting to the exact variance limit costs the same share of every effective size.
    size = chains["effective_size"] / (len(result.weights) * np.square(result.weights).sum())
    yield Figure("40 × 40 bins: R-hat of the marginal rates", chains["r_hat"], most=1.01)
    yield Figure("40 × 40 bins: their effective samples", size, least=400)
    yield Figure("40 × 40 bins: divergences", chains["divergences"])
    yield Figure("40 × 40 bins: error, nat", result.certificate.error_nats, most=0.1)
    yield Figure("40 × 40 bins: share near the limit", result.certificate.noisy_fraction)
    yield Figure("40 × 40 bins: s", run.seconds, most=600)
    yield Figure("40 × 40 bins: peak GB", run.gigabytes, most=3)

    analysis = bench.analysis("gwtc3", model=MODEL)
    marginals, kept, seconds = _pixelpop_run(analysis)
    r_hats, sizes = r_hat_and_effective_size(torch.tensor(marginals))
    theirs = float(sizes.min()) * kept.mean()
    yield Figure("pixelpop: R-hat of the marginal rates", float(r_hats.max()))
    yield Figure("pixelpop: their effective samples", theirs)
    ratio = size / run.seconds / (theirs / seconds)
    yield Figure("Effective samples a second, over pixelpop's", ratio, least=5)
    ours = np.log(np.hstack([result.binned[f"mass_bins:{axis}:rate"] for axis in (M1, M2)]))
    shifts = np.abs(np.log(np.quantile(marginals[kept], LEVELS, axis=0)) - ours)
    shifts /= ours[2] - ours[0]
    yield Figure("Largest shift from pixelpop's bands, over their width", shifts.max(), most=0.15)


def binned_likelihood(bench):
    """ln L at draws of the prior, against pixelpop's."""
    from numpyro import handlers

    analysis = bench.analysis("gwtc3", model=MODEL)
    model, _, arguments = _pixelpop_model(analysis)
    hyper = analysis.model.prior({"mass_scatter": 0.3, "rate": 30, "lamb": {"uniform": [0, 4]}})
    hyper, errors = hyper.sample(8), []
    bins = analysis.model.subpopulations["main"]["mass"].component
    for index in range(8):
        one = select(hyper, slice(index, index + 1))
        total = bins.lattice.volumes()[np.tril_indices(BINS)] @ one["mass_bins"][0].exp().numpy()
        point = {"lamb": one["lamb"].item(), "lnsigma": 0.0}
        log_rates = np.zeros((BINS, BINS))
        log_rates[np.tril_indices(BINS)] = one["mass_bins"][0].numpy() + np.log(30 / total)
        # pixelpop lists the triangle column by column.
        point["base_interpolation"] = log_rates.T[np.triu_indices(BINS)]
        trace = handlers.trace(handlers.substitute(model, point)).get_trace(**arguments)
        ours = analysis.exact.terms(one).log_likelihood.item()
        errors.append(ours - float(trace["log_likelihood"]["value"]))
    yield Figure("Spread of ln L less pixelpop's, nat", np.ptp(errors), most=0.03)


def _pixelpop_model(analysis):
    """pixelpop's model of the same analysis, with its starting point and its arguments."""
    import jax.numpy as jnp
    import numpyro.distributions as dist
    from pixelpop.models.probabilistic import setup_probabilistic_model
    from pixelpop.utils.data import PixelPopData

    support, found = analysis.model.support, analysis.data.injections

    def columns(samples):
        first, second = samples[M1], samples[M2]
        isotropic = (2 * 0.998) ** 2 if samples.has_spins else 1
        inside = support.holds(samples.coordinates) & ~found.uncovered(samples)
        if samples.has_spins:
            inside &= np.maximum(samples["a_1"], samples["a_2"]) <= 0.998
        log_prior = np.log(samples.prior / samples.weight * isotropic * second)
        return {
            "log_mass_1": np.log(np.where(inside, first, 30)),
            "log_mass_2": np.log(np.where(inside, second, 20)),
            "redshift": np.where(inside, samples["redshift"], 0.5),
            "log_prior": np.where(inside, log_prior, np.inf),
        }

    def scatter(low, high):
        # Its sum over neighbours counts each pair twice, so its σ is √2 times larger. Its density
        # has one more factor of 1/σ, which a prior that is uniform in σ takes out.
        sigma = dist.Uniform(2**0.5 * low, 2**0.5 * high)
        return dist.TransformedDistribution(sigma, dist.transforms.ExpTransform().inv)

    events = [columns(e.samples) for e in analysis.events if e.name in analysis.names]
    masses, box = ["log_mass_1", "log_mass_2"], analysis.prior.box
    data = PixelPopData(
        name="gwtc3",
        posteriors={key: jnp.array([event[key] for event in events]) for key in events[0]},
        injections={key: jnp.array(values) for key, values in columns(found.samples).items()}
        | {"total_generated": found.total_generated, "analysis_time": found.analysis_time_yr},
        pixelpop_parameters=masses,
        other_parameters=["redshift"],
        bins=BINS,
        minima=dict.fromkeys(masses, np.log(support.mass_min)),
        maxima=dict.fromkeys(masses, np.log(support.mass_max)),
        priors={"lamb": (box["lamb"], dist.Uniform), "max_z": ([support.redshift_max], dist.Delta)},
        UncertaintyCut=analysis.settings.max_variance**0.5,
        lower_triangular=True,
        coupling_prior=(box["mass_scatter"], scatter),
    )
    # It drops the samples in bins that hold no injection. They are put back, to keep the same data.
    data.posteriors["log_prior"] = jnp.array([event["log_prior"] for event in events])
    arguments = {"posteriors": data.posteriors, "injections": data.injections}
    return *setup_probabilistic_model(data), arguments


def _pixelpop_run(analysis, warmup=1000, draws=2000):
    """Marginal rates (draw, chain, bins), which draws the variance limit keeps, and the time."""
    from jax import random
    from numpyro.infer import MCMC, NUTS, init_to_value

    start = time.perf_counter()
    model, first, arguments = _pixelpop_model(analysis)
    # The acceptance is pixelpop's default.
    kernel = NUTS(model, target_accept_prob=0.65, init_strategy=init_to_value(values=first))
    sampler = MCMC(kernel, num_warmup=warmup, num_samples=draws, num_chains=2, progress_bar=False)
    sampler.run(random.PRNGKey(1), **arguments)
    drawn = sampler.get_samples(group_by_chain=True)
    drawn = {name: np.asarray(values, float).swapaxes(0, 1) for name, values in drawn.items()}
    seconds = time.perf_counter() - start
    lattice = analysis.model.subpopulations["main"]["mass"].component.lattice
    rates = np.exp(drawn["merger_rate_density"]) * lattice.volumes() / lattice.width(M1)
    marginals = np.concatenate([rates.sum(3), rates.sum(2)], 2) * 1.2 ** drawn["lamb"][..., None]
    return marginals, drawn["log_likelihood_variance"] <= analysis.settings.max_variance, seconds


def binned_correlation(bench, runs=3, nuts=None):
    """Simulated runs with marginal events, whose peak moves to higher masses with redshift."""
    trends = {"mpp": {"with": "redshift", "pivot": 0.0}}
    truth = O3_LIKE | {"alpha": 2.5, "mmin": 2.0, "delta_m": 0.0, "mmax": 100.0, "rate": 50.0}
    truth |= {"lam": 0.02, "mpp": 25.0, "sigpp": 5.0, "mpp_slope": 25.0}
    population = flowpop.PopulationModel(trends=trends)
    settings = RunSettings(years=2.0, samples=2000, least_ifar_yr=0.2)
    injections, covered = simulate_search(settings, seed=0).injections, []
    for seed in range(runs):
        catalog = simulate_catalog(truth | {"trends": trends}, settings, seed)
        pairs = zip(catalog.events, catalog.truth["p_astro"], strict=True)
        maps = (
            flowpop.Analysis(
                [replace(event, p_astro=p_astro) for event, p_astro in pairs],
                injections,
                mass={"name": "binned", "axes": [M1, "redshift"], "bins": [20, 10]},
                reference=settings.reference,
                inference={"max_variance": 4.0, "nuts": nuts or {}},
                device=bench.device,
            )
            .run()
            .binned
        )
        low, _, high = maps[f"mass_bins:redshift,{M1}:rate"]
        true = _mean_rates(population, truth, low.shape)
        measured = maps[f"mass_bins:redshift,{M1}:detections"] >= 1
        covered += list(((low <= true) & (true <= high))[measured])
    yield Figure("Correlation: bins with at least one detection", len(covered), least=20 * runs)
    yield Figure("Correlation: share whose 90% band holds the truth", np.mean(covered), 0.8, 0.98)


def _mean_rates(model, values, shape, points=8, ratios=32):
    """dR/d ln m1, averaged over each bin in (z, ln m1), by the midpoint rule."""
    counts = shape[0] * points, shape[1] * points, ratios
    z, height, depth = np.meshgrid(*((np.arange(n) + 0.5) / n for n in counts), indexing="ij")
    support = model.support
    z, height = z * support.redshift_max, height * np.log(support.mass_max / support.mass_min)
    first, ratio = support.mass_min * np.exp(height), np.exp(-height * depth)
    sources = {M1: first.ravel(), "mass_ratio": ratio.ravel(), "redshift": z.ravel()}
    density = values["rate"] * model.density(sources, values).numpy().reshape(counts)
    rates = density * first * ratio * height * (1 + z) / model.cosmology.differential_volume(z)
    return rates.reshape(shape[0], points, shape[1], -1).mean((1, 3))
