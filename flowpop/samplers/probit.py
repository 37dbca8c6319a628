"""The likelihood in probit coordinates, where the prior is a standard normal and has no faces."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from flowpop.samplers.base import NoSupport, Problem, UndefinedLikelihood

Evaluate = Callable[[Tensor, bool], Tensor]
"""Probit points (batch, dimension) and whether to differentiate, to rows of ln L or gradients."""

LOG_ZERO = -1e100
"""A likelihood this small counts as zero, as it does for MultiNest."""

_BATCH = 4096
_GRADIENT_BATCH = 512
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


def evaluate(problem: Problem, points: Tensor, differentiate: bool) -> Tensor:
    """An `Evaluate` that works in this process, in batches of bounded size."""

    def log_likelihood(batch: Tensor) -> Tensor:
        return problem.log_likelihood(to_cube(batch, problem.dtype))

    if not differentiate:
        with torch.no_grad():
            values = [log_likelihood(batch) for batch in points.split(_BATCH)]
        return torch.cat(values).to(points.dtype)[:, None]
    gradients = []
    for batch in points.split(_GRADIENT_BATCH):
        with torch.enable_grad():
            batch = batch.detach().requires_grad_()
            value = log_likelihood(batch)
            if value.requires_grad:
                gradients.append(torch.autograd.grad(value.sum(), batch)[0])
            else:
                gradients.append(torch.zeros_like(batch))
    return torch.cat(gradients)


class ProbitLikelihood:
    """Counts calls, and keeps a point where ln L was undefined until `check` may stop for it."""

    def __init__(self, evaluate: Evaluate, dimension: int, device: torch.device) -> None:
        self.evaluate = evaluate
        self.dimension = dimension
        self.calls = 0
        self._undefined = torch.full((dimension,), math.nan, dtype=torch.float64, device=device)

    def __call__(self, points: Tensor) -> Tensor:
        """ln L at `points` (..., dimension)."""
        flat = points.flatten(end_dim=-2)
        self.calls += len(flat)
        values = self.evaluate(flat, False)[:, 0]
        found, first = (~(values < math.inf)).max(0, keepdim=True)
        self._undefined = torch.where(found, flat[first][0], self._undefined)
        return values.view(points.shape[:-1])

    def gradient(self, points: Tensor) -> Tensor:
        """Zero where there is none: it only steers proposals, which ln L then judges."""
        flat = points.flatten(end_dim=-2)
        self.calls += len(flat)
        return self.evaluate(flat, True).nan_to_num(0, 0, 0).view(points.shape)

    def check(self) -> None:
        """Raise `UndefinedLikelihood` if any call so far gave NaN or +inf."""
        if not self._undefined.isnan().all():
            raise UndefinedLikelihood.at(to_cube(self._undefined).tolist())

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
