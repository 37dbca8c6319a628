"""The no-U-turn sampler (NUTS), for differentiable likelihoods with many parameters."""

import logging
import math
from dataclasses import dataclass, replace

import torch
from pydantic import Field
from torch import Tensor

from flowpop.devices import is_first_rank
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.progress import Stage
from flowpop.samplers.base import Chains, ChainSampler, Draws, Problem
from flowpop.samplers.centring import Visits
from flowpop.samplers.diagnostics import r_hat_and_effective_size
from flowpop.samplers.leapfrog import Phase
from flowpop.samplers.nuts_state import Geometry, State
from flowpop.samplers.probit import ProbitLikelihood, log_prior, to_cube
from flowpop.samplers.randomness import generator_for, shuffled
from flowpop.samplers.trajectories import Trajectories, plant

logger = logging.getLogger(__name__)

# Each chain starts from the likeliest of this many prior draws of its own. With more, all chains
# might start in one mode, and R-hat could not show the others.
_STARTS = 4
# The steps uphill before the warm-up, and the first one's length in the prior's widths.
_CLIMBING_STEPS = 60
_FIRST_STEP = 0.05
# The shares of the warm-up at which the coordinates are fitted anew. The rest only tunes the step.
# The last two are the milestones.
_WINDOW_ENDS = (0.07, 0.15, 0.27, 0.45, 0.85)
# Until the first milestone, trajectories are cut at this depth: long ones would gain little.
_EARLY_DEPTH = 4
# The most transitions between two saves of the state.
_BLOCK = 50
# The leapfrog steps between two looks at the chains. A look makes a GPU wait for the host.
_STEPS_UNSEEN = 24
# The chains go on until they meet these. Vehtari et al., arXiv:1903.08008, advise that R-hat and
# 400 effective samples. More are wanted since reweighting to the variance limit loses some.
_WANTED_R_HAT, _WANTED_SIZE = 1.01, 1000
HIGHEST_R_HAT = 1.05
"""Above this, chains plainly disagree. Chance can put one of a thousand parameters above 1.01."""
# With fewer effective samples than this in a chain, R-hat itself is not reliable.
_LEAST_SIZE_PER_CHAIN = 50
# The share of transitions that may diverge.
_MOST_DIVERGENT = 0.01


@dataclass(frozen=True, kw_only=True)
class ChainDraws(Draws):
    """Draws of Markov chains. They have no evidence, and `effective_size` is the worst parameter's.

    Attributes:
        chains: The points of the unit cube in the order in which they were drawn,
            (draw, chain, dimension).
        reported: The quantities that `Problem.reported` makes of them, (draw, chain, quantities).
        r_hat: Split R-hat of each parameter and, last, of ln L.
        effective_sizes: The bulk effective size of each parameter and, last, of ln L.
        divergences: How many transitions after the warm-up diverged.
    """

    chains: Tensor
    reported: Tensor
    r_hat: Tensor
    effective_sizes: Tensor
    divergences: int


class _Force:
    """ln(prior × L) and its gradient, in a geometry's coordinates. It counts its `calls`."""

    def __init__(self, problem: Problem, geometry: Geometry) -> None:
        self._problem, (self._metric, self._centring), self.calls = problem, geometry, 0
        self._undefined = torch.full_like(self._metric.scale, math.nan)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            tracked = self._metric.to_probit(positions).detach().requires_grad_()
            points, log_jacobian = self._centring(tracked)
            cube = to_cube(points, self._problem.dtype)
            # Where L has no gradient, the prior's is left.
            cube.register_hook(lambda slopes: slopes.nan_to_num(0, 0, 0))
            value = self._problem.log_likelihood(cube)
            if not value.requires_grad:
                raise InputError('This likelihood has no gradient, so it needs sampler = "smc".')
            log_density = value + log_prior(points) + log_jacobian
            (gradient,) = torch.autograd.grad(log_density.sum(), tracked)
        self.calls += len(points)
        found, first = (~(value < torch.inf)).max(0, keepdim=True)
        self._undefined = torch.where(found, points.detach()[first][0], self._undefined)
        return log_density.detach(), self._metric.gradient_from_probit(gradient)

    def check(self) -> None:
        """Raise `UndefinedLikelihood` if any call so far gave NaN or +inf."""
        if not self._undefined.isnan().all():
            raise self._problem.undefined(to_cube(self._undefined).tolist())


class NUTS(ChainSampler):
    """The no-U-turn sampler, with independent chains evaluated as one batch. It gives no evidence.

    Each chain makes `draws` draws, and then goes on until the quantities that a result reports have
    an R-hat below 1.01 and 1,000 effective samples, or until it has made `max_draws`.

    Attributes:
        chains: How many run side by side.
        warmup: The transitions in which each chain finds the posterior and tunes its steps.
        draws: The least number of transitions after that. Each gives one point for each chain.
        max_draws: The number past which no draws are added to those.
        acceptance: What the step length is tuned to. A higher value gives shorter, safer steps.
        max_depth: A trajectory has fewer than 2^`max_depth` steps.
    """

    chains: int = Field(default=16, ge=2, le=1024)
    warmup: int = Field(default=100, ge=50, le=100_000)
    draws: int = Field(default=200, ge=20, le=100_000)
    max_draws: int = Field(default=1000, ge=20, le=100_000)
    acceptance: float = Field(default=0.9, gt=0, lt=1)
    max_depth: int = Field(default=8, ge=1, le=15)

    def advance(self, problem: Problem, chains: Chains | None = None) -> Chains:
        """Run to the next milestone: one of the warm-up's last two windows ends, or the run does.

        Args:
            problem: The likelihood on the unit cube, which must be differentiable.
            chains: Where to start, if not from the prior. If they sample another likelihood with
                the same prior, they keep their places and go through the last window for this one.
        """
        start = chains and self._taken_over(problem, chains)
        calls, made = (start.calls, start.transitions) if start else (0, 0)
        milestone = next((end for end in self._window_ends[-2:] if end > made), math.inf)
        path = problem.state_dir and problem.state_dir / f"nuts_{calls}.safetensors"
        settings = problem.seed, problem.dimension, problem.device.type, self.model_dump()
        origin = start.latest.points.cpu().numpy() if start else None
        key = fingerprint(problem.key, State._fields, origin, *settings)

        state = State.load(path, key, problem) or start or self._from_prior(problem)
        while state.transitions < milestone and (plan := self._plan(state)):
            stop, detail, done = plan
            problem.progress(Stage("Sampling", f"{detail}, {state.calls:,} calls"), done)
            state = self._retuned(problem, state)
            state = self._moved(problem, state, min(stop - state.transitions, _BLOCK))
            if path and is_first_rank():
                state.save(path, key)
        rows = shuffled(state.draws().flatten(0, 1), _stream(problem, "draws"))
        points, values = to_cube(rows[:, :-1]), rows[:, -1]
        draws = Draws.without_evidence(points, values, math.nan, state.calls)
        if state.transitions == milestone:
            return Chains(problem, draws, False, state)
        problem.progress(Stage("Sampling", f"{state.calls:,} calls"), 1.0)
        return Chains(problem, _diagnosed(draws, state), True, state)

    def _from_prior(self, problem: Problem) -> State:
        likelihood = ProbitLikelihood(problem)
        points, values, _ = likelihood.draw_prior(_STARTS * self.chains, _stream(problem, "prior"))
        # If too few draws have L > 0, they are used more than once.
        places = torch.arange(_STARTS * self.chains, device=points.device) % len(points)
        places = places.view(self.chains, _STARTS)
        points = points[places.gather(1, values[places].argmax(1, keepdim=True))[:, 0]]
        geometry = Geometry.of_prior(points[0])
        force = _Force(problem, geometry)
        history = Visits(*(part[None] for part in _climb(force, points)))
        force.check()
        log_step = torch.full_like(points[:, 0], _FIRST_STEP).log()
        reported = _reported(problem, history.points)[:0]
        return State(history, geometry, log_step, reported, calls=likelihood.calls + force.calls)

    def _taken_over(self, problem: Problem, chains: Chains) -> State | None:
        """The state from which `chains` go on to `problem`. None if one has L = 0 there."""
        state: State = chains.state
        if chains.problem.log_likelihood == problem.log_likelihood:
            return state
        # The window that has just ended still gives its coordinates, before its history goes.
        state = self._retuned(problem, state)
        points = state.latest.points[0]
        force = _Force(problem, Geometry.of_prior(points[0]))
        history = Visits(*(part[None] for part in (points, *force(points))))
        force.check()
        if not history.log_density.isfinite().all():
            return None
        made, calls = self._window_ends[-2], state.calls + force.calls
        return State(history, state.geometry, state.log_step, state.reported[:0], made, calls)

    @property
    def _window_ends(self) -> list[int]:
        return [round(share * self.warmup) for share in _WINDOW_ENDS]

    def _plan(self, state: State) -> tuple[int, str, float] | None:
        """The next transition to stop at, a description, and the share done. None at the end."""
        made, least = state.transitions, self.warmup + self.draws
        most = self.warmup + self.max_draws
        for stop in (*self._window_ends, self.warmup, least):
            if made < stop:
                # Half of the progress bar is left for the draws that may have to be added.
                detail = "warming up" if made < self.warmup else "drawing"
                return stop, detail, made / least / (1 + (most > least))
        if made >= most:
            return None
        r_hats, sizes = r_hat_and_effective_size(state.reported)
        r_hat, size = float(r_hats.max()), float(sizes.min())
        is_enough = r_hat < _WANTED_R_HAT and size >= _WANTED_SIZE
        if is_enough and _have_mixed(*r_hat_and_effective_size(state.draws()), self.chains):
            return None
        return most, f"R-hat {r_hat:.3f}", 0.5 + 0.5 * math.log(made / least, most / least)

    def _retuned(self, problem: Problem, state: State) -> State:
        """With new coordinates if a window has just ended, and no history if the warm-up has."""
        window = Visits(*(part[1:] for part in state.history))
        if state.transitions in self._window_ends and len(window.points):
            geometry = Geometry.fit(problem.arrays, window)
            gain = state.geometry.steepness(window) / geometry.steepness(window)
            log_step = state.log_step + gain.log()
            return state._replace(history=state.latest, geometry=geometry, log_step=log_step)
        return state._replace(history=state.latest) if state.transitions == self.warmup else state

    def _moved(self, problem: Problem, state: State, count: int) -> State:
        """The state after every chain has made `count` transitions."""
        force = _Force(problem, state.geometry)
        trajectories = self._trajectories(problem, state, count)
        while trajectories.drop_finished():
            for _ in range(_STEPS_UNSEEN):
                trajectories.advance(force)
            force.check()
        ends, diverged = trajectories.transitions()
        made = state.geometry.to_probit(Visits(ends.position, ends.log_density, ends.gradient))
        history = Visits(*map(torch.cat, zip(state.history, made, strict=True)))
        state = state._replace(
            transitions=state.transitions + count, calls=state.calls + force.calls
        )
        if state.transitions <= self.warmup:
            return state._replace(history=history, log_step=trajectories.log_steps)
        return state._replace(
            history=history._replace(gradients=made.gradients[-1:]),
            reported=torch.cat([state.reported, _reported(problem, made.points)]),
            divergences=state.divergences + int(diverged.sum()),
        )

    def _trajectories(self, problem: Problem, state: State, count: int) -> Trajectories:
        """The chains in their own coordinates, ready for `count` transitions."""
        position, log_density, gradient = (x[0] for x in state.geometry.from_probit(state.latest))
        start = Phase(position, torch.zeros_like(position), gradient, log_density)
        # A step's corrections shrink within a window, so that it settles (Robbins–Monro).
        ages = len(state.history.points) + torch.arange(count, device=problem.device)
        gains = 2 / ages**0.6 * (state.transitions < self.warmup)
        is_early = state.transitions < self._window_ends[-2]
        depth = min(_EARLY_DEPTH, self.max_depth) if is_early else self.max_depth
        generator = _stream(problem, state.calls)
        tree = plant(start, state.log_step.exp(), depth, generator)
        # A chain may need a step of its own to arrive. Later, a short one would hold up the rest.
        return Trajectories(tree, gains, self.acceptance, generator, together=not is_early)


def _stream(problem: Problem, purpose: object) -> torch.Generator:
    return generator_for(problem.seed, purpose, problem.device)


@torch.no_grad()
def _reported(problem: Problem, points: Tensor) -> Tensor:
    """The reported quantities at probit `points` (draw, chain, dimension)."""
    cube = to_cube(points.flatten(0, 1), problem.dtype)
    values = problem.reported(cube) if problem.reported else cube
    return values.to(points).unflatten(0, points.shape[:2])


def _climb(force: _Force, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Points nearer to the posterior, with their log density and its gradient.

    A trajectory that starts at a very low density gains so much momentum that it ends far out in a
    tail of the prior. So each coordinate first moves uphill, with steps that grow until the sign of
    its gradient changes (the optimiser Rprop).
    """
    value, gradient = force(points)
    step = torch.full_like(points, _FIRST_STEP)
    for _ in range(_CLIMBING_STEPS):
        tried = points + step * gradient.sign()
        new_value, new_gradient = force(tried)
        inside = (new_value > -torch.inf)[:, None]
        step = torch.where(inside & (new_gradient * gradient > 0), 1.2 * step, 0.5 * step)
        points, gradient = tried.where(inside, points), new_gradient.where(inside, gradient)
        value = new_value.where(inside[:, 0], value)
    return points, value, gradient


def _diagnosed(draws: Draws, state: State) -> ChainDraws:
    """The final `draws`, with the diagnostics of their chains."""
    kept, rows = state.draws(), draws.points
    r_hat, sizes = r_hat_and_effective_size(kept)
    worst, least = float(r_hat.max()), min(float(sizes.min()), len(rows))
    summary = (
        f"R-hat is at most {worst:.3f}, the effective size is at least {least:,.0f}, and "
        f"{state.divergences:,} of {len(rows):,} transitions diverged."
    )
    logger.info("%s", summary)
    trouble = None
    if state.divergences > _MOST_DIVERGENT * len(rows):
        trouble = f"{summary} Raise acceptance under [inference.nuts]."
    elif not _have_mixed(r_hat, sizes, kept.shape[1]):
        trouble = f"{summary} Raise warmup and max_draws under [inference.nuts]."
    return ChainDraws(
        **vars(replace(draws, effective_size=least, trouble=trouble)),
        chains=to_cube(kept[..., :-1]),
        reported=state.reported,
        r_hat=r_hat,
        effective_sizes=sizes,
        divergences=state.divergences,
    )


def _have_mixed(r_hat: Tensor, sizes: Tensor, chains: int) -> bool:
    """Whether every one of the sampler's own coordinates passes the least demanding checks."""
    return bool(r_hat.max() <= HIGHEST_R_HAT and sizes.min() >= _LEAST_SIZE_PER_CHAIN * chains)
