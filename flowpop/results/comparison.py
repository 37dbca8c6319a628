"""Several posteriors side by side, with Bayes factors where their evidences can be compared."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from flowpop.data.hyperposteriors import read_hyperposterior
from flowpop.errors import InputError
from flowpop.population.model import PopulationModel
from flowpop.results import plots, tables
from flowpop.results.curves import REFERENCE_REDSHIFT, rate_curves
from flowpop.results.page import Part, render_page
from flowpop.results.result import Posterior, Result
from flowpop.results.statistics import equally_weighted


def load_posterior(path: str | Path) -> Posterior:
    """A flowpop result, or a Power Law + Peak hyper-posterior as LVK releases them."""
    path = Path(path)
    if path.is_dir() or not path.exists():
        return Result.load(path)
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            if "format_version" in file.attrs:
                return Result.load(path)
    draws, model = read_hyperposterior(path), PopulationModel()
    if missing := [name for name in model.default_priors if name not in draws]:
        raise InputError(
            f"{path} is not a Power Law + Peak posterior: it has no {', '.join(missing)}."
        )
    spins = PopulationModel(spin="gwtc3_default").default_priors
    draws = {name: draws[name] for name in spins if name in draws}
    draws["rate_z0p2"] = (
        draws["rate"] * model.evolution(np.array([REFERENCE_REDSHIFT]), draws)[0].numpy()
    )
    weights = np.ones(len(draws["rate"]))
    shown = equally_weighted(weights, 300)
    return Posterior(
        draws, weights, rate_curves(model, {name: v[shown] for name, v in draws.items()})
    )


def log_bayes_factor(first: Posterior, second: Posterior) -> tuple[float, float]:
    """ln(Z₁/Z₂) and its error. An `InputError` says why two evidences cannot be compared."""
    if not (isinstance(first, Result) and isinstance(second, Result)):
        raise InputError("an outside posterior has no comparable evidence")
    if first.provenance["data_key"] != second.provenance["data_key"]:
        raise InputError("the events, their p_astro or the injections differ")
    if not (first.certificate.passed and second.certificate.passed):
        raise InputError("a result is not certified")
    return first.log_evidence - second.log_evidence, math.hypot(
        first.log_evidence_error, second.log_evidence_error
    )


def evidence_table(posteriors: Mapping[str, Posterior]) -> pd.DataFrame:
    """Each posterior's ln Bayes factor over the first."""
    (base, first), *others = posteriors.items()
    cells = []
    for _, other in others:
        try:
            cells.append("{:+.2f} ± {:.2f}".format(*log_bayes_factor(other, first)))
        except InputError as reason:
            cells.append(f"none: {reason}")
    return pd.DataFrame(
        {"Posterior": [label for label, _ in others], f"ln Bayes factor over {base}": cells}
    )


def render_comparison(posteriors: Mapping[str, Posterior]) -> str:
    return _render("Comparison", posteriors, Part("Evidence", table=evidence_table(posteriors)))


def by_threshold(results: Sequence[Result]) -> dict[str, Posterior]:
    return {f"IFAR > {result.provenance['ifar_threshold_yr']:g} yr": result for result in results}


def render_sweep(results: Sequence[Result]) -> str:
    trends = Part(
        "Parameters against the threshold",
        "Medians and 90% intervals.",
        plots.threshold_trends(results),
    )
    return _render("Threshold sweep", by_threshold(results), trends)


def _render(title: str, posteriors: Mapping[str, Posterior], lead: Part) -> str:
    verdicts = [
        tables.verdict(one, label) for label, one in posteriors.items() if isinstance(one, Result)
    ]
    parts = [
        lead,
        Part("Parameters", "Medians and 90% intervals.", table=tables.side_by_side(posteriors)),
        Part(
            "Merger rate",
            "The rates in mass and mass ratio are at z = 0.2.",
            plots.rates(posteriors),
        ),
        Part("Posteriors", "The contours hold 50% and 90%.", plots.corner(posteriors)),
    ]
    return render_page(title, verdicts, parts)
