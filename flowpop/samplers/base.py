"""What every sampler is given and what it returns."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flowpop.errors import InputError
from flowpop.progress import Progress, silent
from flowpop.sections import Section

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
class ScaledArray:
    """An array that is a sampled scale times a linear map of unit normals.

    Attributes:
        start: The first coordinate of the cube that gives one of those normals.
        size: How many there are.
        scale_coordinate: The coordinate of the scale.
        scale: From values of that coordinate to the scale, which is positive.
    """

    start: int
    size: int
    scale_coordinate: int
    scale: Callable[[Tensor], Tensor]

    @property
    def coordinates(self) -> slice:
        """Those of the normals."""
        return slice(self.start, self.start + self.size)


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
        arrays: The arrays whose scale is sampled. They affect only the speed of NUTS.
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
    arrays: Sequence[ScaledArray] = ()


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
        trail: A few hundred points from the prior, and from the way to the posterior. With them
            a better likelihood can be integrated over regions that this one ruled out.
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


@dataclass(frozen=True)
class Chains:
    """The chains of a run at one of its milestones. A sampler's `advance` makes and continues them.

    Attributes:
        problem: What they sample.
        draws: Points that cover its posterior. Until the run is `finished` these may repeat, and
            they have no evidence.
        finished: Whether `draws` are the run's final ones.
        state: All that the sampler needs to go on. Under `torchrun`, only the first process has
            the SMC's.
    """

    problem: Problem
    draws: Draws
    finished: bool
    state: Any = field(default=None, repr=False)


class ChainSampler(Section):
    """A sampler whose likelihood can be changed at each of its milestones."""

    @abstractmethod
    def advance(self, problem: Problem, chains: Chains | None = None) -> Chains:
        """Take the `chains`, or new ones from the prior, to the next milestone of `problem`."""

    def sample(self, problem: Problem) -> Draws:
        """Draw from the posterior of `problem`.

        Args:
            problem: The likelihood on the unit cube.

        Raises:
            NoSupport: The likelihood is zero on every prior draw that was tried.
            UndefinedLikelihood: The likelihood gave NaN or +inf.
        """
        chains = self.advance(problem)
        while not chains.finished:
            chains = self.advance(problem, chains)
        return chains.draws
