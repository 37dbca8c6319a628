"""What the plots share. Figures are made without pyplot, so no global state is touched."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowpop.cosmology import Array

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
GREY = "#777777"
LABELS = {"mass_1_source": "m₁ [M☉]", "mass_ratio": "q", "redshift": "z"}


def panels(rows: int, columns: int, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    """A page-wide figure and its panels, row by row. Each row is `height` inches high."""
    figure = Figure(figsize=(10, height * rows), layout="constrained")
    axes = list(np.ravel(figure.subplots(rows, columns)))
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def band(panel: Axes, x: Array, levels: Array, colour: str, label: str | None = None) -> None:
    """The median as a line, and the 90% interval as a shade."""
    panel.fill_between(x, levels[0], levels[2], color=colour, alpha=0.22, linewidth=0)
    panel.plot(x, levels[1], color=colour, label=label and plain(label))


def plain(text: str) -> str:
    """Users' text, kept from being typeset as mathematics or hidden from a legend."""
    escaped = text.replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped
