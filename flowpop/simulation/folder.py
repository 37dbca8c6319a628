"""Writes a simulated run as the files that a real analysis starts from."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from flowpop.data.native import write_injections, write_posteriors
from flowpop.data.tables import write_table
from flowpop.data.triggers import write_triggers
from flowpop.files import fingerprint, write_text
from flowpop.outputs import claim
from flowpop.population.model import PopulationModel
from flowpop.population.priors import as_hyper
from flowpop.population.reference import MODEL_KEYS, Reference
from flowpop.population.summaries.rates import reference_rates
from flowpop.progress import Progress, silent
from flowpop.results.classes import class_rates
from flowpop.sections import read_toml
from flowpop.simulation.priors import priors_that_hold
from flowpop.simulation.run import (
    ANALYSED_IFAR_YR,
    O3_LIKE,
    RunSettings,
    simulate_catalog,
    simulate_search,
)
from flowpop.simulation.universe import priors_around, stated_cosmology

_TABLES = ("events.csv", "truth.csv")
RUN_FILES = (
    *_TABLES,
    "posteriors.h5",
    "injections.h5",
    "foreground.h5",
    "background.h5",
    "truth.json",
    "analysis.toml",
)
"""The names of the files that a simulated run consists of."""


def read_population(path: Path) -> dict[str, Any]:
    """Read a true population from a TOML file of models and parameter values.

    A parameter that the file leaves out takes its value from `O3_LIKE`, if it has one there.
    """
    spec = read_toml(path)
    if "components" in spec or "draw" in spec:
        return spec
    spec = anchored(spec, path.parent)
    model = PopulationModel(**{key: spec[key] for key in MODEL_KEYS if key in spec})
    usual = {
        part.prefix + name: O3_LIKE[name]
        for part in model.parts
        for name in part.names
        if name in O3_LIKE
    }
    return {"rate": O3_LIKE["rate"], **usual, **spec}


def anchored(entry: Any, folder: Path, key: str = "") -> Any:
    """`entry` with the path of every model's file, table and checkpoint taken from `folder`."""
    if isinstance(entry, Mapping):
        return {name: anchored(value, folder, name) for name, value in entry.items()}
    if key == "table" and isinstance(entry, list):
        return [anchored(one, folder, key) for one in entry]
    is_file = isinstance(entry, str) and (
        ".py:" in entry or key in ("table", "file") or entry.endswith(".safetensors")
    )
    return str(folder.resolve() / entry) if is_file else entry


def write_run(
    folder: Path,
    settings: RunSettings,
    population: Mapping[str, Any] = O3_LIKE,
    *,
    seed: int = 1,
    extra: Mapping[str, Mapping[str, Any]] | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> dict[str, float]:
    """Simulate an observing run and write its files. They appear together, once all are complete.

    Args:
        folder: Where to write the events, samples, injections, triggers, truth and `analysis.toml`.
        settings: The size of the run.
        population: The true models and parameter values, written as a [reference] table is.
        seed: The seed of all random numbers.
        extra: Further keys for the tables of `analysis.toml`, by the name of the table.
        overwrite: Whether existing files may be replaced.
        progress: Is told how far the simulation has got.

    Returns:
        The true parameter values, and derived rates in Gpc⁻³ yr⁻¹.
    """
    job = fingerprint(repr((settings, population, seed, extra)))
    with claim(folder, RUN_FILES, job=job, overwrite=overwrite, wait=True) as outputs:
        truth = write_run_files(outputs.staged(), settings, population, seed, extra, progress)
        outputs.commit()
    return truth


def write_run_files(
    folder: Path,
    settings: RunSettings,
    population: Mapping[str, Any],
    seed: int,
    extra: Mapping[str, Mapping[str, Any]] | None,
    progress: Progress,
) -> dict[str, float]:
    """`write_run` without its protection of existing files, for a `folder` that is empty."""
    catalog = simulate_catalog(population, settings, seed, progress=progress)
    progress("Injecting signals", 0.0)
    search = simulate_search(settings, seed)
    progress("Injecting signals", 1.0)
    for name, table in zip(_TABLES, (catalog.table, catalog.truth), strict=True):
        write_table(table, folder / name)
    write_posteriors(folder / "posteriors.h5", catalog.events)
    write_injections(folder / "injections.h5", search.injections)
    write_triggers(folder / "foreground.h5", search.foreground)
    write_triggers(folder / "background.h5", search.background)

    reference = Reference.from_spec(population)
    parts = settings.populations(reference)
    truth = dict(parts[0][1]) if len(parts) == 1 else {"rate": sum(v["rate"] for _, v in parts)}
    truth["rate_z0p2"] = sum(reference_rates(*part)["rate_z0p2"].item() for part in parts)
    if len(parts) == 1:
        model, hyper = parts[0][0], as_hyper(parts[0][1])
        rates = reference_rates(model, hyper) | class_rates(model, hyper)
        truth |= {name: rate.item() for name, rate in rates.items()}
    tables: dict[str, dict[str, Any]] = {
        "events": {
            "table": "events.csv",
            "posteriors": "posteriors.h5",
            "ifar_threshold_yr": max(ANALYSED_IFAR_YR, settings.least_ifar_yr),
        },
        "injections": {"file": "injections.h5"},
        "triggers": {"foreground": "foreground.h5", "background": "background.h5"},
        "model": {key: x for key, x in reference.components[0].items() if key in MODEL_KEYS},
        "priors": priors_that_hold(*parts[0]),
        "truth": truth,
    }
    if cosmology := stated_cosmology(reference):
        truth |= cosmology
        tables["priors"] |= priors_around(cosmology)
    for name, keys in (extra or {}).items():
        tables[name] = {**tables.get(name, {}), **keys}
    write_text(folder / "truth.json", json.dumps(truth, indent=2))
    write_text(folder / "analysis.toml", tomli_w.dumps({n: t for n, t in tables.items() if t}))
    return truth
