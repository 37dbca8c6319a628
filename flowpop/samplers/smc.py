"""Tempered sequential Monte Carlo (SMC), batched, on any device.

Two independent populations of Markov chains anneal to the posterior, from the prior or from another
posterior. There each searches for narrow modes that it has missed, and the two are compared. If
they disagree, the run starts once more from the prior, with more chains. Once they agree they share
their proposals, and move until their draws are nearly independent. If the chains prove slow, a
network learns the likelihood and steers longer steps.
"""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from pydantic import Field

from flowpop.devices import is_first_rank
from flowpop.files import fingerprint
from flowpop.progress import Stage
from flowpop.samplers import annealing, blocks, estimates, populations
from flowpop.samplers.annealing import MIXING_STEPS
from flowpop.samplers.base import Chains, ChainSampler, Draws, Problem
from flowpop.samplers.blocks import ROUND
from flowpop.samplers.moves import Moves
from flowpop.samplers.particles import Particles
from flowpop.samplers.peaks import missed_peaks
from flowpop.samplers.populations import GROUPS, Evidence
from flowpop.samplers.probit import Evaluate, ProbitLikelihood, to_cube
from flowpop.samplers.randomness import generator_for, shuffled
from flowpop.samplers.ranks import on_all_ranks
from flowpop.samplers.smc_state import State, Task
from flowpop.samplers.surrogate import Surrogate
from flowpop.samplers.trail import lay_trail

logger = logging.getLogger(__name__)

# The state is saved each time that the calls have grown by this factor.
_GROWTH_TO_SAVE = 1.1
# A surrogate learns again each time that the steps at a temperature have grown by this factor.
_GROWTH_TO_TRAIN = 3
# Each chain gives this many draws if it mixes well, and a restart has this many times the chains.
_DRAWS_PER_CHAIN = 3
# The least chains in each group: in all, and for each parameter. Fewer cannot fit a proposal.
_LEAST_CHAINS, _CHAINS_PER_PARAMETER = 125, 10
# The effective sample size that a run must reach, as a share of `particles`.
_EFFECTIVE_SHARE = 0.8
# Chains are slow if, after so many steps, no kind of move takes them this share of the variance.
_TRIAL_STEPS, _SLOW_GAIN = 18, 0.13
# Below this correlation with their start, chains have mixed as well as they will.
_MIXED_CORRELATION = 0.15
# Tails that cost more than this many times a normal's get further draws, within so many steps.
_USUAL_TAIL_COST, _STEPS_FOR_TAILS = 3.5, 360


class SMC(ChainSampler):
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
    """

    particles: int = Field(default=3200, ge=100, le=1_000_000)
    moves: Literal["auto", "pcn", "hmc"] = "auto"
    max_steps: int = Field(default=600, ge=1)

    def advance(self, problem: Problem, chains: Chains | None = None) -> Chains:
        """Run to the next milestone: the posterior is reached, the populations agree, or the end.

        Slow chains mix for long after they agree. They also stop whenever their surrogate is due
        to learn again.

        Args:
            problem: The likelihood on the unit cube.
            chains: Where to start, if not from the prior. If they sample another likelihood with
                the same prior, they anneal from that one's posterior to this one's.
        """
        is_new = chains and chains.problem.log_likelihood != problem.log_likelihood
        reached: list[State] = []

        def run(evaluate: Evaluate) -> Draws:
            likelihood = ProbitLikelihood(problem, evaluate)
            state = self._run(problem, likelihood, chains.state if chains else None, bool(is_new))
            reached.append(state)
            draws = self._draws(state, _stream(problem, "draws"))
            _report(problem, likelihood, state)
            return draws

        draws = on_all_ranks(problem, chains.problem if chains else None, run)
        return Chains(problem, draws, not math.isnan(draws.log_evidence), *reached)

    def _run(
        self, problem: Problem, likelihood: ProbitLikelihood, start: State | None, is_new: bool
    ) -> State:
        """The state at the next milestone after `start`. A killed run resumes on the way there."""
        likelihood.calls = start.calls if start else 0
        path = problem.state_dir and problem.state_dir / f"smc_{likelihood.calls}.safetensors"
        settings = problem.seed, problem.dimension, problem.device.type, self.model_dump()
        origin = start.chains.points.cpu().numpy() if start else None
        key = fingerprint(problem.key, State._fields, origin, *settings)
        task = start.task if start and not is_new else Task.ANNEAL
        milestone = next((one for one in (Task.SEARCH, Task.MIX) if one > task), Task.DONE)

        def has_arrived(state: State) -> bool:
            has_mixed_on = task == Task.MIX and start and state.steps > start.steps
            is_due = has_mixed_on and state.surrogate and state.steps >= state.train_at
            return state.task >= milestone or bool(is_due)

        state = State.load(path, key, problem.device)
        if not (state and self._is_of(likelihood, state)):
            state = annealing.from_previous(start, likelihood) if start and is_new else start
            state = state or self._from_prior(likelihood, _stream(problem, "prior"))
        likelihood.calls, next_save = state.calls, 0.0
        while not has_arrived(state):
            likelihood.has_previous = state.has_previous
            report = partial(_report, problem, likelihood, state)
            state = self._next(state, likelihood, _stream(problem, state.calls), report)
            state = state._replace(calls=likelihood.calls)
            if path and is_first_rank() and (has_arrived(state) or state.calls >= next_save):
                state.save(path, key)
                next_save = _GROWTH_TO_SAVE * state.calls
        return state

    def _is_of(self, likelihood: ProbitLikelihood, saved: State) -> bool:
        """Whether `likelihood` gives the `saved` values, both at the draws and far from them."""
        points, log_likelihood, _ = Particles.joined([*saved.draws(self.particles), saved.outliers])
        return likelihood.reproduces(points, log_likelihood)

    def _from_prior(
        self, likelihood: ProbitLikelihood, generator: torch.Generator, times: int = 1
    ) -> State:
        wanted = math.ceil(self.particles / (_DRAWS_PER_CHAIN * GROUPS))
        chains = max(wanted, _CHAINS_PER_PARAMETER * likelihood.dimension, _LEAST_CHAINS)
        return annealing.from_prior(likelihood, times * chains, generator)

    def _next(
        self,
        state: State,
        likelihood: ProbitLikelihood,
        generator: torch.Generator,
        report: Callable[[], None],
    ) -> State:
        """The state after a rise in β, or else after a block of steps."""
        if state.task == Task.ANNEAL and (state.trouble or annealing.has_moved(state)):
            state = annealing.raise_beta(state, generator)
            return state._replace(done=max(state.done, annealing.SHARE * state.beta**0.5))
        if self.moves == "auto" and _needs_training(state):
            network = Surrogate.trained(
                state.tried, state.memory, state.surrogate, generator, report
            )
            state = state._replace(surrogate=network, train_at=_GROWTH_TO_TRAIN * state.steps)
        local = (
            blocks.HMC if self.moves == "hmc" else blocks.GUIDED if state.surrogate else blocks.PCN
        )
        moves = blocks.fit_moves(state, likelihood, local, generator)
        state = blocks.run_block(state, moves, local, report)
        most_steps = self.max_steps * (1 if state.task == Task.ANNEAL else _DRAWS_PER_CHAIN)
        if state.steps >= most_steps and not state.trouble:
            trouble = f"The sampler's chains had not mixed after max_steps = {self.max_steps:,}."
            differ = state.task == Task.MIX and _disagreement(state, [state.chains])
            state = state._replace(trouble=differ or trouble)
        # The evidence needs the proposals of a few rounds.
        if state.task == Task.ANNEAL or state.steps < state.settled_at + 3 * ROUND:
            return state
        if state.trouble:
            return state._replace(task=Task.DONE)
        return self._mixed(state) if state.task == Task.MIX else self._compared(state, moves)

    def _compared(self, state: State, moves: Moves) -> State:
        """Search for missed modes. If there is none, pool the populations or work harder."""
        # After fewer proposals, none may have come near a missed mode.
        is_early = state.calls < MIXING_STEPS * GROUPS * state.chains.size
        if is_early or not annealing.has_moved(state):
            return state
        trouble = _disagreement(state, [state.chains])
        # Until the chains have mixed, a difference may be only the noise of their annealing.
        is_lasting = (
            trouble
            and state.steps >= MIXING_STEPS
            and annealing.correlation(state) < _MIXED_CORRELATION
            and not populations.drifts(state.settled_log_weights)
        )
        is_due = state.task == Task.SEARCH or is_lasting
        if is_due and (peaks := missed_peaks(moves, state.outliers, state.chains)):
            logger.debug("Found missed modes of weight %s", peaks.log_weight.exp().sum(1))
            peaks = state.peaks.joined(peaks) if state.peaks else peaks
            return state._replace(
                task=Task.SEARCH, peaks=peaks, settled_at=state.steps + MIXING_STEPS
            )
        if not is_lasting:
            return state._replace(task=Task.COMPARE if trouble else Task.MIX)
        if state.to_match:
            return state._replace(task=Task.DONE, trouble=trouble)
        logger.info("%s Sampling again with %d times as many chains.", trouble, _DRAWS_PER_CHAIN)
        again = self._from_prior(moves.likelihood, moves.generator, _DRAWS_PER_CHAIN)
        highest = max(populations.evidences(state.settled_log_weights))
        return again._replace(to_match=highest, done=state.done)

    def _mixed(self, state: State) -> State:
        """Finish if the draws are enough, they and ln Z are steady, and the populations agree."""
        times, chains = _times_the_draws(state), GROUPS * state.chains.size
        draws = state.draws(times * self.particles)
        wanted = _EFFECTIVE_SHARE * self.particles
        # Long tails get a higher effective size, unless the chains are too slow to reach it.
        if state.steps - state.settled_at < _STEPS_FOR_TAILS:
            wanted *= max(times - 1, 1)
        # However few points are wanted, the evidence's error needs nearly independent chains.
        needed = max(
            1 / (1 / wanted - _thinning(times * self.particles, chains)),
            _EFFECTIVE_SHARE * chains * (2 if self.particles > chains else 1),
        )
        share = populations.effective_size(state.history[0], draws) / needed
        if (
            share < 1
            or state.steps < 2 * state.settled_at
            or populations.drifts(state.settled_log_weights)
            or _disagreement(state, draws)
        ):
            done = annealing.SHARE + (0.99 - annealing.SHARE) * min(share, 1) ** 3
            return state._replace(done=max(state.done, done))
        if populations.is_on_its_way(state.drawn_from[1:]):
            # The draws so far are dropped, and as many steps again must show no such change.
            return state._replace(settled_at=state.steps, history=(state.chains,))
        return state._replace(task=Task.DONE)

    def _draws(self, state: State, generator: torch.Generator) -> Draws:
        is_done = state.task == Task.DONE
        count = self.particles * _times_the_draws(state) if is_done else None
        draws = state.draws(count) if count else [state.memory]
        points, log_likelihood, _ = (part.flatten(0, 1) for part in Particles.joined(draws))
        chosen = shuffled(torch.arange(len(points), device=points.device), generator)[:count]
        points, log_likelihood = points[chosen], log_likelihood[chosen]
        if not count:
            cube = to_cube(points)
            return Draws.without_evidence(
                cube, log_likelihood, math.nan, state.calls, state.trouble
            )
        evidence = populations.combined_evidence(state.settled_log_weights)
        size = populations.effective_size(state.history[0], draws)
        trail, density = lay_trail(state.waypoints, points, generator)
        return Draws(
            points=to_cube(points),
            log_likelihood=log_likelihood,
            log_evidence=evidence.value,
            log_evidence_error=evidence.error,
            effective_size=1 / (1 / size + _thinning(count, GROUPS * state.chains.size)),
            calls=state.calls,
            trail=trail,
            trail_log_density=density,
            trouble=state.trouble,
        )


def _stream(problem: Problem, purpose: object) -> torch.Generator:
    return generator_for(problem.seed, purpose, problem.device)


def _report(problem: Problem, likelihood: ProbitLikelihood, state: State) -> None:
    detail = f"temperature β = {state.beta:.2g}, {likelihood.calls:,} calls"
    problem.progress(Stage("Sampling", detail), 1.0 if state.task == Task.DONE else state.done)


def _needs_training(state: State) -> bool:
    """Whether the chains have proved slow, or have moved on from what the surrogate has learnt."""
    if state.surrogate:
        return state.steps >= state.train_at
    is_tried = state.beta > 0 and state.steps >= _TRIAL_STEPS
    return is_tried and max(state.gains.values()) < _SLOW_GAIN


def _times_the_draws(state: State) -> int:
    """How many times `particles` to return.

    Twice the points about halve the steps that slow chains need for the same effective size. Up to
    twice as many again fix the ends of the 90% intervals where a tail is long.
    """
    if not state.surrogate:
        return 2 if state.steps - state.settled_at > 2 * MIXING_STEPS else 1
    cost = estimates.tail_cost(to_cube(state.memory.points.flatten(0, 1)))
    return 1 + min(math.ceil(cost / _USUAL_TAIL_COST), 3)


def _thinning(count: int, chains: int) -> float:
    """The variance that returning only `count` of their draws adds to a mean of unit scores."""
    return 1 / count - 1 / (chains * math.ceil(count / chains))


def _disagreement(state: State, draws: list[Particles]) -> str | None:
    """A sentence that says how the populations differ, or None if they agree."""
    evidences = populations.evidences(state.settled_log_weights)
    if trouble := populations.disagreement(draws, evidences):
        return trouble
    # Two populations also agree if both miss a mode. A higher ln Z before the restart shows that.
    now = max(evidences)
    if state.to_match and Evidence(*state.to_match).exceeds(now):
        return (
            f"One of the sampler's independent populations found ln Z = {state.to_match[0]:.2f}, "
            f"but later ones only {now.value:.2f}."
        )
    return None
