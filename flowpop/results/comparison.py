"""Several posteriors side by side, with Bayes factors where their evidences can be compared."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from flowpop.data.containers import open_file
from flowpop.data.hyperposteriors import read_hyperposterior
from flowpop.errors import InputError
from flowpop.population.model import PopulationModel
from flowpop.population.rates import reference_rates
from flowpop.results import plots, tables
from flowpop.results.contents import Posterior
from flowpop.results.curves import rate_curves
from flowpop.results.marginals import SPIN_AXES
from flowpop.results.page import Part, render_page
from flowpop.results.result import Result
from flowpop.results.statistics import equally_weighted
from flowpop.results.uncertainty import bayes_factor_error, remark_on_errors

logger = logging.getLogger(__name__)


def load_posterior(path: str | Path) -> Posterior:
    """Read a flowpop result, or somebody else's posterior to compare with.

    Args:
        path: A result's folder or file. Or else a Power Law + Peak hyper-posterior such as LVK's,
            as a bilby result, a popsummary file, flat HDF5 or a table.
    """
    path = Path(path)
    if path.is_dir() or not path.exists():
        return Result.load(path)
    with open_file(path) as file:
        is_result = "format_version" in file.attributes
    if is_result:
        return Result.load(path)
    (draws, weights), model = read_hyperposterior(path), PopulationModel()
    if missing := [name for name in model.default_priors if name not in draws]:
        raise InputError(
            f"{path} is not a Power Law + Peak posterior: it has no {', '.join(missing)}. Its "
            f"columns are: {', '.join(draws)}."
        )
    spins = PopulationModel(spin="gwtc3_default").default_priors
    draws = {name: draws[name] for name in spins if name in draws}
    draws |= reference_rates(model, draws)
    shown = equally_weighted(weights, 300)
    return Posterior(
        draws, weights, rate_curves(model, {name: v[shown] for name, v in draws.items()})
    )


def log_bayes_factor(first: Posterior, second: Posterior) -> tuple[float, float]:
    """The ln Bayes factor of one result over another, and its standard error.

    A Bayes factor compares priors as well as models. Where the two results give a shared parameter
    different priors, a warning in the log names them; `differing_priors` gives them as data.

    Args:
        first: The result with the evidence Z₁.
        second: The result with the evidence Z₂.

    Returns:
        ln(Z₁/Z₂), and an error that includes both the samplers' and the Monte Carlo error. If a
        result was saved without Monte Carlo errors, a warning in the log says so.

    Raises:
        InputError: If a result is not certified or has no evidence, or if their data differ.
    """
    factor = _log_bayes_factor(first, second)
    if remark := _remarks(first, second):
        logger.warning("%s", remark)
    return factor


def differing_priors(first: Posterior, second: Posterior) -> dict[str, tuple[Any, Any]]:
    """Each parameter that two results share under different priors, with both priors.

    Args:
        first: A result.
        second: Another result.

    Returns:
        For each such parameter, its prior in `first` and its prior in `second`. They are written as
        in a configuration, so a fixed parameter's prior is its value.
    """
    if not (isinstance(first, Result) and isinstance(second, Result)):
        return {}
    ours, theirs = first.provenance["priors"], second.provenance["priors"]
    return {
        name: (prior, theirs[name])
        for name, prior in ours.items()
        if name in theirs and _in_words(prior) != _in_words(theirs[name])
    }


def _remarks(first: Posterior, second: Posterior) -> str:
    return f"{_remark_on_priors(first, second)} {remark_on_errors(first, second)}".strip()


def _remark_on_priors(first: Posterior, second: Posterior) -> str:
    changes = [
        f"{name}, {_in_words(ours)} against {_in_words(theirs)}"
        for name, (ours, theirs) in differing_priors(first, second).items()
    ]
    if not changes:
        return ""
    return f"The Bayes factor also compares priors, as these differ: {'; '.join(changes)}."


def _in_words(prior: Any) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(shown, value))}]"
        if isinstance(value, Mapping):
            return " ".join(f"{kind} {shown(values)}" for kind, values in value.items())
        return f"{value:.12g}" if isinstance(value, float) else str(value)

    return shown(prior) if isinstance(prior, Mapping) else f"fixed at {shown(prior)}"


def _log_bayes_factor(first: Posterior, second: Posterior) -> tuple[float, float]:
    if not (isinstance(first, Result) and isinstance(second, Result)):
        raise InputError("an outside posterior has no comparable evidence")
    if first.provenance["data_key"] != second.provenance["data_key"]:
        raise InputError("the events, their p_astro or the injections differ")
    if not (first.certificate.passed and second.certificate.passed):
        raise InputError("a result is not certified")
    if math.isnan(first.log_evidence - second.log_evidence):
        raise InputError("a result's sampler gave no evidence")
    return first.log_evidence - second.log_evidence, bayes_factor_error(first, second)


def evidence_table(posteriors: Mapping[str, Posterior]) -> pd.DataFrame:
    """A row of text for each posterior's ln Bayes factor over the first, or why it has none."""
    (base, first), *others = posteriors.items()
    cells = []
    for _, other in others:
        try:
            cells.append("{:+.2f} ± {:.2f}".format(*_log_bayes_factor(other, first)))
        except InputError as reason:
            cells.append(f"none: {reason}")
    return pd.DataFrame(
        {"Posterior": [label for label, _ in others], f"ln Bayes factor over {base}": cells}
    )


def evidence_remarks(posteriors: Mapping[str, Posterior]) -> list[str]:
    """A sentence for each Bayes factor of `evidence_table` that needs a caution."""
    (base, first), *others = posteriors.items()
    remarks = []
    for label, other in others:
        with suppress(InputError):
            _log_bayes_factor(other, first)
            if remark := _remarks(other, first):
                remarks.append(f"{label} over {base}: {remark}")
    return remarks


def render_comparison(posteriors: Mapping[str, Posterior]) -> str:
    """An HTML page that overlays the posteriors, under their labels, with their Bayes factors."""
    remarks = " ".join(evidence_remarks(posteriors))
    evidence = Part("Evidence", remarks, table=evidence_table(posteriors))
    return render_overlay("Comparison", posteriors, [evidence])


def render_overlay(
    title: str,
    posteriors: Mapping[str, Posterior],
    lead: list[Part],
    truth: Mapping[str, float] | None = None,
) -> str:
    """An HTML page with the `lead` parts, and then the posteriors over each other."""
    verdicts = [
        tables.verdict(one, label) for label, one in posteriors.items() if isinstance(one, Result)
    ]
    parts = [
        *lead,
        Part("Parameters", "Medians and 90% intervals.", table=tables.interval_table(posteriors)),
        Part(
            "Merger rate",
            "The rates in mass and mass ratio are at z = 0.2.",
            plots.rates(posteriors),
        ),
    ]
    if any(one.curves.keys() & SPIN_AXES for one in posteriors.values()):
        parts.append(Part("Spins", "Medians and 90% bands, at z = 0.2.", plots.spins(posteriors)))
    parts.append(
        Part("Posteriors", "The contours hold 50% and 90%.", plots.corner(posteriors, truth=truth))
    )
    return render_page(title, verdicts, parts)
