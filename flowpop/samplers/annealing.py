"""The SMC's way from the prior to the posterior, through prior × L^β for rising β."""

import torch

from flowpop.samplers import estimates
from flowpop.samplers.base import Draws
from flowpop.samplers.moves import Particles
from flowpop.samplers.populations import ISLANDS, each_population
from flowpop.samplers.probit import ProbitLikelihood, to_probit
from flowpop.samplers.randomness import resample
from flowpop.samplers.smc_state import State
from flowpop.samplers.trail import WAYPOINT_SIZE

# The share of the effective sample size that a rise in β keeps.
_KEPT = 0.4
# A rise that would end above this goes on to β = 1, since a further temperature would add little.
_NEARLY_ONE = 0.85
# Chains have moved enough once no correlation with their start at this temperature is higher.
_MOST_CORRELATION = 0.55
# Where few prior draws have L > 0, their copies make so many steps to spread over the support.
_SPREADING_STEPS = 45


def from_prior(likelihood: ProbitLikelihood, chains: int, generator: torch.Generator) -> State:
    """The state at β = 0, with so many `chains` on each island."""
    points, log_likelihood, _ = likelihood.draw_prior(ISLANDS * chains, generator)
    index = torch.arange(ISLANDS * chains, device=points.device).view(-1, ISLANDS).T
    # Too few draws are repeated, each on one island if there are enough for that.
    index = index % (len(points) // ISLANDS * ISLANDS or len(points))
    state = _starting_at(Particles(points[index], log_likelihood[index]), likelihood)
    state.scarce = len(points) < ISLANDS * chains / 2
    return state


def from_first_half(
    likelihood: ProbitLikelihood, first: Draws, generator: torch.Generator
) -> State:
    """The state at β = 1, with the chains of `first` resampled to suit this `likelihood`."""
    points = to_probit(first.points).unflatten(0, (ISLANDS, -1))
    particles = Particles(points, likelihood(points))
    log_weight = particles.log_likelihood - first.log_likelihood.view(ISLANDS, -1)
    particles = particles.take(resample(log_weight, points.shape[1], generator))
    state = _starting_at(particles, likelihood)
    _add_waypoint(state)
    state.beta, state.pooled = 1.0, True
    state.tried = Particles(*first.tried) if first.tried else state.tried
    return state


def _starting_at(particles: Particles, likelihood: ProbitLikelihood) -> State:
    points = particles.points
    return State(
        particles=particles,
        memory=particles,
        leads=particles,
        tried=particles.single(),
        history=[particles],
        waypoints=points.new_empty(0, WAYPOINT_SIZE, likelihood.dimension),
        log_weights=points.new_empty(0, 2, *points.shape[:2]),
        scarce=False,
        calls=likelihood.calls,
    )


def has_moved(state: State) -> bool:
    """Whether the chains have moved far enough from where they began at this temperature."""
    if state.beta == 0:
        return not state.scarce or state.steps >= _SPREADING_STEPS
    return correlation(state) < _MOST_CORRELATION


def correlation(state: State) -> float:
    """The highest correlation of a coordinate, or ln L, with its start at this temperature."""
    pairs = zip(each_population(state.history[0]), each_population(state.particles), strict=True)
    correlations = torch.stack([estimates.correlations(*pair) for pair in pairs])
    return float(correlations.mean(0).max())


def raise_beta(state: State, generator: torch.Generator, *, at_once: bool) -> None:
    """Go to the next temperature, or `at_once` to β = 1, and resample each island."""
    _add_waypoint(state)
    beta = min(
        1.0 if at_once else estimates.next_beta(own.log_likelihood, state.beta, _KEPT)
        for own in each_population(state.particles)
    )

    beta = 1.0 if beta > _NEARLY_ONE else beta

    def resampled(particles: Particles) -> Particles:
        log_weight = (beta - state.beta) * particles.log_likelihood
        return particles.take(resample(log_weight, log_weight.shape[1], generator))

    state.particles, state.memory = resampled(state.particles), resampled(state.memory)
    state.beta, state.steps, state.travelled = beta, 0, 0.0
    state.history, state.times, state.trained_steps = [state.particles], [0], 0


def _add_waypoint(state: State) -> None:
    flat = state.particles.points.flatten(0, 1)
    waypoint = flat[:: len(flat) // WAYPOINT_SIZE][:WAYPOINT_SIZE]
    state.waypoints = torch.cat([state.waypoints, waypoint[None]])
