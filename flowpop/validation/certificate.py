"""The verdict on a run, in numbers and in plain words."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["certified", "unreliable", "noise_limited", "selection_unchecked", "failed"]

MIN_ESS_FRACTION = 0.9
MAX_EMPTIED_FRACTION = 0.02
MAX_NOISY_FRACTION = 0.15
NOISY_SHARE_OF_LIMIT = 0.8


@dataclass(frozen=True)
class Finding:
    """Something about a finished run that its user should know.

    Attributes:
        kind: "piled_prior", "outside_support", "few_samples", "normalisation" or
            "uncovered_population".
        values: For each parameter or event concerned, a number: the edge of its prior, its share
            outside the support, or its effective samples. An uncovered population has its shares
            of "mergers" and of "detections".
        message: The finding in words.
        denies: Whether it makes the result unreliable, and so denies the status "certified".
    """

    kind: str
    values: dict[str, float]
    message: str
    denies: bool = False


@dataclass(frozen=True)
class Remedy:
    """The ways out of the status "noise_limited". A way is None if it was not found to be enough.

    The last four attributes describe the posterior at `max_variance` or, if that is None, at
    `searched_up_to`. They are empty if too few draws were found there.

    Attributes:
        searched_up_to: The highest variance limit that was tried.
        max_variance: A limit that is high enough.
        more_of_both: How many times as many posterior samples and injections would be enough.
        more_injections: Likewise for the injections alone.
        more_samples: Likewise for every event's samples alone.
        neural_pdet: Whether a p_det emulator would be enough.
        medians: Each sampled parameter's median.
        shifts: How far that is from the result's median, in posterior standard deviations.
        log_evidence_error: The Monte Carlo error of ln Z.
        median_errors: Those of the medians, in posterior standard deviations.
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


@dataclass(frozen=True)
class Certificate:
    """How the fast likelihood compared with the exact one, and whether the result can be trusted.

    Attributes:
        status: "certified", or the first reason why not.
        error_nats: The standard deviation of the fast ln L's error over the draws that the exact
            variance limit keeps.
        ess_fraction: The effective share of those draws after reweighting by that error.
        emptied_fraction: The share of likely places that the fast likelihood wrongly ruled out.
        noisy_fraction: The share of the posterior whose variance is near the limit.
        sampler_converged: Whether the sampler's own checks passed.
        selection_checked: Whether the injections could judge the selection.
        exact_evaluations: The number of points at which the sums were taken over every sample.
        verdict: The status, explained.
        notes: The findings' messages.
        findings: The findings, as data.
        double_precision_evaluations: How many of the exact evaluations were also made with no
            table and in double precision.
        single_precision_error_nats: The rms difference in ln L between the two, at those points.
        remedy: For a run that is "noise_limited", what would clear the limit.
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

    @property
    def passed(self) -> bool:
        """Whether the status is "certified"."""
        return self.status == "certified"

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Certificate":
        """From the dictionary that a result file holds."""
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
