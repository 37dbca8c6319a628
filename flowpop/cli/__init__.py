"""The `flowpop` command. Commands import what they need when they run, so `--help` is instant."""

import atexit
import gc
import os
import sys

import typer

from flowpop.cli import ask, fetch, infer, inspect, pastro, review, simulate, train
from flowpop.cli.signals import stoppable

app = typer.Typer(
    help="Fast, certified population inference for merging black holes.",
    epilog="Exit status: 0 done, 2 bad input, 3 not certified, 130 or 143 stopped.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    simulate.demo,
    infer.run,
    infer.validate,
    infer.sweep,
    pastro.pastro,
    simulate.simulate,
    fetch.fetch,
    inspect.inspect,
    review.compare,
    review.influence,
    review.export,
):
    app.command()(command)
app.add_typer(ask.app, name="ask")
app.add_typer(train.app, name="train")


def main() -> None:
    """Run the command on the command line, and end the process."""
    # Python's default would sweep torch's and matplotlib's objects many times as they are imported.
    gc.set_threshold(50_000)
    statuses: list[int] = []
    atexit.register(_skip_teardown, statuses)  # The first to be registered is the last to run.
    try:
        with stoppable():
            app(prog_name="flowpop")
    except SystemExit as leaving:
        statuses += [leaving.code] if isinstance(leaving.code, int) else []
        raise


def _skip_teardown(statuses: list[int]) -> None:
    """Exit without unloading the libraries. A kill in that time would look like unfinished work."""
    gc.freeze()
    # MPI says farewell to the other processes only after Python's own teardown.
    if statuses and "mpi4py.MPI" not in sys.modules:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(statuses[0])
