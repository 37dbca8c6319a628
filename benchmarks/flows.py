"""Flow p_astro against the KDE and the closed-form truth, and its cost against campaign size.

    python benchmarks/flows.py [--seed N] [shared edges bank turnover match scaling]

`shared` and `match` read $FLOWPOP_DATA/data. Times are CPU seconds.
"""

import argparse
import multiprocessing
import os
import resource
import runpy
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from flowpop.data.triggers import Triggers, read_triggers
from flowpop.pastro import Campaign, FlowModel, KdeModel

MOCKS = runpy.run_path(str(Path(__file__).parents[1] / "tests/pastro/closed_form_campaigns.py"))
DATA = Path(os.environ.get("FLOWPOP_DATA", ".")) / "data"


def load(name, seed=0, size=1.0):
    """A campaign, its candidates with 0.05 < p_astro < 0.95, and their true values."""
    if name == "shared":
        folder = DATA / "triggers"
        sets = (read_triggers(folder / f"{kind}.csv") for kind in ("foreground", "background"))
        candidates = pd.read_csv(folder / "candidates.csv")
        truth = pd.read_csv(folder / "truth.csv")["p_astro"].to_numpy()
    else:
        search = MOCKS["SEARCHES"][name]()
        sets = map(Triggers, search.triggers(seed, size))
        candidates, truth = search.candidates()
    marginal = (truth > 0.05) & (truth < 0.95)
    return Campaign.of(*sets), candidates[marginal], truth[marginal]


def score(model, candidates, truth):
    result = model.predict(candidates)
    error = result["p_astro"] - truth
    return {
        "rms": np.sqrt((error**2).mean()),
        "mean": error.mean(),
        "median p_astro_error": result["p_astro_error"].median(),
        "within two errors": (error.abs() < 2 * result["p_astro_error"]).mean(),
    }


def accuracy(name, seed):
    campaign, candidates, truth = load(name, seed)
    start = time.process_time()
    model = FlowModel.train(campaign, seed=seed)
    row = {"training s": time.process_time() - start, **score(model, candidates, truth)}
    row["KDE rms"] = score(KdeModel(campaign), candidates, truth)["rms"]
    row["rms / KDE rms"] = row["rms"] / row["KDE rms"]
    if name != "bank":  # A discrete bank has no density to integrate.
        row["count error"] = np.abs(MOCKS["integrals"](model) / model.counts - 1).max()
    loud = np.geomspace(model.loudest, 1e4, 50)
    curves = np.array(
        [model.predict(candidates[:200].assign(statistic=s))["p_astro"] for s in loud]
    )
    return row | {"least step": np.diff(curves, axis=0).min(), "least at 1e4": curves[-1].min()}


def match():
    campaign, candidates, truth = load("shared")
    start = time.process_time()
    row = score(KdeModel(campaign, DATA / "asd_o3a.npy"), candidates, truth)
    return {"s": time.process_time() - start, **row}


def cost(size, seed):
    start = time.process_time()
    campaign, candidates, truth = load("edges", seed, size)
    rms = score(FlowModel.train(campaign, seed=seed), candidates, truth)["rms"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return pd.Series({"s": time.process_time() - start, "peak MB": peak, "rms": rms})


def scaling(seed):
    # A spawned process would inherit the peak memory of this one.
    fresh = {"mp_context": multiprocessing.get_context("forkserver"), "max_tasks_per_child": 1}
    with ProcessPoolExecutor(1, **fresh) as pool:
        small, large = pool.map(cost, (1, 10), (seed, seed))
    return pd.DataFrame({"90,000": small, "900,000": large, "ratio": large / small})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    real = ["shared", "match"] if "FLOWPOP_DATA" in os.environ else []
    parser.add_argument("parts", nargs="*", default=[*real, *MOCKS["SEARCHES"], "scaling"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for part in options.parts:
        if part == "scaling":
            table = scaling(options.seed)
        else:
            table = pd.Series(match() if part == "match" else accuracy(part, options.seed))
        print(f"\n{part}\n{table.to_string(float_format='{:.4f}'.format)}", flush=True)


if __name__ == "__main__":
    main()
