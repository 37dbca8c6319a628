"""A quick, rough look at where a posterior lies, on a fixed budget. Its points are not samples."""

import torch
from torch import Tensor

from flowpop.samplers.base import LogLikelihood

_ROUNDS = 9
_POINTS = 1024
_KEPT = 0.12


@torch.no_grad()
def scout(log_likelihood: LogLikelihood, prior_points: Tensor) -> Tensor:
    """The likelier points of a Gaussian that is refitted to tempered importance weights."""
    generator = torch.Generator().manual_seed(0)
    points = torch.special.ndtri(prior_points.cpu()[:_POINTS].clamp(1e-9, 1 - 1e-9))
    log_ratio = torch.zeros(len(points), dtype=points.dtype)
    for _ in range(_ROUNDS):
        cube = torch.special.ndtr(points)
        log_weights = log_likelihood(cube.to(prior_points.device)).cpu() + log_ratio
        alive = log_weights.isfinite()
        if alive.sum() < 8:
            return cube
        weights, points = _tempered(log_weights[alive]), points[alive]
        mean, identity = weights @ points, torch.eye(points.shape[1], dtype=points.dtype)
        covariance = torch.cov(points.T, correction=0, aweights=weights).reshape(identity.shape)
        # Widened, and shrunk towards its diagonal, so that few points cannot collapse it.
        root = torch.linalg.cholesky(1.1 * covariance + (0.2 * covariance + 1e-8) * identity)
        noise = torch.randn(_POINTS, len(mean), generator=generator, dtype=points.dtype)
        points = (mean + noise @ root.T).clamp(-6, 6)
        log_ratio = (noise.square().sum(1) - points.square().sum(1)) / 2
    return cube[alive][weights >= weights.quantile(0.25)]


def _tempered(log_weights: Tensor) -> Tensor:
    """Weights raised to the highest power, up to 1, that leaves enough points in play."""
    powers = torch.logspace(0, -6, 61, dtype=log_weights.dtype)[:, None]
    weights = (powers * log_weights).softmax(1)
    enough = weights.square().sum(1) * _KEPT * len(log_weights) <= 1
    return weights[enough.int().argmax() if enough.any() else -1]
