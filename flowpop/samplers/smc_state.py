"""Everything that an SMC run carries from one block of steps to the next."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flowpop.learning.storage import load_state, save_tensors
from flowpop.samplers.mixture import Mixture
from flowpop.samplers.moves import Particles
from flowpop.samplers.surrogate import Surrogate

_KIND = "smc"
# The history's entries are at most this fraction of its span apart, or else one round.
_RECORD_SPACING = 1 / 30
# The most draws that are taken from one chain, at even times in its history.
_MOST_DRAWS = 12
_GROUPS: dict[str, Any] = {
    **dict.fromkeys(("particles", "memory", "leads", "history", "tried"), Particles),
    "peaks": Mixture,
    "surrogate": Surrogate,
}


@dataclass
class State:
    """An attempt at a posterior, between two blocks of steps.

    Attributes:
        particles: The chains as they stand.
        memory: Positions that the chains have visited, to which proposals are fitted.
        leads: Proposals with high importance weights, which may point to a missed mode.
        tried: The latest proposals, in single precision, for a surrogate to learn from.
        history: The chains as they began at this temperature and, at β = 1, after recent blocks.
        times: The value of `steps` for each entry of `history`.
        waypoints: Some points from each temperature, (temperature, point, dimension).
        log_weights: The log importance weights in the independent steps at β = 1,
            (step, point or proposal, island, chain).
        scarce: Whether the first particles are mostly copies, for want of prior draws with L > 0.
        calls: Likelihood calls, those of earlier attempts included.
        beta: The power of the likelihood, from 0 to 1.
        steps: Made by each chain at this temperature.
        all_steps: Made by each chain at all temperatures.
        travelled: The sum of a chain's squared jumps at this temperature, in units of the variance.
        angles: The length of each kind of local step.
        gains: How far each kind of step last moved the particles, for its cost.
        peaks: Narrow modes that the search has found.
        surrogate: Steers long steps, where the chains have proved slow.
        trained_beta: The value of `beta` when it last learnt.
        trained_steps: The value of `steps` then, or 0 if that was at an earlier temperature.
        draw_after: The value of `steps` until which chains move into the `peaks`.
        multiple: How many times the usual number of points is to be returned.
        searched: Whether the populations have searched for missed modes in this attempt.
        pooled: Whether they share their proposals, as they do once they agree.
        attempt: How many attempts came before.
        highest: The highest ln Z of a population of an earlier attempt, and its error; or empty.
        worth: The effective size of the chains' draws.
        done: The fraction of the run that is thought to be done.
        finished: Whether the draws are final.
        trouble: A sentence that says why they cannot be trusted.
    """

    particles: Particles
    memory: Particles
    leads: Particles
    tried: Particles
    history: list[Particles]
    waypoints: Tensor
    log_weights: Tensor
    scarce: bool
    calls: int
    times: list[int] = field(default_factory=lambda: [0])
    beta: float = 0.0
    steps: int = 0
    all_steps: int = 0
    travelled: float = 0.0
    angles: dict[str, float] = field(
        default_factory=lambda: {"pcn": 1.0, "hmc": 1.0, "guided": 0.18}
    )
    gains: dict[str, float] = field(default_factory=dict)
    peaks: Mixture | None = None
    surrogate: Surrogate | None = None
    trained_beta: float = 0.0
    trained_steps: int = 0
    draw_after: int = 0
    multiple: int = 1
    searched: bool = False
    pooled: bool = False
    attempt: int = 0
    highest: list[float] = field(default_factory=list)
    worth: float = 0.0
    done: float = 0.0
    finished: bool = False
    trouble: str | None = None

    @property
    def chains(self) -> int:
        """The number of chains on each island."""
        return self.particles.points.shape[1]

    def record(self) -> None:
        """Add the chains as they stand to the `history`, and drop what no draw will need."""
        self.history.append(self.particles)
        self.times.append(self.steps)
        if self.steps <= self.draw_after:
            self.history, self.times = self.history[-1:], self.times[-1:]
        if len(self.times) > 2 and self.times[-1] - self.times[-3] < self._span * _RECORD_SPACING:
            del self.history[-2], self.times[-2]
        while len(self.times) > 2 and self.times[2] - self.times[0] < self._span / _MOST_DRAWS:
            del self.history[1], self.times[1]

    @property
    def _span(self) -> int:
        return self.times[-1] - self.times[0]

    def draws(self, count: int) -> list[Particles]:
        """The chains at enough times for `count` points, evenly spaced from their start to now."""
        each = -(-count // self.particles.log_likelihood.numel())
        wanted = self.times[0] + self._span * torch.arange(1, each + 1) / each
        nearest = (wanted[:, None] - torch.tensor(self.times)).abs().argmin(1)
        return [self.history[index] for index in nearest.tolist()]

    @property
    def settled_log_weights(self) -> Tensor:
        """The later half of `log_weights`, from which the evidence is estimated."""
        # Earlier steps remember the start, which chains share: the error would miss that scatter.
        return self.log_weights[len(self.log_weights) // 2 :]

    def save(self, path: Path, key: str) -> None:
        """Write atomically, for a run whose fingerprint is `key`."""
        values = vars(self) | {"history": Particles.joined(self.history)}
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        for name in _GROUPS:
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
        for name, kind in _GROUPS.items():
            if f"{name}.0" in values:
                values[name] = kind(*(values.pop(f"{name}.{n}") for n in range(len(kind._fields))))
        parts = (part.chunk(len(values["times"]), 1) for part in values["history"])
        values["history"] = [Particles(*pair) for pair in zip(*parts, strict=True)]
        return cls(**values)
