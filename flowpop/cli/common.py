"""Options, error reporting and the claiming of outputs, which all commands share."""

import errno
import logging
import traceback
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from flowpop.cli.meters import bars, log_lines
from flowpop.errors import InputError
from flowpop.progress import Progress

if TYPE_CHECKING:
    from flowpop.outputs import Outputs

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
    """Show progress and the package's log. Turn bad input or lack of memory into exit 2."""
    terminal = console(stderr=True)
    logger, handler = logging.getLogger("flowpop"), _Messages(terminal)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with (bars if terminal.is_terminal else log_lines)(terminal) as progress:
            yield progress
    except Exception as error:
        if _is_out_of_memory(error):
            message = f"there is not enough memory for {_file_in_hand(error) or 'this command'}."
        elif isinstance(error, InputError | OSError):
            message = str(error)
        else:
            raise
        terminal.print(f"Error: {message}", soft_wrap=True)
        raise typer.Exit(BAD_INPUT) from None
    finally:
        logger.removeHandler(handler)


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, RuntimeError):  # torch has no exception of its own for the CPU.
        return any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def _file_in_hand(error: Exception) -> Path | None:
    """The input that flowpop was working on: the file known to its innermost function with one.

    Memory can run out on any line, so no reader can be relied on to name its own file.
    """
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").startswith("flowpop."):
            for value in frame.f_locals.values():
                if isinstance(value, Path) and ".state" not in str(value) and value.is_file():
                    return value
    return None


@contextmanager
def writing(
    folder: Path, names: Iterable[str], job: tuple, overwrite: bool, work_name: str = ""
) -> Iterator["Outputs"]:
    """Claim a command's outputs. `job` is the command's name and arguments; see `outputs.claim`.

    Of the processes that `torchrun` or `mpiexec` starts, the first writes to `folder`. What the
    others write is thrown away.
    """
    from flowpop.devices import is_first_rank
    from flowpop.outputs import claim

    label = repr([part.resolve() if isinstance(part, Path) else part for part in job])
    if is_first_rank():
        with claim(folder, names, job=label, overwrite=overwrite, work_name=work_name) as outputs:
            yield outputs
    else:
        with TemporaryDirectory() as spare, claim(Path(spare), [], job="", overwrite=True) as own:
            yield own


def writing_file(path: Path, job: tuple, overwrite: bool) -> AbstractContextManager["Outputs"]:
    """`writing` for a command whose output is one file, in a folder that others may be using."""
    return writing(path.parent, [path.name], job, overwrite, work_name=path.name)
