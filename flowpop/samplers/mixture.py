"""Student-t mixtures fitted to particles. The first axis of every tensor counts mixtures."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.samplers.randomness import categorical, normal, resample

DEGREES = 20
"""Each component's degrees of freedom, which make its tails a little heavier than a Gaussian's."""
# The most components: this many, or one for each so many points if that is more.
_MOST_COMPONENTS, _POINTS_PER_COMPONENT = 12, 375
_ITERATIONS = 10
# A small component is shrunk towards the average one, as if it had this many further members from
# that: for its variances, and for each entry of its covariance matrix.
_BORROWED_FOR_VARIANCES = 5
_BORROWED_PER_ENTRY = 0.2
# A component with this many members keeps its own variances.
_ENOUGH_FOR_VARIANCES = 80


class Mixture(NamedTuple):
    """Weights (M, K), means (M, K, D), and Cholesky factors (M, K, D, D) with their inverses."""

    log_weight: Tensor
    mean: Tensor
    factor: Tensor
    inverse: Tensor

    @classmethod
    def from_moments(cls, weight: Tensor, mean: Tensor, covariance: Tensor) -> "Mixture":
        """From weights (M, K), means (M, K, D) and scale matrices (M, K, D, D)."""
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
        """At `points` (M, N, D), as (M, N)."""
        return self.components(points)[0].logsumexp(-1)

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Draws (M, count, D)."""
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
    variance = _diagonal(covariance)
    # One or two points say nothing of the width, and a few more little of the correlations.
    floor = 0.1 if size <= 2 else 1e-20
    shrinkage = min(1.0, max(0.0, 2 * dimension / size - 0.5)) * 0.5 + 1e-8
    covariance = (1 - shrinkage) * covariance + (shrinkage * variance + floor).diag_embed()
    return Mixture.from_moments(torch.ones_like(mean[..., 0]), mean, covariance[:, None])


def fit(points: Tensor, size: float, generator: torch.Generator) -> Mixture:
    """Mixtures fitted to `points` (M, N, D) by Gaussian expectation-maximisation.

    They get as many components as `size` independent draws, which the points are worth, can fix.
    """
    mixtures, count, dimension = points.shape
    whole = fit_one(points, size)
    parameters = (dimension + 1) * (dimension + 2) / 2
    components = min(max(_MOST_COMPONENTS, count // _POINTS_PER_COMPONENT), int(size / parameters))
    if components < 2:
        return whole
    centred = (points - whole.mean).mT

    # A Gaussian's log density is linear in products of (x, 1), so each half-step is one product.
    extended = torch.cat([centred, torch.ones_like(centred[:, :1])], 1)
    row, column = torch.triu_indices(dimension + 1, dimension + 1, device=points.device)
    products = torch.cat([extended[:, n, None] * extended[:, n:] for n in range(dimension + 1)], 1)
    multiplicity = 2.0 - (row == column).to(points.dtype)

    white = whole.inverse[:, 0] @ centred
    seeds = resample(points.new_zeros(mixtures, count), components, generator)
    centres = white.mT.take_along_dim(seeds[..., None], 1)
    share = (centres @ white - 0.5 * centres.square().sum(-1, keepdim=True)).softmax(1)
    moments = points.new_empty(mixtures, components, dimension + 1, dimension + 1)
    for _ in range(_ITERATIONS):
        sums = share @ products.mT * (size / count)
        moments[..., row, column] = moments[..., column, row] = sums
        fitted = _from_sums(moments)
        affine = torch.cat([fitted.inverse, -fitted.inverse @ fitted.mean[..., None]], -1)
        quadratic = -0.5 * affine.mT @ affine
        quadratic[..., -1, -1] += fitted.log_weight + _log_determinant(fitted.inverse)
        share = ((quadratic[..., row, column] * multiplicity) @ products).softmax(1)
    return fitted._replace(mean=whole.mean + fitted.mean)


def _from_sums(moments: Tensor) -> Mixture:
    """Components from their members' summed products of (x, 1), (M, K, D + 1, D + 1).

    A few members fix a component's variances, but its correlations take many. So those are drawn
    towards the correlations that the components have on average, and the variances hardly at all.
    """
    dimension = moments.shape[-1] - 1
    members = moments[..., -1:, -1:] + 1e-3
    total = members.sum(1, keepdim=True)
    mean = moments[..., -1:, :-1] / members
    scatter = moments[..., :-1, :-1] - moments[..., :-1, -1:] * mean
    average = scatter.sum(1, keepdim=True) / total
    # The floor keeps a covariance positive definite where its members are copies of a few points.
    floor = 1e-12 * _diagonal(moments.sum(1, keepdim=True) / total)[..., :-1] + 1e-24
    ratio = (_diagonal(scatter).relu() / _diagonal(average).maximum(floor))[..., None, :]
    # A large component borrows nothing, so that it can be far narrower than the others.
    few = _BORROWED_FOR_VARIANCES * (1 - members / _ENOUGH_FOR_VARIANCES).relu()
    stretch = ((ratio + few) / (members + few)).sqrt()
    borrowed = max(dimension, _BORROWED_PER_ENTRY * dimension**2)
    covariance = (scatter + borrowed * stretch.mT * average * stretch) / (members + borrowed)
    covariance = covariance + floor.diag_embed()
    return Mixture.from_moments((members / total)[..., 0, 0], mean[..., 0, :], covariance)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)


def _log_determinant(triangular: Tensor) -> Tensor:
    return _diagonal(triangular).log().sum(-1)
