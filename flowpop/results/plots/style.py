"""What the plots share. Figures are made without pyplot, so no global state is touched."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import TextToPath
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from flowpop.cosmology import Array
from flowpop.errors import InputError
from flowpop.results.posterior import Posterior
from flowpop.results.typesetting import plain as plain

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
"""Okabe and Ito's palette, whose colours can be told apart with any colour vision."""
GREY = "#777777"
PANEL = "panel"
"""The `gid` of the axes that `panels` makes, whose labels are at fixed places."""
_PAGE_WIDTH, _LEGEND_INCHES = 10.0, 0.35

Posteriors = Posterior | Mapping[str, Posterior]
"""One posterior, or several under their labels."""


def labelled(posteriors: Posteriors) -> Mapping[str, Posterior]:
    """`posteriors` as a mapping from labels. A single posterior gets an empty label."""
    return posteriors if isinstance(posteriors, Mapping) else {"": posteriors}


def lacking(what: str) -> InputError:
    """The error for a plot of something that a result does not hold."""
    return InputError(
        f"This result holds no {what}: its model has none, or an earlier flowpop wrote it."
    )


def panels(
    rows: int,
    columns: int,
    height: float = 3.2,
    *,
    below: float = 0.55,
    above: float = 0.12,
    between: float = 0.9,
    left: float = 0.9,
    right: float = 0.2,
    label_gap: float = 0.62,
    count: int | None = None,
) -> tuple[Figure, list[Axes]]:
    """A page-wide figure and its panels, row by row. All lengths are in inches.

    The margins are stated because matplotlib's automatic layout doubles the time to draw.

    Args:
        rows: The number of rows.
        columns: The number of panels in a row.
        height: The height of a row, with its margins.
        below: The room for labels below each row.
        above: The room for a title or legend above each row.
        between: The room for labels between columns.
        left: The room for labels before the first column.
        right: The room after the last.
        label_gap: The room for numbers between a panel and the label on its left.
        count: The number of panels, if they do not fill the last row.
    """
    tall = height * rows
    panel_width = (_PAGE_WIDTH - left - right - between * (columns - 1)) / columns
    margins: dict[str, Any] = {
        "left": left / _PAGE_WIDTH,
        "right": 1 - right / _PAGE_WIDTH,
        "bottom": below / tall,
        "top": 1 - above / tall,
        "wspace": between / panel_width,
        "hspace": (below + above) / (height - below - above),
    }
    figure = Figure(figsize=(_PAGE_WIDTH, tall))
    grid = figure.add_gridspec(rows, columns, **margins)
    axes = [figure.add_subplot(grid[index], gid=PANEL) for index in range(count or rows * columns)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        # Ticks take most of the time to draw.
        panel.locator_params(nbins=5)
        panel.xaxis.set_label_coords(0.5, -0.3 / (height - below - above))
        panel.yaxis.set_label_coords(-label_gap / panel_width, 0.5)
    return figure, axes


def text_length(labels: Iterable[str], points: float) -> float:
    """The length in inches of the longest label, in type of this size."""
    font = FontProperties(size=points)
    measure = TextToPath().get_text_width_height_descent
    return max(measure(label, font, ismath=False)[0] for label in labels) / 72


def plain_log_ticks(axis: Axis) -> None:
    """Label a logarithmic axis in plain text, which draws faster than typeset powers of ten."""
    axis.set_major_formatter("{x:g}")
    low, high = axis.get_view_interval()
    axis.set_minor_locator(NullLocator())
    if high < 100 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 10 * low else MaxNLocator(5))


def mass_ticks(axis: Axis) -> None:
    """Label a logarithmic axis of mass at a few round values."""
    low, high = axis.get_view_interval()
    steps = (1, 2, 5) if high < 200 * low else (1, 3)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:g}")


def prior_band(panel: Axes, x: Array, levels: Array) -> None:
    """Shade the prior's 90% interval, (3, len(x)), behind a curve. The panel's limits stay."""
    limits = {"xlim": panel.get_xlim(), "ylim": panel.get_ylim()}
    low, _, high = levels.clip(*limits["ylim"])
    panel.fill_between(x, low, high, color="#e9e9e9", linewidth=0, zorder=0, label="prior, 90%")
    panel.set(**limits)


def band(panel: Axes, x: Array, levels: Array, colour: str, label: str | None = None) -> None:
    """Draw a median as a line and its 90% interval as a shade. `levels` is (3, len(x))."""
    panel.fill_between(x, levels[0], levels[2], color=colour, alpha=0.22, linewidth=0)
    panel.plot(x, levels[1], color=colour, label=label and plain(label))


def legend_above(figure: Figure, axes: Sequence[Axes]) -> None:
    """A legend above the panels, where it can hide no data. The figure grows to hold it."""
    found = (zip(*panel.get_legend_handles_labels(), strict=True) for panel in axes)
    if named := {label: handle for own in found for handle, label in own}:
        columns = int(np.clip(110 // (max(map(len, named)) + 6), 1, 6))
        old = figure.get_figheight()
        figure.set_figheight(new := old + _LEGEND_INCHES * -(-len(named) // columns))
        for panel in axes:
            box = panel.get_position()
            panel.set_position((box.x0, box.y0 * old / new, box.width, box.height * old / new))
        figure.legend(named.values(), named, frameon=False, loc="upper center", ncols=columns)
