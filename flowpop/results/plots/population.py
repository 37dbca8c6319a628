"""The inferred population against one coordinate, from one result or several."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowpop.cosmology import Array
from flowpop.population.coordinates import MASSES, Support, coordinate
from flowpop.results.contents import ResultContents
from flowpop.results.marginals import SPIN_AXES
from flowpop.results.plots.style import (
    COLOURS,
    Posteriors,
    band,
    labelled,
    lacking,
    legend_above,
    mass_ticks,
    panels,
    plain_log_ticks,
    prior_band,
)
from flowpop.results.regions import coordinate_named
from flowpop.results.statistics import LEVELS, quantiles
from flowpop.results.symbols import COORDINATES, notation
from flowpop.results.typesetting import axis_label, in_figure

_RATE_LABELS = {
    "mass_1": ("m₁ [M☉]", "dR/dm₁ [Gpc⁻³ yr⁻¹ M☉⁻¹]"),
    "mass_2": ("m₂ [M☉]", "dR/dm₂ [Gpc⁻³ yr⁻¹ M☉⁻¹]"),
    "mass_ratio": ("q", "dR/dq [Gpc⁻³ yr⁻¹]"),
    "redshift": ("z", "R(z) [Gpc⁻³ yr⁻¹]"),
}
_MEASURED = (*MASSES, "redshift", "chi_eff")


def _curves(posteriors: Posteriors, axis: str) -> Iterator[tuple[str, str, Array, Array]]:
    """A label, a colour, positions and rates: of each posterior, or of one and its parts."""
    shown, key = labelled(posteriors), f"{axis}_rate"
    for (label, one), colour in zip(shown.items(), cycle(COLOURS)):
        parts = [name for name in one.curves if name.startswith(f"{key}_")] * (len(shown) == 1)
        for name, own in zip(parts, cycle(COLOURS)):
            yield name.removeprefix(f"{key}_"), own, one.curves[axis], one.curves[name]
        if key in one.curves:
            name, own = ("total", "black") if parts else (label, colour)
            yield label or name, own, one.curves[axis], one.curves[key]


def _backdrop(panel: Axes, posteriors: Posteriors, name: str, positions: Array) -> None:
    """For a single result, the prior's band of the curve `name`, and lines where its events end."""
    one, *others = labelled(posteriors).values()
    if others or not isinstance(one, ResultContents):
        return
    if name in one.prior_bands:
        prior_band(panel, positions, one.prior_bands[name])
    for end in _ends_of_events(one, coordinate_named(name.split(",")[0])):
        if positions[0] < end < positions[-1]:
            panel.axvline(end, color="black", linestyle=":", linewidth=1, label="end of the events")


def _ends_of_events(result: ResultContents, axis: str) -> Array:
    """The two values of a coordinate beyond each of which half a signal of the catalogue lies."""
    samples = result.reweighted_samples
    # One event says so little of a single spin that its samples only show the model.
    known = {*samples, "mass_2_source", *(["chi_eff"] if "a_1" in samples else [])}
    if not samples or axis not in known.intersection(_MEASURED):
        return np.empty(0)
    values, p_astro = coordinate(samples, axis), result.single_events["p_astro"].to_numpy()
    weights = p_astro[:, None] * np.isfinite(values) / values.shape[1]
    if (signals := weights.sum()) <= 1:
        return np.empty(0)
    kept = weights > 0
    return quantiles(values[kept], weights[kept], [0.5 / signals, 1 - 0.5 / signals])


def rates(posteriors: Posteriors) -> Figure:
    """Median and 90% band of the merger rate against m1, m2 and q (at z = 0.2), and against z.

    One result is shown with each of its sub-populations, over the prior's band. Dotted lines mark
    where its events end.

    Args:
        posteriors: A result, or several under their labels.
    """
    if not any(one.curves for one in labelled(posteriors).values()):
        raise lacking("rate curves")
    figure, axes = panels(2, 2)
    for panel, (axis, (across, up)) in zip(axes, _RATE_LABELS.items(), strict=True):
        top = 0.0
        for label, colour, positions, own in _curves(posteriors, axis):
            levels = np.quantile(own, LEVELS, axis=0)
            band(panel, positions, levels, colour, label or None)
            top = max(top, levels[2].max())
        panel.set(xlabel=across, ylabel=up, yscale="log", xmargin=0)
        if axis == "mass_ratio":
            panel.set_xlim(0, 1)
        if axis != "redshift":
            panel.set_ylim(top * (1e-3 if axis == "mass_ratio" else 1e-5), 1.5 * top)
        _backdrop(panel, posteriors, axis, positions)
        plain_log_ticks(panel.yaxis)
    legend_above(figure, axes)
    return figure


def spins(posteriors: Posteriors) -> Figure:
    """Median and 90% band of the density of each spin coordinate of the model, at z = 0.2.

    Every curve is normalised, so that a rare sub-population's can be seen.

    Args:
        posteriors: A result, or several under their labels.
    """
    names = [a for a in SPIN_AXES if any(a in one.curves for one in labelled(posteriors).values())]
    if not names:
        raise lacking("spin curves")
    columns = 3 if len(names) > 2 else 2
    figure, axes = panels(
        -(-len(names) // columns), columns, 2.7, between=0.85, label_gap=0.52, count=len(names)
    )
    for panel, axis in zip(axes, names, strict=True):
        for label, colour, positions, own in _curves(posteriors, axis):
            areas = own.sum(1, keepdims=True) * (positions[1] - positions[0])
            levels = np.quantile(own / (areas + 1e-300), LEVELS, axis=0)
            band(panel, positions, levels, colour, label or None)
        text = in_figure(COORDINATES[axis])
        ends = Support().ends(axis)
        panel.set(xlabel=text, ylabel=f"p({text})", xlim=ends, ylim=(0, None))
        _backdrop(panel, posteriors, axis, positions)
    legend_above(figure, axes)
    return figure


def trends(result: ResultContents) -> Figure:
    """Median and 90% band of each parameter that changes with a coordinate.

    Args:
        result: A result whose model has trends.
    """
    if not (count := len(result.trends)):
        raise lacking("trends")
    figure, axes = panels(-(-count // 2), 2, 2.9, count=count)
    for panel, (key, levels) in zip(axes, result.trends.items(), strict=True):
        axis, name = key.split(",", 1)
        band(panel, levels[0], levels[1:], COLOURS[0])
        label = axis_label(notation(name, result.model_description))
        panel.set(xlabel=axis_label(COORDINATES[axis]), ylabel=label, xmargin=0)
        if COORDINATES[axis].unit:
            panel.set_xscale("log")
            mass_ticks(panel.xaxis)
        _backdrop(panel, result, key, levels[0])
    legend_above(figure, axes)
    return figure
