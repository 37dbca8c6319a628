"""Student-t mixtures fitted to particles. The first axis of every tensor counts mixtures."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.samplers.randomness import categorical, normal, resample

DEGREES = 12
_MOST_COMPONENTS = 12
_ITERATIONS = 15
_POINTS_PER_PARAMETER = 3.0


class Mixture(NamedTuple):
    """Weights (M, K), means (M, K, D), and Cholesky factors (M, K, D, D) with their inverses."""

    log_weight: Tensor
    mean: Tensor
    factor: Tensor
    inverse: Tensor

    @classmethod
    def from_moments(cls, weight: Tensor, mean: Tensor, covariance: Tensor) -> "Mixture":
        # Unlike `cholesky`, this does not wait for the device. Callers keep the matrices positive.
        factor = torch.linalg.cholesky_ex(covariance).L
        identity = torch.eye(mean.shape[-1], dtype=mean.dtype, device=mean.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        return cls(weight.log(), mean, factor, inverse)

    def joined(self, other: "Mixture") -> "Mixture":
        """With the components of `other` too, which keep their weights. These share the rest."""
        rest = (1 - other.log_weight.exp().sum(1, keepdim=True)).log()
        own = self._replace(log_weight=self.log_weight + rest)
        return Mixture(*(torch.cat(pair, 1) for pair in zip(own, other, strict=True)))

    def components(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each component's weighted log density and squared distance, both (M, N, K)."""
        dimension = points.shape[-1]
        centre = (self.inverse @ self.mean[..., None]).flatten(1)[:, None]
        white = torch.baddbmm(-centre, points, self.inverse.flatten(1, 2).mT)
        distance = white.unflatten(-1, (-1, dimension)).square_().sum(-1)
        power = (DEGREES + dimension) / 2
        constant = (
            math.lgamma(power)
            - math.lgamma(DEGREES / 2)
            - dimension / 2 * math.log(DEGREES * math.pi)
        )
        peak = self.log_weight + _log_determinant(self.inverse) + constant
        return peak[:, None] - power * (1 + distance / DEGREES).log(), distance

    def log_density(self, points: Tensor) -> Tensor:
        return self.components(points)[0].logsumexp(-1)

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        chosen = categorical(self.log_weight[:, None].expand(-1, count, -1), generator)
        mean, noise = self.mean_and_noise(chosen, generator)
        return mean + noise * (DEGREES / chi_square(noise, DEGREES, generator)).sqrt()

    def mean_and_noise(self, chosen: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The mean of each chosen component (M, N), and a normal draw with its scale matrix."""
        dimension = self.mean.shape[-1]
        index = chosen[..., None].expand(-1, -1, dimension)
        noise = normal(self.mean, generator, *index.shape) @ self.factor.flatten(1, 2).mT
        noise = noise.unflatten(-1, (-1, dimension)).gather(2, index[:, :, None])[:, :, 0]
        return self.mean.gather(1, index), noise


def chi_square(like: Tensor, degrees: int, generator: torch.Generator) -> Tensor:
    """One draw (M, N, 1) for each point."""
    return normal(like, generator, *like.shape[:2], degrees).square_().sum(-1, keepdim=True)


def fit_one(points: Tensor, size: float) -> Mixture:
    """One component with the moments of `points` (M, N, D), which are worth `size` draws."""
    dimension = points.shape[-1]
    mean = points.mean(1, keepdim=True)
    covariance = (points - mean).mT @ (points - mean) / points.shape[1]
    variance = covariance.diagonal(dim1=-2, dim2=-1)
    # One or two points say nothing of the width, and a few more little of the correlations.
    floor = 0.1 if size <= 2 else 1e-20
    shrinkage = min(1.0, max(0.0, 4 * dimension / size - 0.2)) * 0.5 + 1e-8
    covariance = (1 - shrinkage) * covariance + (shrinkage * variance + floor).diag_embed()
    return Mixture.from_moments(torch.ones_like(mean[..., 0]), mean, covariance[:, None])


def fit(points: Tensor, size: float, generator: torch.Generator) -> Mixture:
    """As many components as `size` draws can pay for, by Gaussian expectation-maximisation."""
    mixtures, count, dimension = points.shape
    whole = fit_one(points, size)
    parameters = (dimension + 1) * (dimension + 2) / 2
    components = min(_MOST_COMPONENTS, int(size / (_POINTS_PER_PARAMETER * parameters)))
    if components < 2:
        return whole
    white = (points - whole.mean) @ whole.inverse[:, 0].mT

    # A Gaussian's log density is linear in products of (x, 1), so each half-step is one product.
    extended = torch.cat([white, torch.ones_like(white[..., :1])], -1).mT.contiguous()
    row, column = torch.triu_indices(dimension + 1, dimension + 1, device=points.device)
    products = extended[:, row] * extended[:, column]
    multiplicity = 2.0 - (row == column).to(points.dtype)
    identity = torch.eye(dimension, dtype=points.dtype, device=points.device)

    seeds = resample(white.new_zeros(mixtures, count), components, generator)
    centres = white.take_along_dim(seeds[..., None], 1)
    share = (centres @ white.mT - 0.5 * centres.square().sum(-1, keepdim=True)).softmax(1)
    moments = white.new_empty(mixtures, components, dimension + 1, dimension + 1)
    for _ in range(_ITERATIONS):
        sums = share @ products.mT * (size / count)
        moments[..., row, column] = moments[..., column, row] = sums
        members = moments[..., -1, -1] + 1e-3
        mean = moments[..., -1, :-1] / members[..., None]
        scatter = moments[..., :-1, :-1] - moments[..., :-1, -1:] * mean[..., None, :]
        pooled = scatter.sum(1, keepdim=True) / size + 1e-10 * identity
        covariance = (scatter + dimension * pooled) / (members[..., None, None] + dimension)
        fitted = Mixture.from_moments(members / members.sum(1, keepdim=True), mean, covariance)
        affine = torch.cat([fitted.inverse, -fitted.inverse @ mean[..., None]], -1)
        quadratic = -0.5 * affine.mT @ affine
        quadratic[..., -1, -1] += fitted.log_weight + _log_determinant(fitted.inverse)
        share = ((quadratic[..., row, column] * multiplicity) @ products).softmax(1)
    return Mixture(
        fitted.log_weight,
        whole.mean + fitted.mean @ whole.factor[:, 0].mT,
        whole.factor @ fitted.factor,
        fitted.inverse @ whole.inverse,
    )


def _log_determinant(triangular: Tensor) -> Tensor:
    return triangular.diagonal(dim1=-2, dim2=-1).log().sum(-1)
