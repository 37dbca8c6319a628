"""The `flowpop` command. Commands import what they need when they run, so `--help` is instant."""

import atexit
import gc

import typer

from flowpop.cli import fetch, infer, pastro, review, simulate, train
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
    review.compare,
    review.influence,
    review.export,
):
    app.command()(command)
app.add_typer(train.app, name="train")


def main() -> None:
    # Sweeping torch's and matplotlib's objects, on import and at exit, would be a tenth of a run.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    with stoppable():
        app(prog_name="flowpop")
