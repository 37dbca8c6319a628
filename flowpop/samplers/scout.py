"""A quick, rough look at where a posterior lies, on a fixed budget. Its points are not samples."""

import torch
from torch import Tensor

from flowpop.samplers.base import LogLikelihood

POINTS = 1024

_ROUNDS = 9
_ROUNDS_KEPT = 3
_ELITE = 0.1
# Below 1, so that the points reach well into the posterior's tails.
_POWER = 0.6


@torch.no_grad()
def scout(log_likelihood: LogLikelihood, prior_points: Tensor) -> Tensor:
    """Likely points of a Gaussian, refitted round by round to clipped importance weights."""
    generator = torch.Generator().manual_seed(0)
    points = torch.special.ndtri(prior_points.cpu().clamp(1e-9, 1 - 1e-9))
    log_ratio, found = torch.zeros(len(points), dtype=points.dtype), []
    for _ in range(_ROUNDS):
        cube = torch.special.ndtr(points)
        log_weights = _POWER * log_likelihood(cube.to(prior_points.device)).cpu() + log_ratio
        alive = log_weights.isfinite()
        if alive.sum() < 20:
            return prior_points.cpu()
        cube, points, log_weights = cube[alive], points[alive], log_weights[alive]
        weights = log_weights.clamp(max=log_weights.quantile(1 - _ELITE)).softmax(0)
        found.append(cube[torch.multinomial(weights + 1e-300, len(cube) // 4, generator=generator)])
        mean, identity = weights @ points, torch.eye(points.shape[1], dtype=points.dtype)
        covariance = torch.cov(points.T, correction=0, aweights=weights).reshape(identity.shape)
        # Widened towards its diagonal, so that few points cannot collapse it.
        root = torch.linalg.cholesky(covariance + (0.15 * covariance + 1e-8) * identity)
        noise = torch.randn(POINTS, len(mean), generator=generator, dtype=points.dtype)
        points = (mean + noise @ root.T).clamp(-6, 6)
        log_ratio = (noise.square().sum(1) - points.square().sum(1)) / 2
    return torch.cat(found[-_ROUNDS_KEPT:])
