"""What the population says about single events."""

import numpy as np
from matplotlib.figure import Figure

from flowpop.errors import InputError
from flowpop.results.contents import ResultContents
from flowpop.results.plots.style import COLOURS, GREY, panels, plain, plain_log_ticks, text_length

_MOST_NAMED = 70


def reweighted_events(result: ResultContents) -> Figure:
    """Each event's median q and z under its own prior, and under the inferred population."""
    figure, (panel,) = panels(1, 1, height=5)
    events = result.events
    before, after = (
        events[[f"mass_ratio{s}", f"redshift{s}"]].to_numpy().T for s in ("", "_reweighted")
    )
    gaps = np.full_like(before, np.nan)
    panel.plot(
        *np.stack([before, after, gaps], axis=2).reshape(2, -1), color="#bbbbbb", lw=0.6, zorder=0
    )
    panel.scatter(
        before[0],
        before[1],
        s=18,
        facecolors="white",
        edgecolors=GREY,
        label="parameter-estimation prior",
    )
    ifar = np.log10(events["ifar_yr"].clip(1e-3, 1e3))
    label = "reweighted to the population"
    if ifar.notna().all():
        points = panel.scatter(after[0], after[1], s=36, marker="^", c=ifar, label=label)
        figure.colorbar(points, label="log₁₀ IFAR [yr]", extend="max", fraction=0.1, pad=0.03)
    else:
        panel.scatter(after[0], after[1], s=36, marker="^", color=COLOURS[0], label=label)
    panel.set(xlabel="q", ylabel="z")
    panel.legend(frameon=False, loc="upper left")
    return figure


def p_astro(result: ResultContents) -> Figure:
    """Reference, pipeline and population-informed p_astro, for the least certain events."""
    kinds = {
        "p_astro_pipeline": ("the pipeline's", "x", GREY),
        "p_astro_reference": ("under the reference population", "s", COLOURS[1]),
        "p_astro": ("under the inferred population", "o", COLOURS[0]),
    }
    doubt = result.events[list(kinds)].min(axis=1)
    events = (
        result.events.loc[doubt.nsmallest(_MOST_NAMED).index]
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
    panel.set(ylabel="p_astro", ylim=(-0.03, 1.03), xlim=(-1, len(events)))
    figure.legend(frameon=False, loc="upper center", ncols=3)
    return figure


def statistic_densities(result: ResultContents) -> Figure:
    """The fitted foreground and background densities in ρ̃², over their histograms."""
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
    panel.plot(
        candidates, np.full_like(candidates, 1.4 * floor), "|", color="black", label="candidates"
    )
    panel.set(xlabel="ρ̃²", ylabel="expected triggers per unit ρ̃²", yscale="log")
    panel.set(
        xscale="log" if edges[0] > 0 else "symlog",
        xlim=edges[[0, -1]],
        ylim=(floor, 2 * heights.max()),
    )
    plain_log_ticks(panel.yaxis)
    panel.legend(frameon=False)
    return figure
