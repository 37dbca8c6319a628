"""The HTML report of one run.

Each section is a function that takes the result and yields the parts of the page that it has
something for. To add a figure, write such a function in its own file and list it in `SECTIONS`.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from flowpop.population.priors import is_number
from flowpop.results import plots, tables
from flowpop.results.channels import card_table, channel_cards
from flowpop.results.contents import ResultContents
from flowpop.results.marginals import SPIN_AXES
from flowpop.results.page import Part, render_page
from flowpop.results.plots.corner_plot import corner_groups
from flowpop.results.plots.expansion import inferred_cosmology
from flowpop.results.symbols import COORDINATES, notation
from flowpop.results.typesetting import in_html, prior_in_html

_MOST_CORNERS = 3
_MOST_UNFOLDED_ROWS = 12


def models_in_words(model: Mapping[str, Any]) -> str:
    """Sentences that name the models of a described population."""
    text = f"Masses: {model['mass']}. Spins: {model['spin']}. Redshift: {model['redshift']}."
    if "copula" in model:
        text += " A copula correlates {} and {}.".format(*model["copula"])
    for name, own in model.get("subpopulations", {}).items():
        text += f" The sub-population {name} has " + ", ".join(f"{k} {v}" for k, v in own.items())
        text += "."
    return text


def _with_symbols_and_priors(result: ResultContents) -> pd.DataFrame:
    table, model = tables.parameter_table(result), result.model_description
    priors, cuts = result.provenance["priors"], table.get("Prior", [""] * len(table))
    cells = [
        prior_in_html(priors[name], model) + f", {cut}" * bool(cut) if name in priors else "derived"
        for name, cut in zip(table["Parameter"], cuts, strict=True)
    ]
    # A column of pandas's own text would lose the marks that let these cells hold tags.
    table = table.drop(columns="Prior", errors="ignore")
    table["Symbol"] = pd.Series(
        [in_html(notation(n, model)) for n in table["Parameter"]], dtype=object
    )
    table.insert(2, "Prior", pd.Series(cells, dtype=object))
    return table


def parameters(result: ResultContents) -> Iterator[Part]:
    """The parameters with their priors, the certificate's findings and any sub-populations."""
    priors = result.provenance["priors"]
    notes = ["U(a, b) is uniform from a to b, log U is uniform in the logarithm, and N is normal."]
    if fixed := [f"{name} = {value:g}" for name, value in priors.items() if is_number(value)]:
        notes.append(f"Fixed: {', '.join(fixed)}.")
    text = models_in_words(result.model_description)
    yield Part("Parameters", text, table=_with_symbols_and_priors(result), notes=notes)
    if len(findings := tables.finding_table(result)):
        yield Part("Findings", table=findings, folded=len(findings) > _MOST_UNFOLDED_ROWS)
    if result.subpopulations:
        text = "Medians and 90% intervals. The members are the sum of the events' probabilities."
        yield Part("Sub-populations", text, table=tables.subpopulation_table(result))


def _channels(result: ResultContents) -> Iterator[Part]:
    if result.predicted_rates:
        text = "Medians and 90% intervals at z = 0, over the posterior of each channel's settings."
        yield Part("Predicted rates", text, table=tables.predicted_rate_table(result))
    if channel_cards(result):
        text = "Shades are the share of a table's rows in each bin, and lines are its flow's."
        yield Part("Channels", text, plots.channels(result), card_table(result))


def _cosmology(result: ResultContents) -> Iterator[Part]:
    if inferred_cosmology(result):
        text = (
            "Medians and 90% intervals. Dashed lines are the cosmology of the files. Events under "
            "their own priors, and the counts of observed against predicted, are shown in that one."
        )
        yield Part("Cosmology", text, plots.cosmology(result))


def rates(result: ResultContents) -> Iterator[Part]:
    """The merger rate against single coordinates."""
    text = "Medians and 90% bands. The rates in mass and mass ratio are at z = 0.2."
    if result.prior_bands:
        text += " Where a band is as wide as the prior's, nothing was measured."
    if result.reweighted_samples:
        text += (
            " Past each dotted line lies half an event, so there a curve follows from the model's "
            "form and from the lack of events."
        )
    yield Part("Merger rate", text, plots.rates(result))


def _population(result: ResultContents) -> Iterator[Part]:
    if result.curves.keys() & SPIN_AXES:
        text = "Medians and 90% bands, at z = 0.2 and over all masses. Each curve is normalised."
        if result.subpopulations:
            text += (
                " If a sub-population's model does not describe a coordinate, its curve there only "
                "shows the assumption that the spins are otherwise isotropic."
            )
        yield Part("Spins", text, plots.spins(result))
    if result.trends:
        text = "Medians and 90% bands. Where there are no events, the trend is an extrapolation."
        yield Part("Trends", text, plots.trends(result))
    if result.binned:
        text = (
            "Medians and 90% bands; rates are at z = 0.2 unless z is an axis. In hatched bins the "
            "data say nothing, and the prior fills in the rate from their neighbours."
        )
        yield Part("Binned rates", text, plots.binned_rates(result))
    elif result.maps:
        text = (
            "The posterior mean of the rate, per unit of each coordinate or of ln mass, at z = 0.2 "
            "unless z is shown. The lines are the median and the 90% range of the vertical "
            "coordinate: they are nearly level where the two are independent."
        )
        yield Part("Rate maps", text, plots.rate_maps(result))


def _posterior(result: ResultContents) -> Iterator[Part]:
    groups, truth = corner_groups(result)[:_MOST_CORNERS], result.provenance.get("truth")
    text = "The values are medians with 90% intervals. The contours hold 50% and 90%."
    text += " Black lines are the true values." * bool(truth)
    for number, names in enumerate(groups, start=1):
        heading = "Posterior" + f", {number} of {len(groups)}" * (len(groups) > 1)
        yield Part(heading, text, plots.corner(result, names, truth))


def _events(result: ResultContents) -> Iterator[Part]:
    text = (
        "Medians and 90% intervals, for each event taken as a signal. Of more than 100 events, "
        "those nearest to an end of a coordinate are shown; the table of all events has the rest."
    )
    yield Part("Events under the inferred population", text, plots.reweighted_events(result))
    if result.events[["p_astro_reference", "p_astro_pipeline"]].notna().any(axis=None):
        text = "The least certain events, in order of time. The pipeline's values are not used."
        yield Part("Probability of being a signal", text, plots.p_astro(result))
    if result.trigger_densities:
        text = "Summed over templates. The reference p_astro uses each candidate's own template."
        yield Part("Foreground and background", text, plots.statistic_densities(result))


def _checks(result: ResultContents) -> Iterator[Part]:
    text = "Where the 90% bands do not overlap, the model does not describe the events."
    if "coordinates" in result.predictive:
        text += (
            " p is the chance that a catalogue from the right model would fit as badly in any one "
            "of these coordinates. Below 0.05 it is a misfit. It allows for the events' errors and "
            "for the fit, so it can be small even where the bands overlap."
        )
    elif result.p_values:
        text += " These p-values are from an earlier release, whose check seldom fails."
    yield Part("Observed against predicted", text, plots.observed_and_predicted(result))
    text = "The results above are reweighted to remove these errors."
    yield Part("Fast against exact", text, plots.emulator_accuracy(result))
    text = "Even the exact likelihood is a sum over finitely many samples and injections."
    yield Part("Monte Carlo noise", text, plots.variance_budget(result))


def _appendices(result: ResultContents) -> Iterator[Part]:
    text = "Coordinates are medians under the inferred population, with any 90% intervals."
    table = tables.event_table(result)
    headings = {
        own.label: in_html(own) + own.label.removeprefix(own.text) for own in COORDINATES.values()
    }
    table.columns = pd.Index([headings.get(name, name) for name in table.columns], dtype=object)
    yield Part("All events", text, table=table, folded=True)
    provenance = dict(result.provenance)
    configuration = provenance.pop("configuration", "")
    settings = f"{configuration}\n{json.dumps(provenance, indent=2)}".strip()
    yield Part("Inputs and settings", verbatim=settings, folded=True)


SECTIONS: tuple[Callable[[ResultContents], Iterator[Part]], ...] = (
    parameters,
    _channels,
    _cosmology,
    rates,
    _population,
    _posterior,
    _events,
    _checks,
    _appendices,
)
"""The report's sections, in order."""


def render_report(result: ResultContents) -> str:
    """The text of `report.html`: the verdict, the parameters and every plot."""
    parts = [part for section in SECTIONS for part in section(result)]
    return render_page("Population of compact mergers", [tables.verdict(result)], parts)
