"""`flowpop ask`: questions to a finished result."""

import re
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flowpop.cli.common import OutFile, Overwrite, Seed, console, reporting
from flowpop.cli.display import show_table
from flowpop.cli.review import Finished, ModelFile, labels_of, load_result
from flowpop.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from flowpop.results.questions import Answer, ModelPosterior

app = typer.Typer(help="Ask a finished result a question, with no rerun.", no_args_is_help=True)

# Signs as they are copied from a paper.
_TYPESET = str.maketrans({"−": "-", "≤": "<", "≥": ">"})

Where = Annotated[
    list[str] | None,
    typer.Option(help="A range, like m1=20:50, chi_eff=:0 or 'q>0.5', or a redshift, like z=0.5."),
]
Subpopulation = Annotated[str | None, typer.Option(help="Count only this sub-population.")]
Priors = Annotated[
    list[str] | None,
    typer.Option("--prior", help="A narrower prior, like alpha=2:4 or 'lamb={normal=[3,1]}'."),
]
Draws = Annotated[Path | None, typer.Option("--out", help="A CSV file for the draws.")]


@app.command()
def rate(
    result: Finished,
    where: Where = None,
    subpopulation: Subpopulation = None,
    prior: Priors = None,
    analysis: ModelFile = None,
    out: Draws = None,
    overwrite: Overwrite = False,
) -> None:
    """The merger rate in a region, at z = 0.2; over a range of z, the mergers in a year."""
    with reporting():
        region = _region(where)
        answer = _load(result, analysis, prior).rate(subpopulation=subpopulation, **region)
        _show(answer, "rate", out, overwrite)


@app.command()
def percentile(
    result: Finished,
    coordinate: Annotated[str, typer.Argument(help="Such as m1, q or chi_eff.")],
    percent: Annotated[float, typer.Argument(help="Such as 99.")],
    where: Where = None,
    subpopulation: Subpopulation = None,
    prior: Priors = None,
    analysis: ModelFile = None,
    out: Draws = None,
    overwrite: Overwrite = False,
) -> None:
    """The value of a coordinate below which a percentage of the mergers lie."""
    with reporting():
        region, asked = _region(where), _load(result, analysis, prior)
        answer = asked.percentile(coordinate, percent, subpopulation=subpopulation, **region)
        _show(answer, f"{coordinate}_{percent:g}", out, overwrite)


@app.command()
def background(
    result: Finished,
    frequency: Annotated[float, typer.Option(help="At the detector, in Hz.")] = 25.0,
    redshift_max: Annotated[float, typer.Option(help="Count mergers out to here.")] = 10.0,
    prior: Priors = None,
    analysis: ModelFile = None,
    out: Draws = None,
    overwrite: Overwrite = False,
) -> None:
    """The stochastic background Ω_GW from all of the population's mergers."""
    with reporting():
        answer = _load(result, analysis, prior).background(frequency, redshift_max=redshift_max)
        _show(answer, "omega_gw", out, overwrite)


@app.command()
def detections(
    result: Finished,
    campaign: Annotated[
        str, typer.Argument(help="A p_det checkpoint, such as o3_pdet, or an injection file.")
    ],
    years: Annotated[float | None, typer.Option(help="Default: the campaign's time.")] = None,
    ifar_threshold_yr: Annotated[float | None, typer.Option(help="Default: the result's.")] = None,
    redshift_max: Annotated[float | None, typer.Option(help="Count mergers out to here.")] = None,
    prior: Priors = None,
    analysis: ModelFile = None,
    out: Draws = None,
    overwrite: Overwrite = False,
) -> None:
    """The number of signals that a campaign expects to find in the population."""
    with reporting():
        answer = _load(result, analysis, prior).detections(
            campaign, years=years, ifar_threshold_yr=ifar_threshold_yr, redshift_max=redshift_max
        )
        _show(answer, "detections", out, overwrite)


@app.command()
def event(
    result: Finished,
    name: Annotated[str, typer.Argument(help="The event's name.")],
    out: Draws = None,
    overwrite: Overwrite = False,
) -> None:
    """An event's samples, reweighted to the inferred population."""
    from flowpop.results.result import Result

    with reporting():
        samples = Result.load(result).event_samples(name)
        _show_columns(samples)
        _save(samples, out, overwrite)


@app.command()
def draw(
    result: Finished,
    out: OutFile,
    count: Annotated[int, typer.Option(help="How many mergers.")] = 10_000,
    where: Where = None,
    subpopulation: Subpopulation = None,
    prior: Priors = None,
    analysis: ModelFile = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Mergers drawn from the inferred population, detected or not."""
    from flowpop.files import require_writable

    with reporting():
        require_writable(out, overwrite=overwrite)
        region, asked = _region(where), _load(result, analysis, prior)
        sources = asked.draw(count, seed=seed or 0, subpopulation=subpopulation, **region)
        _save(sources, out, overwrite)


@app.command()
def reweight(
    result: Finished,
    prior: Priors = None,
    analysis: ModelFile = None,
    out: Draws = None,
    overwrite: Overwrite = False,
) -> None:
    """The posterior under narrower priors."""
    from flowpop.results.exports import described_table
    from flowpop.results.tables import interval_table

    with reporting():
        if not prior:
            raise InputError("Give at least one --prior, like --prior alpha=2:4.")
        before = _load(result, analysis, None)
        after = before.with_priors(_priors(prior))
        show_table(interval_table({"As run": before, "Reweighted": after}))
        console().print(f"{after.effective_size:,.0f} effective samples remain.")
        if after.log_bayes_factor is not None:
            console().print(f"The new priors change ln Z by {after.log_bayes_factor:+.2f}.")
        for note in after.certificate.notes:
            if note not in (*before.certificate.notes, after.certificate.verdict):
                console().print(note)
        _save(described_table(after), out, overwrite)


@app.command()
def latex(
    results: Annotated[list[Path], typer.Argument(help="One result, or several side by side.")],
    label: Annotated[list[str] | None, typer.Option(help="A name for each, in order.")] = None,
    prior: Priors = None,
    out: Annotated[Path | None, typer.Option("--out", help="The .tex file to write.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """A LaTeX table of the parameters."""
    from flowpop.files import require_writable, write_text
    from flowpop.results.latex import latex_table

    with reporting():
        loaded = [_load(path, None, prior) for path in results]
        labelled = dict(zip(labels_of(results, label), loaded, strict=True))
        text = latex_table(labelled if label or len(loaded) > 1 else loaded[0])
        if out:
            require_writable(out, overwrite=overwrite)
            write_text(out, text)
    console().print(f"Saved {out}" if out else text.rstrip(), soft_wrap=True)


def _load(path: Path, configuration: Path | None, priors: list[str] | None) -> "ModelPosterior":
    """The result, with the model of `configuration` and under the `priors`, if they are given."""
    result = load_result(path, configuration)
    return result.with_priors(_priors(priors)) if priors else result


def _region(conditions: list[str] | None) -> dict[str, Any]:
    """Conditions such as `m1=20:50`, `20<m1<50`, `q>0.5` and `z=1`, as a question takes them."""
    from flowpop.results.regions import coordinate_named

    region: dict[str, Any] = {}
    for condition in conditions or ():
        try:
            name, ends = _condition(condition)
        except ValueError:
            raise InputError(
                f"--where needs something like m1=20:50, chi_eff=:0 or z=0.5, not '{condition}'."
            ) from None
        axis = coordinate_named(name)
        if axis in region:
            # Only a low end and a high end can be given apart.
            both = [x if isinstance(x, tuple) else (x, x) for x in (region[axis], ends)]
            if any(None not in same_end for same_end in zip(*both, strict=True)):
                raise InputError(f"--where bounds {axis} twice.")
            ends = tuple(b if a is None else a for a, b in zip(*both, strict=True))
        region[axis] = ends
    return region


def _condition(text: str) -> tuple[str, Any]:
    """A coordinate's name and its range, or its one value. Anything else is a `ValueError`."""
    match re.split(r"([<>=])=?", "".join(text.translate(_TYPESET).split())):
        case [name, "=", value] if ":" in value:
            low, high = (float(end) if end else None for end in value.split(":"))
            return name, (low, high)
        case [name, "=", value]:
            return name, float(value)
        case [name, ">", low] if name[:1].isalpha():
            return name, (float(low), None)
        case [name, "<", high] if name[:1].isalpha():
            return name, (None, float(high))
        case [low, "<", name]:
            return name, (float(low), None)
        case [high, ">", name]:
            return name, (None, float(high))
        case [low, "<", name, "<", high] | [high, ">", name, ">", low]:
            return name, (float(low), float(high))
    raise ValueError(text)


def _priors(texts: list[str]) -> dict[str, Any]:
    """The priors that `texts` give, each as a line of `[priors]` or as `name=low:high`."""

    def uniform(ends: re.Match[str]) -> str:
        return f"={{uniform={[float(end) for end in ends.groups()]}}}"

    try:
        lines = [re.sub(r"=([^:{]+):([^:{]+)$", uniform, t.translate(_TYPESET)) for t in texts]
        return tomllib.loads("\n".join(lines))
    except ValueError:
        raise InputError(
            "--prior needs each parameter once, like alpha=2.5:4 or 'lamb={normal=[3,1]}', not "
            f"{' '.join(texts)}."
        ) from None


def _show(answer: "Answer", name: str, out: Path | None, overwrite: bool) -> None:
    import pandas as pd

    first, *remarks = repr(answer).split("; ")
    console().print(f"{name} = {first} (median and 90% interval)", *remarks, sep="\n")
    _save(pd.DataFrame({"draw": answer.rows, name: answer.draws}), out, overwrite)


def _show_columns(samples: "pd.DataFrame") -> None:
    from flowpop.results.statistics import LEVELS

    levels = samples.quantile(LEVELS).set_axis(["5%", "Median", "95%"]).T
    show_table(levels[["Median", "5%", "95%"]].rename_axis("Coordinate").reset_index())


def _save(table: "pd.DataFrame", out: Path | None, overwrite: bool) -> None:
    from flowpop.data.tables import write_table
    from flowpop.files import require_writable

    if out:
        require_writable(out, overwrite=overwrite)
        write_table(table, out)
        console().print(f"Saved {out}", soft_wrap=True)
