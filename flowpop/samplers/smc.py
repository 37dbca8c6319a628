"""Tempered sequential Monte Carlo, batched, on any device.

Two independent populations of chains anneal from the prior to the posterior. In a last stage they
move until their draws are nearly independent, and each searches for modes that it has missed. The
run has converged when the two agree. If they do not, it starts again with more chains.
"""

import logging
import math
from functools import partial
from typing import Literal

import torch
from pydantic import Field

from flowpop.devices import is_first_rank
from flowpop.files import fingerprint
from flowpop.progress import Stage
from flowpop.samplers import estimates, populations
from flowpop.samplers.base import Draws, Problem
from flowpop.samplers.moves import LEAPFROGS, Moves, Particles
from flowpop.samplers.peaks import best_leads, missed_peaks
from flowpop.samplers.populations import ISLANDS, Evidence, each_population, partners
from flowpop.samplers.probit import Evaluate, ProbitLikelihood, to_cube
from flowpop.samplers.randomness import generator_for, resample, shuffled
from flowpop.samplers.ranks import on_all_ranks
from flowpop.samplers.smc_state import State
from flowpop.samplers.trail import WAYPOINT_SIZE, lay_trail
from flowpop.sections import Section

logger = logging.getLogger(__name__)

_STATE_LAYOUT = 2
_KEPT = 0.4  # Of the effective sample size, from one temperature to the next.
_WARM_CORRELATION = 0.5
_PILOT_STEPS = 6
_EFFECTIVE_SHARE = 0.8  # Of the points returned.
_DRAWS_PER_CHAIN = 3
_LEAST_CALLS = 15  # For each point returned. Fewer would leave too few leads to narrow modes.
_ATTEMPTS = 3
_GROWTH = 3  # Of the number of chains, from one attempt to the next.
_BLOCK_STEPS = 3
_LAST_BLOCKS = 3  # At least, so that the evidence has enough proposals.
_MOST_BLOCKS = 24  # In the history, before it is thinned.
_SPREADING_STEPS = 45
_EVIDENCE_STEPS = 60
_MEMORY = 3000
_ACCEPTANCE = {"pcn": 0.35, "hmc": 0.6}
_COST = {"independent": 1, "pcn": 1, "hmc": 3 * LEAPFROGS + 1}


class SMC(Section):
    """The default sampler.

    Attributes:
        particles: How many points are returned.
        moves: The kind of local step.
        max_steps: The steps allowed at one temperature, and for each of a chain's draws in the
            last stage. A run that needs more ends early, not converged.
        pilot: Only find the posterior's region, roughly. `SMC(particles=500, pilot=True)` anneals
            with fewer steps and stops soon after β = 1: about 30,000 calls for 14 parameters. It
            resumes like any run. Its points may repeat and are not checked, so its `trouble` is
            never None.
    """

    particles: int = Field(default=3000, ge=100, le=1_000_000)
    moves: Literal["auto", "pcn", "hmc"] = "auto"
    max_steps: int = Field(default=600, ge=1)
    pilot: bool = False

    def sample(self, problem: Problem) -> Draws:
        """Draw from the posterior of `problem`, and estimate its evidence."""
        return on_all_ranks(problem, partial(self._sample, problem))

    def _sample(self, problem: Problem, evaluate: Evaluate) -> Draws:
        likelihood = ProbitLikelihood(evaluate, problem.dimension, problem.device)
        stream = partial(generator_for, problem.seed, device=problem.device)
        path = problem.state_dir and problem.state_dir / "smc.safetensors"
        settings = problem.seed, problem.dimension, problem.device.type, self.model_dump()
        key = fingerprint(problem.key, _STATE_LAYOUT, *settings)
        state = State.load(path, key, problem.device) or self._begin(likelihood, stream("prior"), 0)
        likelihood.calls, done = state.calls, 0.0
        while not state.finished:
            generator = stream(state.calls)
            if not state.last_stage and (state.trouble or self._is_warm(state)):
                self._next_stage(state, generator)
            moves = self._move(state, likelihood, generator)
            if state.last_stage:
                state = self._review(state, moves)
            elif state.steps >= self.max_steps and not self._is_warm(state):
                state.trouble = self._out_of_steps()
            state.calls = likelihood.calls
            if path and is_first_rank():
                state.save(path, key)
            done = max(done, _fraction_done(state))
            problem.progress(_stage(state), done)
        draws = self._finish(state, likelihood, stream("finish"))
        problem.progress(_stage(state), 1.0)
        return draws

    def _begin(
        self, likelihood: ProbitLikelihood, generator: torch.Generator, attempt: int
    ) -> State:
        wanted = math.ceil(self.particles / (_DRAWS_PER_CHAIN * ISLANDS))
        chains = max(wanted, 5 * likelihood.dimension, 125) * _GROWTH**attempt
        points, log_likelihood, _ = likelihood.draw_prior(ISLANDS * chains, generator)
        index = torch.arange(ISLANDS * chains, device=points.device).view(-1, ISLANDS).T
        # Too few draws are repeated, each on one island if there are enough for that.
        index = index % (len(points) // ISLANDS * ISLANDS or len(points))
        particles = Particles(points[index], log_likelihood[index])
        return State(
            particles=particles,
            history=particles,
            memory=particles,
            leads=particles,
            waypoints=points.new_empty(0, WAYPOINT_SIZE, likelihood.dimension),
            log_weights=points.new_empty(0, 2, ISLANDS, chains),
            scarce=len(points) < ISLANDS * chains / 2,
            calls=likelihood.calls,
            attempt=attempt,
        )

    def _is_warm(self, state: State) -> bool:
        """Whether the chains have moved enough at this temperature."""
        if state.beta == 0:
            # Where few prior draws had L > 0, their copies first spread over the support.
            return not state.scarce or state.steps >= _SPREADING_STEPS
        if self.pilot:
            return state.steps >= _PILOT_STEPS
        pairs = zip(*map(each_population, (state.snapshots[0], state.particles)), strict=True)
        correlations = torch.stack([estimates.correlations(*pair) for pair in pairs])
        return bool(correlations.mean(0).max() < _WARM_CORRELATION)

    def _next_stage(self, state: State, generator: torch.Generator) -> None:
        """Raise β and resample. At β = 1, begin the last stage instead."""
        particles, memory = state.particles, state.memory
        flat = particles.points.flatten(0, 1)
        waypoint = flat[:: len(flat) // WAYPOINT_SIZE][:WAYPOINT_SIZE]
        state.waypoints = torch.cat([state.waypoints, waypoint[None]])
        state.last_stage = state.beta == 1 or bool(state.trouble)
        beta = 1.0
        if not state.last_stage:
            beta = min(
                estimates.next_beta(own.log_likelihood, state.beta, _KEPT)
                for own in each_population(particles)
            )
        if beta > state.beta:
            state.particles, state.memory = (
                own.take(
                    resample(
                        (beta - state.beta) * own.log_likelihood, own.points.shape[1], generator
                    )
                )
                for own in (particles, memory)
            )
        state.history = state.particles
        state.beta, state.stage, state.steps = beta, state.stage + 1, 0

    def _move(
        self, state: State, likelihood: ProbitLikelihood, generator: torch.Generator
    ) -> Moves:
        """A block of steps under fixed proposals. Only after it are values read from the device."""
        worth = estimates.distinct(state.memory.points) / ISLANDS
        moves = Moves.fitted(
            likelihood, state.beta, partners(state.memory.points), worth, generator
        )
        if state.peaks:
            moves = moves.including(state.peaks)
        visited = [state.memory] if state.steps or state.last_stage else []
        log_weights, leads, measured = [state.log_weights], [state.leads], {}
        plan = self._plan(state, likelihood.dimension) * state.stride
        for number, kind in enumerate(plan):
            if kind == "independent":
                step = moves.independent(state.particles)
                leads.append(step.proposal)
                if state.last_stage:
                    log_weights.append(torch.stack([step.current, step.proposed])[None])
            else:
                step = getattr(moves, kind)(state.particles, state.angles[kind])
            measured[kind] = (
                step.accepted.double().mean(),
                estimates.jump(state.particles, step.particles),
            )
            state.particles = step.particles
            if (number + 1) % state.stride == 0:
                visited.append(step.particles)

        likelihood.check()
        for kind, (acceptance, jump) in measured.items():
            state.gains[kind] = float(jump) / _COST[kind]
            if kind in state.angles:
                change = math.exp(2 * (float(acceptance) - _ACCEPTANCE[kind]))
                state.angles[kind] = min(1.3, state.angles[kind] * change)
        state.memory = Particles(
            *(part[:, -_MEMORY:].contiguous() for part in Particles.joined(visited))
        )
        state.leads = best_leads(moves, Particles.joined(leads))
        state.log_weights = torch.cat(log_weights)[-_EVIDENCE_STEPS:]
        if state.last_stage:
            state.history = Particles.joined([state.history, state.particles])
        state.steps += len(plan)
        logger.debug("β %.3g, %d steps: %s", state.beta, state.steps, state.gains)
        return moves

    def _plan(self, state: State, dimension: int) -> list[str]:
        """An independent step, which crosses between modes, a local one, and the better of them."""
        local = self.moves
        if local == "auto":
            local = "pcn"
        better = max("independent", local, key=lambda kind: state.gains.get(kind, 0.0))
        return ["independent", local, better]

    def _review(self, state: State, moves: Moves) -> State:
        """After a block of the last stage: go on, finish, or return the start of a new attempt."""
        snapshots, draws = state.snapshots, state.draws(self.particles)
        blocks, effort = len(snapshots) - 1, self.particles * _GROWTH**state.attempt
        if self.pilot and blocks >= _LAST_BLOCKS:
            state.finished, state.trouble = True, "This was a pilot run, whose draws are rough."
            return state
        mixed = (
            blocks >= _LAST_BLOCKS
            and moves.likelihood.calls >= _LEAST_CALLS * effort
            and state.steps >= 2 * state.mixed_after
            and self._effective_size(state) >= _EFFECTIVE_SHARE * self.particles
        )
        if state.trouble or (not mixed and state.steps >= self.max_steps * len(draws)):
            state.finished, state.trouble = True, self._out_of_steps()
            return state
        full = blocks == _MOST_BLOCKS
        if (mixed or full) and (peaks := missed_peaks(moves, state.leads, state.particles)):
            logger.debug("Missed peaks of weight %s", peaks.log_weight.exp().sum(1))
            state.peaks = state.peaks.joined(peaks) if state.peaks else peaks
            state.history, state.log_weights, state.stride = (
                state.particles,
                state.log_weights[:0],
                1,
            )
            return state
        if mixed:
            evidences = _evidences(state)
            trouble = populations.disagreement(draws, evidences) or _lost_evidence(state, evidences)
            logger.debug("Mixed after %d steps. %s", state.steps, trouble)
            if not trouble or (state.mixed_after and state.attempt + 1 == _ATTEMPTS):
                state.finished, state.trouble = True, trouble
                return state
            if state.mixed_after:
                again = self._begin(moves.likelihood, moves.generator, state.attempt + 1)
                again.highest = max([list(max(evidences)), state.highest or []])
                return again
            state.mixed_after = state.steps
        if full:
            state.history, state.stride = Particles.joined(snapshots[::2]), 2 * state.stride
        return state

    def _out_of_steps(self) -> str:
        return f"The sampler's chains had not mixed after max_steps = {self.max_steps:,}."

    def _effective_size(self, state: State) -> float:
        draws = state.draws(self.particles)
        worth = populations.effective_size(state.snapshots[0], draws)
        # Returning only some of the draws adds the variance of that choice.
        return 1 / (1 / worth + 1 / self.particles - 1 / (len(draws) * ISLANDS * state.chains))

    def _finish(
        self, state: State, likelihood: ProbitLikelihood, generator: torch.Generator
    ) -> Draws:
        evidence = populations.pooled(_evidences(state))
        draws = Particles.joined(state.draws(self.particles))
        points, log_likelihood = (part.flatten(0, 1) for part in draws)
        order = shuffled(torch.arange(len(points), device=points.device), generator)[
            : self.particles
        ]
        points = points[order]
        trail, density = lay_trail(likelihood, state.waypoints, points, evidence.value, generator)
        return Draws(
            points=to_cube(points),
            log_likelihood=log_likelihood[order],
            log_evidence=evidence.value,
            log_evidence_error=evidence.error,
            effective_size=self._effective_size(state),
            calls=likelihood.calls,
            trail=trail,
            trail_log_density=density,
            trouble=state.trouble or None,
        )


def _evidences(state: State) -> list[Evidence]:
    # Earlier steps remember the start, which chains share: the error would miss that scatter.
    return populations.evidences(state.log_weights[len(state.log_weights) // 2 :])


def _lost_evidence(state: State, evidences: list[Evidence]) -> str:
    """Populations also agree if both miss a mode. An earlier one's higher ln Z shows that."""
    now = populations.pooled(evidences)
    if state.highest and Evidence(*state.highest).exceeds(now):
        return f"The sampler found ln Z = {state.highest[0]:.2f} once, but {now.value:.2f} later."
    return ""


def _stage(state: State) -> Stage:
    attempt = f", attempt {state.attempt + 1} of at most {_ATTEMPTS}" if state.attempt else ""
    return Stage("Sampling", f"temperature β = {state.beta:.2g}, {state.calls:,} calls{attempt}")


def _fraction_done(state: State) -> float:
    if state.last_stage:
        return 1 - 0.5 * 0.95**state.steps
    return 0.5 * state.beta**0.25
