"""Whether credible intervals hold the truth as often as they claim, over simulated runs.

    python benchmarks/calibration.py [--runs 120] [--true-p-astro] [--plot FILE]

Each run is saved as it ends, so the study continues when the command is repeated. It exits with 1
if an analysis that uses p_astro is not calibrated, or if ignoring p_astro goes unnoticed.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import judged_run
from matplotlib.figure import Figure
from scipy import stats

import flowpop
from flowpop.files import fingerprint, write_text
from flowpop.pastro import Campaign, FlowModel
from flowpop.results.symbols import symbol
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog, simulate_search

FREE = {
    "rate": {"log_uniform": [8, 25]},
    "alpha": {"uniform": [2.5, 4.5]},
    "beta": {"uniform": [-1, 4]},
    "lam": {"uniform": [0.01, 0.08]},
    "mpp": {"uniform": [28, 40]},
    "lamb": {"uniform": [0, 5]},
}
PRIORS = O3_LIKE | FREE
SETTINGS = RunSettings(injections=300_000, samples=2000, least_ifar_yr=0.025)

# Each analysis's threshold in years, and whether it uses p_astro.
ANALYSES = {
    "IFAR > 1 yr": (1.0, True),
    "IFAR > 0.2 yr": (0.2, True),
    "IFAR > 0.025 yr": (0.025, True),
    "IFAR > 0.025 yr, all taken as real": (0.025, False),
}


def draw_truth(seed):
    prior = flowpop.PopulationModel().prior(PRIORS)
    unit = torch.tensor(np.random.default_rng([seed, 2]).random((1, len(prior.sampled))))
    return {name: value.item() for name, value in prior.transform(unit).items()}


def analyse(search, flows, seed, settings=SETTINGS, analyses=ANALYSES, change=None):
    """One row for each analysis of one simulated run.

    Without `flows`, p_astro is the true one. `change` may replace the events.
    """
    truth = draw_truth(seed)
    catalog = simulate_catalog(truth, settings, seed)
    p_astro = (flows.predict(catalog.table) if flows else catalog.truth)["p_astro"]
    events = [replace(event, p_astro=p) for event, p in zip(catalog.events, p_astro, strict=True)]
    whole = flowpop.Analysis(
        change(events, catalog.table, seed) if change else events,
        search.injections,
        priors=PRIORS,
        reference=settings.reference,
        # A limit would remove truths that the prior draws.
        inference={
            "selection": "grid",
            "max_variance": np.inf,
            "seed": seed,
            "smc": {"particles": 500},
        },
    )
    rows = []
    for name, (threshold, uses_p_astro) in analyses.items():
        analysis = whole.replace(ifar_threshold_yr=threshold)
        if not uses_p_astro:
            # It is spared the candidates that no member of the population could have made.
            possible = whole.likelihood(exact=True).terms(truth).p_astro[0] > 1e-4
            events = [event for event, keep in zip(catalog.events, possible, strict=True) if keep]
            analysis = analysis.replace(events=events, reference=None, all_candidates_real=True)
        _, judged = judged_run(analysis)
        draws = {key: judged.fast.hyper[key].cpu().numpy() for key in FREE}
        weighted = {"weights": judged.weights.cpu().numpy(), "method": "inverted_cdf"}
        chosen = catalog.truth[catalog.truth["name"].isin(analysis.names)]
        rows.append(
            {
                "analysis": name,
                "candidates": len(chosen),
                "noise": int((~chosen["is_signal"]).sum()),
            }
            | {"variance": analysis.likelihood(exact=True).variance(truth).item()}
            | {
                f"level_{key}": float(weighted["weights"] @ (v < truth[key]))
                for key, v in draws.items()
            }
            | {
                f"width_{key}": np.ptp(np.quantile(v, [0.05, 0.95], **weighted))
                for key, v in draws.items()
            }
        )
    return rows


def p_values(runs):
    """Of each parameter's Kolmogorov–Smirnov test, and of all together by Fisher's method."""
    levels = runs.filter(like="level_").rename(columns=lambda name: name.removeprefix("level_"))
    each = {key: stats.kstest(column, "uniform").pvalue for key, column in levels.items()}
    return each | {"combined": stats.combine_pvalues(list(each.values())).pvalue}


def summarise(table):
    groups = dict(list(table.groupby("analysis", sort=False)))
    widths = {
        name: runs.filter(like="width_").reset_index(drop=True) for name, runs in groups.items()
    }
    columns = {
        name: {
            "runs": len(runs),
            "mean candidates": runs["candidates"].mean(),
            "noise share": runs["noise"].sum() / runs["candidates"].sum(),
            "median var(ln L)": runs["variance"].median(),
            **{f"p_{key}": value for key, value in p_values(runs).items()},
            **runs.filter(like="level_").mean().add_prefix("mean_"),
            **(widths[name] / widths["IFAR > 1 yr"]).median().add_suffix(" / at 1 yr"),
        }
        for name, runs in groups.items()
    }
    return pd.DataFrame(columns)


def plot(table):
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    groups = list(table.groupby("analysis", sort=False))[1:]
    levels = np.linspace(0, 1, 201)
    for panel, (name, runs) in zip(figure.subplots(1, 3), groups, strict=True):
        count, found = len(runs), p_values(runs)
        for share in (0.68, 0.95, 0.997):
            ends = np.array(stats.binom.interval(share, count, levels)) / count
            panel.fill_between(levels, *ends, color="black", alpha=0.07, linewidth=0)
        for key in FREE:
            below = (runs[f"level_{key}"].to_numpy()[:, None] <= levels).mean(0)
            panel.plot(levels, below, lw=1.2, label=f"{symbol(key)} ({found[key]:.2g})")
        panel.set(xlabel="credible level", ylabel="share of runs", xlim=(0, 1), ylim=(0, 1))
        panel.set_title(f"{name}\n{count} runs, p = {found['combined']:.2g}", fontsize=11)
        panel.legend(frameon=False, fontsize=9, ncols=3, loc=(0, -0.3))
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=120)
    parser.add_argument("--true-p-astro", action="store_true", help="in place of the flows'")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    key = fingerprint(PRIORS, SETTINGS.model_dump(), ANALYSES, options.true_p_astro)[:12]
    folder = Path(__file__).parent / "results" / f"calibration_{key}"

    search, flows = simulate_search(SETTINGS, seed=0), None
    if not options.true_p_astro:
        if not (saved := folder / "pastro.safetensors").exists():
            FlowModel.train(Campaign.of(search.foreground, search.background)).save(saved)
        flows = FlowModel.load(saved)
    rows = []
    for seed in range(1, options.runs + 1):
        if not (path := folder / f"{seed}.json").exists():
            write_text(path, json.dumps(analyse(search, flows, seed)))
            print(f"Run {seed} of {options.runs}", file=sys.stderr, flush=True)
        rows += json.loads(path.read_text())
    table = pd.DataFrame(rows)
    summary = summarise(table)
    print(summary.to_string(float_format="{:.3g}".format))
    plot(table).savefig(options.plot or folder / "calibration.png", dpi=100)
    calibrated = summary.loc["p_combined"] > 0.01
    return int(any(calibrated[name] != uses for name, (_, uses) in ANALYSES.items()))


if __name__ == "__main__":
    sys.exit(main())
