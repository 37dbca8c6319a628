"""Tempered sequential Monte Carlo (SMC), batched, on any device.

Two independent populations of Markov chains anneal from the prior to the posterior, through
prior × L^β. There each searches for narrow modes that it has missed, and the two are compared. If
they disagree, the run starts again with more chains. Once they agree they share their proposals,
and move until their draws are nearly independent. At any β, if the chains prove slow, a network
learns the likelihood and steers longer steps.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from flowpop.devices import is_first_rank
from flowpop.files import fingerprint
from flowpop.progress import Stage
from flowpop.samplers import annealing, guidance, populations
from flowpop.samplers.base import Draws, Problem
from flowpop.samplers.blocks import fit_moves, run_block
from flowpop.samplers.moves import Moves, Particles
from flowpop.samplers.peaks import missed_peaks
from flowpop.samplers.populations import ISLANDS, Evidence
from flowpop.samplers.probit import Evaluate, ProbitLikelihood, to_cube
from flowpop.samplers.randomness import generator_for, shuffled
from flowpop.samplers.ranks import on_all_ranks
from flowpop.samplers.smc_state import State
from flowpop.samplers.trail import lay_trail
from flowpop.sections import Section

logger = logging.getLogger(__name__)

StopIf = Callable[[Tensor], bool]
"""Takes the chains' points (chain, dimension) in the unit cube, and says whether to stop."""

HALF_WAY = "The run was stopped half way."
"""The `trouble` of a run that its `stop_if` ended."""

# State that was saved in another layout is not resumed.
_STATE_LAYOUT = 4
# The state is saved each time that the calls have grown by this share, so a kill loses no more.
_SHARE_BETWEEN_SAVES = 0.1
_DRAWS_PER_CHAIN = 3
# After so many steps at β = 1, twice the points are returned. That about halves the steps that slow
# chains need for the same effective size.
_SLOW_STEPS = 90
# Long tails get further draws, but only within so many steps.
_STEPS_FOR_TAILS = 270
# The least chains on each island. Fewer cannot fit a proposal.
_LEAST_CHAINS = 125
_CHAINS_PER_PARAMETER = 10
# The effective sample size that a run must reach, as a share of the points that it returns.
_EFFECTIVE_SHARE = 0.8
# The steps at each temperature of a pilot run.
_PILOT_STEPS = 6
# The least steps at β = 1, so that the evidence has enough proposals.
_LEAST_LAST_STEPS = 9
# The least steps before the search for missed modes. With fewer, no proposal may come near one.
_STEPS_BEFORE_SEARCH = 45
# The steps for chains to move into a mode that the search has found.
_MIGRATION_STEPS = 30
# After so many steps and below this correlation with their start, chains have mixed as well as they
# will.
_MIXED_STEPS = 45
_MIXED_CORRELATION = 0.15
# If the populations disagree, the run starts again with this many times as many chains.
_GROWTH = 3
_ATTEMPTS = 3


class SMC(Section):
    """The default sampler: tempered sequential Monte Carlo.

    Attributes:
        particles: How many points are returned. Their effective sample size is at least 80% of
            this. Where the chains mix slowly, twice the points are returned to reach that size.
            If such a posterior also has long tails, up to four times as many are.
        moves: The kind of local step: preconditioned Crank–Nicolson ("pcn"), which needs no
            gradients, or Hamiltonian Monte Carlo ("hmc"). "auto" starts with "pcn". If that is
            slow, it turns to Hamiltonian steps on a network that imitates the likelihood.
        max_steps: The steps allowed at one temperature, and three times as many at β = 1. A
            run that needs more ends early, with `Draws.trouble`.
        pilot: Only find the posterior's region, roughly, with fewer steps at each temperature. The
            points may repeat, they may miss a small part of the posterior, and nothing is checked.
            So a pilot run always reports `trouble`.
    """

    particles: int = Field(default=3200, ge=100, le=1_000_000)
    moves: Literal["auto", "pcn", "hmc"] = "auto"
    max_steps: int = Field(default=600, ge=1)
    pilot: bool = False

    def sample(self, problem: Problem, stop_if: StopIf | None = None) -> Draws:
        """Draw from the posterior of `problem`, and estimate its evidence.

        Args:
            problem: The likelihood on the unit cube.
            stop_if: Is asked once, when the two populations first agree. The chains then cover the
                posterior, but are not yet independent. If it says so, they are returned as they
                stand, with the trouble `HALF_WAY`, and `second_half` can finish the run.

        Raises:
            NoSupport: The likelihood is zero on every prior draw that was tried.
            UndefinedLikelihood: The likelihood gave NaN or +inf.
        """
        return on_all_ranks(problem, partial(self._sample, problem, stop_if, None))

    def glimpse(self, problem: Problem) -> Draws:
        """The chains as soon as they cover the posterior, whether or not the populations agree.

        It is closer than a pilot run, but unchecked too. Its trouble is `HALF_WAY`, at best.
        """
        return on_all_ranks(problem, partial(self._sample, problem, _at_once, None))

    def second_half(self, problem: Problem, first: Draws) -> Draws:
        """Finish a run that stopped half way, `first`, with a slightly different likelihood."""
        draws = on_all_ranks(problem, partial(self._sample, problem, None, first))
        # Only the first half has seen the way from the prior.
        return replace(
            draws,
            calls=first.calls + draws.calls,
            trail=first.trail,
            trail_log_density=first.trail_log_density,
        )

    def _sample(
        self, problem: Problem, stop_if: StopIf | None, first: Draws | None, evaluate: Evaluate
    ) -> Draws:
        likelihood = ProbitLikelihood(evaluate, problem.dimension, problem.device)
        stream = partial(generator_for, problem.seed, device=problem.device)
        path = problem.state_dir and problem.state_dir / "smc.safetensors"
        settings = problem.seed, problem.dimension, problem.device.type, self.model_dump()
        key = fingerprint(problem.key, _STATE_LAYOUT, bool(stop_if), *settings)
        state = State.load(path, key, problem.device) or (
            annealing.from_first_half(likelihood, first, stream("second half"))
            if first
            else self._begin(likelihood, stream("prior"))
        )
        likelihood.calls, next_save = state.calls, 0.0

        def report() -> None:
            problem.progress(self._stage(state, likelihood.calls), state.done)

        while not state.finished:
            generator = stream(state.calls)
            if state.beta < 1 and (state.trouble or self._has_moved(state)):
                annealing.raise_beta(state, generator, at_once=bool(state.trouble))
            if self.moves == "auto" and not self.pilot and guidance.needs_training(state):
                guidance.train(state, generator, report)
            moves = fit_moves(state, likelihood, generator)
            local = "hmc" if self.moves == "hmc" else "guided" if state.surrogate else "pcn"
            run_block(state, moves, local, report)
            if state.beta == 1:
                was_pooled, state = state.pooled, self._review(state, moves)
                just_agreed = state.pooled and not (was_pooled or state.trouble)
                is_due = just_agreed or (stop_if is _at_once and state.searched)
                if is_due and stop_if and stop_if(to_cube(state.particles.points.flatten(0, 1))):
                    state.finished, state.trouble = True, HALF_WAY
            elif state.steps >= self.max_steps and not self._has_moved(state):
                state.trouble = self._out_of_steps()
            state.calls, state.done = likelihood.calls, max(state.done, self._done(state))
            if path and is_first_rank() and (state.finished or state.calls >= next_save):
                state.save(path, key)
                next_save = state.calls * (1 + _SHARE_BETWEEN_SAVES)
        draws = self._finish(state, likelihood, stream("finish"))
        if state.trouble == HALF_WAY:
            # In the order of their islands, as `second_half` needs them.
            points, log_likelihood = (part.flatten(0, 1) for part in state.particles)
            size = populations.effective_size(state.history[0], [state.particles])
            draws = replace(draws, points=to_cube(points), log_likelihood=log_likelihood)
            draws = replace(draws, effective_size=size, tried=state.tried)
        state.done = 1.0
        report()
        return draws

    def _begin(
        self, likelihood: ProbitLikelihood, generator: torch.Generator, attempt: int = 0
    ) -> State:
        wanted = math.ceil(self.particles / (_DRAWS_PER_CHAIN * ISLANDS))
        # A pilot's islands share their proposals from the start, so three stand in for one.
        least = _CHAINS_PER_PARAMETER * likelihood.dimension // (ISLANDS - 1 if self.pilot else 1)
        chains = max(wanted, least, _LEAST_CHAINS) * _GROWTH**attempt
        state = annealing.from_prior(likelihood, chains, generator)
        state.attempt, state.pooled = attempt, self.pilot
        return state

    def _has_moved(self, state: State) -> bool:
        if self.pilot and state.beta > 0:
            return state.steps >= _PILOT_STEPS
        return not guidance.must_linger(state, self.particles) and annealing.has_moved(state)

    def _review(self, state: State, moves: Moves) -> State:
        """After a block at β = 1: go on, finish, or return the start of a new attempt."""
        if state.steps < _LEAST_LAST_STEPS:
            return state
        if self.pilot:
            state.trouble = "This was a pilot run, whose draws are rough."
        settled = state.steps >= state.draw_after + _LEAST_LAST_STEPS
        ready = settled and state.all_steps >= _STEPS_BEFORE_SEARCH
        if not (state.pooled or state.trouble) and ready and self._has_moved(state):
            state = self._compare(state, moves)
            if state.beta < 1:
                return state
        state.multiple = _multiple(state)
        draws = state.draws(self._count(state))
        state.worth = populations.effective_size(state.history[0], draws)
        out_of_steps = state.steps >= self.max_steps * _DRAWS_PER_CHAIN
        enough = state.pooled and state.worth >= self._needed_worth(state)
        if state.trouble:
            state.finished = True
        elif enough and not populations.drifts(state.settled_log_weights):
            trouble = _disagreement(state, draws)
            if not trouble or out_of_steps:
                state.finished, state.trouble = True, trouble
        elif out_of_steps:
            state.finished, state.trouble = True, self._out_of_steps()
        return state

    def _compare(self, state: State, moves: Moves) -> State:
        """Search for missed modes. If there is none, pool the populations or work harder."""
        trouble = _disagreement(state, [state.particles])
        # Until the chains have mixed, a difference may be only the noise of their annealing.
        lasting = (
            bool(trouble)
            and state.steps >= _MIXED_STEPS
            and annealing.correlation(state) < _MIXED_CORRELATION
            and not populations.drifts(state.settled_log_weights)
        )
        logger.debug("Compared the populations after %d steps: %s", state.steps, trouble)
        search, state.searched = lasting or not state.searched, True
        if search and (peaks := missed_peaks(moves, state.leads, state.particles)):
            logger.debug("Found missed modes of weight %s", peaks.log_weight.exp().sum(1))
            state.peaks = state.peaks.joined(peaks) if state.peaks else peaks
            state.draw_after, state.searched = state.steps + _MIGRATION_STEPS, False
        elif not lasting:
            state.pooled = not trouble
        elif state.attempt + 1 == _ATTEMPTS:
            state.trouble = trouble
        else:
            logger.info("%s Sampling again with %d times as many chains.", trouble, _GROWTH)
            again = self._begin(moves.likelihood, moves.generator, state.attempt + 1)
            highest = max(populations.evidences(state.settled_log_weights))
            again.highest = max(list(highest), state.highest)
            again.done = state.done
            return again
        return state

    def _needed_worth(self, state: State) -> float:
        """The effective size that all the chains' draws need, for those returned to have enough."""
        chains = ISLANDS * state.chains
        wanted = _EFFECTIVE_SHARE * self.particles
        if state.steps - state.draw_after < _STEPS_FOR_TAILS:
            wanted *= max(state.multiple - 1, 1)
        needed = 1 / (1 / wanted - self._thinning(state))
        # However few points are wanted, the evidence's error needs nearly independent chains.
        return max(needed, _EFFECTIVE_SHARE * chains * (2 if self.particles > chains else 1))

    def _thinning(self, state: State) -> float:
        """The variance that returning only some of the draws adds to a mean of unit scores."""
        chains, count = ISLANDS * state.chains, self._count(state)
        return 1 / count - 1 / (chains * math.ceil(count / chains))

    def _count(self, state: State) -> int:
        """How many points are returned."""
        return self.particles * state.multiple

    def _out_of_steps(self) -> str:
        return f"The sampler's chains had not mixed after max_steps = {self.max_steps:,}."

    def _finish(
        self, state: State, likelihood: ProbitLikelihood, generator: torch.Generator
    ) -> Draws:
        evidence = populations.combined_evidence(state.settled_log_weights)
        draws = Particles.joined(state.draws(self._count(state)))
        points, log_likelihood = (part.flatten(0, 1) for part in draws)
        rows = torch.arange(len(points), device=points.device)
        chosen = shuffled(rows, generator)[: self._count(state)]
        points = points[chosen]
        trail, density = lay_trail(likelihood, state.waypoints, points, evidence.value, generator)
        return Draws(
            points=to_cube(points),
            log_likelihood=log_likelihood[chosen],
            log_evidence=evidence.value,
            log_evidence_error=evidence.error,
            effective_size=1 / (1 / state.worth + self._thinning(state)),
            calls=likelihood.calls,
            trail=trail,
            trail_log_density=density,
            trouble=state.trouble,
        )

    def _stage(self, state: State, calls: int) -> Stage:
        attempt = f", attempt {state.attempt + 1} of at most {_ATTEMPTS}" if state.attempt else ""
        name = "Locating the posterior" if self.pilot else "Sampling"
        return Stage(name, f"temperature β = {state.beta:.2g}, {calls:,} calls{attempt}")

    def _done(self, state: State) -> float:
        """A guess at the share of the calls that have been made, from the course of usual runs."""
        annealed = 0.85 if self.pilot else 0.3
        mixed = min(state.worth / self._needed_worth(state), 1.0) ** 3
        return annealed * state.beta**0.5 + (0.99 - annealed) * mixed


def _at_once(points: Tensor) -> bool:
    return True


def _multiple(state: State) -> int:
    """How many times `particles` to return. Beyond two, each adds to the wanted effective size."""
    if state.surrogate:
        return max(state.multiple, 1 + guidance.times_for_tails(state))
    return 2 if state.steps - state.draw_after > _SLOW_STEPS else 1


def _disagreement(state: State, draws: list[Particles]) -> str | None:
    """A sentence that says how this attempt's populations differ, or None if they agree."""
    evidences = populations.evidences(state.settled_log_weights)
    if trouble := populations.disagreement(draws, evidences):
        return trouble
    # Two populations also agree if both miss a mode. An earlier attempt's higher ln Z shows that.
    now = max(evidences)
    if state.highest and Evidence(*state.highest).exceeds(now):
        return (
            f"One of the sampler's independent populations found ln Z = {state.highest[0]:.2f}, "
            f"but later ones only {now.value:.2f}."
        )
    return None
