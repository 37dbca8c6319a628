"""What the SMC measures on its particles: the next temperature, mixing and the evidence."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from flowpop.samplers.moves import Particles


def next_beta(log_likelihood: Tensor, beta: float, kept: float) -> float:
    """The largest β ≤ 1 whose weights keep this fraction of the effective sample size."""
    values = log_likelihood.flatten().cpu()
    values = values - values.max()

    def surplus(log_step: float) -> float:
        weight = (math.exp(log_step) * values).exp()
        return float(weight.mean() ** 2 / weight.square().mean()) - kept

    if surplus(math.log(1 - beta)) >= 0:
        return 1.0
    return beta + math.exp(_root(surplus, -700.0, math.log(1 - beta), 20))


def correlations(start: Particles, end: Particles) -> Tensor:
    """How much each coordinate, and ln L, remembers of where its chain started."""

    def normal_scores(particles: Particles) -> Tensor:
        # By rank, so that a handful of far outliers cannot decide the answer.
        columns = torch.cat([particles.points, particles.log_likelihood[..., None]], -1)
        rows = columns.flatten(0, 1).T.contiguous()
        below = torch.searchsorted(rows.sort().values, rows)
        scores = torch.special.ndtri((below + 0.5) / rows.shape[1])
        scores = scores - scores.mean(1, keepdim=True)
        return scores / scores.std(1, keepdim=True).clamp(min=0.01)

    return (normal_scores(start) * normal_scores(end)).mean(1)


def jump(before: Particles, after: Particles) -> Tensor:
    """The mean squared move in units of the variance. Slow coordinates count most."""
    moved = (after.points - before.points).square().mean((0, 1))
    return 1 / (after.points.var((0, 1)).clamp(min=1e-300) / moved).mean()


def distinct(points: Tensor) -> float:
    """The effective number of points (..., dimension), given that some are copies."""
    copies = points[..., 0].unique(return_counts=True)[1].double()
    return float(copies.sum() ** 2 / copies.square().sum())


def bridge(current: Tensor, proposed: Tensor) -> tuple[float, float]:
    """ln Z and its standard error by bridge sampling.

    The arguments (step, chain) are ln(prior × L / proposal density) at posterior points and at
    draws from the proposal. Unlike importance sampling, this tolerates a proposal with thin tails.
    """
    current, proposed = current.cpu(), proposed.cpu()

    def imbalance(log_evidence: float) -> Tensor:
        return ((proposed - log_evidence).sigmoid() - (log_evidence - current).sigmoid()).sum(0)

    low, high = float(current.min()) - 50, float(current.max()) + 50
    root = _root(lambda value: float(imbalance(value).sum()), low, high, 30)
    slope = (imbalance(root - 0.01) - imbalance(root + 0.01)).sum() / 0.02
    return root, float(imbalance(root).norm() / slope)


def _root(decreasing: Callable[[float], float], low: float, high: float, halvings: int) -> float:
    # Bisection by hand: importing scipy.optimize takes longer than all these calls together.
    for _ in range(halvings):
        middle = (low + high) / 2
        low, high = (middle, high) if decreasing(middle) > 0 else (low, middle)
    return low
