"""The `flowpop` command. Commands import what they need when they run, so `--help` is instant."""

import typer

from flowpop.cli.fetch import fetch
from flowpop.cli.pastro import pastro

app = typer.Typer(
    help="Fast, certified population inference for merging black holes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(pastro)
app.command()(fetch)


@app.callback()
def main() -> None:
    pass
