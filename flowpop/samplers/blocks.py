"""A block of the SMC: Metropolis steps for all chains, under proposals that are fitted once."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from flowpop.samplers import estimates
from flowpop.samplers.moves import LEAPFROGS, Moves, Particles
from flowpop.samplers.peaks import best_leads, leads_among
from flowpop.samplers.populations import ISLANDS, others, partners
from flowpop.samplers.probit import ProbitLikelihood
from flowpop.samplers.randomness import shuffled
from flowpop.samplers.smc_state import State

logger = logging.getLogger(__name__)

# A round is an independent step, a local one, and one of the kind that last did best.
_ROUND = 3
_MOST_ROUNDS = 16
# Points that each island remembers, and to which each proposal is fitted.
_MEMORY = 3000
# After so many steps at β = 1, a guided run's mixture is fitted to all that the other islands
# remember. It can then give a rare branch a component, so chains enter and leave that more often.
_STEPS_BEFORE_LARGE_FITS = 72
# The effective size of one chain's remembered points, just after resampling.
_WORTH_AT_START = 0.7
# Independent steps whose importance weights are kept for the evidence.
_EVIDENCE_STEPS = 120
# The acceptance rate that each kind of local step is tuned to. A guided step's is low, since short
# steps would avoid the surrogate's errors only by going nowhere.
_ACCEPTANCE = {"pcn": 0.35, "hmc": 0.6, "guided": 0.18}
# The longest local step, in radians. At a right angle it would be an independent step. For a guided
# step, this is the length of each of its leapfrogs.
_WIDEST_ANGLE = {"pcn": 1.3, "hmc": 1.3, "guided": 0.18}
# The cost of a step in likelihood calls, counting three for a gradient.
_COST = {"independent": 1, "pcn": 1, "hmc": 3 * LEAPFROGS + 1, "guided": 2}
# The proposals that each island keeps for a surrogate.
_TRIED = 32_000


def fit_moves(state: State, likelihood: ProbitLikelihood, generator: torch.Generator) -> Moves:
    """Steps for each island, with proposals fitted to the remembered points of other islands."""
    if state.pooled:
        is_long = state.surrogate and state.steps >= _STEPS_BEFORE_LARGE_FITS
        donors = ISLANDS - 1
        points = others(state.memory.points[:, : _MEMORY if is_long else _MEMORY // donors])
    else:
        points, donors = partners(state.memory.points), 1
    distinct = sum(estimates.distinct(island) for island in points) / ISLANDS
    # A chain adds an independent point whenever its squared jumps sum to about three variances.
    size = min(distinct, donors * state.chains * (_WORTH_AT_START + state.travelled / 3))
    moves = Moves.fitted(likelihood, state.beta, points, size, generator)
    if state.surrogate:
        some = state.memory.points[:, : _MEMORY // ISLANDS].flatten(0, 1)
        moves = replace(moves, paths=state.surrogate.paths(some, state.beta))
    return moves.including(state.peaks) if state.peaks else moves


def run_block(state: State, moves: Moves, local: str, report: Callable[[], None]) -> None:
    """Advance `state` by some rounds of steps. Values are read from the device only afterwards.

    Args:
        state: Is changed in place.
        moves: From `fit_moves`.
        local: The kind of local step, "pcn", "hmc" or "guided".
        report: Is called after each round.
    """
    # A fit costs as much as several steps, so blocks lengthen as a temperature takes longer.
    # They lengthen less where the run may end after any of them.
    rounds = min(max(state.steps // (_ROUND * (8 if state.beta == 1 else 3)), 1), _MOST_ROUNDS)
    best = max(state.gains, key=state.gains.__getitem__, default="independent")
    plan = "independent", local, best
    tried = [state.tried]
    visited, leads, log_weights, measured = [], [state.leads], [state.log_weights], {}
    for remaining in reversed(range(rounds)):
        for kind in plan:
            if kind == "independent":
                step = moves.independent(state.particles)
                leads.append(leads_among(step, state.beta))
                if state.beta == 1:
                    log_weights.append(torch.stack([step.current, step.proposed])[None])
            else:
                step = getattr(moves, kind)(state.particles, state.angles[kind])
            if not remaining:
                jump = estimates.jump(state.particles, step.particles)
                measured[kind] = step.accepted.double().mean(), jump
            state.particles = step.particles
            visited.append(step.particles)
            tried.append(step.proposal.single())
        state.steps, state.all_steps = state.steps + _ROUND, state.all_steps + _ROUND
        if state.beta == 1:
            state.record()
        report()

    moves.likelihood.check()
    for kind, (acceptance, jump) in measured.items():
        state.gains[kind] = float(jump) / _COST[kind]
        if kind in state.angles:
            change = math.exp(2 * (float(acceptance) - _ACCEPTANCE[kind]))
            state.angles[kind] = min(_WIDEST_ANGLE[kind], state.angles[kind] * change)
    state.travelled += rounds * sum(state.gains[kind] * _COST[kind] for kind in plan)
    # The first block at a temperature replaces the whole memory. Points that were resampled again
    # and again without moving would shrink to a few, and take the chains with them.
    share = 3 * len(visited) / (state.steps + 2 * _ROUND)
    state.memory = _refreshed(state.memory, Particles.joined(visited), share, moves.generator)
    state.leads = best_leads(moves, Particles.joined(leads))
    state.tried = Particles(*(part[:, -_TRIED:] for part in Particles.joined(tried)))
    migrating = state.steps <= state.draw_after
    state.log_weights = torch.cat(log_weights)[-1 if migrating else -_EVIDENCE_STEPS :]
    logger.debug("β %.3g, %d steps: %s", state.beta, state.steps, state.gains)


def _refreshed(
    memory: Particles, visited: Particles, share: float, generator: torch.Generator
) -> Particles:
    """The memory in random order, with up to this `share` of its places given to `visited`.

    The share falls as the steps at a temperature add up, so the memory spans them all. Slow chains
    teach a proposal far more that way than through their latest positions.
    """

    def some(particles: Particles, count: int) -> Particles:
        index = torch.arange(particles.points.shape[1], device=particles.points.device)
        index = shuffled(index, generator)[:count]
        return Particles(*(part[:, index] for part in particles))

    new = some(visited, min(math.ceil(share * _MEMORY), _MEMORY))
    if share >= 1:
        return new
    old = some(memory, _MEMORY - new.points.shape[1])
    return some(Particles.joined([old, new]), _MEMORY)
