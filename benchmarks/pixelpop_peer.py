"""pixelpop (`pip install pixelpop`) on the same bins, data and prior as a flowpop analysis."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

import flowpop
from flowpop.population.summaries.rates import REFERENCE_REDSHIFT

M1, M2 = "mass_1_source", "mass_2_source"


class Chains(NamedTuple):
    """pixelpop's draws.

    Attributes:
        marginals: dR/d ln m1 and then dR/d ln m2 at z = 0.2, (draw, chain, bins).
        kept: Whether each draw is within the variance limit, (draw, chain).
        seconds: The time in which they were drawn, without compiling and warming up.
    """

    marginals: np.ndarray
    kept: np.ndarray
    seconds: float


def lattice_of(analysis):
    return analysis.model.subpopulations["main"]["mass"].component.lattice


def pixelpop_model(analysis):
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
        bins=lattice_of(analysis).count(M1),
        minima=dict.fromkeys(masses, np.log(support.mass_min)),
        maxima=dict.fromkeys(masses, np.log(support.mass_max)),
        priors={"lamb": (box["lamb"], dist.Uniform), "max_z": ([support.redshift_max], dist.Delta)},
        UncertaintyCut=analysis.exact.max_variance**0.5,
        lower_triangular=True,
        coupling_prior=(box["mass_scatter"], scatter),
    )
    arguments = {"posteriors": data.posteriors, "injections": data.injections}
    return *setup_probabilistic_model(data), arguments


def pixelpop_chains(configuration, warmup, draws):
    """One chain on each of two cores, for the analysis in the file `configuration`."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(one_chain, configuration, warmup, draws, seed) for seed in (1, 2)]
        marginals, kept, seconds = zip(*(job.result() for job in jobs), strict=True)
    return Chains(np.stack(marginals, 1), np.stack(kept, 1), float(np.mean(seconds)))


def one_chain(configuration, warmup, draws, seed):
    """The fields of `Chains` for one chain, which runs on one thread."""
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    from jax import random
    from numpyro.infer import MCMC, NUTS, init_to_value

    np.random.seed(seed)  # pixelpop draws its starting point from NumPy's global stream.
    analysis = flowpop.Analysis.from_toml(configuration, "cpu")
    model, first, arguments = pixelpop_model(analysis)
    # The acceptance is pixelpop's default.
    kernel = NUTS(model, target_accept_prob=0.65, init_strategy=init_to_value(values=first))
    sampler = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
    sampler.warmup(random.PRNGKey(seed), **arguments)
    sampler.post_warmup_state.adapt_state.step_size.block_until_ready()
    start = time.perf_counter()
    sampler.run(sampler.post_warmup_state.rng_key, **arguments)
    drawn = {name: np.asarray(values, float) for name, values in sampler.get_samples().items()}
    seconds = time.perf_counter() - start
    lattice = lattice_of(analysis)
    rates = np.exp(drawn["merger_rate_density"]) * lattice.volumes() / lattice.widths(M1)[0]
    evolution = (1 + REFERENCE_REDSHIFT) ** drawn["lamb"][:, None]
    marginals = np.hstack([rates.sum(2), rates.sum(1)]) * evolution
    return marginals, drawn["log_likelihood_variance"] <= analysis.exact.max_variance, seconds
