"""What a sweep over the IFAR threshold shows."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from flowpop.cosmology import Array
from flowpop.results.contents import ResultContents
from flowpop.results.plots.style import COLOURS, GREY, panels
from flowpop.results.symbols import notation
from flowpop.results.tables import sweep_table
from flowpop.results.typesetting import in_figure

_MOST_PARAMETERS = 28
_MOST_TICKS = 5


def threshold_trends(results: Sequence[ResultContents]) -> Figure:
    """Each parameter's median and 90% interval against the IFAR threshold.

    Open red points are not certified. A dashed line is a simulation's true value.

    Args:
        results: A result for each threshold, as `Analysis.sweep` gives them.
    """
    table = sweep_table(results)
    names = sorted(results[0].draws, key=lambda name: name.startswith("f_"))[:_MOST_PARAMETERS]
    figure, axes = panels(-(-len(names) // 4), 4, 2.2, above=0.35, between=0.65, count=len(names))
    for panel, name in zip(axes, names, strict=True):
        rows = table[table["parameter"] == name]
        cuts, median = rows["ifar_threshold_yr"].to_numpy(), rows["median"].to_numpy()
        passed = (rows["status"] == "certified").to_numpy()
        panel.vlines(cuts, rows["q05"], rows["q95"], [COLOURS[not one] for one in passed])
        _draw_points(panel, cuts, median, passed)
        if np.isfinite(truth := rows["truth"].iloc[0]):
            panel.axhline(truth, color="black", ls="--", lw=0.8)
        panel.set_title(in_figure(notation(name, results[0].model_description)), fontsize=11)
    return figure


def threshold_gains(results: Sequence[ResultContents]) -> Figure:
    """What lower thresholds add: the expected signals, and the narrowing of each 90% interval.

    Args:
        results: A result for each threshold, as `Analysis.sweep` gives them.
    """
    table = sweep_table(results)
    runs = table.drop_duplicates("ifar_threshold_yr")
    cuts, signals = runs["ifar_threshold_yr"].to_numpy(), runs["p_astro_sum"].to_numpy()
    passed = (runs["status"] == "certified").to_numpy()
    figure, (counts, widths) = panels(1, 2, 3.8, above=0.8)
    counts.plot(cuts, runs["events"], "s:", color=GREY, label="candidates")
    _draw_points(counts, cuts, signals, passed, "sum of p_astro")
    counts.set_ylabel("number of events")
    ratios = table.pivot_table("width_ratio", "ifar_threshold_yr", "parameter").reindex(cuts)
    widths.plot(cuts, ratios, color="#cccccc", lw=0.7)[0].set_label("each parameter")
    widths.plot(cuts, np.sqrt(signals[-1] / signals), "k--", lw=1, label="1/√(sum of p_astro)")
    _draw_points(widths, cuts, ratios.median(axis=1).to_numpy(), passed, "their median")
    widths.set_ylabel("relative width of the 90% interval")
    for panel in (counts, widths):
        panel.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize=9)
    return figure


def _draw_points(
    panel: Axes, cuts: Array, values: Array, passed: np.ndarray, label: str | None = None
) -> None:
    panel.plot(cuts, values, color=COLOURS[0], lw=1.2, label=label)
    panel.plot(cuts[passed], values[passed], "o", color=COLOURS[0])
    if not passed.all():
        doubtful = cuts[~passed], values[~passed]
        panel.plot(*doubtful, "o", color=COLOURS[1], mfc="white", label="not certified")
    panel.set(xscale="log", xlabel="IFAR threshold [yr]")
    ticks, least_step = [cuts[0]], (cuts[-1] / cuts[0]) ** (1 / _MOST_TICKS)
    # The two ends are always labelled, and the thresholds between them where there is room.
    for cut in cuts[1:-1]:
        ticks += [cut] if ticks[-1] * least_step < cut < cuts[-1] / least_step else []
    panel.set_xticks(np.unique([*ticks, cuts[-1]]))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.xaxis.set_major_formatter("{x:g}")
