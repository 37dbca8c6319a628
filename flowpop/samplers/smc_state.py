"""Everything that an SMC run carries from one block of steps to the next."""

from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowpop.learning.storage import load_state, save_tensors
from flowpop.samplers.mixture import Mixture
from flowpop.samplers.particles import Particles
from flowpop.samplers.surrogate import Surrogate

_KIND = "smc"
# At a new temperature, a surrogate learns again once the chains have made so many steps.
_FIRST_TRAINING = 9
_TUPLES: dict[str, Any] = {
    **dict.fromkeys(("chains", "memory", "outliers", "tried", "history"), Particles),
    "peaks": Mixture,
    "surrogate": Surrogate,
}


class Task(IntEnum):
    """What the chains are doing. These follow each other in this order."""

    ANNEAL = 0
    """Raise β to 1."""
    SEARCH = 1
    """Spread over the posterior, and then search for modes that no chain has found."""
    COMPARE = 2
    """Move on until the two populations agree."""
    MIX = 3
    """Share their proposals, and move until the draws are nearly independent."""
    DONE = 4


class State(NamedTuple):
    """An SMC run between two blocks of steps.

    Attributes:
        chains: The chains as they stand.
        memory: Positions that the chains have visited, to which proposals are fitted.
        outliers: The proposals with the highest importance weights. They may lie by a missed mode.
        tried: The latest proposals, in single precision, for a surrogate to learn from.
        history: The chains as they began at this temperature and, at β = 1, at even times since.
        waypoints: Some points from each temperature, (temperature, point, dimension).
        log_weights: The log importance weights in the independent steps at β = 1,
            (step, point or proposal, group, chain).
        lengths: The step length of each kind of move, once it has been tuned.
        gains: How far each kind of move last took the chains, for each call that it cost.
        calls: Likelihood calls so far.
        task: What the chains are doing.
        has_previous: Whether they are on their way from another posterior, and not from the prior.
        beta: The power of the likelihood, from 0 to 1.
        steps: Made by each chain at this temperature.
        settled_at: The value of `steps` from which draws count. Before it the chains move into the
            `peaks`, or are still on their way.
        travelled: The sum of a chain's squared jumps at this temperature, in units of the variance.
        peaks: Narrow modes that the search has found.
        surrogate: Steers long steps, where the chains have proved slow.
        laps: How far those steps go on it.
        train_at: The value of `steps` at which it learns again.
        to_match: After a restart, the highest ln Z that was found before it, and its error.
        done: The fraction of the run that is thought to be done.
        trouble: A sentence that says why the draws cannot be trusted.
    """

    chains: Particles
    memory: Particles
    outliers: Particles
    tried: Particles
    history: tuple[Particles, ...]
    waypoints: Tensor
    log_weights: Tensor
    lengths: dict[str, float]
    gains: dict[str, float]
    calls: int
    task: Task = Task.ANNEAL
    has_previous: bool = False
    beta: float = 0.0
    steps: int = 0
    settled_at: int = 0
    travelled: float = 0.0
    peaks: Mixture | None = None
    surrogate: Surrogate | None = None
    laps: int = 1
    train_at: int = 0
    to_match: tuple[float, float] | None = None
    done: float = 0.0
    trouble: str | None = None

    def at_temperature(self, beta: float, chains: Particles, memory: Particles) -> "State":
        """The state before the first step at `beta`, with particles that are draws of that."""
        return self._replace(
            chains=chains,
            memory=memory,
            history=(chains,),
            log_weights=self.log_weights[:0],
            task=Task.SEARCH if beta == 1 else Task.ANNEAL,
            has_previous=self.has_previous and beta < 1,
            beta=beta,
            steps=0,
            settled_at=0,
            travelled=0.0,
            train_at=_FIRST_TRAINING,
        )

    @property
    def drawn_from(self) -> tuple[Particles, ...]:
        """The `history` that gives draws. In its first third, the chains still fill the tails."""
        return self.history[len(self.history) // 3 :]

    def draws(self, count: int) -> list[Particles]:
        """The chains at enough times for `count` points, evenly spaced up to now."""
        each, last = -(-count // self.chains.log_likelihood.numel()), len(self.drawn_from) - 1
        return [self.drawn_from[round(last * (1 - back / each))] for back in reversed(range(each))]

    @property
    def settled_log_weights(self) -> Tensor:
        """The later half of `log_weights`, from which the evidence is estimated."""
        # Earlier steps remember the start, which chains share: the error would miss that scatter.
        return self.log_weights[len(self.log_weights) // 2 :]

    def save(self, path: Path, key: str) -> None:
        """Write atomically, for a run whose fingerprint is `key`."""
        values = self._asdict() | {"history": Particles.joined(self.history)}
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        for name in _TUPLES:
            tensors |= {f"{name}.{n}": part for n, part in enumerate(values.pop(name) or ())}
        numbers = {name: value for name, value in values.items() if name not in tensors}
        save_tensors(path, _KIND, tensors, {"key": key, "numbers": numbers})

    @classmethod
    def load(cls, path: Path | None, key: str, device: torch.device) -> "State | None":
        """The state that was saved under this `key`, if there is one and it is whole."""
        tensors, description = load_state(path, _KIND, key)
        if not tensors:
            return None
        values = description["numbers"] | {name: part.to(device) for name, part in tensors.items()}
        for name, kind in _TUPLES.items():
            if f"{name}.0" in values:
                values[name] = kind(*(values.pop(f"{name}.{n}") for n in range(len(kind._fields))))
        parts = (part.split(values["chains"].size, 1) for part in values["history"])
        history = tuple(Particles(*one) for one in zip(*parts, strict=True))
        return cls(**values | {"history": history, "task": Task(values["task"])})
