"""Results in the terminal."""

from typing import TYPE_CHECKING

from rich import box
from rich.table import Table

from flowpop.cli.common import console

if TYPE_CHECKING:
    import pandas as pd

    from flowpop.results.result import Result


def show_table(frame: "pd.DataFrame") -> None:
    """Print a table, with its first column on the left and the others on the right."""
    table = Table(box=box.SIMPLE_HEAD)
    for index, heading in enumerate(frame.columns):
        table.add_column(str(heading), justify="right" if index else "left", overflow="fold")
    for row in frame.itertuples(index=False):
        table.add_row(*(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row))
    console().print(table)


def show_verdict(result: "Result", label: str = "") -> None:
    """Print the result's certificate in words. A `label` goes before the headline."""
    from flowpop.results.tables import verdict

    found, terminal = verdict(result, label), console()
    terminal.print(*found.lines, sep="\n", soft_wrap=True)
    style = "bold green" if result.certificate.passed else "bold red"
    terminal.print(f"{found.headline} {found.text}", style=style, soft_wrap=True)
