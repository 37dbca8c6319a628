"""The verdict on a run, in numbers and in plain words."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["certified", "unreliable", "noise_limited", "selection_unchecked", "failed"]
"""The outcomes of a run. `Certificate` explains each."""

MIN_ESS_FRACTION = 0.9
"""A run fails if reweighting to the exact likelihood keeps a smaller effective share of draws."""

MAX_EMPTIED_FRACTION = 0.02
"""A run fails if the fast likelihood wrongly ruled out a larger share of the posterior."""

NOISY_SHARE_OF_LIMIT = 0.8
"""A draw is near the variance limit if its variance is above this share of the limit."""

MAX_REMOVED_FRACTION = 0.05
"""A run is "noise_limited" if its variance limit removes a larger share of the posterior."""

MAX_INFORMATION_LOST = 0.5
"""A run is "noise_limited" if Monte Carlo noise costs its posterior more bits than this."""

MAX_MEDIAN_SHIFT = 0.5
"""A run is "noise_limited" if that noise moves a median by more standard deviations, rms."""

LEAST_DRAWS = 100
"""Nothing is said of another variance limit that leaves fewer effective draws than this."""

# A result of format 1 or 2 does not say what its limit removed. That is taken to be little only if
# less than this share of its posterior is near the limit.
_CLEAR_OF_LIMIT = 0.01


def noise_excess(bits: float, shift: float) -> float:
    """The variance of some Monte Carlo noise, as a multiple of what a certificate allows.

    Args:
        bits: The information that it costs.
        shift: How far it moves a median, in posterior standard deviations.
    """
    return max(bits / MAX_INFORMATION_LOST, (shift / MAX_MEDIAN_SHIFT) ** 2)


@dataclass(frozen=True)
class Finding:
    """Something about a finished run that its user should know.

    Attributes:
        kind: "piled_prior", "cut_prior", "outside_support", "few_samples", "empty_bins",
            "normalisation", "uncovered_population", or "chains" for the diagnostics of NUTS. A
            `synthesis` adds "unexplained", "coarse_grid", "blur" and "rough_channel", and
            `fill_posteriors` adds "rough_filling" and "misfit_filling".
        values: A number for each parameter or event concerned. For "piled_prior" it is the edge of
            the parameter's prior, and for "cut_prior" the share of it that constraints remove. For
            "outside_support" it is the share of the event's samples that lie outside, and for
            "few_samples" the event's effective number of samples. "uncovered_population" gives the
            uncovered shares of "mergers" and of "detections".
        message: The finding in words.
        denies: Whether it is serious enough to make the status "unreliable".
    """

    kind: str
    values: dict[str, float]
    message: str
    denies: bool = False


@dataclass(frozen=True)
class Remedy:
    """What would free a "noise_limited" run from its noise, or from its variance limit.

    `max_variance`, `more_of_both`, `more_injections`, `more_samples` and `neural_pdet` are
    alternatives: any one of them is enough. One that was not found to be enough is None or False.

    `medians`, `shifts` and the two errors describe the posterior under the limit `max_variance` or,
    if that is None, the highest that it needs. They are empty if too few draws were found there.

    Attributes:
        searched_up_to: The highest variance limit that was tried.
        max_variance: A limit that is high enough, and under which the noise is small enough.
        more_of_both: How many times as many posterior samples and injections would be enough.
        more_injections: How many times as many injections would be enough, with the same samples.
        more_samples: How many times as many samples of every event would be enough, with the same
            injections.
        neural_pdet: Whether `selection = "neural_pdet"` would be enough.
        medians: Each sampled parameter's median.
        shifts: How far that is from the result's median, in posterior standard deviations.
        log_evidence_error: The Monte Carlo error of ln Z.
        median_errors: The Monte Carlo error of each median, in posterior standard deviations.
        is_lower_bound: Whether the posterior reaches past `searched_up_to`, so that it may take
            more data than is stated.
    """

    searched_up_to: float
    max_variance: float | None
    more_of_both: float | None
    more_injections: float | None
    more_samples: float | None
    neural_pdet: bool
    medians: dict[str, float] = field(default_factory=dict)
    shifts: dict[str, float] = field(default_factory=dict)
    log_evidence_error: float | None = None
    median_errors: dict[str, float] = field(default_factory=dict)
    is_lower_bound: bool = False


@dataclass(frozen=True)
class Certificate:
    """How the fast likelihood compared with the exact one, and whether the result can be trusted.

    The exact likelihood sums over every posterior sample and injection. The sampler uses a fast
    approximation to it, and its draws are then reweighted.

    Attributes:
        status: The first of these that applies. "failed": the approximation or the sampler was not
            good enough. "noise_limited": Monte Carlo noise, or the limit on its variance, shapes
            the posterior. "unreliable": a finding shows that the inputs or the prior decide the
            answer. "selection_unchecked": too few injections could test a p_det emulator.
            "certified": none of those.
        error_nats: The standard deviation of fast minus exact ln L, over the draws that are within
            the variance limit.
        ess_fraction: The effective sample size of those draws after reweighting, over their number.
        emptied_fraction: The share of the exact posterior that the fast likelihood ruled out.
        noisy_fraction: The share of the posterior whose variance is above 0.8 of the limit.
        sampler_converged: Whether the sampler's own checks passed.
        selection_checked: False if there were too few injections to test a p_det emulator.
        exact_evaluations: The number of points at which the sums were taken over every sample.
        verdict: The status, explained.
        notes: The message of each finding, but for a cut that is part of the model's definition.
        findings: What the posterior shows about the inputs and the priors.
        double_precision_evaluations: How many of the exact evaluations were also made with no
            table and in double precision.
        single_precision_error_nats: The rms difference in ln L between the two, at those points.
        remedy: For a run that is "noise_limited", what would be enough.
        max_variance: The limit on the variance of ln L under which the result stands.
        limit_is_stated: Whether the user set that limit. Otherwise the run chose it.
        removed_fraction: The share of the posterior that the limit removes. This and the next two
            are None in a result of flowpop 0.2 or earlier.
        information_lost_bits: What Monte Carlo noise costs the posterior, as its Kullback–Leibler
            divergence from the posteriors of halves of the samples and injections.
        worst_median_shift: The most that a median differs between those and the whole, rms and in
            posterior standard deviations.
    """

    status: Status
    error_nats: float
    ess_fraction: float
    emptied_fraction: float
    noisy_fraction: float
    sampler_converged: bool
    selection_checked: bool
    exact_evaluations: int
    verdict: str
    notes: tuple[str, ...]
    findings: tuple[Finding, ...]
    double_precision_evaluations: int
    single_precision_error_nats: float
    remedy: Remedy | None = None
    max_variance: float = 1.0
    limit_is_stated: bool = True
    removed_fraction: float | None = None
    information_lost_bits: float | None = None
    worst_median_shift: float | None = None

    @property
    def passed(self) -> bool:
        """Whether the status is "certified"."""
        return self.status == "certified"

    @property
    def has_missed_a_region(self) -> bool:
        """Whether the fast likelihood wrongly ruled out too much of the posterior."""
        return self.emptied_fraction > MAX_EMPTIED_FRACTION

    @property
    def is_cut(self) -> bool:
        """Whether the variance limit shapes the posterior and the evidence."""
        if self.removed_fraction is None:
            return self.noisy_fraction > _CLEAR_OF_LIMIT
        return self.removed_fraction > MAX_REMOVED_FRACTION

    @property
    def holds_under_its_limit(self) -> bool:
        """Whether it would be certified if the variance limit were part of the prior."""
        bits, shift = self.information_lost_bits, self.worst_median_shift
        if self.status != "noise_limited" or bits is None or shift is None:
            return self.passed
        is_denied = any(finding.denies for finding in self.findings)
        return noise_excess(bits, shift) <= 1 and self.selection_checked and not is_denied

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Certificate":
        """Rebuild a certificate from the dictionary `stored`, as a result file holds it."""
        # Format 1 has no findings, and made every exact evaluation in double precision.
        fields: dict[str, Any] = {
            "double_precision_evaluations": stored["exact_evaluations"],
            "single_precision_error_nats": 0.0,
            **stored,
            "notes": tuple(stored["notes"]),
            "findings": tuple(Finding(**finding) for finding in stored.get("findings", ())),
            "remedy": Remedy(**stored["remedy"]) if stored.get("remedy") else None,
        }
        return cls(**fields)
