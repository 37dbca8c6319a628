"""The command `flowpop fetch`, which downloads a public data set."""

from typing import Annotated

import typer

from flowpop.cli.common import OutFolder, Overwrite, console, reporting


def fetch(
    name: Annotated[
        str,
        typer.Argument(
            help="The data set: gwtc3-compact or o3-compact (5 MB), or gwtc3, gwtc4, gwtc5 or "
            "gwtc4-fullpop, which has the neutron stars too."
        ),
    ],
    out: OutFolder,
    mirror: Annotated[
        str | None,
        typer.Option(
            envvar="FLOWPOP_MIRROR", help="Download every file from this URL, as URL/NAME."
        ),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Download a public data set and write its analysis.toml."""
    from flowpop.data import datasets

    with reporting() as progress:
        analysis = datasets.fetch(name, out, mirror=mirror, overwrite=overwrite, progress=progress)
    console().print(f"Ready. Next: flowpop run {analysis} --out {out / 'result'}", soft_wrap=True)
