"""The command `flowpop pastro`, which computes p_astro from a search's triggers."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from flowpop.cli.common import Device, OutFile, Overwrite, Seed, console, reporting, writing_file
from flowpop.errors import InputError

_WEIGHTS = "Weights, for trigger files without a 'weight' column"


def _term(meaning: str) -> Any:
    return typer.Option(help=f"{meaning}. Once per --foreground.", rich_help_panel=_WEIGHTS)


def pastro(
    candidates: Annotated[
        Path, typer.Option(help="The candidates' names, statistics and templates, as CSV or HDF5.")
    ],
    out: OutFile,
    foreground: Annotated[
        list[Path] | None,
        typer.Option(help="Triggers from injections. Repeat it to add several sets."),
    ] = None,
    background: Annotated[
        Path | None, typer.Option(help="Noise triggers, from time slides.")
    ] = None,
    bank: Annotated[
        Path | None, typer.Option(help="For PyCBC's files: the search's template bank.")
    ] = None,
    method: Annotated[
        str, typer.Option(help="flow (normalising flows) or kde (kernel density estimate).")
    ] = "flow",
    reference: Annotated[
        list[Path] | None,
        typer.Option(
            help="A TOML file with the foreground's population. Repeat it to add several."
        ),
    ] = None,
    template: Annotated[
        list[str] | None,
        typer.Option(
            help="A column that describes the template. Repeat it for each. Default: those that "
            "all trigger files share."
        ),
    ] = None,
    least_statistic: Annotated[
        float | None,
        typer.Option(help="The lowest ranking statistic to fit. Default: above any vetoed rows."),
    ] = None,
    model: Annotated[
        Path | None, typer.Option(help="Use this saved model instead of training one.")
    ] = None,
    save_model: Annotated[Path | None, typer.Option(help="Save the trained model here.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Train a small, rough model.")] = False,
    noise_curve: Annotated[
        Path | None,
        typer.Option(
            help="For --method kde: a file of frequencies and noise amplitudes, with which "
            "similar templates are chosen by waveform match."
        ),
    ] = None,
    rate: Annotated[list[float] | None, _term("Merger rate in Gpc⁻³ yr⁻¹")] = None,
    volume_gpc3: Annotated[
        list[float] | None, _term("Volume that the injections fill, in Gpc³")
    ] = None,
    time_yr: Annotated[list[float] | None, _term("Observing time in years")] = None,
    total_generated: Annotated[
        list[float] | None, _term("Number of injections, found or missed")
    ] = None,
    draw: Annotated[
        list[str] | None,
        _term("What PyCBC's injections were drawn from, if they lack sampling_pdf"),
    ] = None,
    timeslides: Annotated[
        float | None, typer.Option(help="Number of time slides.", rich_help_panel=_WEIGHTS)
    ] = None,
    seed: Seed = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Compute each candidate's probability of being a signal, from a search's triggers."""
    with reporting() as progress, ExitStack() as claims:
        from flowpop.data.tables import require_columns, require_unique, write_table
        from flowpop.data.triggers import read_trigger_table
        from flowpop.devices import is_first_rank
        from flowpop.pastro import QUICK, FlowSettings, TriggersSection

        terms: dict[str, list[Any] | None] = {
            "rate": rate,
            "volume_gpc3": volume_gpc3,
            "time_yr": time_yr,
            "total_generated": total_generated,
            "draw": draw,
        }
        values = {
            "foreground": _foreground_sets(foreground or [], terms),
            "background": background,
            "bank": bank,
            "timeslides": timeslides,
            "candidates": candidates,
            "reference": reference or [],
            "templates": template or [],
            "least_statistic": least_statistic,
            "method": method,
            "checkpoint": model,
            "noise_curve": noise_curve,
            "flow": QUICK if quick else FlowSettings(),
        }
        section = TriggersSection.parse(values, "flowpop pastro")
        if save_model and method == "kde":
            raise InputError("--save-model saves a flow; the KDE has nothing to save.")
        outputs = [out, *filter(None, [save_model])]
        for path in outputs:
            if [*section.files(), *map(Path.resolve, outputs)].count(path.resolve()) > 1:
                raise InputError(f"{path} is named twice. Give each output a file of its own.")
        job = ("pastro", section, seed)
        claimed = [claims.enter_context(writing_file(path, job, overwrite)) for path in outputs]
        table, _ = read_trigger_table(candidates)
        require_columns(table, ["name"], candidates)
        require_unique(table["name"], candidates)

        source = str(candidates)
        table = section.with_templates(table, source)
        estimator = section.estimator(
            table, source, seed=seed or 0, device=device, rates=bool(save_model), progress=progress
        )
        if not is_first_rank():
            return
        if save_model:
            estimator.save(claimed[1].staged(save_model.name))
        result = estimator.predict(table, source)
        write_table(result, claimed[0].staged(out.name))
        for output in claimed:
            output.commit()
    console().print(
        f"Wrote {out}: {len(result)} candidates, {(result['p_astro'] > 0.5).sum()} with "
        f"p_astro > 0.5, {result['p_astro'].sum():.1f} signals expected among them.",
        soft_wrap=True,
    )


def _foreground_sets(
    files: list[Path], terms: dict[str, list[Any] | None]
) -> list[dict[str, object]]:
    given = {name: values for name, values in terms.items() if values}
    for name, values in given.items():
        if len(values) != len(files):
            raise InputError(f"Give --{name.replace('_', '-')} once for each --foreground.")
    return [
        {"file": file} | {name: values[index] for name, values in given.items()}
        for index, file in enumerate(files)
    ]
