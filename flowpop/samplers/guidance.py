"""When the SMC trains a surrogate, and how many draws it then takes."""

import math
from collections.abc import Callable

import torch

from flowpop.samplers.estimates import tail_cost
from flowpop.samplers.probit import to_cube
from flowpop.samplers.smc_state import State
from flowpop.samplers.surrogate import Surrogate

# The least guided steps at each temperature. With fewer, the rare branches of a posterior are lost.
# A run for less than this many particles can hardly show those, so it makes half until β = 1.
_LEAST_STEPS, _FEW_PARTICLES = 24, 1000
# Chains are slow if, after so many steps, no kind of step moves them by this share of the variance.
_TRIAL_STEPS, _SLOW_GAIN = 18, 0.13
# A surrogate learns again when β has grown by this factor. At one temperature it does so after this
# many steps, and then whenever they have grown by the last factor.
_BETA_GROWTH, _FIRST_STEPS, _STEPS_GROWTH = 2.0, 48, 7
# Tails that cost up to this many times a normal's get the usual effective size. Longer ones get up
# to this many times more.
_USUAL_TAIL_COST, _MOST_FOR_TAILS = 3.5, 3


def needs_training(state: State) -> bool:
    """Whether the chains have proved slow, or have moved on from what the surrogate has learnt."""
    if state.surrogate is None:
        has_tried = state.beta > 0 and state.steps >= _TRIAL_STEPS
        return has_tried and max(state.gains.values()) < _SLOW_GAIN
    is_due = state.steps >= max(_FIRST_STEPS, _STEPS_GROWTH * state.trained_steps)
    return is_due or state.beta >= _BETA_GROWTH * state.trained_beta


def train(state: State, generator: torch.Generator, report: Callable[[], None]) -> None:
    """Give `state` a surrogate that has learnt from its latest proposals.

    Both populations share it. A chain must still follow a path from where it is, so it cannot jump
    to a mode that only the other population has found.
    """
    tried, near = ((x.flatten(0, 1), y.flatten()) for x, y in (state.tried, state.memory))
    state.surrogate = Surrogate.trained(tried, near, state.surrogate, generator, report)
    state.trained_beta, state.trained_steps = state.beta, state.steps


def must_linger(state: State, particles: int) -> bool:
    """Whether the chains must stay at this temperature, however far most of them have moved."""
    is_hasty = particles < _FEW_PARTICLES and state.beta < 1
    return bool(state.surrogate) and state.steps < _LEAST_STEPS // (2 if is_hasty else 1)


def times_for_tails(state: State) -> int:
    """How many times the usual effective size it takes to fix the ends of the 90% intervals."""
    cost = tail_cost(to_cube(state.memory.points.flatten(0, 1)))
    return math.ceil(min(max(cost / _USUAL_TAIL_COST, 1), _MOST_FOR_TAILS))
