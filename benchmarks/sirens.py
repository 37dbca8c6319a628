"""Cosmology from the mass spectrum: a run on GWTC-3, and calibration over simulated runs.

    python benchmarks/run.py sirens
    python benchmarks/sirens.py [--runs 60]

The second draws each run's true parameters from their priors. If the posteriors are calibrated, the
share of each that lies below the truth is uniform, which a Kolmogorov–Smirnov (KS) test checks.
Each run is saved as it ends, so the command continues when it is repeated. It exits with 1 if H0 is
not calibrated.
"""

import argparse
import json
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from common import RESULTS, Figure, certified
from peers import gwpopulation_likelihood
from scipy import stats

import flowpop
from flowpop.files import fingerprint, write_text
from flowpop.population.priors import JointPrior, parse_prior
from flowpop.results.statistics import quantiles
from flowpop.samplers.smc import SMC
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog, simulate_search

# The priors of LVK's GWTC-3 analysis, arXiv:2111.03604.
GWTC3_PRIORS = {"H0": {"uniform": [10, 200]}, "Om0": {"uniform": [0, 1]}}
# The likelihood calls that the sampler nautilus needs for the O3 posterior with a fixed cosmology.
# A free one would need more.
PEER_CALLS = 80_000

# The priors of the simulated runs. The other parameters are fixed at their true values.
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
SETTINGS = RunSettings(
    years=0.5, injections=120_000, samples=1000, least_ifar_yr=0.022, mass_max=150
)
THRESHOLDS_YR = {"marginal": SETTINGS.least_ifar_yr, "confident": 1.0}
# Only the first runs are also analysed without their marginal candidates, to compare the widths.
COMPARED_RUNS = 20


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
    """The run's speed, and its differences in ln L, against gwpopulation's `CosmoModel`."""
    peer = gwpopulation_likelihood(analysis)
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
    """The true parameters of one simulated run, drawn from the priors."""
    prior = JointPrior({name: parse_prior(name, spec) for name, spec in FREE.items()})
    unit = torch.tensor(np.random.default_rng([seed, 2]).random((1, len(FREE))))
    return O3_LIKE | {name: value.item() for name, value in prior.transform(unit).items()}


def analyse(search, seed, threshold_yr):
    """Simulate one catalogue, and infer its population from the candidates above a threshold.

    Returns:
        A row of the table. A `level` is the share of the posterior that lies below the truth.
    """
    truth = draw_truth(seed)
    catalog = simulate_catalog(truth, SETTINGS, seed)
    p_astro = catalog.truth["p_astro"]
    events = [replace(event, p_astro=p) for event, p in zip(catalog.events, p_astro, strict=True)]
    analysis = flowpop.Analysis(
        events,
        search.injections,
        priors=O3_LIKE | FREE,
        reference=SETTINGS.reference,
        ifar_threshold_yr=threshold_yr,
        # A variance limit would remove truths that the prior draws.
        inference={"selection": "grid", "max_variance": np.inf},
    )
    problem = replace(analysis.problem(), seed=seed)
    hyper = problem.log_likelihood.hyper(SMC(particles=500).sample(problem).points)
    draws = {name: hyper[name].cpu().numpy() for name in FREE}
    chosen = catalog.truth[catalog.truth["name"].isin(analysis.names)]
    return {
        "true_H0": truth["H0"],
        "candidates": len(chosen),
        "noise": int((~chosen["is_signal"]).sum()),
        "width": np.ptp(np.quantile(draws["H0"], [0.05, 0.95])),
        **{f"level_{name}": float(np.mean(x < truth[name])) for name, x in draws.items()},
    }


def summarise(tables):
    """A column for each threshold. `tables` holds its rows, in the order of their seeds."""
    return pd.DataFrame(
        {
            name: {
                "runs": len(runs),
                "mean candidates": runs["candidates"].mean(),
                "noise share": runs["noise"].sum() / runs["candidates"].sum(),
                "median 90% width of H0": runs["width"].median(),
                "median width over that at 1 yr": (
                    runs["width"] / tables["confident"]["width"]
                ).median(),
                "share of 90% intervals that hold H0": runs["level_H0"].between(0.05, 0.95).mean(),
                **{f"KS p, {n}": stats.kstest(runs[f"level_{n}"], "uniform").pvalue for n in FREE},
            }
            for name, runs in tables.items()
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=60)
    count = parser.parse_args().runs
    key = fingerprint(O3_LIKE, FREE, SETTINGS.model_dump(), THRESHOLDS_YR)[:12]
    search, rows = simulate_search(SETTINGS, seed=0), {name: [] for name in THRESHOLDS_YR}
    for seed in range(1, count + 1):
        for name in THRESHOLDS_YR if seed <= COMPARED_RUNS else ["marginal"]:
            if not (path := RESULTS / f"sirens_{key}" / f"{name}_{seed}.json").exists():
                write_text(path, json.dumps(analyse(search, seed, THRESHOLDS_YR[name])))
                print(f"{name}: run {seed} of {count}", file=sys.stderr, flush=True)
            rows[name].append(json.loads(path.read_text()))
    summary = summarise({name: pd.DataFrame(own) for name, own in rows.items()})
    print(summary.to_string(float_format="{:.3g}".format))
    return int((summary.loc["KS p, H0"] <= 0.01).any())


if __name__ == "__main__":
    sys.exit(main())
