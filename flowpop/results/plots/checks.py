"""Plots that show whether the model fits, and how accurate the likelihood was."""

import numpy as np
from matplotlib.figure import Figure

from flowpop.results.contents import ResultContents
from flowpop.results.plots.style import (
    COLOURS,
    GREY,
    band,
    legend_above,
    panels,
    plain,
    text_length,
)
from flowpop.results.symbols import COORDINATES
from flowpop.results.typesetting import axis_label

_MOST_NAMED = 10
_NOTABLE_P_VALUE = 0.05


def observed_and_predicted(result: ResultContents) -> Figure:
    """Cumulative counts of the reweighted events and of as many found sources, with p-values.

    There is a panel for each coordinate of the model. Bands are 90% intervals.

    Args:
        result: The result to show.
    """
    names = [name for name in COORDINATES if name in result.predictive]
    figure, axes = panels(
        -(-len(names) // 3), 3, 2.6, above=0.3, between=0.5, label_gap=0.5, count=len(names)
    )
    for panel, name in zip(axes, names, strict=True):
        for kind, colour in (("predicted", GREY), ("observed", COLOURS[0])):
            band(panel, result.predictive[name], result.predictive[f"{name}_{kind}"], colour, kind)
        panel.set(xlabel=axis_label(COORDINATES[name]), xmargin=0)
        if (chance := result.p_values.get(name)) is not None:
            text = "p < 0.001" if chance < 1e-3 else f"p = {chance:.{2 + (chance < 0.01)}f}"
            text = "p > 0.99" if chance > 0.99 else text
            colour = COLOURS[1] if chance < _NOTABLE_P_VALUE else "black"
            panel.text(0.03, 1.02, text, color=colour, transform=panel.transAxes)
    for panel in axes[::3]:
        panel.set_ylabel("cumulative count")
    legend_above(figure, axes)
    return figure


def emulator_accuracy(result: ResultContents) -> Figure:
    """The fast path's error in ln L and in ln VT, at each posterior draw.

    Args:
        result: The result to show.
    """
    figure, axes = panels(1, 2, above=0.25, between=1.2, left=1.05, label_gap=0.8)
    for panel, name, label in zip(
        axes, ("log_likelihood", "log_vt"), ("ln L", "ln VT"), strict=True
    ):
        exact = result.diagnostics[name]
        error = result.diagnostics[f"fast_{name}"] - exact
        panel.plot(exact, error, ".", ms=2.5, alpha=0.5, color=COLOURS[0])
        panel.axhline(0, color="black", lw=0.6)
        panel.set(xlabel=f"exact {label}", ylabel=f"fast − exact {label}")
    return figure


def variance_budget(result: ResultContents) -> Figure:
    """The Monte Carlo variance of ln L over the posterior, and the terms that make it up.

    Args:
        result: The result to show.
    """
    worst = result.events.nlargest(_MOST_NAMED, "variance")
    labels = ["selection", *(plain(name[:30]) for name in worst["name"]), "all other events"]
    figure, (spread, terms) = panels(
        1, 2, height=3.7, above=0.3, between=0.4 + text_length(labels, 8)
    )
    kept = result.weights > 0
    variance, selection = (
        np.minimum(values[kept], 1e6)
        for values in (result.limited_variance, result.diagnostics["selection_variance"])
    )
    spread.hist(variance, 40, weights=result.weights[kept], color=COLOURS[0], histtype="stepfilled")
    if np.isfinite(limit := result.certificate.max_variance):
        spread.axvline(limit, color=COLOURS[1])
        where = spread.get_xaxis_transform()
        spread.text(limit, 1.02, "limit", color=COLOURS[1], ha="center", transform=where)
    spread.set(xlabel="var(ln L)", ylabel="share of the posterior", xlim=(0, None))
    sizes = [
        result.weights[kept] @ selection,
        *worst["variance"],
        result.events["variance"].drop(worst.index).sum(),
    ]
    terms.barh(range(len(sizes)), sizes, color=[COLOURS[1], *[COLOURS[0]] * len(worst), GREY])
    terms.set_yticks(range(len(sizes)), labels, fontsize=8)
    terms.set(xlabel="mean contribution to var(ln L)", ylim=(len(sizes) - 0.5, -0.5))
    return figure
