"""Whether the model fits, and whether the arithmetic can be trusted."""

import numpy as np
from matplotlib.figure import Figure

from flowpop.results.contents import ResultContents
from flowpop.results.plots.style import COLOURS, GREY, LABELS, band, panels, plain, text_length

_MOST_NAMED = 10


def observed_and_predicted(result: ResultContents) -> Figure:
    """Cumulative counts of the reweighted events, and of as many found sources of the model."""
    figure, axes = panels(1, 3, between=0.5)
    for panel, (name, label) in zip(axes, LABELS.items(), strict=True):
        for kind, colour in (("predicted", GREY), ("observed", COLOURS[0])):
            band(panel, result.predictive[name], result.predictive[f"{name}_{kind}"], colour, kind)
        panel.set(xlabel=label, xmargin=0)
    axes[0].set_ylabel("signals below")
    axes[0].legend(frameon=False, loc="lower right")
    return figure


def emulator_accuracy(result: ResultContents) -> Figure:
    """The fast path's error in ln L and in ln VT, at each posterior draw."""
    figure, axes = panels(1, 2, above=0.25, between=1.1)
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
    """The Monte Carlo variance of ln L over the posterior, and the terms that make it up."""
    worst = result.events.nlargest(_MOST_NAMED, "variance")
    labels = ["selection", *(plain(name[:30]) for name in worst["name"]), "all other events"]
    figure, (spread, terms) = panels(1, 2, height=3.6, between=0.4 + text_length(labels, 8))
    kept = result.weights > 0
    variance, selection = (
        np.minimum(result.diagnostics[name][kept], 1e6)
        for name in ("variance", "selection_variance")
    )
    spread.hist(variance, 40, weights=result.weights[kept], color=COLOURS[0], histtype="stepfilled")
    if np.isfinite(limit := result.provenance["inference"]["max_variance"]):
        spread.axvline(limit, color=COLOURS[1], label="limit")
        spread.legend(frameon=False)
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
