"""A block of the SMC: Metropolis steps for all chains, under proposals that are fitted once."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from flowpop.samplers import estimates
from flowpop.samplers.hamiltonian import Dynamics, SinhMap
from flowpop.samplers.moves import Moves, Step
from flowpop.samplers.particles import Particles
from flowpop.samplers.peaks import outliers_among, worst_outliers
from flowpop.samplers.populations import GROUPS, others, partners
from flowpop.samplers.probit import ProbitLikelihood
from flowpop.samplers.randomness import shuffled
from flowpop.samplers.smc_state import State, Task

logger = logging.getLogger(__name__)

ROUND = 3
"""The steps in a round: an independent one, a local one, and one of the kind that last did best."""

# The points that each group remembers for its proposals, and those that it keeps for a surrogate.
_MEMORY, _TRIED = 3000, 32_000
# The most copies of the chains that the history holds, and the most steps kept for the evidence.
_SNAPSHOTS, _EVIDENCE_STEPS = 48, 120
_MOST_ROUNDS = 16
# A guided step gets laps until no coordinate of its end is correlated with its start by more than
# this. With more than a few, the surrogate's errors are what limits the chains.
_LAP_CORRELATION, _MOST_LAPS = 0.3, 4


class Kind(NamedTuple):
    """A kind of move.

    Attributes:
        name: What the state calls it.
        move: The method of `Moves` that makes it.
        cost: Its cost in likelihood calls, counting three for a gradient.
        acceptance: The acceptance rate that its length is tuned to.
        longest: Its first and longest length.
        leapfrogs: The steps in its trajectory, if it has one.
    """

    name: str
    move: Callable[[Moves, Particles, float], Step]
    cost: int = 1
    acceptance: float = 0.0
    longest: float = 0.0
    leapfrogs: int = 0


INDEPENDENT = Kind("independent", Moves.independent)
PCN = Kind("pcn", Moves.pcn, acceptance=0.35, longest=1.3)
HMC = Kind("hmc", Moves.hamiltonian, cost=13, acceptance=0.6, longest=0.7, leapfrogs=3)
# Its acceptance is low, since short steps would avoid the surrogate's errors only by going nowhere.
GUIDED = Kind("guided", Moves.guided, cost=2, acceptance=0.18, longest=0.18, leapfrogs=24)


def fit_moves(
    state: State, likelihood: ProbitLikelihood, local: Kind, generator: torch.Generator
) -> Moves:
    """Steps for each group, with proposals fitted to the remembered points of other groups."""
    if state.task == Task.MIX:
        # Slow chains need a mixture that is fine enough to give a rare branch its own component.
        donors, each = GROUPS - 1, _MEMORY if state.surrogate else _MEMORY // (GROUPS - 1)
        points = others(state.memory.points[:, :each])
    else:
        donors, points = 1, partners(state.memory.points)
    distinct = sum(estimates.distinct(group) for group in points) / GROUPS
    # Just after resampling, a chain is worth about 0.7 independent points. It adds one whenever its
    # squared jumps sum to about three variances.
    size = min(distinct, donors * state.chains.size * (0.7 + state.travelled / 3))
    moves = Moves.fitted(likelihood, state.beta, points, size, generator)
    if state.surrogate:
        moves = replace(
            moves.with_parts(likelihood.parts, points, size),
            imitation=likelihood.imitated_by(state.surrogate.value),
            laps=state.laps,
        )
    if local.leapfrogs:
        moves = replace(moves, dynamics=_dynamics(state, likelihood, local.leapfrogs))
    return moves.including(state.peaks) if state.peaks else moves


def _dynamics(state: State, likelihood: ProbitLikelihood, leapfrogs: int) -> Dynamics:
    # A previous likelihood is much like the new one, so together they have the power 1.
    power = 1.0 if likelihood.has_previous else state.beta
    points = state.memory.points[:, : _MEMORY // GROUPS].flatten(0, 1)
    if surrogate := state.surrogate:
        return Dynamics.fitted(surrogate.sinh, surrogate.gradient(power), points, leapfrogs)
    return Dynamics.fitted(
        SinhMap.fit(points),
        lambda _, x: (0.0, power * likelihood.gradient(x.double()).float()),
        points[:: len(points) // state.chains.size],
        leapfrogs,
    )


def run_block(state: State, moves: Moves, local: Kind, report: Callable[[], None]) -> State:
    """The state after some rounds of steps. Values are read from the device only afterwards.

    Args:
        state: Where the chains stand.
        moves: From `fit_moves`.
        local: The kind of local step.
        report: Is called after each round.
    """
    # A fit costs as much as several steps, so blocks lengthen as a temperature takes longer.
    # They shorten again near the end, since the run can stop only after a whole one.
    rounds = min(max(int(state.steps / ROUND * (1 - state.done) / 2), 1), _MOST_ROUNDS)
    plan = INDEPENDENT, local, max(INDEPENDENT, local, key=lambda x: state.gains.get(x.name, 0))
    length = state.lengths.get(local.name, local.longest)
    chains, history, steps = state.chains, state.history, state.steps
    made: list[Step] = []
    for _ in range(rounds):
        for kind in plan:
            made.append(kind.move(moves, chains, length))
            chains = made[-1].particles
        steps += ROUND
        if state.beta == 1:
            history = _recorded(history, chains, (steps - state.settled_at) // ROUND)
        report()
    moves.likelihood.check()

    visited, gains, travelled = [step.particles for step in made], {}, state.travelled
    for kind, before, step in zip(
        plan, [state.chains, *visited][-ROUND - 1 :], made[-ROUND:], strict=False
    ):
        jump = float(estimates.jump(before, step.particles))
        gains[kind.name], travelled = jump / kind.cost, travelled + rounds * jump
    acceptance = float(made[-2].accepted.double().mean())
    length *= math.exp(2 * (acceptance - local.acceptance))
    laps = _laps(state.laps, visited[-ROUND], made[-2].proposal) if moves.imitation else 1
    logger.debug("β %.3g, %d steps: %s", state.beta, steps, gains)

    fresh = [step for kind, step in zip(rounds * plan, made, strict=True) if kind is INDEPENDENT]
    outliers = [state.outliers, *(outliers_among(step, state.beta) for step in fresh)]
    log_weights = torch.stack([torch.stack([step.current, step.proposed]) for step in fresh])
    is_settled = state.beta == 1 and steps > state.settled_at
    # Until there is a surrogate, only this temperature's proposals are worth keeping.
    tried = [state.tried] if state.surrogate or state.steps else []
    tried += [step.proposal.single() for step in made]
    # The first block at a temperature replaces the whole memory. Points that were resampled again
    # and again without moving would shrink to a few, and take the chains with them.
    share = 3 * len(visited) / (steps + 2 * ROUND)
    return state._replace(
        chains=chains,
        memory=_refreshed(state.memory, Particles.joined(visited), share, moves.generator),
        outliers=worst_outliers(moves, Particles.joined(outliers)),
        tried=Particles.joined(tried).columns(slice(-_TRIED, None)),
        history=history,
        log_weights=torch.cat([state.log_weights, log_weights])[
            -_EVIDENCE_STEPS if is_settled else -1 :
        ],
        lengths=state.lengths | {local.name: min(length, local.longest)},
        laps=laps,
        gains=gains,
        steps=steps,
        travelled=travelled,
    )


def _laps(laps: int, start: Particles, end: Particles) -> int:
    """The laps that would be enough, if each weakens the correlation as these `laps` have."""
    correlation = float(estimates.correlations(start, end).max().clamp(0.01, 0.99))
    return min(math.ceil(laps * math.log(_LAP_CORRELATION, correlation)), _MOST_LAPS)


def _recorded(
    history: tuple[Particles, ...], chains: Particles, rounds: int
) -> tuple[Particles, ...]:
    """The `history`, with the `chains` as they are after so many `rounds` if those are due.

    Its entries are evenly spaced. Whenever it is full, every other one is dropped.
    """
    if rounds <= 0:
        return (chains,)
    spacing = 2 ** (rounds // _SNAPSHOTS).bit_length()
    if rounds % spacing:
        return history
    return (*history, chains)[:: 1 if len(history) == rounds // spacing else 2]


def _refreshed(
    memory: Particles, visited: Particles, share: float, generator: torch.Generator
) -> Particles:
    """The memory in random order, with up to this `share` of its places given to `visited`.

    The share falls as the steps at a temperature add up, so the memory spans them all. Slow chains
    teach a proposal far more that way than through their latest positions.
    """

    def some(particles: Particles, count: int) -> Particles:
        index = torch.arange(particles.size, device=particles.points.device)
        return particles.columns(shuffled(index, generator)[:count])

    new = some(visited, min(math.ceil(share * _MEMORY), _MEMORY))
    if share >= 1:
        return new
    return some(Particles.joined([some(memory, _MEMORY - new.size), new]), _MEMORY)
