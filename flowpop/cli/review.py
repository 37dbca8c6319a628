"""`flowpop compare`, `influence` and `export`: work on finished results."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flowpop.cli.common import (
    Configuration,
    Device,
    OutFile,
    Overwrite,
    console,
    reporting,
    writing_file,
)
from flowpop.cli.display import show_table
from flowpop.errors import InputError
from flowpop.progress import Progress

if TYPE_CHECKING:
    from flowpop.analysis.analysis import Analysis
    from flowpop.results.result import Result

Finished = Annotated[Path, typer.Argument(help="A result's folder, or its result.h5.")]
ModelFile = Annotated[
    Path | None,
    typer.Option("--analysis", help="Its TOML file, if the model is in your own Python code."),
]


def load_result(path: Path, configuration: Path | None) -> "Result":
    """The result at `path`, with the model of `configuration` if that is given."""
    from flowpop.population.model import PopulationModel
    from flowpop.population.reference import MODEL_KEYS
    from flowpop.results.result import Result
    from flowpop.results.stored_model import setting

    result = Result.load(path)
    if configuration:
        from flowpop.analysis.loading import read_configuration

        table = read_configuration(configuration).model
        specs = {key: getattr(table, key) for key in MODEL_KEYS} | setting(result.model_description)
        result = result.with_model(PopulationModel(**specs, folder=configuration.parent))
    return result


def _analysis_of(
    result: "Result", configuration: Path, device: str | None, progress: Progress
) -> "Analysis":
    """The analysis in `configuration`, with the seed and the threshold of `result`."""
    from flowpop.analysis.analysis import Analysis

    # A sweep's results are at other thresholds than the file's.
    cut = result.provenance["ifar_threshold_yr"]
    return Analysis.from_toml(
        configuration,
        device,
        seed=result.provenance["inference"]["seed"],
        ifar_threshold_yr=cut if result.events["ifar_yr"].notna().all() else None,
        progress=progress,
    )


def labels_of(paths: list[Path], given: list[str] | None, least: int = 1) -> list[str]:
    """A different label for each posterior: the `given` ones, or else the names of the paths."""
    short = [
        path.resolve().parent.name if path.name == "result.h5" else path.resolve().name
        for path in paths
    ]
    labels = given or (short if len(set(short)) == len(paths) else list(map(str, paths)))
    if not least <= len(paths) == len(set(labels)) == len(labels) <= 12:
        raise InputError(
            f"Give {least} to 12 different posteriors, and one --label for each or none."
        )
    return labels


def compare(
    paths: Annotated[list[Path], typer.Argument(help="Results, exports or hyper-posteriors.")],
    out: Annotated[Path | None, typer.Option("--out", help="The HTML page to write.")] = None,
    label: Annotated[list[str] | None, typer.Option(help="A name for each, in order.")] = None,
    analysis: Annotated[
        list[Path] | None,
        typer.Option(help="The TOML file of each, in order, to leave events out by running again."),
    ] = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Rank posteriors by their evidence, and overlay them."""
    from flowpop.files import require_writable, write_text
    from flowpop.results import comparison
    from flowpop.results.result import Result

    with reporting() as progress:
        labels, scores = labels_of(paths, label, least=2), {}
        require_writable(*([out] if out else []), overwrite=overwrite)
        posteriors = dict(zip(labels, map(comparison.load_posterior, paths), strict=True))
        results = {name: one for name, one in posteriors.items() if isinstance(one, Result)}
        if analysis and len(analysis) != len(results):
            raise InputError(
                f"Give one --analysis for each of the {len(results)} results, or none."
            )
        for (name, one), configuration in zip(results.items(), analysis or (), strict=False):
            scores[name] = _analysis_of(one, configuration, device, progress).leave_one_out(one)
        if out:
            write_text(out, comparison.render_comparison(posteriors, scores))
    show_table(comparison.comparison_table(posteriors))
    table, remarks = comparison.ranking_table(posteriors, scores)
    show_table(table)
    for remark in (comparison.RANKING_LEGEND, *remarks):
        console().print(remark)
    if not analysis and any(remark.startswith("*") for remark in remarks):
        console().print("To make those runs, add an --analysis for each result.")
    console().print(f"Plots: {out}" if out else "For plots, add --out comparison.html")


def influence(
    configuration: Configuration,
    result: Finished,
    out: OutFile,
    rerun: Annotated[bool, typer.Option(help="Run again where the weights are too uneven.")] = True,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """How far each event moves each parameter, in posterior standard deviations."""
    from flowpop.data.tables import write_table
    from flowpop.results.result import Result

    job = ("influence", configuration, result, rerun)
    with reporting() as progress, writing_file(out, job, overwrite) as outputs:
        finished = Result.load(result)
        analysis = _analysis_of(finished, configuration, device, progress)
        table = analysis.influence(finished, rerun=rerun)
        write_table(table, outputs.staged(out.name))
        outputs.commit()
    show_table(table.iloc[:10, :5])


def export(
    result: Finished,
    out: OutFile,
    kind: Annotated[
        str, typer.Option("--format", help="csv, events, popsummary, bilby or arviz.")
    ] = "csv",
    analysis: ModelFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a result in another tool's format."""
    with reporting():
        load_result(result, analysis).export(out, kind, overwrite=overwrite)
    console().print(f"Saved {out}", soft_wrap=True)
