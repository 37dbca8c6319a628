"""The report of one run."""

import json

from flowpop.results import plots, tables
from flowpop.results.contents import ResultContents
from flowpop.results.page import Part, render_page


def render_report(result: ResultContents) -> str:
    """The text of `report.html`: the verdict, the parameters and every plot."""
    provenance = dict(result.provenance)
    model, configuration = provenance["model"], provenance.pop("configuration", "")
    parts = [
        Part(
            "Parameters",
            f"Masses: {model['mass']}. Spins: {model['spin']}. Redshift: {model['redshift']}.",
            table=tables.parameter_table(result),
        ),
        Part(
            "Merger rate",
            "Medians and 90% bands. The rates in mass and mass ratio are at z = 0.2.",
            plots.rates(result),
        ),
        Part(
            "Posterior",
            "The contours hold 50% and 90%.",
            plots.corner(result, truth=provenance.get("truth")),
        ),
        Part(
            "Events under the inferred population",
            "Each line takes an event's median from its own prior to the population.",
            plots.reweighted_events(result),
        ),
    ]
    if result.events[["p_astro_reference", "p_astro_pipeline"]].notna().any(axis=None):
        text = "The least certain events, in order of time. The pipeline's values are not used."
        parts.append(Part("Probability of being a signal", text, plots.p_astro(result)))
    if result.trigger_densities:
        text = "Summed over templates. The reference p_astro uses each candidate's own template."
        parts.append(Part("Foreground and background", text, plots.statistic_densities(result)))
    parts += [
        Part(
            "Observed against predicted",
            "Where the 90% bands part, the model does not describe the events.",
            plots.observed_and_predicted(result),
        ),
        Part(
            "Fast against exact",
            "The results above are reweighted to remove these errors.",
            plots.emulator_accuracy(result),
        ),
        Part(
            "Monte Carlo noise",
            "Even the exact likelihood is a sum over finitely many samples and injections.",
            plots.variance_budget(result),
        ),
        Part(
            "All events",
            "Masses and redshifts are reweighted medians.",
            table=tables.event_table(result),
            folded=True,
        ),
        Part(
            "Inputs and settings",
            verbatim=f"{configuration}\n{json.dumps(provenance, indent=2)}".strip(),
            folded=True,
        ),
    ]
    return render_page("Population of merging black holes", [tables.verdict(result)], parts)
