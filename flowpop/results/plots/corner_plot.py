"""The corner plot: each parameter's posterior, and each pair's."""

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
from flowpop.results.contents import Posterior
from flowpop.results.plots.style import COLOURS, Posteriors, labelled, plain, text_length
from flowpop.results.statistics import quantiles
from flowpop.results.symbols import offsets, symbol

_MOST_PARAMETERS = 18
_IN_EVERY_CORNER = ("lamb", "gamma", "kappa", "z_peak", "rate")
_BINS = 30
# The share of its square that a cell fills, and the inches left for labels and for quoted values.
_CELL, _MARGIN, _TOP = 0.92, 1.0, 0.5


def corner_groups(posteriors: Posteriors) -> list[list[str]]:
    """The parameters that all share, in groups that fit a corner plot.

    Every group has the rate and its evolution. A spline's coefficients come last.
    """
    first, *others = labelled(posteriors).values()
    shared = [name for name in first.draws if all(name in other.draws for other in others)]
    owners = ("main", *first.model_description.get("subpopulations", ()))
    derived = {"rate_z0p2", *(f"{name}_rate{at}" for name in owners for at in ("", "_z0p2"))}
    names = [name for name in shared if name not in derived] or shared
    always = [name for name in names if name in _IN_EVERY_CORNER]
    rest = sorted((n for n in names if n not in always), key=lambda name: name.startswith("f_"))
    groups = max(-(-len(rest) // (_MOST_PARAMETERS - len(always))), 1)
    return [[*map(str, group), *always] for group in np.array_split(np.array(rest), groups)]


def corner(
    posteriors: Posteriors,
    names: Sequence[str] | None = None,
    truth: Mapping[str, float] | None = None,
) -> Figure:
    """Marginals, and 50% and 90% contours. One posterior has its medians and 90% intervals quoted.

    Args:
        posteriors: A result, or several under their labels.
        names: The parameters. By default they are the first of `corner_groups`.
        truth: Values to mark with lines.
    """
    shown, names = labelled(posteriors), names or corner_groups(posteriors)[0]
    for one in shown.values():
        for name in set(names) - one.draws.keys():
            raise InputError(f"There is no parameter '{name}'. {suggestion(name, one.draws)}")
    count, first = len(names), next(iter(shown.values()))
    ends = np.array(
        [
            [quantiles(one.draws[n], one.weights, [0.002, 0.998]) for n in names]
            for one in shown.values()
        ]
    )
    low, high = ends[..., 0].min(0), ends[..., 1].max(0)
    width = np.maximum(high - low, 1e-9)
    side = min(2.5 + 1.2 * count, 11.5)
    figure, cell = Figure(figsize=(side, side)), (side - _MARGIN - _TOP) / count
    figure.subplots_adjust(_MARGIN / side, _MARGIN / side, 1 - _TOP / side, 1 - _TOP / side)
    # One set of axes holds every cell: a hundred separate ones would take seconds to draw.
    canvas = figure.add_subplot(xlim=(0, count), ylim=(0, count), frame_on=False, aspect="equal")
    for one, colour in zip(shown.values(), cycle(COLOURS)):
        unit = (np.stack([one.draws[name] for name in names], axis=1) - low) / width
        _draw_cells(canvas, unit, one.weights, colour)
    marks = (np.array([(truth or {}).get(name, np.nan) for name in names]) - low) / width
    _draw_frames(canvas, [mark if 0 <= mark <= 1 else np.nan for mark in marks])
    _mark_values(canvas, low, width, cell)
    _label_cells(canvas, [symbol(name, first.model_description) for name in names], cell)
    if len(shown) == 1:
        _quote(canvas, first, names, cell)
    if isinstance(posteriors, Mapping):
        handles = [Line2D([], [], color=colour) for _, colour in zip(shown, cycle(COLOURS))]
        canvas.legend(handles, list(map(plain, shown)), frameon=False, loc="upper right")
    return figure


def _draw_cells(canvas: Axes, unit: Array, weights: Array, colour: str) -> None:
    count, edges = unit.shape[1], np.linspace(0, 1, _BINS + 1)
    places = _CELL * np.linspace(0, 1, _BINS)
    # Each cell holds the probability enclosed at its density, so one pair of levels serves all.
    enclosed = np.full((count, _BINS + 1, count, _BINS + 1), np.nan)
    for row in range(count):
        heights = gaussian_filter(np.histogram(unit[:, row], edges, weights=weights)[0], 0.8)
        canvas.plot(
            row + places, count - 1 - row + 0.85 * heights / heights.max(), color=colour, lw=1.2
        )
        for column in range(row):
            counts = np.histogram2d(unit[:, row], unit[:, column], edges, weights=weights)[0]
            density = gaussian_filter(counts, 1.5).ravel()
            order = np.argsort(-density)
            density[order] = np.cumsum(density[order]) / density.sum()
            enclosed[count - 1 - row, :-1, column, :-1] = density.reshape(_BINS, _BINS)
    if count > 1:
        mesh = (np.arange(count)[:, None] + np.append(places, 0.99)).ravel()
        field = enclosed.reshape(len(mesh), -1)
        canvas.contourf(mesh, mesh, field, [0, 0.5, 0.9], colors=[(colour, 0.5), (colour, 0.2)])
        canvas.contour(mesh, mesh, field, [0.5, 0.9], colors=colour, linewidths=0.7)


def _draw_frames(canvas: Axes, marks: Sequence[float]) -> None:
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


def _mark_values(canvas: Axes, low: Array, width: Array, cell: float) -> None:
    """The ticks and their numbers. They are drawn as plain text, which is quicker than an axis."""
    count, length = len(low), 0.04 / cell
    style: dict[str, Any] = {
        "fontsize": 8,
        "ha": "right",
        "va": "center",
        "rotation_mode": "anchor",
    }
    ticks, edge = [], 0.055 / cell  # Numbers keep clear of the next cell's.
    for index, (start, size) in enumerate(zip(low, width, strict=True)):
        for tick in MaxNLocator(4 if cell > 1 else 3).tick_values(start, start + size):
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


def _label_cells(canvas: Axes, symbols: Sequence[str], cell: float) -> None:
    away, middle = -0.75 / cell, _CELL / 2
    for index, text in enumerate(symbols):
        label = plain(text.replace(" (", "\n("))
        size = min(12, 12 * _CELL * cell / text_length(label.split("\n"), 12))
        style: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": size}
        canvas.text(index + middle, away, label, **style)
        if index:
            canvas.text(away, len(symbols) - 1 - index + middle, label, rotation=90, **style)


def _quote(canvas: Axes, posterior: Posterior, names: Sequence[str], cell: float) -> None:
    """Each median and interval, above the parameter's marginal, where the plot is empty."""
    for index, name in enumerate(names):
        median, above, below = offsets(*quantiles(posterior.draws[name], posterior.weights))
        shown = plain(symbol(name, posterior.model_description))
        lines = [f"{shown} = {median}", f"+{above} −{below}"]
        room = (len(names) - index) * cell + 0.8 * _TOP
        size = min(9, 9 * room / text_length(lines, 9))
        top = len(names) - 1 - index + _CELL + 0.04 / cell
        canvas.text(index + 0.02 / cell, top, "\n".join(lines), va="bottom", fontsize=size)
