"""Several posteriors side by side, with Bayes factors where their evidences can be compared."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from flowpop.data.reading.containers import open_file
from flowpop.errors import InputError, listing
from flowpop.results import plots, tables
from flowpop.results.cross_validation import LeaveOneOut, leave_one_out_score
from flowpop.results.marginals import SPIN_AXES
from flowpop.results.meanings import meaning, row_names
from flowpop.results.outside import OutsidePosterior, read_posterior
from flowpop.results.page import Part, render_page
from flowpop.results.plots.corner_plot import corner_groups
from flowpop.results.posterior import Posterior
from flowpop.results.result import Result
from flowpop.results.uncertainty import bayes_factor_error, remark_on_errors

logger = logging.getLogger(__name__)

RANKING_LEGEND = (
    "ln B is the ln Bayes factor, Params the number of parameters, Best ln L the highest among the "
    "draws, and LOO the leave-one-out score. Higher is better, and the first row is the zero. The "
    "limit is on the variance of ln L."
)
"""What the columns of `ranking_table` mean."""

_COLUMNS = ("Posterior", "ln B", "Params", "Best ln L", "LOO", "Limit", "Verdict")
_OUTSIDE = "an outside posterior has no comparable evidence"


def load_posterior(path: str | Path) -> Posterior:
    """Read a flowpop result, or somebody else's posterior to compare with.

    Args:
        path: A result's folder or file. Or else an export, or a hyper-posterior such as LVK's: a
            bilby result, a popsummary or ArviZ file, flat HDF5 or JSON, or a table. If its whole
            model is not known it has no `curves`, and a warning in the log says why.
    """
    path = Path(path)
    if path.is_dir() or not path.exists():
        return Result.load(path)
    with open_file(path) as file:
        is_result = "format_version" in file.attributes
    return Result.load(path) if is_result else read_posterior(path)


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
        InputError: If a result is not certified or has no evidence, or if their data differ. Also
            if a variance limit shapes either evidence, unless both results state the same one.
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
        if name in theirs
        and _in_words(prior) != _in_words(theirs[name])
        and meaning(first, name) == meaning(second, name)
    }


def _remarks(first: Posterior, second: Posterior) -> str:
    remarks = (_remark_on_priors, _remark_on_limits, remark_on_errors)
    return " ".join(filter(None, (remark(first, second) for remark in remarks)))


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
        raise InputError(_OUTSIDE)
    if first.provenance["data_key"] != second.provenance["data_key"]:
        raise InputError("the events, their p_astro or the injections differ")
    if (first.certificate.is_cut or second.certificate.is_cut) and not _same_limit(first, second):
        raise InputError("a variance limit shapes an evidence, and both do not state the same one")
    if not (first.certificate.holds_under_its_limit and second.certificate.holds_under_its_limit):
        raise InputError("a result is not certified")
    if math.isnan(first.log_evidence - second.log_evidence):
        raise InputError("a result's sampler gave no evidence")
    return first.log_evidence - second.log_evidence, bayes_factor_error(first, second)


def _same_limit(first: Result, second: Result) -> bool:
    """Whether both results were asked to keep to one variance limit, under one rule."""
    ours, theirs = (
        # Results that do not say what their limit removed had R · VT in its rule.
        (one.max_variance, one.removed_fraction is None) if one.limit_is_stated else None
        for one in (first.certificate, second.certificate)
    )
    return ours is not None and ours == theirs


def _remark_on_limits(*results: Posterior) -> str:
    cut = [one.certificate for one in results if isinstance(one, Result) and one.certificate.is_cut]
    if not cut:
        return ""
    return (
        f"The Bayes factor holds only under the variance limit of {cut[0].max_variance:g}, which "
        "shapes an evidence."
    )


def comparison_table(posteriors: Mapping[str, Posterior]) -> pd.DataFrame:
    """`tables.interval_table`, with a row for each meaning of a parameter's name."""
    cells = tables.interval_table(posteriors).set_index("Parameter")
    columns = [
        cells[label][list(rows)].rename(rows) for label, rows in row_names(posteriors).items()
    ]
    return pd.concat(columns, axis=1).fillna("").rename_axis("Parameter").reset_index()


def ranking_table(
    posteriors: Mapping[str, Posterior], scores: Mapping[str, LeaveOneOut] | None = None
) -> tuple[pd.DataFrame, list[str]]:
    """One table of text that ranks posteriors by their evidence.

    Args:
        posteriors: Results, or other posteriors, under their labels.
        scores: What `Analysis.leave_one_out` gave for any of them. The others' are by reweighting.

    Returns:
        A row for each posterior, the best first, with its ln Bayes factor, its highest ln L among
        the draws and its leave-one-out score, each less that of the first row. Then the sentences
        that go below the table, which say why a cell is empty and what needs a caution.
    """
    results = {label: one for label, one in posteriors.items() if isinstance(one, Result)}
    factors = {label: _factors_over(one, results) for label, one in results.items()}
    # The base is the best of those that can be compared with the most others.
    base = max(results, key=lambda n: (len(factors[n]), results[n].log_evidence), default=None)
    ranked = factors[base] if base is not None else {}
    order = sorted(posteriors, key=lambda n: (n != base, -ranked.get(n, (-math.inf,))[0]))
    scores = {n: (scores or {}).get(n) or leave_one_out_score(one) for n, one in results.items()}
    rows, remarks, doubtful = [], [], set[str]()
    for label in order:
        rows.append(row := {"Posterior": label, "ln B": "none"})
        if base is None or label not in results:
            remarks.append(f"{label} has no Bayes factor: {_OUTSIDE}.")
            continue
        one, first, score = results[label], results[base], scores[label]
        try:
            row["ln B"] = "{:+.2f} ± {:.2f}".format(*_log_bayes_factor(one, first))
            if label != base and (remark := _remarks(one, first)):
                remarks.append(f"{label} over {base}: {remark}")
        except InputError as reason:
            remarks.append(f"{label} has no Bayes factor: {reason}.")
        if one.provenance["data_key"] == first.provenance["data_key"]:
            row["Best ln L"] = f"{_best(one) - _best(first):+.1f}"
            row["LOO"] = "{:+.1f} ± {:.1f}".format(*score.over(scores[base]))
            if label == base:
                row |= {name: "0" for name in ("ln B", "Best ln L", "LOO") if row[name] != "none"}
            row["LOO"] += "*" if score.doubtful.any() else ""
            doubtful.update(score.events[score.doubtful])
        arrays = sum(values.shape[1] for values in one.arrays.values())
        row["Params"] = f"{len(one.sampled) + arrays:,}"
        row |= {"Limit": f"{one.certificate.max_variance:g}", "Verdict": one.certificate.status}
    if doubtful:
        remarks.append(
            "* This score may be some nats too high. It needs a certified run without each event "
            f"that moves its posterior far, which are among {listing(sorted(doubtful))}."
        )
    table = pd.DataFrame(rows)
    return table[[name for name in _COLUMNS if name in table]].fillna(""), remarks


def _factors_over(base: Result, results: Mapping[str, Result]) -> dict[str, tuple[float, float]]:
    """The ln Bayes factor over `base` of each of `results` that has one."""
    factors = {}
    for label, one in results.items():
        with suppress(InputError):
            factors[label] = _log_bayes_factor(one, base)
    return factors


def _best(result: Result) -> float:
    return result.diagnostics["log_likelihood"][result.weights > 0].max()


def render_comparison(
    posteriors: Mapping[str, Posterior], scores: Mapping[str, LeaveOneOut] | None = None
) -> str:
    """An HTML page that ranks the posteriors, and overlays them under their labels."""
    table, remarks = ranking_table(posteriors, scores)
    ranking = Part("Ranking", RANKING_LEGEND, table=table, notes=remarks)
    return render_overlay("Comparison", posteriors, [ranking])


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
    text = "Medians and 90% intervals."
    for label, one in posteriors.items():
        if isinstance(one, OutsidePosterior) and one.cautions:
            text += f" {label}: {' '.join(one.cautions)}"
    parts = [*lead, Part("Parameters", text, table=comparison_table(posteriors))]
    if any(one.curves for one in posteriors.values()):
        text = "The rates in mass and mass ratio are at z = 0.2."
        parts.append(Part("Merger rate", text, plots.rates(posteriors)))
    if any(one.curves.keys() & SPIN_AXES for one in posteriors.values()):
        parts.append(Part("Spins", "Medians and 90% bands, at z = 0.2.", plots.spins(posteriors)))
    if corner_groups(posteriors)[0]:
        text = "The contours hold 50% and 90%."
        parts.append(Part("Posteriors", text, plots.corner(posteriors, truth=truth)))
    return render_page(title, verdicts, parts)
