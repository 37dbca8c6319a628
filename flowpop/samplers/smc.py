"""Tempered sequential Monte Carlo, batched, on any device.

A small population anneals from the prior to the posterior. In a last stage it grows to full size
and moves until it has forgotten where it began. The particles live on two islands, and each
island's proposals are fitted to the other's points: a proposal fitted to the particles that it
moves would bias them.
"""

import logging
import math
from functools import partial
from typing import Literal

import torch
from pydantic import Field

from flowpop.devices import is_first_rank
from flowpop.files import fingerprint
from flowpop.samplers import estimates
from flowpop.samplers.base import Draws, Problem
from flowpop.samplers.moves import LEAPFROGS, Moves, Particles
from flowpop.samplers.randomness import generator_for, resample, shuffled
from flowpop.samplers.ranks import on_all_ranks
from flowpop.samplers.smc_state import State
from flowpop.samplers.target import Evaluate, Target, to_cube
from flowpop.samplers.trail import WAYPOINT_SIZE, lay_trail
from flowpop.sections import Section

logger = logging.getLogger(__name__)

_KEPT = 0.4  # Of the effective sample size, from one temperature to the next.
_WARM_CORRELATION = 0.5
_LAST_CORRELATION = 0.08
_BLOCK_STEPS = 3
_LAST_BLOCKS = 3  # At least, so that the evidence has enough proposals.
_SPREADING_BLOCKS = 15
_MEMORY = 4000
_GRADIENT_DIMENSIONS = 16
_BEST_HMC_GAIN = 0.08  # With every path accepted. Above this, pCN wins without a trial.
_ACCEPTANCE = {"pcn": 0.35, "hmc": 0.6}
_COST = {"independent": 1, "pcn": 1, "hmc": 3 * LEAPFROGS + 1}


class SMC(Section):
    """`particles` points are returned. A stage that needs over `max_steps` ends the run early."""

    particles: int = Field(default=3000, ge=100, le=1_000_000)
    moves: Literal["auto", "pcn", "hmc"] = "auto"
    max_steps: int = Field(default=600, ge=1)

    def sample(self, problem: Problem) -> Draws:
        return on_all_ranks(problem, partial(self._sample, problem))

    def _sample(self, problem: Problem, evaluate: Evaluate) -> Draws:
        target = Target(evaluate, problem.dimension, problem.device)
        stream = partial(generator_for, problem.seed, device=problem.device)
        path = problem.state_dir and problem.state_dir / "smc.safetensors"
        key = fingerprint(
            problem.key, problem.seed, problem.dimension, problem.device.type, self.model_dump()
        )
        state = State.load(path, key, problem.device) or self._begin(target, stream("prior"))
        target.calls = state.calls
        while not (state.last_stage and (state.stalled or self._has_mixed(state))):
            generator = stream([state.stage, state.blocks])
            if state.stalled or self._has_mixed(state):
                self._next_stage(state, generator)
            self._move(state, target, generator)
            if _BLOCK_STEPS * state.blocks >= self.max_steps and not self._has_mixed(state):
                state.stalled = True
            if path and is_first_rank():
                state.save(path, key)
            problem.progress("Sampling", _fraction_done(state))
        draws = self._finish(state, target, stream("finish"))
        problem.progress("Sampling", 1.0)
        return draws

    def _island_size(self, dimension: int) -> int:
        """While annealing."""
        return max(self.particles // 6, 10 * dimension, 250)

    def _begin(self, target: Target, generator: torch.Generator) -> State:
        size = self._island_size(target.dimension)
        points, log_likelihood, tried = target.draw_prior(2 * size, generator)
        index = torch.arange(2 * max(size, len(points) // 2), device=points.device) % len(points)
        particles = Particles(
            points[index].unflatten(0, (2, -1)), log_likelihood[index].view(2, -1)
        )
        return State(
            particles=particles,
            start=particles,
            memory=particles,
            waypoints=points.new_empty(0, WAYPOINT_SIZE, target.dimension),
            weights=points.new_empty(0, 2, 2 * math.ceil(self.particles / 2)),
            log_evidence=math.log(len(points) / tried),
            scarce=len(points) < size,
            calls=target.calls,
        )

    def _has_mixed(self, state: State) -> bool:
        if state.beta == 0:
            # Where few prior draws had L > 0, their copies first spread over the support.
            return not state.scarce or state.blocks >= _SPREADING_BLOCKS
        if not state.last_stage:
            return state.correlation < _WARM_CORRELATION
        # A measured correlation has noise of its own, which few particles could not get below.
        limit = max(_LAST_CORRELATION, 3 / math.sqrt(self.particles))
        return state.blocks >= _LAST_BLOCKS and state.correlation < limit

    def _next_stage(self, state: State, generator: torch.Generator) -> None:
        """Raise β and resample; at β = 1, grow the population instead."""
        particles, memory = state.particles, state.memory
        flat = particles.points.flatten(0, 1)
        waypoint = flat[:: len(flat) // WAYPOINT_SIZE][:WAYPOINT_SIZE]
        state.waypoints = torch.cat([state.waypoints, waypoint[None]])
        state.last_stage = state.beta == 1
        if state.last_stage or state.stalled:
            beta = 1.0
        else:
            beta = estimates.next_beta(particles.log_likelihood, state.beta, _KEPT)
        step = beta - state.beta
        log_weight = step * particles.log_likelihood
        state.log_evidence += float(log_weight.logsumexp((0, 1))) - math.log(log_weight.numel())
        size = (
            math.ceil(self.particles / 2) if state.last_stage else self._island_size(flat.shape[1])
        )
        state.particles = state.start = particles.take(resample(log_weight, size, generator))
        state.memory = memory.take(
            resample(step * memory.log_likelihood, memory.points.shape[1], generator)
        )
        state.beta, state.stage, state.blocks = beta, state.stage + 1, 0

    def _move(self, state: State, target: Target, generator: torch.Generator) -> None:
        """A block of steps under fixed proposals. Only after it are values read from the device."""
        others, worth = state.memory.points.flip(0), estimates.distinct(state.memory.points) / 2
        moves = Moves.fitted(target, state.beta, others, worth, generator)
        visited = [state.memory] if state.blocks or state.last_stage else []
        weights, measured = [state.weights], {}
        for kind in self._plan(state, target.dimension):
            if kind == "independent":
                step = moves.independent(state.particles)
                if state.last_stage:
                    weights.append(torch.stack([step.current, step.proposed]).view(1, 2, -1))
            else:
                step = getattr(moves, kind)(state.particles, state.angles[kind])
            measured[kind] = (
                step.accepted.double().mean(),
                estimates.jump(state.particles, step.particles),
            )
            state.particles = step.particles
            visited.append(step.particles)

        target.check()
        for kind, (acceptance, jump) in measured.items():
            state.gains[kind] = float(jump) / _COST[kind]
            if kind in state.angles:
                change = math.exp(2 * (float(acceptance) - _ACCEPTANCE[kind]))
                state.angles[kind] = min(1.3, state.angles[kind] * change)
        state.memory = Particles(
            *(torch.cat(part, 1)[:, -_MEMORY:].contiguous() for part in zip(*visited, strict=True))
        )
        state.weights = torch.cat(weights)
        state.correlation = float(estimates.correlations(state.start, state.particles).max())
        state.blocks, state.calls = state.blocks + 1, target.calls
        logger.debug("β %.3g: correlation %.2f, %s", state.beta, state.correlation, state.gains)

    def _plan(self, state: State, dimension: int) -> list[str]:
        """An independent step, which crosses between modes, a local one, and the better of them."""
        local = self.moves
        if local == "auto":
            slow = state.gains.get("pcn", math.inf) < _BEST_HMC_GAIN
            if not (slow and dimension >= _GRADIENT_DIMENSIONS) or state.blocks % 8 == 0:
                local = "pcn"
            elif state.blocks % 8 == 1:
                local = "hmc"
            else:
                local = max("pcn", "hmc", key=lambda kind: state.gains.get(kind, math.inf))
        better = max("independent", local, key=lambda kind: state.gains.get(kind, 0.0))
        return ["independent", local, better]

    def _finish(self, state: State, target: Target, generator: torch.Generator) -> Draws:
        # Earlier steps remember the start, which chains share: the error would miss that scatter.
        settled = state.weights[2 * len(state.weights) // 3 :]
        log_evidence, error = estimates.bridge(settled[:, 0], settled[:, 1])
        logger.debug("ln Z %.3f by tempering, %.3f by bridge", state.log_evidence, log_evidence)
        points, log_likelihood = (part.flatten(0, 1) for part in state.particles)
        order = shuffled(torch.arange(self.particles, device=points.device), generator)
        points = points[order]
        trail, density = lay_trail(target, state.waypoints, points, log_evidence, generator)
        # What the particles remember of their start is worth only as much as that start was.
        remembered, start = state.correlation**2, self._island_size(target.dimension) / 2
        return Draws(
            points=to_cube(points),
            log_likelihood=log_likelihood[order],
            log_evidence=log_evidence,
            log_evidence_error=error,
            effective_size=1 / ((1 - remembered) / estimates.distinct(points) + remembered / start),
            converged=not state.stalled,
            calls=target.calls,
            trail=trail,
            trail_log_density=density,
        )


def _fraction_done(state: State) -> float:
    if state.last_stage:
        return 1 - 0.5 * 0.85**state.blocks
    return 0.5 * state.beta**0.25
