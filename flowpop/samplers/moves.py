"""Metropolis steps that leave the tempered target unchanged. None reads back from the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.samplers.hamiltonian import Dynamics
from flowpop.samplers.mixture import DEGREES, Mixture, chi_square, fit, fit_one
from flowpop.samplers.particles import Particles
from flowpop.samplers.probit import ProbitLikelihood, log_prior
from flowpop.samplers.randomness import categorical, uniform
from flowpop.samplers.warp import Warp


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

    Each kind takes the particles and a step length, and returns a `Step`.

    Attributes:
        likelihood: ln L in probit coordinates.
        beta: The power of the likelihood.
        warp: Makes each coordinate roughly normal.
        mixture: The proposal, in the warped coordinates.
        whole: One Gaussian with the points' mean and covariance, in probit coordinates.
        generator: The source of random numbers.
        dynamics: What `hamiltonian` steps follow.
        parts: For `redraw`, groups of coordinates, each with a mixture of its own.
        imitation: For `guided`, a surrogate in the likelihood's place.
        laps: How far a `guided` step goes on the surrogate.
    """

    likelihood: ProbitLikelihood
    beta: float
    warp: Warp
    mixture: Mixture
    whole: Mixture
    generator: torch.Generator
    dynamics: Dynamics | None = None
    parts: Sequence[tuple[Tensor, Mixture]] = ()
    imitation: ProbitLikelihood | None = None
    laps: int = 1

    @classmethod
    def fitted(
        cls,
        likelihood: ProbitLikelihood,
        beta: float,
        points: Tensor,
        size: float,
        generator: torch.Generator,
    ) -> "Moves":
        """With proposals shaped like `points`, which are worth `size` draws in each group."""
        warp = Warp.fit(points, size)
        mixture = fit(warp.forward(points)[0], size, generator)
        return cls(likelihood, beta, warp, mixture, fit_one(points, size), generator)

    def with_parts(self, parts: Sequence[Sequence[int]], points: Tensor, size: float) -> "Moves":
        """With a mixture for each of these groups of coordinates. See `fitted` for the rest."""
        warped = self.warp.forward(points)[0]
        indices = [torch.tensor(part, device=points.device) for part in parts]
        return replace(
            self, parts=[(x, fit(warped[..., x], size, self.generator)) for x in indices]
        )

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

    def independent(self, particles: Particles, length: float = 0.0) -> Step:
        """Propose a fresh draw from the mixture. The step holds both points' importance weights."""
        points, log_jacobian = self.warp.forward(particles.points)
        proposal = self.mixture.sample(points.shape[1], self.generator)
        return self._unwarp(particles, proposal, self.mixture.log_density(points) + log_jacobian)

    def redraw(self, particles: Particles, length: float = 0.0) -> Step:
        """Propose a fresh draw of one of the `parts`, chosen at random, and keep the others.

        A fresh draw of everything must suit every part at once. This one is accepted far more
        often, and so takes chains between the branches of one part.
        """
        points, here = self.warp.forward(particles.points)
        chosen = (len(self.parts) * uniform(here, self.generator, *here.shape)).long()
        warped, odds = points, torch.zeros_like(here)
        for number, (index, mixture) in enumerate(self.parts):
            fresh = mixture.sample(points.shape[1], self.generator)
            change = mixture.log_density(fresh) - mixture.log_density(points[..., index])
            warped = points.index_copy(2, index, fresh).where((chosen == number)[..., None], warped)
            odds = change.where(chosen == number, odds)
        proposal, log_jacobian = self.warp.backward(warped)
        return self._accept(particles, proposal, here, odds + log_jacobian)

    def pcn(self, particles: Particles, length: float) -> Step:
        """t-preconditioned Crank–Nicolson within one component, chosen by its responsibility.

        The proposal is reversible under the whole mixture, which so takes its place in the odds.
        `length` is an angle in radians. At a right angle this would be an independent step.
        """
        points, log_jacobian = self.warp.forward(particles.points)
        log_density, distance = self.mixture.components(points)
        chosen = categorical(log_density, self.generator)
        mean, noise = self.mixture.mean_and_noise(chosen, self.generator)
        scale = (DEGREES + distance.gather(-1, chosen[..., None])) / chi_square(
            points, DEGREES + points.shape[-1], self.generator
        )
        turn = self._varied(points, length)
        proposal = mean + turn.cos() * (points - mean) + turn.sin() * scale.sqrt() * noise
        return self._unwarp(particles, proposal, log_density.logsumexp(-1) + log_jacobian)

    def hamiltonian(self, particles: Particles, length: float) -> Step:
        """Propose the end of a Hamiltonian trajectory, whose leapfrogs have this `length`."""
        assert self.dynamics
        points = particles.points
        steps = self._varied(points, length).flatten(0, 1)
        end = self.dynamics.follow(points.flatten(0, 1), steps, self.generator)
        return self._accept(particles, *(part.unflatten(0, points.shape[:2]) for part in end))

    def guided(self, particles: Particles, length: float) -> Step:
        """Propose the end of many steps on the surrogate, which cost no call of the likelihood.

        A lap reads the same backwards, so the whole walk is reversible under the surrogate's
        posterior. That so takes the proposal's place in the odds.
        """
        assert self.imitation
        way_out = [Moves.independent, Moves.redraw] if self.parts else [Moves.independent]
        lap = [*way_out, Moves.hamiltonian, *reversed(way_out)]
        imitated = replace(self, likelihood=self.imitation)
        start = end = self.imitation.particles(particles.points)
        for move in self.laps * lap:
            end = move(imitated, end, length).particles
        here, there = (x.tempered(self.beta) + log_prior(x.points) for x in (start, end))
        return self._accept(particles, end.points, here, there)

    def _varied(self, points: Tensor, length: float) -> Tensor:
        """Lengths around `length`, so that particles in narrow places move too."""
        return length * (0.3 + uniform(points, self.generator, *points.shape[:2], 1))

    def _unwarp(self, particles: Particles, warped: Tensor, here: Tensor) -> Step:
        proposal, log_jacobian = self.warp.backward(warped)
        there = self.mixture.log_density(warped) + log_jacobian
        return self._accept(particles, proposal, here, there)

    def _accept(self, particles: Particles, points: Tensor, here: Tensor, there: Tensor) -> Step:
        proposal = self.likelihood.particles(points)
        current = particles.tempered(self.beta) + log_prior(particles.points) - here
        proposed = proposal.tempered(self.beta) + log_prior(points) - there
        accepted = uniform(current, self.generator, *current.shape).log() < proposed - current
        return Step(proposal.where(accepted, particles), proposal, accepted, current, proposed)
