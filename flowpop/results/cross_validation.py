"""How well a model predicts each event from all the others: a leave-one-out score.

An event's term of the likelihood, ℓ, is the rate at which the population makes such data. Its mean
under the posterior of the other events is 1/⟨1/ℓ⟩, with ⟨·⟩ a mean under the whole posterior. The
score is the sum of the logarithms of those means, less the expected number of signals. That last
term accounts for selection: a model gains nothing from mergers that could not be found, and pays
for those that could have been. This is the likelihood cross-validation of a Poisson process.

A pooled candidate is too faint to move the posterior, so its term is taken at that of all events.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from flowpop.cosmology import Array
from flowpop.results.contents import ResultContents
from flowpop.results.statistics import tail_shape
from flowpop.weights import kish_size

# Reweighting is trusted only if it keeps this share of the effective samples.
_MIN_ESS_FRACTION = 0.5
# Above this shape the weights' variance is infinite (arXiv:1507.02646).
_MAX_TAIL_SHAPE = 0.5


class LeaveOneOut(NamedTuple):
    """A result's leave-one-out score. Like ln Z, it compares only results of the same data.

    Attributes:
        events: The names of the events that were not pooled, (events,).
        terms: For each event, ln Z minus the ln Z of a run without it.
        errors: The standard error of each term, from the finite number of draws.
        doubtful: Which events move the posterior so far that the draws cannot stand for a run
            without them. Their terms may be too high, by some nats.
        expected: The posterior mean of the expected number of signals, less the terms of any pooled
            candidates.
    """

    events: np.ndarray
    terms: Array
    errors: Array
    doubtful: np.ndarray
    expected: float

    @property
    def score(self) -> float:
        """The sum of the `terms`, less the `expected` number. Higher is better."""
        return float(self.terms.sum() - self.expected)

    def over(self, other: "LeaveOneOut") -> tuple[float, float]:
        """This score minus that of `other`, and the standard error of that.

        The error is mostly the scatter that another catalogue would give. Both must be of the
        same events.
        """
        _, own, theirs = np.intersect1d(self.events, other.events, return_indices=True)
        gaps = self.terms[own] - other.terms[theirs]
        scatter = math.sqrt(len(gaps) * gaps.var())
        return self.score - other.score, math.hypot(scatter, *self.errors, *other.errors)


def without_event(result: ResultContents, index: int) -> tuple[Array, float, bool]:
    """The draws' weights with one event left out, the ESS fraction, and whether to trust them."""
    kept = result.weights > 0
    log_ratio = np.where(kept, -result.diagnostics["event_log_likelihood"][:, index], -np.inf)
    weights = result.weights * np.exp(log_ratio - log_ratio.max())
    fraction = kish_size(weights) / kish_size(result.weights)
    # If an event sets an edge of the posterior, there are no draws past it. The only sign of that
    # is a heavy tail in the weights.
    is_even = fraction >= _MIN_ESS_FRACTION and tail_shape(log_ratio[kept]) <= _MAX_TAIL_SHAPE
    return weights, fraction, is_even


def leave_one_out_score(
    result: ResultContents, rerun: Callable[[int], tuple[ResultContents, Array]] | None = None
) -> LeaveOneOut:
    """The leave-one-out score of a result, by reweighting its draws. It needs no data.

    Args:
        result: A finished analysis.
        rerun: Takes the index of an event for which reweighting cannot be trusted. It gives the
            result without it, and the event's ln ℓ at each of that one's draws.
    """
    logs, names = result.diagnostics["event_log_likelihood"], result.single_events["name"]
    indices = range(len(names))
    terms, errors = _log_mean(result, -logs) * np.array([[-1], [1]])
    doubtful = np.array([not without_event(result, index)[2] for index in indices])
    for index in np.flatnonzero(doubtful):
        if not rerun or len(indices) == 1:
            break
        other, own = rerun(index)
        terms[index], errors[index] = _log_mean(other, own[:, None])[:, 0]
        doubtful[index] = not other.certificate.passed
    kept = result.weights > 0
    expected = logs[kept].sum(1, dtype=float) - result.diagnostics["log_likelihood"][kept]
    mean = float(np.average(expected, weights=result.weights[kept]))
    return LeaveOneOut(names.to_numpy(str), terms, errors, doubtful, mean)


def _log_mean(result: ResultContents, logs: Array) -> Array:
    """ln ⟨exp `logs`⟩ for each column, and its standard error, as (2, columns)."""
    kept = result.weights > 0
    logs, weights = logs[kept].astype(float), result.weights[kept, None] / result.weights.sum()
    means = logsumexp(logs, axis=0, b=weights)
    # A sampler's draws are correlated, so they are worth fewer than their weights suggest.
    excess = max(kish_size(result.weights) / result.effective_size, 1)
    errors = math.sqrt(excess) * np.linalg.norm(weights * np.expm1(logs - means), axis=0)
    return np.stack([means, errors])
