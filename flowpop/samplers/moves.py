"""Metropolis steps that leave prior × L^β unchanged. None reads a value back from the device."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.samplers.mixture import DEGREES, Mixture, chi_square, fit, fit_one
from flowpop.samplers.probit import ProbitLikelihood, log_prior
from flowpop.samplers.randomness import categorical, normal, uniform
from flowpop.samplers.surrogate import Paths
from flowpop.samplers.warp import Warp

LEAPFROGS = 3
"""The gradients in one Hamiltonian step."""


class Particles(NamedTuple):
    """Probit points (island, particle, dimension) and their ln L."""

    points: Tensor
    log_likelihood: Tensor

    @classmethod
    def joined(cls, groups: Iterable["Particles"]) -> "Particles":
        """The particles of all `groups`, island by island."""
        return cls(*(torch.cat(parts, 1) for parts in zip(*groups, strict=True)))

    def single(self) -> "Particles":
        """In single precision."""
        return Particles(self.points.float(), self.log_likelihood.float())

    def take(self, index: Tensor) -> "Particles":
        """The particles at `index` (island, particle)."""
        return Particles(
            self.points.take_along_dim(index[..., None], 1), self.log_likelihood.gather(1, index)
        )


class Step(NamedTuple):
    """The outcome of a step. A proposal is accepted with chance exp(`proposed` − `current`)."""

    particles: Particles
    proposal: Particles
    accepted: Tensor
    current: Tensor
    proposed: Tensor


@dataclass(frozen=True)
class Moves:
    """The kinds of step at one temperature, with their fitted proposals.

    Attributes:
        likelihood: ln L in probit coordinates.
        beta: The power of the likelihood.
        warp: Makes each coordinate roughly normal.
        mixture: The proposal, in the warped coordinates.
        whole: One Gaussian with the points' mean and covariance, in probit coordinates.
        generator: The source of random numbers.
        paths: What `guided` steps follow.
    """

    likelihood: ProbitLikelihood
    beta: float
    warp: Warp
    mixture: Mixture
    whole: Mixture
    generator: torch.Generator
    paths: Paths | None = None

    @classmethod
    def fitted(
        cls,
        likelihood: ProbitLikelihood,
        beta: float,
        points: Tensor,
        size: float,
        generator: torch.Generator,
    ) -> "Moves":
        """With proposals shaped like `points`, which are worth `size` draws on each island."""
        warp = Warp.fit(points, size)
        mixture = fit(warp.forward(points)[0], size, generator)
        return cls(likelihood, beta, warp, mixture, fit_one(points, size), generator)

    def including(self, peaks: Mixture) -> "Moves":
        """With further components, which are given in probit coordinates."""
        slopes = self.warp.slopes(peaks.mean)
        warped = Mixture(
            peaks.log_weight,
            self.warp.forward(peaks.mean)[0],
            slopes[..., :, None] * peaks.factor,
            peaks.inverse / slopes[..., None, :],
        )
        return replace(self, mixture=self.mixture.joined(warped))

    def log_weight(self, particles: Particles) -> Tensor:
        """ln(prior × L / the mixture's density). It is high where the mixture is too thin."""
        points, log_jacobian = self.warp.forward(particles.points)
        log_posterior = particles.log_likelihood + log_prior(particles.points)
        return log_posterior - self.mixture.log_density(points) - log_jacobian

    def independent(self, particles: Particles) -> Step:
        """Propose a fresh draw from the mixture. The step holds both points' importance weights."""
        points, log_jacobian = self.warp.forward(particles.points)
        proposal = self.mixture.sample(points.shape[1], self.generator)
        return self._unwarp(particles, proposal, self.mixture.log_density(points) + log_jacobian)

    def pcn(self, particles: Particles, angle: float) -> Step:
        """t-preconditioned Crank–Nicolson within one component, chosen by its responsibility.

        The proposal is reversible under the whole mixture, which so takes its place in the odds.
        """
        points, log_jacobian = self.warp.forward(particles.points)
        log_density, distance = self.mixture.components(points)
        chosen = categorical(log_density, self.generator)
        mean, noise = self.mixture.mean_and_noise(chosen, self.generator)
        scale = (DEGREES + distance.gather(-1, chosen[..., None])) / chi_square(
            points, DEGREES + points.shape[-1], self.generator
        )
        turn = self._jitter(points, angle)
        proposal = mean + turn.cos() * (points - mean) + turn.sin() * scale.sqrt() * noise
        return self._unwarp(particles, proposal, log_density.logsumexp(-1) + log_jacobian)

    def hmc(self, particles: Particles, angle: float) -> Step:
        """Split Hamiltonian dynamics: exact for the fitted Gaussian, with kicks for the rest."""
        mean, factor = self.whole.mean, self.whole.factor[:, 0]
        position = (particles.points - mean) @ self.whole.inverse[:, 0].mT
        momentum = normal(position, self.generator, *position.shape)
        here = 0.5 * momentum.square().sum(-1)
        turn = self._jitter(position, angle) / LEAPFROGS
        cos, sin = (turn / 2).cos(), (turn / 2).sin()
        for _ in range(LEAPFROGS):
            position, momentum = cos * position + sin * momentum, cos * momentum - sin * position
            points = mean + position @ factor.mT
            force = (self.beta * self.likelihood.gradient(points) - points) @ factor + position
            # Capped, so that a steep wall turns a path back instead of flinging it away.
            kick = turn * force
            momentum = momentum + kick * (4 / kick.norm(dim=-1, keepdim=True)).clamp(max=1)
            position, momentum = cos * position + sin * momentum, cos * momentum - sin * position
        there = 0.5 * momentum.square().sum(-1)
        return self._accept(particles, mean + position @ factor.mT, here, there)

    def guided(self, particles: Particles, angle: float) -> Step:
        """A long Hamiltonian path on a surrogate. Only its end costs a call."""
        assert self.paths
        points = particles.points
        steps = self._jitter(points, angle).flatten(0, 1)
        path = self.paths.follow(points.flatten(0, 1), steps, self.generator)
        return self._accept(particles, *(part.unflatten(0, points.shape[:2]) for part in path))

    def _jitter(self, points: Tensor, angle: float) -> Tensor:
        """Varied lengths, so that particles in narrow places move too."""
        return angle * (0.3 + uniform(points, self.generator, *points.shape[:2], 1))

    def _unwarp(self, particles: Particles, warped: Tensor, here: Tensor) -> Step:
        proposal, log_jacobian = self.warp.backward(warped)
        there = self.mixture.log_density(warped) + log_jacobian
        return self._accept(particles, proposal, here, there)

    def _accept(self, particles: Particles, proposal: Tensor, here: Tensor, there: Tensor) -> Step:
        log_likelihood = self.likelihood(proposal)
        current = self.beta * particles.log_likelihood + log_prior(particles.points) - here
        proposed = self.beta * log_likelihood + log_prior(proposal) - there
        accepted = uniform(current, self.generator, *current.shape).log() < proposed - current
        moved = Particles(
            torch.where(accepted[..., None], proposal, particles.points),
            torch.where(accepted, log_likelihood, particles.log_likelihood),
        )
        return Step(moved, Particles(proposal, log_likelihood), accepted, current, proposed)
