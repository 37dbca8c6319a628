"""The merger rate against two coordinates."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from flowpop.cosmology import Array
from flowpop.population.coordinates import MASSES
from flowpop.results.contents import ResultContents
from flowpop.results.plots.style import lacking, mass_ticks, panels
from flowpop.results.statistics import LEVELS
from flowpop.results.symbols import COORDINATES, RATE_UNIT
from flowpop.results.typesetting import axis_label

# The colours span this many powers of ten.
_DECADES = 4


def rate_maps(result: ResultContents) -> Figure:
    """The posterior mean of the rate in pairs of coordinates, per unit of each or of ln mass.

    It is at z = 0.2, unless z is one of the pair. Lines give the median and the 90% range of the
    vertical coordinate at each value of the other, so they are level where the two are independent.

    Args:
        result: The result to show.
    """
    pairs = [key.split(",") for key in result.maps if "," in key]
    if not pairs:
        raise lacking("rate maps")
    columns = 2 if len(pairs) in (2, 4) else 3
    rows = -(-len(pairs) // columns)
    figure, axes = panels(
        rows,
        columns,
        3.1,
        above=0.3,
        between=0.75,
        label_gap=0.45,
        left=0.7,
        right=1.1,
        count=len(pairs),
    )
    for panel, pair in zip(axes, pairs, strict=True):
        across, up = (result.maps[axis] for axis in pair)
        in_logs = [bool(COORDINATES[axis].unit) for axis in pair]
        cell = np.prod(
            [
                np.diff(np.log(x) if log else x)[0]
                for x, log in zip((across, up), in_logs, strict=True)
            ]
        )
        rates = _smoothed(result.maps[",".join(pair)], has_edges={*pair} <= {*MASSES}) / cell
        shares = np.log10((rates / (rates.max() or 1)).clip(min=1e-30))
        shown = np.ma.masked_less(shares, -_DECADES).T
        mesh = panel.pcolormesh(across, up, shown, vmin=-_DECADES, vmax=0, cmap="YlGnBu")
        _draw_levels(panel, (across[1:] + across[:-1]) / 2, up, rates)
        panel.set(xlabel=axis_label(COORDINATES[pair[0]]), ylabel=axis_label(COORDINATES[pair[1]]))
        panel.set(xlim=across[[0, -1]], ylim=up[[0, -1]])
        peak = f"peak {float(f'{rates.max():.2g}'):g} {RATE_UNIT}"
        panel.text(0, 1.03, peak, fontsize=9, transform=panel.transAxes)
        scales = (panel.set_xscale, panel.xaxis), (panel.set_yscale, panel.yaxis)
        for (set_scale, axis), log in zip(scales, in_logs, strict=True):
            if log:
                set_scale("log")
                mass_ticks(axis)
    box = axes[0].get_position()
    bar = figure.add_axes((0.905, box.y0, 0.015, box.height))
    figure.colorbar(mesh, bar, label="log₁₀ of the rate over its peak", ticks=range(-_DECADES, 1))
    return figure


def _smoothed(rates: Array, has_edges: bool) -> Array:
    """Averaged over about a cell, to hide the scatter of the points, but not across an edge."""
    if not has_edges:
        return gaussian_filter(rates, 0.8)
    filled = gaussian_filter((rates > 0).astype(float), 0.8)
    inside = (rates > 0) | (filled > 0.5)
    return np.where(
        inside, gaussian_filter(rates, 0.8) / gaussian_filter(inside * 1.0, 0.8).clip(1e-9), 0
    )


def _draw_levels(panel: Axes, middles: Array, edges: Array, rates: Array) -> None:
    totals = rates.sum(1)
    shown = rates.max(1) > rates.max() * 10.0 ** (1 - _DECADES)
    below = np.pad(rates.cumsum(1), ((0, 0), (1, 0)))
    levels = np.array(
        [
            np.interp(np.multiply(LEVELS, t), row, edges)
            for t, row in zip(totals, below, strict=True)
        ]
    )
    levels[~shown] = np.nan
    for line, style in zip(levels.T, ("--", "-", "--"), strict=True):
        panel.plot(middles, line, style, color="#D55E00", lw=1)
