"""Each channel's flow, drawn over the rows that it learnt from."""

from matplotlib.figure import Figure

from flowpop.population.assembly.shares import MAIN
from flowpop.population.synthesis.emulator import SHOWN_AXES, shown_edges
from flowpop.results.channels import channel_cards
from flowpop.results.plots.style import COLOURS, lacking, mass_ticks, panels, plain
from flowpop.results.questions import ModelPosterior
from flowpop.results.symbols import COORDINATES
from flowpop.results.typesetting import axis_label

# The masses are shown down to this share of the rows in a bin, since the tails are detected most.
_LEAST_SHARE = 1e-4


def channels(result: ModelPosterior) -> Figure:
    """The share of a table's rows in each bin, with no blur, and the flow's as a line.

    Each channel has a row of panels, and each range of its first setting has a colour.

    Args:
        result: A result whose model has a `synthesis`.
    """
    if not (cards := channel_cards(result)):
        raise lacking("population from simulations")
    figure, axes = panels(len(cards), len(SHOWN_AXES), 2.7, above=0.4, between=0.55)
    for index, (name, card) in enumerate(cards.items()):
        row = axes[index * len(SHOWN_AXES) :][: len(SHOWN_AXES)]
        shown = result.networks[f"{name}_" * (name != MAIN) + "mass.emulator.shown"]
        for (low, high), histograms, colour in zip(card.groups, shown, COLOURS, strict=False):
            values = f"{low:.3g}" + f" to {high:.3g}" * (high > low)
            label = plain(f"{card.settings[0].name} = {values}") if card.settings else None
            for panel, axis, (rows, flow) in zip(row, SHOWN_AXES, histograms, strict=False):
                edges = shown_edges(card.support, axis)
                panel.stairs(rows, edges, color=colour, fill=True, alpha=0.22)
                panel.plot((edges[1:] + edges[:-1]) / 2, flow, color=colour, label=label)
                panel.set(xlabel=axis_label(COORDINATES[axis]), xlim=edges[[0, -1]])
        row[0].set_ylabel(plain(name))
        row[1].set(xscale="log", yscale="log", ylim=(_LEAST_SHARE, 1))
        row[1].minorticks_off()
        mass_ticks(row[1].xaxis)
        row[-1].set_visible(card.has_spins)
        if card.settings:
            row[0].legend(
                fontsize="small",
                frameon=False,
                loc="lower left",
                bbox_to_anchor=(0, 1),
                ncols=len(COLOURS),
            )
    return figure
