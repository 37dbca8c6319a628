"""The command `flowpop inspect`, which describes an input file."""

from pathlib import Path
from typing import Annotated

import typer

from flowpop.cli.common import console, reporting
from flowpop.errors import InputError


def inspect(
    file: Annotated[Path, typer.Argument(help="An input file, or a folder of posteriors.")],
) -> None:
    """Show how flowpop reads a file, and what a configuration must still state about it."""
    from flowpop.data.inspection import inspect_file

    with reporting():
        found = inspect_file(file)
        lines = list(found.facts.items()) + [("To state", each) for each in found.to_state]
        if not found.to_state and not found.problem:
            lines.append(("To state", "nothing"))
        width = max(len(heading) for heading, _ in lines)
        for heading, text in lines:
            console().print(f"{heading:{width}}  {text}", soft_wrap=True)
        if found.problem:
            raise InputError(found.problem)
