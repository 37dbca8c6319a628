"""Options, progress bars and error reporting that all commands share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from flowpop.errors import InputError
from flowpop.progress import Progress

BAD_INPUT = 2
NOT_CERTIFIED = 3

Configuration = Annotated[Path, typer.Argument(help="The analysis, as a TOML file.")]
OutFolder = Annotated[Path, typer.Option("--out", help="The folder to write.")]
OutFile = Annotated[Path, typer.Option("--out", help="The file to write.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Seed of all random numbers.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: CUDA if present.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing output.")]


def console(*, stderr: bool = False) -> Console:
    """A console that prints users' text as it is."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


class _Messages(logging.Handler):
    def __init__(self, terminal: Console) -> None:
        super().__init__()
        self.terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        self.terminal.print(record.getMessage(), soft_wrap=True)


@contextmanager
def reporting() -> Iterator[Progress]:
    """Show progress bars and the package's log; turn bad input into one message and exit 2."""
    from rich import progress as bars

    terminal = console(stderr=True)
    logger, handler = logging.getLogger("flowpop"), _Messages(terminal)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=terminal,
        refresh_per_second=4,
        redirect_stdout=False,
        transient=True,
        disable=not terminal.is_terminal,
    )
    tasks: dict[str, bars.TaskID] = {}

    def advance(stage: str, fraction: float) -> None:
        if stage not in tasks:
            tasks[stage] = display.add_task(stage, total=1.0)
            if not terminal.is_terminal:
                terminal.print(f"{stage} ...")
        display.update(tasks[stage], completed=fraction)

    try:
        with display:
            yield advance
    except (InputError, OSError) as error:
        terminal.print(f"Error: {error}", soft_wrap=True)
        raise typer.Exit(BAD_INPUT) from None
    finally:
        logger.removeHandler(handler)
