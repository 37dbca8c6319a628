"""The likelihood in probit coordinates, where the prior is a standard normal and has no faces."""

import copy
import math
from collections.abc import Callable
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor

from flowpop.learning.storage import is_reproduced
from flowpop.samplers.base import NoSupport, Problem
from flowpop.samplers.particles import Particles


class Wanted(IntEnum):
    """What is asked for at some points: ln L, its gradient, or the previous target's ln L."""

    VALUES = 0
    GRADIENTS = 1
    PREVIOUS = 2


Evaluate = Callable[[Tensor, Wanted], Tensor]
"""From probit points (batch, dimension) to a row for each, of what is wanted."""

LOG_ZERO = -1e100
"""A likelihood this small counts as zero, as it does for MultiNest."""

_BATCH = 4096
_MOST_PRIOR_DRAWS = 50_000


def to_cube(points: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Probit points as points of this `dtype`, strictly inside the unit cube."""
    margin = torch.finfo(dtype).eps / 2
    return (0.5 * torch.erfc(-points / math.sqrt(2))).to(dtype).clamp(margin, 1 - margin)


def to_probit(cube: Tensor) -> Tensor:
    """The inverse of `to_cube`."""
    return torch.special.ndtri(cube.clamp(1e-16, 1 - 1e-16))


def log_prior(points: Tensor) -> Tensor:
    """The log of the standard normal density at `points` (..., dimension)."""
    return -0.5 * (points.square().sum(-1) + points.shape[-1] * math.log(2 * math.pi))


def evaluate(problem: Problem, points: Tensor, wanted: Wanted) -> Tensor:
    """An `Evaluate` that works in this process, in batches of bounded size."""

    def log_likelihood(batch: Tensor) -> Tensor:
        return problem.log_likelihood(to_cube(batch, problem.dtype))

    if wanted != Wanted.GRADIENTS:
        with torch.no_grad():
            values = [log_likelihood(batch) for batch in points.split(_BATCH)]
        return torch.cat(values).to(points.dtype)[:, None]
    gradients = []
    for batch in points.split(_BATCH // 8):  # A gradient keeps its intermediate values.
        with torch.enable_grad():
            batch = batch.detach().requires_grad_()
            value = log_likelihood(batch)
            if value.requires_grad:
                gradients.append(torch.autograd.grad(value.sum(), batch)[0])
            else:
                gradients.append(torch.zeros_like(batch))
    return torch.cat(gradients)


class ProbitLikelihood:
    """Counts calls, and keeps a point where ln L was undefined until `check` may stop for it.

    Args:
        problem: The likelihood on the unit cube.
        shared: Evaluates it with the help of other processes, if there are any.

    Attributes:
        has_previous: Whether particles need the previous target's likelihood too.
    """

    def __init__(self, problem: Problem, shared: Evaluate | None = None) -> None:
        self.evaluate = shared or partial(evaluate, problem)
        self.dimension, self.parts = problem.dimension, problem.parts
        self._error_at = problem.undefined
        self.calls, self.has_previous = 0, False
        self._undefined = torch.full(
            (self.dimension,), math.nan, dtype=torch.float64, device=problem.device
        )

    def __call__(self, points: Tensor) -> Tensor:
        """ln L at `points` (..., dimension)."""
        flat = points.flatten(end_dim=-2)
        self.calls += len(flat)
        values = self.evaluate(flat, Wanted.VALUES)[:, 0]
        found, first = (~(values < math.inf)).max(0, keepdim=True)
        self._undefined = torch.where(found, flat[first][0], self._undefined)
        return values.view(points.shape[:-1])

    def particles(self, points: Tensor) -> Particles:
        """Particles at `points` (group, particle, dimension)."""
        if not self.has_previous:
            return Particles.of(points, self(points))
        previous = self.evaluate(points.flatten(0, 1), Wanted.PREVIOUS).view(points.shape[:2])
        self.calls += previous.numel()
        return Particles(points, self(points), previous)

    def imitated_by(self, function: Callable[[Tensor], Tensor]) -> "ProbitLikelihood":
        """A copy for which `function` gives ln L, and the previous target's too."""
        other = copy.copy(self)
        other.evaluate = lambda points, _: function(points)[:, None]
        return other

    def reproduces(self, points: Tensor, log_likelihood: Tensor) -> bool:
        """Whether ln L at `points` (..., dimension) is what a saved state says that it was."""
        found = self.evaluate(points.flatten(end_dim=-2), Wanted.VALUES)[:, 0]
        return is_reproduced(log_likelihood.flatten(), found)

    def gradient(self, points: Tensor) -> Tensor:
        """Zero where there is none: it only steers proposals, which ln L then judges."""
        flat = points.flatten(end_dim=-2)
        self.calls += len(flat)
        return self.evaluate(flat, Wanted.GRADIENTS).nan_to_num(0, 0, 0).view(points.shape)

    def check(self) -> None:
        """Raise `UndefinedLikelihood` if any call so far gave NaN or +inf."""
        if not self._undefined.isnan().all():
            raise self._error_at(to_cube(self._undefined).tolist())

    def draw_prior(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, int]:
        """Prior draws with L > 0, their ln L, and how many were tried to find about `count`."""
        points, values, tried, found = [], [], 0, 0
        limit = max(_MOST_PRIOR_DRAWS, count)
        while found < count and tried < limit:
            size = min(max(count, tried // 2), limit - tried)
            batch = self._undefined.new_empty(size, self.dimension)
            value = self(batch.normal_(generator=generator))
            self.check()
            alive = value > LOG_ZERO
            points.append(batch[alive])
            values.append(value[alive])
            tried, found = tried + size, found + len(values[-1])
        if not found:
            raise NoSupport(f"The likelihood is zero on all of {tried:,} draws from the prior.")
        return torch.cat(points), torch.cat(values), tried
