"""The verdict on a run, in numbers and in plain words."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["certified", "noise_limited", "selection_unchecked", "failed"]

MIN_ESS_FRACTION = 0.9
MAX_EMPTIED_FRACTION = 0.02
MAX_NOISY_FRACTION = 0.15
NOISY_SHARE_OF_LIMIT = 0.8


@dataclass(frozen=True)
class Certificate:
    """How the fast likelihood compared with the exact one.

    `error_nats` is the standard deviation of their difference over the posterior, and
    `ess_fraction` the effective share of draws after reweighting by it, both without the variance
    limit. `emptied_fraction` is the share of likely places that the fast path wrongly ruled out,
    and `noisy_fraction` the share of the posterior with a variance near the limit.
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
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.status == "certified"
