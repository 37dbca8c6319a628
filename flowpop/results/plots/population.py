"""The inferred population, from one result or several."""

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
from flowpop.results.contents import Posterior, ResultContents
from flowpop.results.plots.style import COLOURS, band, panels, plain, plain_log_ticks
from flowpop.results.statistics import LEVELS, quantiles
from flowpop.results.symbols import symbol

_RATE_LABELS = {
    "mass_1": ("m₁ [M☉]", "dR/dm₁ [Gpc⁻³ yr⁻¹ M☉⁻¹]"),
    "mass_2": ("m₂ [M☉]", "dR/dm₂ [Gpc⁻³ yr⁻¹ M☉⁻¹]"),
    "mass_ratio": ("q", "dR/dq [Gpc⁻³ yr⁻¹]"),
    "redshift": ("z", "R(z) [Gpc⁻³ yr⁻¹]"),
}
_MOST_PARAMETERS = 14
_BINS = 30
# The share of its square of the corner plot that a cell fills, and the inches left for labels.
_CELL = 0.92
_CORNER_MARGIN = 0.8

Posteriors = Posterior | Mapping[str, Posterior]


def _labelled(posteriors: Posteriors) -> Mapping[str, Posterior]:
    return posteriors if isinstance(posteriors, Mapping) else {"": posteriors}


def rates(posteriors: Posteriors) -> Figure:
    """Median and 90% band of the merger rate against m1, m2 and q (at z = 0.2), and against z."""
    figure, axes = panels(2, 2)
    for panel, (axis, (across, up)) in zip(axes, _RATE_LABELS.items(), strict=True):
        top = 0.0
        for (label, one), colour in zip(_labelled(posteriors).items(), cycle(COLOURS)):
            levels = np.quantile(one.curves[f"{axis}_rate"], LEVELS, axis=0)
            band(panel, one.curves[axis], levels, colour, label)
            top = max(top, levels[2].max())
        panel.set(xlabel=across, ylabel=up, yscale="log", xmargin=0)
        if axis != "redshift":
            panel.set_ylim(top * (1e-3 if axis == "mass_ratio" else 1e-5), 1.5 * top)
        plain_log_ticks(panel.yaxis)
    if isinstance(posteriors, Mapping):
        axes[0].legend(frameon=False)
    return figure


def corner(
    posteriors: Posteriors,
    names: Sequence[str] | None = None,
    truth: Mapping[str, float] | None = None,
) -> Figure:
    """Marginals, and 50% and 90% contours. By default: the first 14 parameters that all share."""
    labelled = _labelled(posteriors)
    if names is None:
        first, *others = labelled.values()
        shared = [name for name in first.draws if all(name in other.draws for other in others)]
        names = [name for name in shared if name != "rate_z0p2" or len(shared) == 1]
        names = sorted(names, key=lambda name: name.startswith("f_"))[:_MOST_PARAMETERS]
    count = len(names)
    ends = np.array(
        [
            [quantiles(one.draws[n], one.weights, [0.002, 0.998]) for n in names]
            for one in labelled.values()
        ]
    )
    low, high = ends[..., 0].min(0), ends[..., 1].max(0)
    width = np.maximum(high - low, 1e-9)
    side = min(2 + 1.2 * count, 11)
    figure, margin = Figure(figsize=(side, side)), _CORNER_MARGIN / side
    figure.subplots_adjust(margin, margin, 0.99, 0.99)
    # One set of axes holds every cell: a hundred separate ones would take seconds to draw.
    canvas = figure.add_subplot(xlim=(0, count), ylim=(0, count), frame_on=False, aspect="equal")
    for one, colour in zip(labelled.values(), cycle(COLOURS)):
        unit = (np.stack([one.draws[name] for name in names], axis=1) - low) / width
        _draw_cells(canvas, unit, one.weights, colour)
    marks = [
        ((truth or {}).get(name, np.nan) - start) / size
        for name, start, size in zip(names, low, width, strict=True)
    ]
    _draw_frames(canvas, [mark if 0 <= mark <= 1 else np.nan for mark in marks])
    _label_cells(canvas, names, low, width)
    if isinstance(posteriors, Mapping):
        handles = [Line2D([], [], color=colour) for _, colour in zip(labelled, cycle(COLOURS))]
        canvas.legend(handles, list(map(plain, labelled)), frameon=False, loc="upper right")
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


def _label_cells(canvas: Axes, names: Sequence[str], low: Array, width: Array) -> None:
    count, across, up = len(names), {}, {}
    for index, (name, start, size) in enumerate(zip(names, low, width, strict=True)):
        for tick in MaxNLocator(4).tick_values(start, start + size):
            if 0.04 < (place := (tick - start) / size) < 0.96:
                across[index + _CELL * place] = f"{tick:.4g}"
                if index:
                    up[count - 1 - index + _CELL * place] = f"{tick:.4g}"
        label, middle = plain(symbol(name)), _CELL / 2
        style: dict[str, Any] = {
            "textcoords": "offset points",
            "ha": "center",
            "va": "center",
            "fontsize": 12 if len(label) < 8 else 8,
        }
        canvas.annotate(label, (index + middle, 0), (0, -42), **style)
        if index:
            canvas.annotate(label, (0, count - 1 - index + middle), (-42, 0), rotation=90, **style)
    canvas.set_xticks(list(across), list(across.values()), rotation=90, fontsize=8)
    canvas.set_yticks(list(up), list(up.values()), fontsize=8)


def threshold_trends(results: Sequence[ResultContents]) -> Figure:
    """Each parameter's median and 90% interval against the IFAR threshold."""
    names = list(results[0].draws)[-2 * _MOST_PARAMETERS :]
    figure, axes = panels(-(-len(names) // 4), 4, height=2.2, above=0.35, between=0.65)
    thresholds = [result.provenance["ifar_threshold_yr"] for result in results]
    for panel, name in zip(axes, names, strict=False):
        low, median, high = np.transpose([result.quantiles[name] for result in results])
        panel.errorbar(
            thresholds, median, [median - low, high - median], fmt="o-", color=COLOURS[0], capsize=3
        )
        panel.set(xscale="log", xlabel="IFAR threshold [yr]", title=plain(symbol(name)))
        panel.set_xticks(thresholds, [f"{threshold:g}" for threshold in thresholds])
        panel.minorticks_off()
    for panel in axes[len(names) :]:
        panel.remove()
    return figure
