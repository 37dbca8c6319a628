"""What every sampler is given and what it returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from flowpop.errors import InputError
from flowpop.progress import Progress, silent

LogLikelihood = Callable[[Tensor], Tensor]
"""Points (batch, dimension) in the unit cube, to ln L (batch,), which may be −inf."""


class NoSupport(InputError):
    """The likelihood is zero on every one of many prior draws."""


class UndefinedLikelihood(InputError):
    """The likelihood returned NaN or +inf."""

    @classmethod
    def at(cls, point: list[float]) -> "UndefinedLikelihood":
        """The error for this `point` of the unit cube."""
        place = ", ".join(f"{value:.6g}" for value in point)
        return cls(
            f"The log-likelihood is NaN or +inf at ({place}), in fractions of each prior's range. "
            "Check the model there, or narrow the priors."
        )


@dataclass(frozen=True)
class Problem:
    """A likelihood on the unit cube, whose prior is uniform.

    Attributes:
        log_likelihood: Takes points (batch, dimension) and gives ln L (batch,).
        dimension: The number of parameters.
        device: Where the points are made, and where the sampler does its own arithmetic.
        seed: Decides every random choice.
        key: A fingerprint of the likelihood. Saved state is resumed only under the same key, seed
            and settings.
        state_dir: The folder for the state from which a killed run resumes. None saves nothing.
        progress: Is told the stage and the fraction that is done.
        single: Builds the same likelihood, tuned for one point at a time. MultiNest uses it.
        dtype: Of the points that the likelihood is given. The sampler's own arithmetic and its
            draws are always float64, since narrow posteriors need that.
        undefined: Makes the error for a point of the cube at which ln L is NaN or +inf.
        reported: Turns points (batch, dimension) into the quantities that a result shows,
            (batch, quantities). NUTS draws until these have converged. None means the points.
        parts: Groups of coordinates, by index, that the posterior is expected to couple only
            weakly. They affect only the SMC's speed.
    """

    log_likelihood: LogLikelihood
    dimension: int
    device: torch.device
    seed: int = 0
    key: str = ""
    state_dir: Path | None = None
    progress: Progress = silent
    single: Callable[[], LogLikelihood] | None = None
    dtype: torch.dtype = torch.float64
    reported: Callable[[Tensor], Tensor] | None = None
    undefined: Callable[[list[float]], InputError] = UndefinedLikelihood.at
    parts: Sequence[Sequence[int]] = ()


@dataclass(frozen=True)
class Draws:
    """Equally weighted posterior points, and the evidence.

    Attributes:
        points: In the unit cube and in random order, (point, dimension).
        log_likelihood: ln L at each point.
        log_evidence: ln Z, the log of the likelihood's integral over the cube.
        log_evidence_error: The sampler's own standard error of ln Z.
        effective_size: The number of independent draws that `points` is worth.
        calls: How many points the likelihood was given.
        trail: A few hundred points from the prior, the posterior and the way between them. With
            them a better likelihood can be integrated over regions that this one ruled out.
        trail_log_density: The log of the normalised density, on the cube, that `trail` was drawn
            from.
        trouble: A sentence that says why the draws cannot be trusted, or None if they can.
    """

    points: Tensor
    log_likelihood: Tensor
    log_evidence: float
    log_evidence_error: float
    effective_size: float
    calls: int
    trail: Tensor
    trail_log_density: Tensor
    trouble: str | None = None

    @classmethod
    def without_evidence(
        cls,
        points: Tensor,
        log_likelihood: Tensor,
        effective_size: float,
        calls: int,
        trouble: str | None = None,
    ) -> "Draws":
        """The draws of a sampler that gives no ln Z, such as a Markov chain. They have no trail."""
        no_trail = points[:0], log_likelihood[:0]
        return cls(
            points, log_likelihood, math.nan, math.nan, effective_size, calls, *no_trail, trouble
        )

    @property
    def converged(self) -> bool:
        """Whether the sampler met no `trouble`."""
        return self.trouble is None
