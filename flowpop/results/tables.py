"""Results as tables and sentences, for the terminal and for pages alike."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from flowpop.results.classes import CLASSES
from flowpop.results.contents import ResultContents
from flowpop.results.posterior import Posterior
from flowpop.results.questions import ModelPosterior
from flowpop.results.symbols import COORDINATES, RATE_UNIT, interval, notation, rounded
from flowpop.results.uncertainty import error_cells, error_line, lvk_cells, simulation_error
from flowpop.validation.cut_priors import cut_parameters

_HEADLINES = {
    "certified": "Certified.",
    "unreliable": "Not certified: the inputs or the prior make it unreliable.",
    "noise_limited": "Not certified: limited by Monte Carlo noise.",
    "selection_unchecked": "Not certified: the selection is unchecked.",
    "failed": "Not certified: failed.",
}
_FINDINGS = {
    "piled_prior": "piles against its prior's edge at {:g}",
    "cut_prior": "the model's constraints remove {:.1%} of its prior",
    "outside_support": "{:.0%} outside the population's support",
    "few_samples": "{:.1f} effective samples",
    "unexplained": "{:.0%} of its weight lies where the tables have next to no rows",
    "coarse_grid": "a value left out is fitted {:.2f} nat worse",
    "blur": "half the blur moves it by {:+.2f} standard deviations",
    "rough_channel": "its simulation error is {:.1f} standard deviations",
    "rough_filling": "the filled posteriors' errors move it by {:.1f} standard deviations",
    "misfit_filling": "on unseen injections, a quantile is off by over {:.2f}",
    "uncovered_population": "{:.3%} outside the region that the injections cover",
}
# A table of events has at most this many rows.
_MOST_EVENTS = 1000


class Verdict(NamedTuple):
    """A certificate in words.

    Attributes:
        status: The certificate's status.
        headline: A few words for that status.
        text: The reason for it.
        lines: Supporting facts, a sentence or two each.
    """

    status: str
    headline: str
    text: str
    lines: list[str]


def verdict(result: ResultContents, label: str = "") -> Verdict:
    """The result's certificate in words. A `label` goes before the headline."""
    certificate, provenance = result.certificate, result.provenance
    emulator = f" ({provenance['emulator']})" if provenance["emulator"] else ""
    lines = [
        f"{len(result.events):,} events at IFAR > {provenance['ifar_threshold_yr']:g} yr. "
        f"{_kinds_of_event(result)}{result.effective_size:,.0f} effective samples.",
        error_line(result),
        f"Fast path: {provenance['selection']}{emulator}. Before reweighting it is "
        f"{certificate.error_nats:.3f} nat rms from the exact one; "
        f"ESS fraction {certificate.ess_fraction:.3f}.",
        *(note for note in certificate.notes if note not in certificate.verdict),
    ]
    headline = f"{label}: " * bool(label) + _HEADLINES[certificate.status]
    return Verdict(certificate.status, headline, certificate.verdict, lines)


def _kinds_of_event(result: ResultContents) -> str:
    """Sentences on the candidates that were filled or pooled, if any were."""
    events, text = result.events, ""
    if "filled" in events:
        text += (
            f"{events['filled'].sum():,} have samples from their triggers, and the MC error "
            "includes that of their flow. "
        )
    if "pooled" in events:
        faint = events["p_astro"][events["pooled"]]
        text += f"{len(faint):,} faint ones, with {faint.sum():.1f} signals expected, were pooled. "
    if len(events) > _MOST_EVENTS:
        text += f"The report lists the {_MOST_EVENTS:,} likeliest. "
    return text


def _is_cut(posterior: Posterior, name: str) -> bool:
    return isinstance(posterior, ModelPosterior) and name in cut_parameters(posterior.certificate)


def _interval(posterior: Posterior, name: str, levels: Sequence[float]) -> str:
    """The median and the interval `levels`, with a remark if the prior of `name` is cut."""
    return interval(*levels) + " (prior cut)" * _is_cut(posterior, name)


def parameter_table(result: ResultContents) -> pd.DataFrame:
    """A row of text for each parameter: its median, 90% interval, unit and any true value."""
    rows, truth = [], result.provenance.get("truth", {})
    for name, (low, median, high) in result.quantiles.items():
        cells = rounded([median, low, high, truth.get(name, median)], high - low)
        shown = notation(name, result.model_description)
        row = {
            "Parameter": name,
            "Symbol": shown.text,
            "Median": cells[0],
            **lvk_cells(result, name, high - low),
            "5%": cells[1],
            "95%": cells[2],
        }
        row |= error_cells(result, name)
        row |= ({"True": cells[3]} if name in truth else {}) | {"Unit": shown.unit}
        rows.append(row | ({"Prior": "cut"} if _is_cut(result, name) else {}))
    return pd.DataFrame(rows).fillna("")


def interval_table(posteriors: Mapping[str, Posterior]) -> pd.DataFrame:
    """Medians and 90% intervals, a column for each posterior."""
    columns = {
        label: {name: _interval(one, name, q) for name, q in one.quantiles.items()}
        for label, one in posteriors.items()
    }
    names = list(dict.fromkeys(name for column in columns.values() for name in column))
    return pd.DataFrame(columns, index=names).fillna("").rename_axis("Parameter").reset_index()


def event_table(result: ResultContents) -> pd.DataFrame:
    """A row of text for each event, or the 1,000 likeliest. Empty columns are left out."""
    formats = {
        "name": ("Event", "{}"),
        "ifar_yr": ("IFAR [yr]", "{:.3g}"),
        "p_astro_pipeline": ("Pipeline p_astro", "{:.3f}"),
        "p_astro_reference": ("Reference p_astro", "{:.3f}"),
        "past_background": ("Past the background", "{}"),
        "filled": ("Filled", "{}"),
        "p_astro": ("Inferred p_astro", "{:.3f}"),
        **{f"{name}_probability": (f"P({name})", "{:.3f}") for name in result.subpopulations},
        **{f"p_{name}": (f"P({name.upper()})", "{:.3f}") for name in CLASSES},
        "effective_samples": ("Effective samples", "{:.0f}"),
    }
    events = result.events.nlargest(_MOST_EVENTS, "p_astro").sort_index().dropna(axis=1, how="all")
    columns = {
        heading: events[name].map(pattern.format, na_action="ignore")
        for name, (heading, pattern) in formats.items()
        if name in events
    }
    for axis, shown in COORDINATES.items():
        if (name := f"{axis}_reweighted") in events:
            digits = "{:.1f}" if shown.unit else "{:.2f}"
            ends = [f"{name}_q05", f"{name}_q95"] if f"{name}_q05" in events else []
            pattern = digits + f" [{digits}, {digits}]" * bool(ends)
            levels = events[[name, *ends]].dropna()
            cells = [pattern.format(*row) for row in levels.to_numpy()]
            columns[shown.label] = pd.Series(cells, levels.index)
    return pd.DataFrame(columns).fillna("")


def subpopulation_table(result: ResultContents) -> pd.DataFrame:
    """A row of text for each sub-population: its rates, and its expected number of events."""
    levels = result.quantiles
    rows = [
        {
            "Sub-population": name,
            f"R₀ [{RATE_UNIT}]": _interval(result, f"{name}_fraction", levels[f"{name}_rate"]),
            "R(z = 0.2)": interval(*levels[f"{name}_rate_z0p2"]),
            "Expected members": f"{result.events[f'{name}_probability'].sum():.1f}",
        }
        for name in result.subpopulations
    ]
    return pd.DataFrame(rows)


def predicted_rate_table(result: ResultContents) -> pd.DataFrame:
    """A row of text for each channel with absolute yields: its predicted and its inferred R(0)."""
    rows = [
        {
            "Channel": name,
            f"Predicted R₀ [{RATE_UNIT}]": interval(*levels)
            if levels[2] > levels[0]
            else f"{levels[1]:.3g}",
            "Its simulation error": f"{simulation_error(result, f'{name}_predicted_rate'):.2g}",
            "Inferred R₀": interval(*result.quantiles[inferred])
            if inferred in result.draws
            else "fixed",
        }
        for name, levels in result.predicted_rates.items()
        for inferred in [f"{name}_rate" if result.subpopulations else "rate"]
    ]
    return pd.DataFrame(rows)


def finding_table(result: ResultContents) -> pd.DataFrame:
    """A row of text for each parameter or event that a finding of the certificate names."""
    rows = [
        {
            "Name": name,
            "Finding": _FINDINGS.get(finding.kind, finding.kind + ": {:.3g}").format(value),
            "Makes the result unreliable": "yes" if finding.denies else "no",
        }
        for finding in result.certificate.findings
        for name, value in finding.values.items()
    ]
    return pd.DataFrame(rows)


def sweep_table(results: Sequence[ResultContents]) -> pd.DataFrame:
    """What `sweep.csv` holds: a row of numbers for each threshold and parameter, loosest first.

    `width_ratio` is the 90% interval's width over that at the strictest threshold, and
    `p_astro_sum` the number of signals expected among the events.
    """
    ordered = sorted(results, key=lambda result: result.provenance["ifar_threshold_yr"])
    widths = {name: high - low for name, (low, _, high) in ordered[-1].quantiles.items()}
    rows = [
        {
            "ifar_threshold_yr": result.provenance["ifar_threshold_yr"],
            "events": len(result.events),
            "status": result.certificate.status,
            "parameter": name,
            **{"q05": low, "median": median, "q95": high},
            "width_ratio": (high - low) / (widths[name] or float("nan")),
            "p_astro_sum": result.events["p_astro"].sum(),
            "truth": result.provenance.get("truth", {}).get(name, float("nan")),
            "prior_cut": _is_cut(result, name),
        }
        for result in ordered
        for name, (low, median, high) in result.quantiles.items()
    ]
    return pd.DataFrame(rows)
