"""Results as tables and sentences, for the terminal and for pages alike."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from flowpop.results.contents import Posterior, ResultContents
from flowpop.results.symbols import rounded, symbol, unit
from flowpop.results.uncertainty import error_cells, error_line

_HEADLINES = {
    "certified": "Certified.",
    "unreliable": "Not certified: the inputs or the prior make it unreliable.",
    "noise_limited": "Not certified: limited by Monte Carlo noise.",
    "selection_unchecked": "Not certified: the selection is unchecked.",
    "failed": "Not certified: failed.",
}


class Verdict(NamedTuple):
    """A certificate in words: its status, a headline, the reason, and lines of supporting facts."""

    status: str
    headline: str
    text: str
    lines: list[str]


def verdict(result: ResultContents, label: str = "") -> Verdict:
    """The result's certificate in words. A `label` goes before the headline."""
    certificate, provenance = result.certificate, result.provenance
    emulator = f" ({provenance['emulator']})" if provenance["emulator"] else ""
    lines = [
        f"{len(result.events)} events at IFAR > {provenance['ifar_threshold_yr']:g} yr. "
        f"{result.effective_size:,.0f} effective samples.",
        error_line(result),
        f"Fast path: {provenance['selection']}{emulator}. Before reweighting it is "
        f"{certificate.error_nats:.3f} nat rms from the exact one; "
        f"ESS fraction {certificate.ess_fraction:.3f}.",
        *(note for note in certificate.notes if note not in certificate.verdict),
    ]
    headline = f"{label}: " * bool(label) + _HEADLINES[certificate.status]
    return Verdict(certificate.status, headline, certificate.verdict, lines)


def parameter_table(result: ResultContents) -> pd.DataFrame:
    """A row of text for each parameter: its median, 90% interval, unit and any true value."""
    rows, truth = [], result.provenance.get("truth", {})
    for name, (low, median, high) in result.quantiles.items():
        cells = rounded([median, low, high, truth.get(name, median)], high - low)
        row = {
            "Parameter": name,
            "Symbol": symbol(name),
            "Median": cells[0],
            "5%": cells[1],
            "95%": cells[2],
        }
        row |= error_cells(result, name)
        rows.append(row | ({"True": cells[3]} if name in truth else {}) | {"Unit": unit(name)})
    return pd.DataFrame(rows).fillna("")


def interval_table(posteriors: Mapping[str, Posterior]) -> pd.DataFrame:
    """Medians and 90% intervals, a column for each posterior."""

    def cell(low: float, median: float, high: float) -> str:
        return "{} [{}, {}]".format(*rounded([median, low, high], high - low))

    columns = {
        label: {name: cell(*q) for name, q in one.quantiles.items()}
        for label, one in posteriors.items()
    }
    names = list(dict.fromkeys(name for column in columns.values() for name in column))
    return pd.DataFrame(columns, index=names).fillna("").rename_axis("Parameter").reset_index()


def event_table(result: ResultContents) -> pd.DataFrame:
    """A row of text for each event. Columns that no event has are left out."""
    formats = {
        "name": ("Event", "{}"),
        "ifar_yr": ("IFAR [yr]", "{:.3g}"),
        "p_astro_pipeline": ("Pipeline p_astro", "{:.3f}"),
        "p_astro_reference": ("Reference p_astro", "{:.3f}"),
        "p_astro": ("Inferred p_astro", "{:.3f}"),
        "mass_1_source_reweighted": ("m₁ [M☉]", "{:.1f}"),
        "mass_ratio_reweighted": ("q", "{:.2f}"),
        "redshift_reweighted": ("z", "{:.2f}"),
        "effective_samples": ("Effective samples", "{:.0f}"),
    }
    events = result.events.dropna(axis=1, how="all")
    columns = {
        heading: events[name].map(pattern.format, na_action="ignore")
        for name, (heading, pattern) in formats.items()
        if name in events
    }
    return pd.DataFrame(columns).fillna("")
