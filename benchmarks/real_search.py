"""flowpop on the files that PyCBC's search writes: p_astro, and an injected population.

$FLOWPOP_PYCBC names the folder that `pycbc_search.py` filled. Without it, this part is skipped.
"""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w
from common import Figure, certified

import flowpop
from flowpop.data.triggers import read_triggers
from flowpop.pastro import Campaign, FlowModel, KdeModel
from flowpop.pastro.section import ForegroundSet
from flowpop.pastro.sources import ReferenceRate
from flowpop.population.reference import Reference

# The lowest threshold is at about 300 false alarms in the search's time, and the highest at 1/30.
THRESHOLDS_YR = 1.3e-6, 4e-6, 1.3e-5, 4e-5, 4e-4, 1.2e-2
_REFERENCE_RATE = 30_000.0
# The KDE gives exactly 1 past its background. No trigger costs more than this probability would.
_LEAST_PROBABILITY = 1e-4
# The KDE is slow, so about this many triggers of each class are judged, evenly in rank.
_JUDGED_ROWS = 20_000


class Search:
    """The folder of a finished search."""

    def __init__(self, folder):
        self.folder, self.facts = folder, json.loads((folder / "search.json").read_text())
        support = self.facts["support"]
        self.fixed = {"mmin": support["mass_min"], "mmax": support["mass_max"], "delta_m": 0.0}
        self.fixed |= {"lam": 0.0, "mpp": 35.0, "sigpp": 5.0}
        self.reference = {"rate": _REFERENCE_RATE, **self.facts["injected"], **self.fixed}

    def triggers(self, name):
        """The foreground and the background of one stretch of data."""
        bank, generated = self.folder / "bank.hdf", self.facts[name]["total_generated"]
        population = ReferenceRate.of(Reference.from_spec(self.reference | self.facts["support"]))
        found = ForegroundSet(
            file=self.folder / f"{name}-HDFINJFIND.hdf", total_generated=generated
        )
        slides = read_triggers(self.folder / f"{name}-STATMAP.hdf", bank=bank)
        return found.read(bank, population), slides

    def configuration(self, path, candidates):
        """An analysis of the stretch `candidates`, with the injections and slides of `fitted`."""
        found = str(self.folder / "fitted-HDFINJFIND.hdf")
        generated = self.facts["fitted"]["total_generated"]
        tables = {
            "events": {
                "table": str(self.folder / f"{candidates}-STATMAP.hdf"),
                "ifar_threshold_yr": THRESHOLDS_YR[0],
            },
            "injections": {"file": found, "total_generated": generated, **self.facts["support"]},
            "triggers": {
                "foreground": found,
                "background": str(self.folder / "fitted-STATMAP.hdf"),
                "bank": str(self.folder / "bank.hdf"),
                "fill_posteriors": True,
            },
            "reference": self.reference,
            "priors": self.fixed | {"rate": {"log_uniform": [1e3, 1e6]}},
        }
        path.write_text(tomli_w.dumps(tables))
        return path


def held_out_rows(search, threshold):
    """Triggers of the other stretch, with their `weight` and whether each `is_signal`."""
    parts = []
    for triggers, is_signal in zip(search.triggers("held_out"), (1, 0), strict=True):
        table = triggers.table[triggers.statistic >= threshold].sort_values("statistic")
        # Every loud trigger is kept, since those decide the upper tenths.
        step, quiet = -(-len(table) // _JUDGED_ROWS), table[: -_JUDGED_ROWS // 4]
        thinned = quiet[::step].assign(weight=quiet["weight"][::step] * step)
        parts.append(pd.concat([thinned, table[len(quiet) :]]).assign(is_signal=is_signal))
    return pd.concat(parts, ignore_index=True)


def log_loss(rows, p_astro):
    chance = np.where(rows["is_signal"], p_astro, 1 - p_astro).clip(_LEAST_PROBABILITY)
    return -np.average(np.log(chance), weights=rows["weight"])


def tenths(rows, p_astro):
    """In each tenth of p_astro: the share of signals less the mean p_astro, and its noise."""
    tenth, weight = np.minimum(10 * p_astro, 9).astype(int), rows["weight"].to_numpy()
    total = np.bincount(tenth, weight, 10)
    misses = weight * (rows["is_signal"].to_numpy() - p_astro)
    return np.bincount(tenth, misses, 10) / total, np.bincount(tenth, misses**2, 10) ** 0.5 / total


def _p_astro(bench, search):
    campaign = Campaign.of(*search.triggers("fitted"))
    yield Figure("Fitted injections", len(campaign.foreground))
    yield Figure("Fitted time-slide triggers", len(campaign.background))
    model = FlowModel.train(campaign, device=bench.device)
    rows = held_out_rows(search, campaign.coverage.threshold)
    flow, kde = (one.predict(rows)["p_astro"].to_numpy() for one in (model, KdeModel(campaign)))
    for tenth, (error, noise) in enumerate(zip(*tenths(rows, flow), strict=True)):
        name = f"p_astro from {tenth / 10:g}: the share of signals is off by (noise {noise:.3f})"
        yield Figure(name, error, -max(0.05, noise), max(0.05, noise))
    yield Figure("Log loss of the KDE", log_loss(rows, kde))
    yield Figure("Log loss of the flows", log_loss(rows, flow), most=log_loss(rows, kde))


def _population(bench, search, name):
    path = search.configuration(bench.scratch / f"{name}.toml", name)
    analysis, truth = flowpop.Analysis.from_toml(path, bench.device), search.facts["population"]
    free = analysis.run()
    yield Figure(f"{name}, beta free: certified", free.certificate.passed)
    yield from _recovery(f"{name}, beta free", free, truth)
    # A template hardly measures the mass ratio, which leaves its slope to the injections' noise.
    priors, truth = {**analysis.priors, "beta": truth["beta"]}, truth.copy()
    del truth["beta"]
    results = analysis.replace(priors=priors).sweep(THRESHOLDS_YR)
    yield certified(name, results[0])
    yield from _recovery(name, results[0], truth)
    for threshold, result in zip(THRESHOLDS_YR, results, strict=True):
        label, p_astro = f"{name}, IFAR > {threshold:g} yr", result.events["p_astro"]
        yield Figure(f"{label}: signals among {len(p_astro)} candidates", p_astro.sum())
        ratios = _widths(result, truth) / _widths(results[-1], truth)
        yield Figure(f"{label}: mean width of the intervals, against the highest", ratios.mean())


def _recovery(label, result, truth):
    for key, value in truth.items():
        level = result.weights @ (result.draws[key] < value)
        yield Figure(f"{label}: the posterior's share below the true {key}", level, 0.05, 0.95)


def _widths(result, names):
    """Of the 90% intervals. The rate's is in its logarithm."""
    levels = result.quantiles | {"rate": np.log(result.quantiles["rate"])}
    return np.array([np.ptp(levels[name]) for name in names])


def real_search(bench):
    if "FLOWPOP_PYCBC" in os.environ:
        search = Search(Path(os.environ["FLOWPOP_PYCBC"]).resolve())
        yield from _p_astro(bench, search)
        for name in "fitted", "held_out":
            yield from _population(bench, search, name)
