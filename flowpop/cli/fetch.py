"""`flowpop fetch`."""

from typing import Annotated

import typer

from flowpop.cli.common import OutFolder, Overwrite, console, reporting


def fetch(
    name: Annotated[str, typer.Argument(help="gwtc3-compact, o3-compact, gwtc3, gwtc4, gwtc5.")],
    out: OutFolder,
    mirror: Annotated[
        str | None,
        typer.Option(
            envvar="FLOWPOP_MIRROR", help="The URL of a folder that has the files by name."
        ),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Download a public data set and write its analysis.toml."""
    from flowpop.data import datasets

    with reporting() as progress:
        analysis = datasets.fetch(name, out, mirror=mirror, overwrite=overwrite, progress=progress)
    console().print(f"Ready. Next: flowpop run {analysis} --out {out / 'result'}", soft_wrap=True)
