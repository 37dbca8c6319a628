"""Small inputs that many tests share."""

import numpy as np
import tomli_w
from typer.testing import CliRunner

import flowpop
from flowpop.cli import app
from flowpop.data.tables import write_table
from flowpop.pastro import QUICK
from flowpop.sections import read_toml
from flowpop.simulation.folder import write_run
from flowpop.simulation.run import O3_LIKE, RunSettings

SMALL = RunSettings(
    years=0.3, injections=20_000, background_triggers=10_000, samples=400, least_ifar_yr=0.05
)
FREE = ("alpha", "beta", "lamb", "rate")
PRIORS = {name: value for name, value in O3_LIKE.items() if name not in FREE}
SMALL_VT = {"points": 3000, "steps": 400, "width": 32, "depth": 3}


def with_true_p_astro(catalog):
    return [
        flowpop.Event(event.name, event.samples, event.ifar_yr, event.gps, p_astro)
        for event, p_astro in zip(catalog.events, catalog.truth["p_astro"], strict=True)
    ]


def write_small_run(folder, catalog):
    extra = {
        "priors": PRIORS,
        "inference": {"smc": {"particles": 400}, "vt": SMALL_VT, "pdet": {"steps": 300}},
        "triggers": {"flow": QUICK.model_dump()},
    }
    write_run(folder, SMALL, seed=3, extra=extra)
    write_table(catalog.table.assign(p_astro=catalog.truth["p_astro"]), folder / "assessed.csv")
    tables = read_toml(folder / "analysis.toml")
    del tables["triggers"], tables["truth"]
    tables["events"]["table"] = "assessed.csv"
    tables["reference"] = {"draw": "o3_bbh", "rate": 220.0}
    (folder / "quick.toml").write_text(tomli_w.dumps(tables))


def samples(mass=30.0, ratio=0.8, redshift=0.3, prior=1.0, **others):
    columns = {"mass_1_source": mass, "mass_ratio": ratio, "redshift": redshift, "prior": prior}
    columns |= others
    arrays = np.broadcast_arrays(*map(np.atleast_1d, columns.values()))
    return flowpop.Samples.from_columns(dict(zip(columns, arrays, strict=True)))


def campaign(rows, total_generated=1000, **facts):
    defaults = {"mass_min": 2.0, "mass_max": 100.0, "redshift_max": 1.9}
    defaults |= {"analysis_time_yr": 1.0, "ifar_threshold_yr": 1.0}
    return flowpop.Injections(rows, total_generated, **defaults | facts)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def worst_shift(quantiles, expected):
    """The largest difference between two sets of quantiles, over the expected 90% width."""
    return max(
        np.abs(np.subtract(quantiles[name], known)).max() / (known[2] - known[0])
        for name, known in expected.items()
    )
