"""What every sampler is given and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from flowpop.errors import InputError
from flowpop.progress import Progress, silent

LogLikelihood = Callable[[Tensor], Tensor]
"""Float64 points (batch, dimension) in the unit cube, to ln L (batch,), which may be −inf."""


class NoSupport(InputError):
    """The likelihood is zero on every one of many prior draws."""


class UndefinedLikelihood(InputError):
    """The likelihood returned NaN or +inf."""

    @classmethod
    def at(cls, point: list[float]) -> "UndefinedLikelihood":
        place = ", ".join(f"{value:.6g}" for value in point)
        return cls(
            f"The log-likelihood is NaN or +inf at ({place}), in fractions of each prior's range. "
            "Check the model there, or narrow the priors."
        )


@dataclass(frozen=True)
class Problem:
    """A likelihood on the unit cube, whose prior is uniform.

    `key` fingerprints the likelihood: state saved in `state_dir` is resumed only under the same
    key, seed and settings. `single` is the same likelihood, tuned for one point at a time.
    """

    log_likelihood: LogLikelihood
    dimension: int
    device: torch.device
    seed: int = 0
    key: str = ""
    state_dir: Path | None = None
    progress: Progress = silent
    single: Callable[[], LogLikelihood] | None = None


@dataclass(frozen=True)
class Draws:
    """Equally weighted posterior points, and the evidence.

    `effective_size` is the number of independent draws that `points` is worth. `trail` holds a few
    hundred points from the way there, prior draws included, and `trail_log_density` the normalised
    density on the cube of the mixture that they were drawn from, so that a better likelihood can
    be integrated over regions which this one left.
    """

    points: Tensor
    log_likelihood: Tensor
    log_evidence: float
    log_evidence_error: float
    effective_size: float
    converged: bool
    calls: int
    trail: Tensor
    trail_log_density: Tensor
