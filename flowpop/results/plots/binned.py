"""The rates of a binned model, as bands along each axis and as maps of each plane."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from flowpop.cosmology import Array
from flowpop.population.arrays.lattice import LOGARITHMIC
from flowpop.population.coordinates import OWN_AXES
from flowpop.results.contents import ResultContents
from flowpop.results.plots.style import COLOURS, GREY, lacking, mass_ticks, panels, plain_log_ticks
from flowpop.results.symbols import COORDINATES, RATE_UNIT, interval
from flowpop.results.typesetting import axis_label, in_figure

_HATCH = "////"


def binned_rates(result: ResultContents) -> Figure:
    """For a binned model: the 90% band along each axis, and maps of each pair of axes.

    One map shows the median, and one the width of the 90% interval. Where the data say nothing,
    bands and maps are hatched. Rates are in Gpc⁻³ yr⁻¹, at z = 0.2 unless z is an axis.

    Args:
        result: The result of a run with a binned model.

    Returns:
        A Matplotlib figure.
    """
    views = [key.split(":") for key in result.binned if key.endswith((":rate", ":density"))]
    if not views:
        raise lacking("binned rates")
    lines, planes = ([view for view in views if view[1].count(",") == n] for n in (0, 1))
    first_map = len(lines) + len(lines) % 2
    figure, axes = panels(first_map // 2 + len(planes), 2, 3.6, above=0.5, between=1.1, right=0.5)
    for panel, view in zip(axes, lines, strict=False):
        _band(panel, result.binned, *view)
    for panel in axes[len(lines) : first_map]:
        panel.remove()
    for index, view in enumerate(planes):
        _maps(figure, axes[first_map + 2 * index :][:2], result.binned, *view)
    return figure


def _axis_style(direction: str, axis: str) -> dict[str, str]:
    scale = "log" if axis in LOGARITHMIC else "linear"
    return {f"{direction}label": axis_label(COORDINATES[axis]), f"{direction}scale": scale}


def _quantity(axes: list[str], kind: str) -> str:
    if kind == "density":
        return f"p({', '.join(in_figure(COORDINATES[a]) for a in axes if a in OWN_AXES['spin'])})"
    names = [
        "ln " * (a in LOGARITHMIC) + in_figure(COORDINATES[a]) for a in axes if a != "redshift"
    ]
    return (f"dR/d{' d'.join(names)}" if names else "R(z)") + f" [{RATE_UNIT}]"


def _band(panel: Axes, maps: dict[str, Array], name: str, axis: str, kind: str) -> None:
    edges, (low, median, high) = maps[f"{name}:{axis}:edges"], maps[f"{name}:{axis}:{kind}"]
    panel.stairs(high, edges, baseline=low, fill=True, color=COLOURS[0], alpha=0.22)
    panel.stairs(median, edges, baseline=None, color=COLOURS[0])
    uninformed = np.where(maps[f"{name}:{axis}:informed"], low, high)
    panel.stairs(uninformed, edges, baseline=low, hatch=_HATCH, edgecolor=GREY, linewidth=0)
    panel.set(yscale="log", ylabel=_quantity([axis], kind), **_axis_style("x", axis))
    panel.set(xlim=edges[[0, -1]], ylim=(max(low.min() / 1.5, high.max() / 1e7), 1.5 * high.max()))
    plain_log_ticks(panel.yaxis)
    if axis in LOGARITHMIC:
        mass_ticks(panel.xaxis)


def _maps(
    figure: Figure, pair: list[Axes], maps: dict[str, Array], name: str, plane: str, kind: str
) -> None:
    axes = plane.split(",")
    edges = [maps[f"{name}:{axis}:edges"] for axis in axes]
    low, median, high = np.ma.masked_less_equal(maps[f"{name}:{plane}:{kind}"], 0)
    uninformed = np.ma.masked_where(maps[f"{name}:{plane}:informed"], median)
    shown = (
        (median, f"Median {_quantity(axes, kind)}", "viridis"),
        (high / low, "95% level over 5% level", "magma_r"),
    )
    if (ranges := maps.get(f"{name}:{plane}:ranges")) is not None:
        words = f"In the box, Spearman's ρ = {interval(*maps[f'{name}:{plane}:correlation'])}"
        box = Rectangle(
            tuple(ranges[:, 0]), *np.diff(ranges)[:, 0], fill=False, edgecolor="red", zorder=3
        )
        pair[0].add_patch(box)
        shown = (median, f"{shown[0][1]}\n{words}", shown[0][2]), shown[1]
    for panel, (values, title, colours) in zip(pair, shown, strict=True):
        mesh = panel.pcolormesh(*edges, values.T, norm=LogNorm(), cmap=colours)
        panel.pcolor(*edges, uninformed.T, hatch=_HATCH, facecolor="none", edgecolor="white", lw=0)
        panel.set(title=title, **_axis_style("x", axes[0]), **_axis_style("y", axes[1]))
        plain_log_ticks(figure.colorbar(mesh, ax=panel, pad=0.02).ax.yaxis)
        for own, axis in zip((panel.xaxis, panel.yaxis), axes, strict=True):
            if axis in LOGARITHMIC:
                mass_ticks(own)
