"""One transition of the no-U-turn sampler, for a batch of chains side by side.

It is the multinomial form of Betancourt, arXiv:1701.02434: a Hamiltonian trajectory doubles in
length until it turns back, and one of its points is chosen by its probability.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.samplers.randomness import normal, uniform

Density = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Points (chain, dimension) to their log density (chain,) and its gradient."""

# An error in the energy of so many nats shows that the integration has diverged.
_DIVERGENT_NATS = 1000.0


class Phase(NamedTuple):
    """A point on each trajectory. `log_density` is (chain, 1), the rest (chain, dimension)."""

    position: Tensor
    momentum: Tensor
    log_density: Tensor
    gradient: Tensor

    @property
    def energy(self) -> Tensor:
        """Kinetic plus potential, (chain, 1)."""
        return 0.5 * self.momentum.square().sum(1, keepdim=True) - self.log_density

    def where(self, mask: Tensor, other: "Phase") -> "Phase":
        """This point for the chains in `mask` (chain, 1), and `other` for the rest."""
        return Phase(*(torch.where(mask, *pair) for pair in zip(self, other, strict=True)))


class _Stretch(NamedTuple):
    """Consecutive points of a trajectory. It is `valid` if it neither turns back nor breaks off."""

    first: Phase
    last: Phase
    chosen: Phase
    momentum_sum: Tensor
    log_weight: Tensor
    valid: Tensor


class Trajectory:
    """The trajectories of one transition.

    Args:
        density: What is sampled.
        start: Where the chains stand. Its momentum is drawn afresh.
        step: Each chain's step length along each axis, (chain, dimension).
        generator: For every random choice.

    Attributes:
        diverged: Whether each chain's integration diverged, (chain, 1). Reaching a place where the
            density is zero also ends a trajectory, but does not count.
    """

    def __init__(
        self, density: Density, start: Phase, step: Tensor, generator: torch.Generator
    ) -> None:
        self._density, self._step, self._generator = density, step, generator
        self._start = start._replace(momentum=normal(step, generator, *step.shape))
        self._energy = self._start.energy
        self._accepted = self._steps = torch.zeros_like(self._energy)
        self.diverged = self._steps > 0

    @property
    def acceptance(self) -> Tensor:
        """The mean Metropolis probability of the points visited, (chain, 1). It tunes the step."""
        return self._accepted / self._steps.clamp(min=1)

    def follow(self, max_depth: int) -> Phase:
        """Double the trajectories at most `max_depth` times, and return each chain's next point."""
        back = front = chosen = self._start
        momentum_sum, log_weight = self._start.momentum, torch.zeros_like(self._energy)
        going = log_weight == 0
        for depth in range(max_depth):
            forwards = self._chance() < 0.5
            near, far = front.where(forwards, back), back.where(forwards, front)
            new = self._stretch(near, torch.where(forwards, self._step, -self._step), depth, going)
            # Favouring the new half moves a chain further, and leaves its distribution alone.
            taken = new.valid & (self._chance().log() < new.log_weight - log_weight)
            chosen = new.chosen.where(taken, chosen)
            going = _goes_on(_Stretch(far, near, chosen, momentum_sum, log_weight, going), new)
            if not going.any():
                break
            front, back = new.last.where(forwards, front), back.where(forwards, new.last)
            momentum_sum = momentum_sum + new.momentum_sum
            log_weight = log_weight.logaddexp(new.log_weight)
        return chosen

    def _stretch(self, edge: Phase, step: Tensor, depth: int, going: Tensor) -> _Stretch:
        """The 2^`depth` points after `edge`, for the chains that are `going`."""
        if depth == 0:
            return self._leapfrog(edge, step, going)
        early = self._stretch(edge, step, depth - 1, going)
        if not early.valid.any():
            return early
        late = self._stretch(early.last, step, depth - 1, early.valid)
        log_weight = early.log_weight.logaddexp(late.log_weight)
        chosen = late.chosen.where(
            self._chance().log() < late.log_weight - log_weight, early.chosen
        )
        momentum_sum = early.momentum_sum + late.momentum_sum
        valid = _goes_on(early, late)
        return _Stretch(early.first, late.last, chosen, momentum_sum, log_weight, valid)

    def _leapfrog(self, edge: Phase, step: Tensor, going: Tensor) -> _Stretch:
        momentum = edge.momentum + 0.5 * step * edge.gradient
        position = edge.position + step * momentum
        log_density, gradient = edge.log_density.clone(), edge.gradient.clone()
        rows = going[:, 0].nonzero()[:, 0]
        log_density[rows, 0], gradient[rows] = self._density(position[rows])
        point = Phase(position, momentum + 0.5 * step * gradient, log_density, gradient)
        log_weight = self._energy - point.energy
        inside = going & (log_density > -math.inf)
        valid = inside & (log_weight > -_DIVERGENT_NATS)
        self.diverged = self.diverged | (inside & ~valid)
        self._accepted = self._accepted + torch.where(valid, log_weight.clamp(max=0).exp(), 0)
        self._steps = self._steps + inside
        return _Stretch(point, point, point, point.momentum, log_weight, valid)

    def _chance(self) -> Tensor:
        return uniform(self._energy, self._generator, *self._energy.shape)


def _goes_on(early: _Stretch, late: _Stretch) -> Tensor:
    """Whether two stretches join without turning back, as a whole or across their joint."""
    spans = [
        (early.first, late.last, early.momentum_sum + late.momentum_sum),
        (early.first, late.first, early.momentum_sum + late.first.momentum),
        (early.last, late.last, early.last.momentum + late.momentum_sum),
    ]
    valid = late.valid
    for start, end, total in spans:
        for point in (start, end):
            valid = valid & ((point.momentum * total).sum(1, keepdim=True) > 0)
    return valid
