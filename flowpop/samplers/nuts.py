"""The no-U-turn sampler (NUTS), for differentiable likelihoods with many parameters."""

import logging
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor

from flowpop.devices import is_first_rank
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.learning.storage import load_state, save_tensors
from flowpop.progress import Stage
from flowpop.samplers.base import Draws, Problem, UndefinedLikelihood
from flowpop.samplers.diagnostics import r_hat_and_effective_size
from flowpop.samplers.probit import ProbitLikelihood, evaluate, log_prior, to_cube
from flowpop.samplers.randomness import generator_for, shuffled
from flowpop.samplers.trajectories import Phase, Trajectory
from flowpop.sections import Section

logger = logging.getLogger(__name__)

_KIND = "nuts"
# Each chain starts from the likeliest of so many prior draws of its own. With more, all chains
# might start in one mode, and R-hat could not show the others.
_STARTS = 4
_CLIMBING_STEPS = 60
_FIRST_STEP = 0.05
# The shares of the warm-up at which the scales are measured anew.
_WINDOW_ENDS = (0.1, 0.2, 0.4, 0.75)
# Transitions between two saves of the state.
_BLOCK = 20
# For the worst of perhaps thousands of parameters, which chance alone can put above 1.01.
_HIGHEST_R_HAT = 1.05
_LEAST_SIZE_PER_CHAIN = 50
_MOST_DIVERGENT = 0.01


@dataclass(frozen=True, kw_only=True)
class ChainDraws(Draws):
    """Draws of Markov chains. They have no evidence, and `effective_size` is the worst parameter's.

    Attributes:
        chains: The points in the order in which they were drawn, (draw, chain, dimension).
        r_hat: Split R-hat of each parameter and, last, of ln L.
        effective_sizes: The bulk effective size of each parameter and, last, of ln L.
        divergences: How many transitions after the warm-up diverged.
    """

    chains: Tensor
    r_hat: Tensor
    effective_sizes: Tensor
    divergences: int


@dataclass
class _State:
    """The chains between two transitions.

    Attributes:
        point: Where they stand, in probit coordinates.
        scale: The posterior's width along each axis, (dimension,).
        log_step: The log of each chain's step length in units of `scale`, (chain, 1).
        sums: Of position and gradient, and of their squares, over this window of the warm-up:
            (power, position or gradient, chain, dimension).
        kept: The draws so far, each (chain, dimension + 1) with ln L last.
        window: The transitions that `sums` covers.
    """

    point: Phase
    scale: Tensor
    log_step: Tensor
    sums: Tensor
    kept: list[Tensor] = field(default_factory=list)
    transitions: int = 0
    window: int = 0
    calls: int = 0
    divergences: int = 0

    def save(self, path: Path, key: str) -> None:
        numbers = {name: value for name, value in vars(self).items() if isinstance(value, int)}
        tensors = {"scale": self.scale, "log_step": self.log_step, "sums": self.sums}
        tensors["kept"] = torch.stack(self.kept) if self.kept else self.scale[:0]
        save_tensors(path, _KIND, tensors | self.point._asdict(), {"key": key, "numbers": numbers})

    @classmethod
    def load(cls, path: Path | None, key: str, device: torch.device) -> "_State | None":
        tensors, description = load_state(path, _KIND, key)
        if not tensors:
            return None
        parts = {name: part.to(device) for name, part in tensors.items()}
        point, kept = Phase(*map(parts.pop, Phase._fields)), list(parts.pop("kept"))
        return cls(point=point, kept=kept, **(description["numbers"] | parts))


class NUTS(Section):
    """The no-U-turn sampler, with independent chains evaluated as one batch. It gives no evidence.

    Attributes:
        chains: How many run side by side.
        warmup: The transitions in which each chain finds the posterior and tunes its steps.
        draws: The transitions after that. Each gives one point for each chain.
        acceptance: What the step length is tuned to. A higher value gives shorter, safer steps.
        max_depth: A trajectory has fewer than 2^`max_depth` steps.
    """

    chains: int = Field(default=8, ge=2, le=1024)
    warmup: int = Field(default=300, ge=50, le=100_000)
    draws: int = Field(default=500, ge=20, le=100_000)
    acceptance: float = Field(default=0.8, gt=0, lt=1)
    max_depth: int = Field(default=8, ge=1, le=15)

    def sample(self, problem: Problem) -> ChainDraws:
        """Draw from the posterior of `problem`, whose likelihood must be differentiable.

        Raises:
            NoSupport: The likelihood is zero on every prior draw that was tried.
            UndefinedLikelihood: The likelihood gave NaN or +inf.
        """
        stream = partial(generator_for, problem.seed, device=problem.device)
        path = problem.state_dir and problem.state_dir / "nuts.safetensors"
        settings = problem.seed, problem.dimension, problem.device.type, self.model_dump()
        key = fingerprint(problem.key, *settings)
        state = _State.load(path, key, problem.device) or self._begin(problem, stream("prior"))

        def density(points: Tensor) -> tuple[Tensor, Tensor]:
            state.calls += len(points)
            return _log_density(problem, points)

        total = self.warmup + self.draws
        while state.transitions < total:
            warming = state.transitions < self.warmup
            detail = f"{'warming up' if warming else 'drawing'}, {state.calls:,} calls"
            problem.progress(Stage("Sampling", detail), state.transitions / total)
            step = state.log_step.exp() * state.scale
            trajectory = Trajectory(density, state.point, step, stream(state.transitions))
            point = state.point = trajectory.follow(self.max_depth)
            state.transitions += 1
            if warming:
                self._tune(state, trajectory.acceptance)
            else:
                log_likelihood = point.log_density - log_prior(point.position)[:, None]
                state.kept.append(torch.cat([point.position, log_likelihood], 1))
                state.divergences += int(trajectory.diverged.sum())
            if path and is_first_rank() and (total - state.transitions) % _BLOCK == 0:
                state.save(path, key)
        draws = _finish(state, stream("finish"))
        problem.progress(Stage("Sampling", f"{state.calls:,} calls"), 1.0)
        return draws

    def _begin(self, problem: Problem, generator: torch.Generator) -> _State:
        likelihood = ProbitLikelihood(partial(evaluate, problem), problem.dimension, problem.device)
        points, values, _ = likelihood.draw_prior(_STARTS * self.chains, generator)
        # Too few draws with L > 0 are repeated.
        places = torch.arange(_STARTS * self.chains, device=points.device) % len(points)
        places = places.view(self.chains, _STARTS)
        points = points[places.gather(1, values[places].argmax(1, keepdim=True))[:, 0]]
        points, value, gradient = _climb(problem, points)
        return _State(
            point=Phase(points, torch.zeros_like(points), value[:, None], gradient),
            scale=torch.ones_like(points[0]),
            log_step=torch.full_like(value[:, None], _FIRST_STEP).log(),
            sums=points.new_zeros(2, 2, *points.shape),
            calls=likelihood.calls + self.chains * (_CLIMBING_STEPS + 1),
        )

    def _tune(self, state: _State, acceptance: Tensor) -> None:
        """Lengthen the steps of chains that accept too much, and at a window's end rescale."""
        state.window += 1
        # Corrections shrink within a window, so that the step length settles.
        gain = 2 / state.window**0.6
        state.log_step = state.log_step + gain * (acceptance - self.acceptance)
        now = torch.stack([state.point.position, state.point.gradient])
        state.sums = state.sums + torch.stack([now, now.square()])
        if state.transitions in [round(share * self.warmup) for share in _WINDOW_ENDS]:
            mean, mean_square = state.sums / state.window
            position, gradient = (mean_square - mean.square()).mean(1).clamp(min=1e-30)
            # This is a Gaussian's width, however little of it the chains have crossed.
            scale = (position / gradient) ** 0.25
            # The tightest axis limits the step, so its step is what stays the same.
            state.log_step = state.log_step + (state.scale / scale).max().log()
            state.scale, state.sums, state.window = scale, torch.zeros_like(state.sums), 0
        if state.transitions == self.warmup:
            # One chain's step is still noisy, and too long a step would diverge.
            state.log_step = state.log_step.mean().expand_as(state.log_step).clone()


def _log_density(problem: Problem, points: Tensor) -> tuple[Tensor, Tensor]:
    """ln(prior × L) at probit `points`, and its gradient, which is the prior's where L has none."""
    with torch.enable_grad():
        points = points.detach().requires_grad_()
        value = problem.log_likelihood(to_cube(points, problem.dtype))
        if not value.requires_grad:
            raise InputError('This likelihood has no gradient, so it needs sampler = "smc".')
        (gradient,) = torch.autograd.grad(value.sum(), points)
    points, value = points.detach(), value.detach()
    undefined = ~(value < torch.inf)
    if undefined.any():
        raise UndefinedLikelihood.at(to_cube(points[undefined][0]).tolist())
    return value + log_prior(points), gradient.nan_to_num(0, 0, 0) - points


def _climb(problem: Problem, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Points nearer to the posterior, with their log density and its gradient.

    A trajectory that starts far down a slope would gain so much speed that it flew to a face of the
    cube. So each coordinate first walks uphill, with steps that grow until the slope turns.
    """
    value, gradient = _log_density(problem, points)
    step = torch.full_like(points, _FIRST_STEP)
    for _ in range(_CLIMBING_STEPS):
        tried = points + step * gradient.sign()
        new_value, new_gradient = _log_density(problem, tried)
        inside = (new_value > -torch.inf)[:, None]
        step = torch.where(inside & (new_gradient * gradient > 0), 1.2 * step, 0.5 * step)
        points, gradient = tried.where(inside, points), new_gradient.where(inside, gradient)
        value = new_value.where(inside[:, 0], value)
    return points, value, gradient


def _finish(state: _State, generator: torch.Generator) -> ChainDraws:
    kept = torch.stack(state.kept)
    r_hat, sizes = r_hat_and_effective_size(kept)
    rows = shuffled(kept.flatten(0, 1), generator)
    worst, least = float(r_hat.max()), min(float(sizes.min()), len(rows))
    summary = (
        f"R-hat is at most {worst:.3f}, the effective size is at least {least:,.0f}, and "
        f"{state.divergences:,} of {len(rows):,} transitions diverged."
    )
    logger.info("%s", summary)
    trouble = None
    if state.divergences > _MOST_DIVERGENT * len(rows):
        trouble = f"{summary} Raise acceptance under [inference.nuts]."
    elif worst > _HIGHEST_R_HAT or least < _LEAST_SIZE_PER_CHAIN * kept.shape[1]:
        trouble = f"{summary} Raise warmup and draws under [inference.nuts]."
    draws = Draws.without_evidence(to_cube(rows[:, :-1]), rows[:, -1], least, state.calls, trouble)
    return ChainDraws(
        **vars(draws),
        chains=to_cube(kept[..., :-1]),
        r_hat=r_hat,
        effective_sizes=sizes,
        divergences=state.divergences,
    )
