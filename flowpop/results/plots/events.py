"""What the population says about single events."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowpop.errors import InputError, suggestion
from flowpop.results.contents import ResultContents
from flowpop.results.plots.style import (
    COLOURS,
    GREY,
    legend_above,
    mass_ticks,
    panels,
    plain,
    plain_log_ticks,
    text_length,
)
from flowpop.results.symbols import COORDINATES
from flowpop.results.typesetting import axis_label

# The most events that the plot of p_astro names and that of the statistic marks, and the most rows
# in the plot of intervals.
_MOST_NAMED, _MOST_MARKED = 70, 1000
_MOST_ROWS, _ROW_INCHES = 100, 0.135
# For each set of columns of the events' table: its label, its colour and its shift in a row.
_KINDS = {
    "": ("under the event's own prior", "#999999", -0.2),
    "_reweighted": ("under the population", COLOURS[0], 0.2),
}


def reweighted_events(result: ResultContents, names: Sequence[str] | None = None) -> Figure:
    """Each event's medians and 90% intervals, under its own prior and under the population.

    Args:
        result: The result. With sub-populations, a last column gives each event's membership.
        names: The events to show. By default: all, or of a long list the 100 that stand out most.
    """
    events = result.single_events
    for name in set(names or ()) - set(events["name"]):
        hint = suggestion(name, events["name"])
        if name in set(result.events["name"]):
            raise InputError(f"{name} is so faint that it was pooled, so it has no intervals.")
        raise InputError(f"There is no event '{name}'. {hint}")
    columns = [axis for axis in COORDINATES if axis in events and f"{axis}_reweighted" in events]
    events = events[events["name"].isin(names)] if names else _outstanding(events, columns)
    events = events.sort_values("mass_1_source_reweighted", ascending=False)
    labels, places = [plain(name[:30]) for name in events["name"]], np.arange(len(events))
    figure, axes = panels(
        1,
        len(columns) + bool(result.subpopulations),
        1.2 + _ROW_INCHES * len(events),
        above=0.6,
        between=0.25,
        left=0.2 + text_length(labels, 7),
    )
    for panel in axes:
        panel.set(ylim=(len(events) - 0.4, -0.6), yticks=[])
        panel.hlines(places[::2], 0, 1, "#f1f1f1", lw=9.5, transform=panel.get_yaxis_transform())
    for panel, axis in zip(axes, columns, strict=False):
        for kind, (label, colour, shift) in _KINDS.items():
            name, rows = axis + kind, places + shift
            if f"{name}_q05" in events:
                panel.hlines(rows, events[f"{name}_q05"], events[f"{name}_q95"], colour, lw=1.2)
            panel.plot(events[name], rows, "o", ms=2.6, color=colour, label=label)
        panel.set_xlabel(axis_label(COORDINATES[axis]))
        panel.tick_params(top=True, labeltop=True, labelsize=8)
    axes[0].set_xscale("log")
    mass_ticks(axes[0].xaxis)
    for place, label in enumerate(labels):
        where = axes[0].get_yaxis_transform()
        axes[0].text(-0.03, place, label, transform=where, ha="right", va="center", fontsize=7)
    handles = list(axes[0].lines)
    if result.subpopulations:
        handles += _membership(axes[-1], events, result.subpopulations)
    figure.legend(
        handles=handles, frameon=False, loc="upper center", ncols=len(handles), fontsize=9
    )
    return figure


def _outstanding(events: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """The likely signals that are nearest to an end of any coordinate."""
    ranks = events[[f"{axis}_reweighted" for axis in columns]].rank(pct=True)
    score = (ranks - 0.5).abs().max(axis=1).fillna(0) + (events["p_astro"] > 0.5)
    return events.loc[score.nlargest(_MOST_ROWS).index]


def _membership(panel: Axes, events: pd.DataFrame, names: Sequence[str]) -> list[Any]:
    """A stacked bar for each event. What it leaves is the chance of noise."""
    start, bars = np.zeros(len(events)), []
    for name, colour in zip(names, cycle(COLOURS)):
        end = start + events[f"{name}_probability"].to_numpy()
        bars.append(panel.hlines(range(len(end)), start, end, colour, lw=6, label=plain(name)))
        start = end
    panel.set(xlabel="membership", xlim=(0, 1), xticks=[0, 0.5, 1])
    panel.tick_params(top=True, labeltop=True, labelsize=8)
    return bars


def p_astro(result: ResultContents) -> Figure:
    """Reference, pipeline and population-informed p_astro, for the 70 least certain events.

    Args:
        result: The result to show.
    """
    kinds = {
        "p_astro_pipeline": ("the pipeline's", "x", GREY),
        "p_astro_reference": ("under the reference population", "s", COLOURS[1]),
        "p_astro": ("under the inferred population", "o", COLOURS[0]),
    }
    certainty = (result.events[list(kinds)] - 0.5).abs().min(axis=1)
    events = (
        result.events.loc[certainty.nsmallest(_MOST_NAMED).index]
        .sort_index()
        .sort_values("gps", kind="stable")
    )
    places, names = np.arange(len(events)), [plain(name[:30]) for name in events["name"]]
    below = 0.2 + text_length(names, 7)
    figure, (panel,) = panels(1, 1, height=3.7 + below, below=below, above=0.4)
    panel.vlines(places, 0, 1, color="#eeeeee", zorder=0)
    for column, (label, marker, colour) in kinds.items():
        if events[column].notna().any():
            errors = events.get("p_astro_error") if column == "p_astro_reference" else None
            panel.errorbar(
                places, events[column], errors, fmt=marker, ms=4.5, color=colour, label=label
            )
    panel.set_xticks(places, names, rotation=90, fontsize=7)
    panel.set(ylabel=r"p$_\mathregular{astro}$", ylim=(-0.03, 1.03), xlim=(-1, len(events)))
    figure.legend(frameon=False, loc="upper center", ncols=3)
    return figure


def statistic_densities(result: ResultContents) -> Figure:
    """The fitted foreground and background densities in ρ̃², over their histograms.

    Args:
        result: A result whose p_astro were computed from triggers.
    """
    densities = result.trigger_densities
    if not densities:
        raise InputError("This result's p_astro did not come from triggers.")
    figure, (panel,) = panels(1, 1, height=4)
    edges = densities["edges"]
    for kind, colour in zip(("foreground", "background"), COLOURS, strict=False):
        panel.stairs(
            densities[f"{kind}_histogram"],
            edges,
            fill=True,
            color=colour,
            alpha=0.25,
            label=f"{kind} triggers",
        )
        if f"{kind}_fit" in densities:
            panel.plot(
                densities["statistic"], densities[f"{kind}_fit"], color=colour, label=f"{kind} fit"
            )
    heights = np.concatenate([densities["foreground_histogram"], densities["background_histogram"]])
    floor, candidates = heights[heights > 0].min() / 2, densities["candidates"]
    # Thousands of marks would merge into a bar, so the candidates are then a histogram.
    if len(candidates) > _MOST_MARKED:
        counts = np.histogram(candidates, edges)[0] / np.diff(edges)
        panel.stairs(counts, edges, color="black", label="candidates")
    else:
        panel.plot(
            candidates,
            np.full_like(candidates, 1.4 * floor),
            "|",
            color="black",
            label="candidates",
        )
    panel.set(xlabel="ρ̃²", ylabel="expected triggers per unit ρ̃²", yscale="log")
    panel.set(
        xscale="log" if edges[0] > 0 else "symlog",
        xlim=edges[[0, -1]],
        ylim=(floor, 2 * heights.max()),
    )
    plain_log_ticks(panel.yaxis)
    legend_above(figure, [panel])
    return figure
