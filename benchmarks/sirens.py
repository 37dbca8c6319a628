"""Cosmology from the mass spectrum: a run on GWTC-3, and calibration over simulated runs.

    python benchmarks/run.py sirens
    python benchmarks/sirens.py [--runs 60]

The second saves each simulated run as it ends, so it continues when the command is repeated. It
exits with 1 if H0 is not calibrated.
"""

import argparse
import json
import logging
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from common import RESULTS, Figure, certified
from scipy import stats

import flowpop
from flowpop.files import fingerprint, write_text
from flowpop.population.frame import values_of
from flowpop.population.priors import JointPrior, parse_prior
from flowpop.results.statistics import quantiles
from flowpop.samplers.smc import SMC
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog, simulate_search

# The priors of LVK's GWTC-3 analysis, arXiv:2111.03604.
GWTC3_PRIORS = {"H0": {"uniform": [10, 200]}, "Om0": {"uniform": [0, 1]}}
# What nautilus needs for the O3 posterior with a fixed cosmology. A free one would need more.
PEER_CALLS = 80_000

FREE = {
    "H0": {"uniform": [30, 120]},
    "rate": {"log_uniform": [10, 25]},
    "alpha": {"uniform": [2.5, 4.5]},
    "lam": {"uniform": [0.02, 0.08]},
    "mpp": {"uniform": [28, 40]},
    "lamb": {"uniform": [0, 5]},
}
# The injections reach far enough in mass to cover the population at every H0 of the prior.
# The threshold makes about a quarter of the candidates noise.
SETTINGS = RunSettings(injections=300_000, samples=2000, least_ifar_yr=0.035, mass_max=150)
THRESHOLDS_YR = {"confident": 1.0, "marginal": SETTINGS.least_ifar_yr}


def cosmo_model_likelihood(analysis, backend="jax"):
    """gwpopulation's Σ ln E − n ln VT with its `CosmoModel`, as a function of one dict.

    It is for Power Law + Peak, isotropic spins and a power law in 1 + z.
    """
    import gwpopulation
    from gwpopulation.experimental.cosmo_models import CosmoModel

    logging.getLogger("bilby").setLevel(logging.ERROR)
    gwpopulation.set_backend(backend)
    injections, files = analysis.data.injections, analysis.cosmology

    def model():
        farthest = analysis.model.support.redshift_max
        parts = [
            gwpopulation.models.mass.SinglePeakSmoothedMassDistribution(cache=False),
            gwpopulation.models.redshift.PowerLawRedshift(z_max=farthest, cosmo_model="FlatwCDM"),
        ]
        return CosmoModel(parts, cosmo_model="FlatwCDM")

    def columns(samples):
        redshift = samples["redshift"]
        prior = (
            samples.prior / samples.weight / (1 + redshift) / files.distance_derivative(redshift)
        )
        # gwpopulation leaves it to its user to keep the samples to the injections' region.
        counted = analysis.model.covered.holds(samples.coordinates)
        if samples.has_spins:
            counted &= np.maximum(samples["a_1"], samples["a_2"]) <= 0.998
        return {
            "mass_1_detector": samples["mass_1_source"] * (1 + redshift),
            "mass_ratio": samples["mass_ratio"],
            "luminosity_distance": files.luminosity_distance(redshift),
            "prior": np.where(counted, prior, 1e300),
        }

    # It needs equally many samples of each event, so identical rows must stay apart.
    events = [event for event in analysis.events if event.name in analysis.names]
    exposure = {
        "total_generated": injections.total_generated,
        "analysis_time": injections.analysis_time_yr,
    }
    selection = gwpopulation.vt.ResamplingVT(
        model(),
        columns(injections.samples) | exposure,
        n_events=len(events),
        enforce_convergence=False,
    )
    likelihood = gwpopulation.hyperpe.HyperparameterLikelihood(
        [pd.DataFrame(columns(event.samples)) for event in events],
        model(),
        selection_function=selection,
    )
    if backend == "jax":
        from gwpopulation.experimental.jax import JittedLikelihood

        likelihood = JittedLikelihood(likelihood)

    def log_likelihood(hyper):
        with np.errstate(all="ignore"):
            return float(likelihood.log_likelihood_ratio(values_of(files) | hyper))

    return log_likelihood


def sirens(bench):
    """GWTC-3 with Power Law + Peak and free H0 and Om0, from the shell."""
    configuration = bench.configuration("gwtc3", priors=GWTC3_PRIORS)
    run, label = bench.command("run", configuration), "GWTC-3, free H0 and Om0"
    result, analysis = run.result, flowpop.Analysis.from_toml(configuration, bench.device)
    yield Figure(f"{label}: s", run.seconds)
    yield from against_cosmo_model(bench, label, analysis, result, run.seconds)
    yield certified(label, result)
    yield Figure(f"{label}: effective samples", result.effective_size, least=2000)
    levels = 0.16, 0.5, 0.84
    for level, value in zip(
        levels, quantiles(result.draws["H0"], result.weights, levels), strict=True
    ):
        yield Figure(f"{label}: H0 at {level:.0%}", value)


def against_cosmo_model(bench, label, analysis, result, seconds):
    peer = cosmo_model_likelihood(analysis)
    draws = result.posterior[result.sampled].sample(50, random_state=0)
    hyper = {name: torch.tensor(draws[name].to_numpy()) for name in draws}
    ratio = PEER_CALLS * bench.peer_seconds(peer, hyper) / seconds
    yield Figure(f"{label}: times {PEER_CALLS:,} CosmoModel calls", ratio, least=50)
    terms = analysis.likelihood(exact=True).terms(hyper)
    ours = terms.event_log_likelihood.sum(1) - len(analysis.names) * terms.expected.log()
    theirs = [peer(point) for point in draws.to_dict("records")]
    yield Figure(
        f"{label}: Δln L less CosmoModel's, rms", np.std(ours.cpu().numpy() - theirs), most=0.03
    )


def draw_truth(seed):
    prior = JointPrior({name: parse_prior(name, spec) for name, spec in FREE.items()})
    unit = torch.tensor(np.random.default_rng([seed, 2]).random((1, len(FREE))))
    return O3_LIKE | {name: value.item() for name, value in prior.transform(unit).items()}


def analyse(search, seed):
    """A row for each threshold of one simulated run. Its p_astro are the true ones."""
    truth = draw_truth(seed)
    catalog = simulate_catalog(truth, SETTINGS, seed)
    p_astro = catalog.truth["p_astro"]
    events = [replace(event, p_astro=p) for event, p in zip(catalog.events, p_astro, strict=True)]
    rows = []
    for name, threshold in THRESHOLDS_YR.items():
        analysis = flowpop.Analysis(
            events,
            search.injections,
            priors=O3_LIKE | FREE,
            reference=SETTINGS.reference,
            ifar_threshold_yr=threshold,
            # A limit would remove truths that the prior draws.
            inference={"selection": "grid", "max_variance": np.inf},
        )
        problem = replace(analysis.problem(), seed=seed)
        hyper = problem.log_likelihood.hyper(SMC(particles=500).sample(problem).points)
        draws = {key: hyper[key].cpu().numpy() for key in FREE}
        chosen = catalog.truth[catalog.truth["name"].isin(analysis.names)]
        rows.append(
            {"analysis": name, "true_H0": truth["H0"], "candidates": len(chosen)}
            | {"noise": int((~chosen["is_signal"]).sum())}
            | {"width": np.ptp(np.quantile(draws["H0"], [0.05, 0.95]))}
            | {f"level_{key}": float(np.mean(v < truth[key])) for key, v in draws.items()}
        )
    return rows


def summarise(table):
    widths = table.query("analysis == 'confident'")["width"].to_numpy()
    return pd.DataFrame(
        {
            name: {
                "runs": len(runs),
                "mean candidates": runs["candidates"].mean(),
                "noise share": runs["noise"].sum() / runs["candidates"].sum(),
                "median 90% width of H0": runs["width"].median(),
                "median width over that at 1 yr": (runs["width"] / widths).median(),
                **{f"KS p, {n}": stats.kstest(runs[f"level_{n}"], "uniform").pvalue for n in FREE},
            }
            for name, runs in table.groupby("analysis", sort=False)
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=60)
    count = parser.parse_args().runs
    key = fingerprint(O3_LIKE, FREE, SETTINGS.model_dump(), THRESHOLDS_YR)[:12]
    search, rows = simulate_search(SETTINGS, seed=0), []
    for seed in range(1, count + 1):
        if not (path := RESULTS / f"sirens_{key}" / f"{seed}.json").exists():
            write_text(path, json.dumps(analyse(search, seed)))
            print(f"Run {seed} of {count}", file=sys.stderr, flush=True)
        rows += json.loads(path.read_text())
    summary = summarise(pd.DataFrame(rows))
    print(summary.to_string(float_format="{:.3g}".format))
    return int((summary.loc["KS p, H0"] <= 0.01).any())


if __name__ == "__main__":
    sys.exit(main())
