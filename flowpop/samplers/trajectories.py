"""One transition of the no-U-turn sampler, for one chain, and a way to run many chains together.

It is the multinomial form of Betancourt, arXiv:1701.02434: a Hamiltonian trajectory doubles in
length until it turns back, and one of its points is chosen by its probability.

A chain is written as a Python generator, which yields each position at which it needs the density
and is sent the answer. So `run_together` can evaluate one batch for all chains, and no chain waits
for another's trajectory to end.
"""

import math
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from flowpop.cosmology import Array

T = TypeVar("T")

Asking = Generator[Array, tuple[float, Array], T]
"""A computation that yields positions, is sent their log density and gradient, and returns a T."""

# An error in the energy of this many nats shows that the integration has diverged, as in Stan.
_DIVERGENT_NATS = 1000.0


class Point(NamedTuple):
    """A position (dimension,), with the log density there and its gradient (dimension,)."""

    position: Array
    log_density: float
    gradient: Array


class _Phase(NamedTuple):
    """A point of a trajectory, and the momentum there."""

    point: Point
    momentum: Array

    @property
    def energy(self) -> float:
        return 0.5 * float(self.momentum @ self.momentum) - self.point.log_density


class _Stretch(NamedTuple):
    """Consecutive points of a trajectory, of which one is `chosen` by its weight, exp(−energy)."""

    first: _Phase
    last: _Phase
    chosen: Point
    momentum_sum: Array
    log_weight: float

    def reversed(self) -> "_Stretch":
        return _Stretch(self.last, self.first, *self[2:])


class Trajectory:
    """The trajectory of one transition, for a particle of unit mass.

    Args:
        start: Where the chain stands. Its momentum is drawn afresh.
        step: The length of a leapfrog step.
        random: The source of every random choice.

    Attributes:
        diverged: Whether the integration diverged. Reaching a place where the density is zero also
            ends a trajectory, but does not count.
    """

    def __init__(self, start: Point, step: float, random: np.random.Generator) -> None:
        self._step, self._random = step, random
        self._start = _Phase(start, random.standard_normal(len(start.position)))
        self._energy, self._accepted, self._steps = self._start.energy, 0.0, 0
        self.diverged = False

    @property
    def acceptance(self) -> float:
        """The mean Metropolis probability of the points visited, by which the step is tuned."""
        return self._accepted / max(self._steps, 1)

    def follow(self, max_depth: int) -> Asking[Point]:
        """Double the trajectory at most `max_depth` times, and return the chain's next point."""
        start, step = self._start, self._step
        whole = _Stretch(start, start, start.point, start.momentum, 0.0)
        for depth in range(max_depth):
            if self._random.random() < 0.5:
                whole, step = whole.reversed(), -step
            new = yield from self._extend(whole.last, step, depth)
            if new is None:
                break
            turned = _turns_back(whole, new)
            # Favouring the new half moves a chain further, and leaves its distribution alone.
            whole = self._join(whole, new, favour_late=True)
            if turned:
                break
        return whole.chosen

    def _extend(self, edge: _Phase, step: float, depth: int) -> Asking[_Stretch | None]:
        """The 2^`depth` points after `edge`, or None if they turn back or break off."""
        if depth == 0:
            return (yield from self._leapfrog(edge, step))
        early = yield from self._extend(edge, step, depth - 1)
        if early is None:
            return None
        late = yield from self._extend(early.last, step, depth - 1)
        if late is None or _turns_back(early, late):
            return None
        return self._join(early, late, favour_late=False)

    def _join(self, early: _Stretch, late: _Stretch, favour_late: bool) -> _Stretch:
        log_weight = float(np.logaddexp(early.log_weight, late.log_weight))
        log_chance = late.log_weight - (early.log_weight if favour_late else log_weight)
        chosen = late.chosen if -self._random.exponential() < log_chance else early.chosen
        momentum_sum = early.momentum_sum + late.momentum_sum
        return _Stretch(early.first, late.last, chosen, momentum_sum, log_weight)

    def _leapfrog(self, edge: _Phase, step: float) -> Asking[_Stretch | None]:
        momentum = edge.momentum + 0.5 * step * edge.point.gradient
        position = edge.point.position + step * momentum
        point = Point(position, *(yield position))
        if point.log_density == -math.inf:
            return None
        phase = _Phase(point, momentum + 0.5 * step * point.gradient)
        log_weight = self._energy - phase.energy
        self._steps += 1
        if not log_weight > -_DIVERGENT_NATS:
            self.diverged = True
            return None
        self._accepted += math.exp(min(log_weight, 0))
        return _Stretch(phase, phase, point, phase.momentum, log_weight)


def _turns_back(early: _Stretch, late: _Stretch) -> bool:
    """Whether two consecutive stretches make a U-turn, as a whole or across their joint."""
    spans = [(early.first, late.last, early.momentum_sum + late.momentum_sum)]
    if early.first is not early.last:
        spans.append((early.first, late.first, early.momentum_sum + late.first.momentum))
        spans.append((early.last, late.last, early.last.momentum + late.momentum_sum))
    return any(
        start.momentum @ total <= 0 or end.momentum @ total <= 0 for start, end, total in spans
    )


def run_together(
    chains: Sequence[Asking[T]], density: Callable[[Array], tuple[Array, Array]]
) -> list[T]:
    """Run all `chains` to their ends, and return what each of them returns.

    Args:
        chains: Each must ask for at least one position.
        density: Takes positions (batch, dimension), and gives their log density (batch,) and its
            gradient (batch, dimension).
    """
    asked = {index: next(chain) for index, chain in enumerate(chains)}
    results: dict[int, T] = {}
    while asked:
        values, gradients = density(np.stack(list(asked.values())))
        for index, value, gradient in zip(list(asked), values.tolist(), gradients, strict=True):
            try:
                asked[index] = chains[index].send((value, gradient))
            except StopIteration as end:
                results[index] = end.value
                del asked[index]
    return [results[index] for index in range(len(chains))]
