"""The corner plot: a triangle of cells that shows the posterior of each parameter and of each pair.

All cells are drawn on one set of axes, in which each has a square of side 1. Within its cell, each
parameter's plotted range is scaled to run from 0 to 1.
"""

# The `corner` package is not used. It makes separate axes for every cell, which takes ten times as
# long for 10 parameters, and would add seconds to every run.

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import gaussian_filter

from flowpop.cosmology import Array
from flowpop.errors import InputError, suggestion
from flowpop.results.classes import CLASSES
from flowpop.results.meanings import meaning
from flowpop.results.plots.style import COLOURS, Posteriors, labelled, plain, text_length
from flowpop.results.posterior import Posterior
from flowpop.results.statistics import quantiles
from flowpop.results.symbols import Notation, notation, offsets
from flowpop.results.typesetting import in_figure

# With more parameters than this in one plot, the numbers become too small to read.
_MOST_PARAMETERS = 18
# The merger rate, and the parameters of its evolution with redshift.
_IN_EVERY_CORNER = ("lamb", "gamma", "kappa", "z_peak", "rate")
# The quantiles at which a parameter's plotted range ends, so that a stray draw cannot widen it.
_RANGE_QUANTILES = (0.002, 0.998)
_BINS = 30
# The widths, in bins, of the Gaussians that smooth the histograms of one parameter and of two.
_SMOOTHING_1D, _SMOOTHING_2D = 0.8, 1.5
# The side of a cell, as a fraction of its square. The rest is the gap to the next cell.
_CELL = 0.92
# Inches: the margins for labels (left and below) and for quoted values (right and above).
_LABEL_MARGIN, _QUOTE_MARGIN = 1.0, 0.5
_LARGEST_SIDE_INCHES = 11.5


def corner_groups(posteriors: Posteriors) -> list[list[str]]:
    """Divide the parameters into groups, each small enough for one corner plot.

    Every group includes the rate and the parameters of its evolution. Rates that are derived from
    other parameters are left out, and a spline's coefficients come last.

    Args:
        posteriors: A result, or a dict of results by label. Only shared parameters are taken.

    Returns:
        At least one list of parameter names, each of at most 18.
    """
    first, *others = labelled(posteriors).values()
    shared = [
        name
        for name in first.draws
        if all(name in one.draws and meaning(one, name) == meaning(first, name) for one in others)
    ]
    owners = ("main", *first.model_description.get("subpopulations", ()))
    derived = {"rate_z0p2", *(f"{name}_rate{at}" for name in owners for at in ("", "_z0p2"))}
    derived |= {f"rate_{name}" for name in CLASSES}
    names = [name for name in shared if name not in derived] or shared
    always = [name for name in names if name in _IN_EVERY_CORNER]
    rest = sorted((n for n in names if n not in always), key=lambda name: "_f_" in f"_{name}")
    groups = max(math.ceil(len(rest) / (_MOST_PARAMETERS - len(always))), 1)
    return [[*map(str, group), *always] for group in np.array_split(np.array(rest), groups)]


def corner(
    posteriors: Posteriors,
    names: Sequence[str] | None = None,
    truth: Mapping[str, float] | None = None,
) -> Figure:
    """Draw a corner plot of one posterior, or of several on top of each other.

    The cells on the diagonal show each parameter's marginal density. The others show, for each pair
    of parameters, the contours that enclose 50% and 90% of the probability. For a single posterior,
    each median and 90% interval is written above the diagonal.

    Args:
        posteriors: A result, or a dict of results by the label to show in the legend.
        names: The parameters to show. The default is all of them or, if there are more than 18, the
            first group that the report shows.
        truth: Values to mark with black lines, by parameter name.

    Returns:
        A matplotlib figure. Save it with `savefig`.
    """
    shown, names = labelled(posteriors), names or corner_groups(posteriors)[0]
    for one in shown.values():
        for name in set(names) - one.draws.keys():
            raise InputError(f"There is no parameter '{name}'. {suggestion(name, one.draws)}")
    count, first = len(names), next(iter(shown.values()))
    ends = np.array(
        [
            [quantiles(one.draws[n], one.weights, _RANGE_QUANTILES) for n in names]
            for one in shown.values()
        ]
    )
    low, high = ends[..., 0].min(0), ends[..., 1].max(0)
    width = np.maximum(high - low, 1e-9)
    side = min(2.5 + 1.2 * count, _LARGEST_SIDE_INCHES)
    figure, cell_inches = (
        Figure(figsize=(side, side)),
        (side - _LABEL_MARGIN - _QUOTE_MARGIN) / count,
    )
    start, end = _LABEL_MARGIN / side, 1 - _QUOTE_MARGIN / side
    figure.subplots_adjust(left=start, bottom=start, right=end, top=end)
    canvas = figure.add_subplot(xlim=(0, count), ylim=(0, count), frame_on=False, aspect="equal")
    for one, colour in zip(shown.values(), cycle(COLOURS)):
        scaled = (np.stack([one.draws[name] for name in names], axis=1) - low) / width
        _draw_cells(canvas, scaled, one.weights, colour)
    marks = (np.array([(truth or {}).get(name, np.nan) for name in names]) - low) / width
    _draw_frames(canvas, [mark if 0 <= mark <= 1 else np.nan for mark in marks])
    _draw_ticks(canvas, low, width, cell_inches)
    _label_cells(canvas, [notation(name, first.model_description) for name in names], cell_inches)
    if len(shown) == 1:
        _quote_intervals(canvas, first, names, cell_inches)
    if isinstance(posteriors, Mapping):
        handles = [Line2D([], [], color=colour) for _, colour in zip(shown, cycle(COLOURS))]
        canvas.legend(handles, list(map(plain, shown)), frameon=False, loc="upper right")
    return figure


def _draw_cells(canvas: Axes, scaled: Array, weights: Array, colour: str) -> None:
    """Draw one posterior's curves and contours, from its `scaled` draws (draws, parameters)."""
    count, edges = scaled.shape[1], np.linspace(0, 1, _BINS + 1)
    places = _CELL * np.linspace(0, 1, _BINS)
    # For each bin, the probability in all bins of its cell that are at least as dense. One call can
    # then draw the contours of every cell. A line of NaN keeps the cells apart.
    enclosed = np.full((count, _BINS + 1, count, _BINS + 1), np.nan)
    for row in range(count):
        heights = gaussian_filter(
            np.histogram(scaled[:, row], edges, weights=weights)[0], _SMOOTHING_1D
        )
        canvas.plot(
            row + places, count - 1 - row + 0.85 * heights / heights.max(), color=colour, lw=1.2
        )
        for column in range(row):
            counts = np.histogram2d(scaled[:, row], scaled[:, column], edges, weights=weights)[0]
            density = gaussian_filter(counts, _SMOOTHING_2D).ravel()
            order = np.argsort(-density)
            density[order] = np.cumsum(density[order]) / density.sum()
            enclosed[count - 1 - row, :-1, column, :-1] = density.reshape(_BINS, _BINS)
    if count > 1:
        mesh = (np.arange(count)[:, None] + np.append(places, 0.99)).ravel()
        field = enclosed.reshape(len(mesh), -1)
        canvas.contourf(mesh, mesh, field, [0, 0.5, 0.9], colors=[(colour, 0.5), (colour, 0.2)])
        canvas.contour(mesh, mesh, field, [0.5, 0.9], colors=colour, linewidths=0.7)


def _draw_frames(canvas: Axes, marks: Sequence[float]) -> None:
    """Draw each cell's outline, and lines at the scaled true values `marks` that are not NaN."""
    count, gap = len(marks), (np.nan, np.nan)
    frames, lines = [], []
    for row, column in zip(*np.tril_indices(count), strict=True):
        x, y = column, count - 1 - row
        frames += [(x, y), (x + _CELL, y), (x + _CELL, y + _CELL), (x, y + _CELL), (x, y), gap]
        across, up = x + _CELL * marks[column], y + _CELL * marks[row]
        lines += [(across, y), (across, y + _CELL), gap]
        lines += [(x, up), (x + _CELL, up), gap] if row != column else []
    canvas.plot(*np.transpose(frames), color="#999999", lw=0.6, clip_on=False)
    canvas.plot(*np.transpose(lines), color="black", lw=0.6)


def _draw_ticks(canvas: Axes, low: Array, width: Array, cell_inches: float) -> None:
    """Draw ticks and numbers along the bottom and the left, for ranges that start at `low`."""
    count, length = len(low), 0.04 / cell_inches
    style: dict[str, Any] = {
        "fontsize": 8,
        "ha": "right",
        "va": "center",
        "rotation_mode": "anchor",
    }
    # No number stands this near to the edge of its cell, where it could overlap the next cell's.
    ticks, edge = [], 0.055 / cell_inches
    for index, (start, size) in enumerate(zip(low, width, strict=True)):
        for tick in MaxNLocator(4 if cell_inches > 1 else 3).tick_values(start, start + size):
            if not edge < (place := (tick - start) / size) < 1 - edge:
                continue
            x, y = index + _CELL * place, count - 1 - index + _CELL * place
            canvas.text(x, -2 * length, f"{tick:.4g}", rotation=90, **style)
            ticks += [(x, 0), (x, -length), (np.nan, np.nan)]
            if index:
                canvas.text(-2 * length, y, f"{tick:.4g}", **style)
                ticks += [(0, y), (-length, y), (np.nan, np.nan)]
    canvas.plot(*np.reshape(ticks, (-1, 2)).T, color="black", lw=0.8, clip_on=False)
    canvas.set(xticks=[], yticks=[])


def _label_cells(canvas: Axes, symbols: Sequence[Notation], cell_inches: float) -> None:
    """Write each parameter's symbol below its column and beside its row, shrunk to fit."""
    away, middle = -0.75 / cell_inches, _CELL / 2
    for index, shown in enumerate(symbols):
        label, lines = in_figure(shown).replace(" (", "\n("), shown.text.replace(" (", "\n(")
        size = min(12, 12 * _CELL * cell_inches / text_length(lines.split("\n"), 12))
        style: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": size}
        canvas.text(index + middle, away, label, **style)
        if index:
            canvas.text(away, len(symbols) - 1 - index + middle, label, rotation=90, **style)


def _quote_intervals(
    canvas: Axes, posterior: Posterior, names: Sequence[str], cell_inches: float
) -> None:
    """Write each parameter's median and 90% interval above its cell on the diagonal."""
    for index, name in enumerate(names):
        median, above, below = offsets(*quantiles(posterior.draws[name], posterior.weights))
        shown = notation(name, posterior.model_description)
        numbers = f" = {median}\n+{above} −{below}".replace("-", "−")
        room = (len(names) - index) * cell_inches + 0.8 * _QUOTE_MARGIN
        size = min(9, 9 * room / text_length((shown.text + numbers).split("\n"), 9))
        top = len(names) - 1 - index + _CELL + 0.04 / cell_inches
        canvas.text(
            index + 0.02 / cell_inches, top, in_figure(shown) + numbers, va="bottom", fontsize=size
        )
