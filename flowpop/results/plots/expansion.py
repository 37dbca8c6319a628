"""The figure of the cosmology that a run inferred from the mass spectrum."""

from collections.abc import Mapping

import numpy as np
import torch
from matplotlib.figure import Figure

from flowpop.cosmology import Array, Cosmology
from flowpop.errors import InputError
from flowpop.population.expansion.frame import LIMITS, expansion, values_of
from flowpop.population.priors import as_hyper
from flowpop.results.contents import ResultContents
from flowpop.results.plots.style import COLOURS, GREY, band, legend_above, panels, prior_band
from flowpop.results.prior_bands import HUBBLE_POSITIONS
from flowpop.results.statistics import LEVELS, equally_weighted
from flowpop.results.symbols import HUBBLE_UNIT, interval, notation
from flowpop.results.typesetting import axis_label

# How many parameters are plotted against H0, and the bins of its histogram.
_PARTNERS, _BINS = 3, 30


def inferred_cosmology(result: ResultContents) -> list[str]:
    """The names among H0, Om0 and w0 that were sampled for `result`."""
    names = result.provenance["model"].get("free_cosmology", {}).get("parameters", ())
    return [name for name in names if name in result.draws]


def hubble_parameter(result: ResultContents, redshifts: Array) -> Array:
    """The expansion rate H(z), in km/s/Mpc.

    Args:
        result: The result of a run with a free cosmology.
        redshifts: Where to evaluate it, (redshifts,).

    Returns:
        H(z) at equally weighted posterior draws, (draws, redshifts).
    """
    model, rows = result.provenance["model"], equally_weighted(result.weights)
    values: dict[str, float | Array] = dict(values_of(_files_cosmology(model)))
    for name in model.get("free_cosmology", {}).get("parameters", ()):
        is_fixed = name not in result.draws
        values[name] = result.provenance["priors"][name] if is_fixed else result.draws[name][rows]
    cosmology = as_hyper(values)
    log_stretch = torch.tensor(np.log1p(redshifts))[:, None]
    return (cosmology["H0"] * expansion(log_stretch, cosmology)).T.numpy()


def _files_cosmology(model: Mapping[str, float]) -> Cosmology:
    return Cosmology(model["hubble_constant"], model["matter_density"])


def cosmology(result: ResultContents) -> Figure:
    """Plot the inferred cosmology.

    The top row shows the posterior of H0, and the median and 90% band of H(z) and of H(z)/(1 + z).
    Dashed lines mark the cosmology in which the files are written. The bottom row shows H0 against
    the three parameters that are most correlated with it, which are usually features of the mass
    spectrum. If H0 is fixed, Om0 or w0 takes its place.

    Args:
        result: The result of a run in which H0, Om0 or w0 has a prior.

    Raises:
        InputError: The cosmology was fixed.
    """
    if not (names := inferred_cosmology(result)):
        raise InputError("This result has no cosmology to show: give H0, Om0 or w0 a prior.")
    name, model, weights = names[0], result.provenance["model"], result.weights
    draws, files = result.draws[name], _files_cosmology(model)
    correlations = {
        other: _correlation(draws, result.draws[other], weights)
        for other in result.sampled
        if other not in LIMITS and other != "rate"
    }
    partners = sorted(correlations, key=lambda other: -abs(correlations[other]))[:_PARTNERS]
    figure, axes = panels(2 if partners else 1, _PARTNERS, above=0.35)
    label = axis_label(notation(name))

    axes[0].hist(draws, _BINS, weights=weights, density=True, color=COLOURS[0], alpha=0.5)
    axes[0].axvline(values_of(files)[name], color=GREY, linestyle="--")
    title = interval(*result.quantiles[name])
    axes[0].set(xlabel=label, ylabel="posterior density", yticks=[], title=title)

    redshifts = np.linspace(0, model["free_cosmology"]["covered"]["redshift_max"], HUBBLE_POSITIONS)
    levels = np.quantile(hubble_parameter(result, redshifts), LEVELS, axis=0)
    own = expansion(torch.tensor(np.log1p(redshifts)), as_hyper(values_of(files))).numpy()
    # H(z)/(1 + z) is da/dt, for the scale factor a. It falls with z where the expansion speeds up.
    for panel, scale, up in ((axes[1], 1, "H(z)"), (axes[2], 1 + redshifts, "H(z)/(1 + z)")):
        band(panel, redshifts, levels / scale, COLOURS[0])
        panel.plot(redshifts, files.hubble_constant * own / scale, color=GREY, linestyle="--")
        panel.set(xlabel="z", ylabel=f"{up} [{HUBBLE_UNIT}]", xmargin=0)
        if "H(z)" in result.prior_bands:
            prior_band(panel, redshifts, result.prior_bands["H(z)"] / scale)

    rows = equally_weighted(weights)
    for panel, other in zip(axes[_PARTNERS:], partners, strict=False):
        panel.scatter(draws[rows], result.draws[other][rows], 4, COLOURS[0], alpha=0.3, lw=0)
        title = f"correlation {correlations[other]:+.2f}"
        panel.set(xlabel=label, ylabel=axis_label(notation(other, model)), title=title)
    for panel in axes[_PARTNERS + len(partners) :]:
        panel.remove()
    legend_above(figure, axes[: _PARTNERS + len(partners)])
    return figure


def _correlation(first: Array, second: Array, weights: Array) -> float:
    covariance = np.cov(first, second, aweights=weights)
    return float(covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1] + 1e-300))
