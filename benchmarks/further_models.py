"""Whole runs of splines, steps, copulas, users' functions, bins and FullPop, from the shell."""

import os
from pathlib import Path

import pandas as pd
import tomli_w
from common import Figure, certified
from scipy import stats
from spin_runs import timed

import flowpop
from flowpop.data.native import write_injections, write_posteriors
from flowpop.data.tables import write_table
from flowpop.population.priors import as_hyper
from flowpop.results.classes import class_rates
from flowpop.simulation.run import FULLPOP_GWTC4, RunSettings, simulate_catalog, simulate_search

_CHI = {"spin": "gaussian_chi_eff"}
_MOMENTS = "mu_chi_eff", "sigma_chi_eff"


def _trends(**shape):
    return _CHI | {"trends": dict.fromkeys(_MOMENTS, shape)}


MODELS = {
    "A delay-time model": _CHI | {"redshift": "delay_time"},
    "A spline in redshift": _CHI | {"redshift": "spline"},
    "A spline in the mass ratio": _CHI | {"mass": {"name": "spline", "axis": "mass_ratio"}},
    "A spline in χ_eff": {"spin": "spline"},
    "Splines in the magnitudes and tilts": {"spin": {"name": "spline", "axis": ["a", "cos_tilt"]}},
    "A minimum tilt": {"spin": {"name": "gwtc4_default", "minimum_tilt": True}},
    "A step in χ_eff with m1": _trends(**{"with": "mass_1_source", "shape": "step", "at": "edge"}),
    "Spline trends of χ_eff with q": _trends(**{"with": "mass_ratio", "shape": "spline"}),
    "A copula of q and χ_eff": _CHI | {"copula": ["mass_ratio", "chi_eff"]},
    "A copula of z and χ_eff": _CHI | {"copula": ["redshift", "chi_eff"]},
}
BINS = {
    "20 × 8 bins in m1 and z": ("mass", ["mass_1_source", "redshift"], [20, 8]),
    "6 × 12 bins in q and χ_eff": ("spin", ["mass_ratio", "chi_eff"], [6, 12]),
}
# In four years, the simulated search finds about 160 of these mergers at an IFAR above 1 yr.
_FULLPOP = RunSettings(years=4, mass_min=1, mass_max=200, injections=500_000, least_ifar_yr=1)
_FULLPOP_RUNS = 20

_OWN = Path(__file__).with_name("own_spins.py")


def _runs(bench, models, least):
    for label, model in models.items():
        bench.empty_cache()
        run = bench.command("run", bench.configuration("gwtc3", model=model))
        yield from timed(label, run, bench.spin_peer_seconds(), least)


def further_models(bench):
    yield from _runs(bench, MODELS, 100)


def own_functions(bench):
    yield from _runs(bench, {"A smooth function": {"spin": f"{_OWN}:smooth"}}, 120)
    functions = {"A histogram": f"{_OWN}:histogram"}
    if "FLOWPOP_DATA" in os.environ:
        cases = Path(os.environ["FLOWPOP_DATA"]).resolve() / "cases/own_models.py"
        functions |= {name: f"{cases}:{name}" for name in ("transition", "free_tilts", "spike")}
    yield from _runs(bench, {label: {"spin": spin} for label, spin in functions.items()}, 100)


def other_bins(bench):
    for label, (role, axes, bins) in BINS.items():
        yield from _runs(bench, {label: {role: {"name": "binned", "axes": axes, "bins": bins}}}, 30)


def _signals(seed):
    catalog = simulate_catalog(FULLPOP_GWTC4, _FULLPOP, seed)
    is_signal = catalog.truth["is_signal"]
    return [e for e, real in zip(catalog.events, is_signal, strict=True) if real]


def written_fullpop(folder, seed=1):
    """The configuration of a simulated catalogue of `FULLPOP_GWTC4`."""
    folder.mkdir(exist_ok=True)
    events = _signals(seed)
    table = pd.DataFrame([{"name": event.name, "ifar_yr": event.ifar_yr} for event in events])
    write_table(table, folder / "events.csv")
    write_posteriors(folder / "posteriors.h5", events)
    write_injections(folder / "injections.h5", simulate_search(_FULLPOP, seed).injections)
    tables = {
        "events": {"table": "events.csv", "posteriors": "posteriors.h5", "ifar_threshold_yr": 1},
        "injections": {"file": "injections.h5"},
        "model": {"mass": "fullpop", "spin": "fullpop"},
    }
    (folder / "analysis.toml").write_text(tomli_w.dumps(tables))
    return folder / "analysis.toml"


def fullpop(bench):
    run = bench.command("run", written_fullpop(bench.scratch / "fullpop"))
    yield Figure("FullPop: events", len(run.result.events))
    yield certified("FullPop", run.result)
    yield from timed("FullPop", run, bench.spin_peer_seconds(), 30)


def fullpop_coverage(bench):
    injections, inside = simulate_search(_FULLPOP, 0).injections, []
    for seed in range(1, _FULLPOP_RUNS + 1):
        analysis = flowpop.Analysis(
            _signals(seed), injections, mass="fullpop", spin="fullpop", device=bench.device
        )
        values = {name: x for name, x in FULLPOP_GWTC4.items() if not isinstance(x, str)}
        truth = class_rates(analysis.model, as_hyper(analysis.prior.fixed | values))
        levels = analysis.run().quantiles
        inside.append({n: levels[n][0] <= x.item() <= levels[n][2] for n, x in truth.items()})
    fewest = stats.binom.ppf(0.01, _FULLPOP_RUNS, 0.9)
    for name, count in pd.DataFrame(inside).sum().items():
        yield Figure(
            f"Of {_FULLPOP_RUNS} runs, those whose 90% interval holds {name}", count, fewest
        )
