"""Flow p_astro against the KDE and the closed-form truth, and its cost against campaign size.

    python benchmarks/flows.py [--seed N] [--quick] [CAMPAIGN ... | match | scaling | pairs]

The campaigns are the mock searches of tests/pastro/closed_form_campaigns.py, `shared`, and `shared`
with each defect of tests/pastro/defects.py, or with several, as in `faded+two_cuts`. `pairs` is
every two of them. All but the first kind read $FLOWPOP_DATA/data. Times are CPU seconds. It exits
with 1 if the default flows miss a target.
"""

import argparse
import multiprocessing
import os
import resource
import runpy
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from flowpop.data.triggers import Triggers
from flowpop.pastro import QUICK, Campaign, FlowModel, FlowSettings, KdeModel

TESTS = Path(__file__).parents[1] / "tests/pastro"
MOCKS = runpy.run_path(str(TESTS / "closed_form_campaigns.py"))
DEFECTS = runpy.run_path(str(TESTS / "defects.py"))["DEFECTS"]
DATA = Path(os.environ.get("FLOWPOP_DATA", ".")) / "data"

# The largest rms error of each campaign, and the least share of truths within two errors.
DEFECTIVE = "vetoed", "stray", "faded", "trailing", "two_cuts", "rescaled", "all_at_once"
TARGETS = {"shared": 0.021, "edges": 0.021, "bank": 0.03, "turnover": 0.019}
TARGETS |= dict.fromkeys(DEFECTIVE, 0.03)
LEAST_COVERED = 0.85
# In this order a later defect acts on the rows that an earlier one added, as a cut does on a fade.
ORDER = "faded", "trailing", "two_cuts", "sloping_cut", "soft_cuts", "stray", "vetoed"
PAIRS = ["+".join(pair) for pair in combinations((*ORDER, "overflowed", "rounded", "rescaled"), 2)]
TARGETS |= dict.fromkeys(PAIRS, 0.035)


def load(name, seed=0, size=1.0):
    """A campaign, and its candidates whose `truth` is between 0.05 and 0.95."""
    if name in MOCKS["SEARCHES"]:
        search = MOCKS["SEARCHES"][name]()
        candidates, truth = search.candidates()
        tables = *search.triggers(seed, size), candidates.assign(truth=truth)
    else:
        files = "foreground", "background", "candidates", "truth"
        *tables, candidates, truth = (pd.read_csv(DATA / f"triggers/{f}.csv") for f in files)
        tables = *tables, candidates.assign(truth=truth["p_astro"])
        for defect in [] if name == "shared" else name.split("+"):
            tables = DEFECTS[defect](*tables)
    *triggers, candidates = tables
    marginal = candidates[candidates["truth"].between(0.05, 0.95)]
    return Campaign.of(*map(Triggers, triggers)), marginal


def score(model, candidates):
    result = model.predict(candidates)
    error = result["p_astro"] - result["truth"]
    return {
        "rms": np.sqrt((error**2).mean()),
        "mean": error.mean(),
        "covered": (error.abs() < 2 * result["p_astro_error"]).mean(),
    }


def accuracy(name, seed, settings):
    campaign, candidates = load(name, seed)
    start = time.process_time()
    model = FlowModel.train(campaign, settings, seed=seed, rates=False)
    row = {"s": time.process_time() - start, **score(model, candidates)}
    kde = score(KdeModel(campaign), candidates)
    row |= {"KDE rms": kde["rms"], "KDE covered": kde["covered"]}
    row |= {"fitted": sum(model.coverage.fitted), "left out": sum(model.coverage.left_out)}
    if name in ("shared", *MOCKS["SEARCHES"]):
        start = time.process_time()
        model.train_rates(campaign, seed=seed)
        row["rates s"] = time.process_time() - start
        row["count error"] = np.abs(MOCKS["integrals"](model) / model.counts - 1).max()
    return row


def match():
    campaign, candidates = load("shared")
    start = time.process_time()
    row = score(KdeModel(campaign, DATA / "asd_o3a.npy"), candidates)
    return {"s": time.process_time() - start, **row}


def cost(size, seed):
    start = time.process_time()
    campaign, candidates = load("edges", seed, size)
    rms = score(FlowModel.train(campaign, seed=seed, rates=False), candidates)["rms"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return pd.Series({"s": time.process_time() - start, "peak MB": peak, "rms": rms})


def scaling(seed):
    # A spawned process would inherit the peak memory of this one.
    # Otherwise a pool's worker would use one thread.
    os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count()))
    fresh = {"mp_context": multiprocessing.get_context("forkserver"), "max_tasks_per_child": 1}
    with ProcessPoolExecutor(1, **fresh) as pool:
        small, large = pool.map(cost, (1, 10), (seed, seed))
    return pd.DataFrame({"90,000": small, "900,000": large, "ratio": large / small})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    real = ["shared", *DEFECTS, "match"] if "FLOWPOP_DATA" in os.environ else []
    parser.add_argument("parts", nargs="*", default=[*MOCKS["SEARCHES"], *real, "scaling"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="train the small flows")
    options = parser.parse_args()
    import_module("flowpop.pastro.training")  # So that no campaign's time includes Lightning's.
    missed = []
    for part in [one for name in options.parts for one in (PAIRS if name == "pairs" else [name])]:
        if part == "scaling":
            print(scaling(options.seed).to_string(float_format="{:.4f}".format))
            continue
        settings = QUICK if options.quick else FlowSettings()
        row = match() if part == "match" else accuracy(part, options.seed, settings)
        print(f"{part}:", ", ".join(f"{k} {round(v, 4)}" for k, v in row.items()), flush=True)
        if part in TARGETS and (row["rms"] > TARGETS[part] or row["covered"] < LEAST_COVERED):
            missed.append(part)
    if missed and not options.quick:
        sys.exit(f"Missed the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
