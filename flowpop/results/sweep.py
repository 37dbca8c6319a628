"""A sweep over the IFAR threshold: what the marginal events add."""

from collections.abc import Sequence

import pandas as pd

from flowpop.results import plots
from flowpop.results.comparison import render_overlay
from flowpop.results.page import Part
from flowpop.results.result import Result
from flowpop.results.tables import sweep_table


def by_threshold(results: Sequence[Result]) -> dict[str, Result]:
    """The results of a sweep, each under a label that gives its IFAR threshold."""
    return {f"IFAR > {result.provenance['ifar_threshold_yr']:g} yr": result for result in results}


def gain_table(results: Sequence[Result]) -> pd.DataFrame:
    """A row of text for each threshold: its events, signals, typical interval and verdict."""
    rows = []
    for cut, own in sweep_table(results).groupby("ifar_threshold_yr"):
        first, known = own.iloc[0], own.dropna(subset="truth")
        row = {
            "IFAR [yr]": f"{cut:g}",
            "Events": first["events"],
            "Σ p_astro": f"{first['p_astro_sum']:.1f}",
            "Median width": f"{own['width_ratio'].median():.2f}",
        }
        if len(known):
            inside = known["truth"].between(known["q05"], known["q95"])
            row["Truth in 90%"] = f"{inside.sum()} of {len(known)}"
        rows.append(row | {"Status": first["status"]})
    return pd.DataFrame(rows)


def width_table(results: Sequence[Result]) -> pd.DataFrame:
    """A row of text for each parameter: its 90% widths over the strictest threshold's.

    A star marks the thresholds that are not certified.
    """
    table = sweep_table(results)
    columns = {"Parameter": list(dict.fromkeys(table["parameter"]))}
    for cut, own in table.groupby("ifar_threshold_yr"):
        star = "*" * (own["status"].iloc[0] != "certified")
        columns[f"{cut:g} yr{star}"] = [f"{ratio:.2f}" for ratio in own["width_ratio"]]
    if own["truth"].notna().any():
        columns["True value"] = list(own["truth"].map("{:.4g}".format, "ignore").fillna(""))
    return pd.DataFrame(columns)


def conclusion(results: Sequence[Result]) -> str:
    """In a sentence, what the loosest certified threshold adds to the strictest certified one."""
    certified = [result for result in results if result.certificate.passed]
    if len(certified) < 2:
        return "Fewer than two thresholds are certified, so the sweep shows no reliable gain."
    table = sweep_table(certified)
    loose, strict = table.iloc[0], table.iloc[-1]
    ratios = table.loc[table["ifar_threshold_yr"] == loose["ifar_threshold_yr"], "width_ratio"]
    return (
        f"From IFAR > {strict['ifar_threshold_yr']:g} yr to {loose['ifar_threshold_yr']:g} yr, "
        f"{loose['events'] - strict['events']} more candidates raise the sum of p_astro by "
        f"{loose['p_astro_sum'] - strict['p_astro_sum']:.1f}. The 90% intervals become "
        f"{ratios.min():.2f} to {ratios.max():.2f} times as wide, with a median of "
        f"{ratios.median():.2f}."
    )


def render_sweep(results: Sequence[Result]) -> str:
    """An HTML page that shows how a sweep's results change with the threshold."""
    # For normal draws, a 90% interval's width has a relative error of 0.87/√n. A ratio has two.
    noise = 0.87 * (2 / max(min(result.effective_size for result in results), 1)) ** 0.5
    parts = [
        Part(
            "What the marginal events add",
            conclusion(results),
            plots.threshold_gains(results),
            gain_table(results),
        ),
        Part(
            "Widths of the 90% intervals",
            f"Each is over the strictest threshold's. Sampling alone moves them by about "
            f"{noise:.2f}. A star marks a threshold that is not certified.",
            table=width_table(results),
        ),
        Part(
            "Parameters against the threshold",
            "Medians and 90% intervals. Open red points are not certified, and a dashed line is a "
            "simulation's true value.",
            plots.threshold_trends(results),
        ),
    ]
    truth = results[0].provenance.get("truth")
    return render_overlay("Threshold sweep", by_threshold(results), parts, truth)
