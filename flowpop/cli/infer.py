"""`flowpop run`, `validate` and `sweep`."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from flowpop.cli.common import (
    NOT_CERTIFIED,
    Configuration,
    Device,
    OutFolder,
    Overwrite,
    Seed,
    console,
    reporting,
)
from flowpop.cli.display import show_table, show_verdict
from flowpop.errors import InputError

_STATE = ".state"


def run(
    configuration: Configuration,
    out: OutFolder,
    seed: Seed = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Infer the population, certify it, and write the result and its report.

    A killed run continues when the command is given again.
    """
    run_and_show(configuration, out, seed, device, overwrite)


def run_and_show(
    configuration: Path,
    out: Path,
    seed: int | None,
    device: str | None,
    overwrite: bool,
    truth: Mapping[str, float] | None = None,
) -> None:
    from flowpop.analysis.analysis import Analysis
    from flowpop.devices import is_first_rank
    from flowpop.files import require_writable
    from flowpop.results.result import FILES
    from flowpop.results.tables import parameter_table

    with reporting() as progress:
        require_writable(*(out / name for name in FILES), overwrite=overwrite)
        result = Analysis.from_toml(configuration, device, seed=seed, progress=progress).run(
            out / _STATE
        )
        if truth:
            result.provenance["truth"] = dict(truth)
        if is_first_rank():
            progress("Writing the report", 0.0)
            result.save(out, overwrite=overwrite)
            shutil.rmtree(out / _STATE, ignore_errors=True)
    if is_first_rank():
        show_table(parameter_table(result))
        show_verdict(result)
        console().print(f"Report: {out / 'report.html'}", soft_wrap=True)
    if not result.certificate.passed:
        raise typer.Exit(NOT_CERTIFIED)


def validate(configuration: Configuration, seed: Seed = None, device: Device = None) -> None:
    """Measure the configured fast path against exact Monte Carlo."""
    from flowpop.analysis.analysis import Analysis

    with reporting() as progress:
        accuracy = Analysis.from_toml(
            configuration, device, seed=seed, progress=progress
        ).validate()
    headings = ["Over the", "Draws", "ln VT, rms", "ln L, median", "ln L, rms", "NaN"]
    errors = accuracy.errors.astype({"draws": int, "undefined": int}).reset_index()
    certificate, terminal = accuracy.certificate, console()
    terminal.print(f"Errors of {accuracy.path}:", soft_wrap=True)
    show_table(errors.set_axis(headings, axis=1))
    terminal.print(
        f"{certificate.status}, ESS fraction {certificate.ess_fraction:.3f}. {certificate.verdict}",
        soft_wrap=True,
    )
    if not certificate.passed:
        raise typer.Exit(NOT_CERTIFIED)


def sweep(
    configuration: Configuration,
    out: OutFolder,
    thresholds: Annotated[str, typer.Option(help="IFAR thresholds in years.")] = "0.2,0.5,1,2",
    seed: Seed = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Repeat an analysis over IFAR thresholds, and show how each parameter moves."""
    import pandas as pd

    from flowpop.analysis.analysis import Analysis
    from flowpop.data.tables import write_table
    from flowpop.files import require_writable, write_text
    from flowpop.results.comparison import by_threshold, render_sweep
    from flowpop.results.result import FILES
    from flowpop.results.tables import side_by_side

    with reporting() as progress:
        folders = {cut: out / f"ifar_{cut:g}" for cut in _parse_thresholds(thresholds)}
        outputs = [folder / name for folder in folders.values() for name in FILES]
        require_writable(out / "sweep.html", out / "sweep.csv", *outputs, overwrite=overwrite)
        lowest = Analysis.from_toml(
            configuration, device, seed=seed, ifar_threshold_yr=min(folders), progress=progress
        )
        results = lowest.sweep(list(folders), out / _STATE)
        for result, folder in zip(results, folders.values(), strict=True):
            result.save(folder, overwrite=overwrite)
        rows = [
            (cut, len(result.events), result.certificate.status, name, *levels)
            for cut, result in zip(folders, results, strict=True)
            for name, levels in result.quantiles.items()
        ]
        columns = ["ifar_threshold_yr", "events", "status", "parameter", "q05", "median", "q95"]
        write_table(pd.DataFrame(rows, columns=columns), out / "sweep.csv")
        write_text(out / "sweep.html", render_sweep(results))
        shutil.rmtree(out / _STATE, ignore_errors=True)
    show_table(side_by_side(by_threshold(results)))
    for label, result in zip(by_threshold(results), results, strict=True):
        show_verdict(result, label)
    console().print(f"Report: {out / 'sweep.html'}", soft_wrap=True)
    if not all(result.certificate.passed for result in results):
        raise typer.Exit(NOT_CERTIFIED)


def _parse_thresholds(text: str) -> list[float]:
    try:
        values = sorted({float(part) for part in text.replace(",", " ").split()})
    except ValueError:
        values = []
    if not 2 <= len(values) <= 50 or not all(0 < value < 1e12 for value in values):
        raise InputError(f"--thresholds needs 2 to 50 positive numbers, like 0.2,1, not '{text}'.")
    return values
