"""Everything that an SMC run carries from one block of steps to the next."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, device

from flowpop.learning.storage import load_state, save_tensors
from flowpop.samplers.mixture import Mixture
from flowpop.samplers.moves import Particles

_KIND = "smc"


@dataclass
class State:
    """An attempt at a posterior, between two blocks of steps.

    Attributes:
        particles: The chains as they stand.
        history: The chains as this stage began and after each block, one after another along the
            particle axis. Every other block is dropped when `stride` doubles.
        memory: Recent positions at this temperature, to which proposals are fitted.
        leads: Points that may lie on the flank of a missed mode.
        waypoints: Some points from each temperature, (temperature, point, dimension).
        log_weights: The importance weights in the last stage's independent steps,
            (step, point or proposal, island, chain).
        scarce: Whether the first particles are mostly copies, for want of prior draws with L > 0.
        calls: Likelihood calls, those of earlier attempts included.
        attempt: How many attempts came before.
        highest: ln Z and its error, from the population of any earlier attempt that found the most.
        peaks: Narrow modes that were found by searching.
        steps: Made in this stage.
        stride: The last stage's blocks are this many times longer than its first.
        mixed_after: The steps that the last stage first needed to forget its start.
        trouble: Why the attempt cannot be trusted.
        angles: The step length of each kind of local step.
        gains: How far each kind of step last moved the particles, for its cost.
    """

    particles: Particles
    history: Particles
    memory: Particles
    leads: Particles
    waypoints: Tensor
    log_weights: Tensor
    scarce: bool
    calls: int
    attempt: int
    highest: list[float] | None = None
    peaks: Mixture | None = None
    beta: float = 0.0
    stage: int = 0
    last_stage: bool = False
    finished: bool = False
    steps: int = 0
    stride: int = 1
    mixed_after: int = 0
    trouble: str = ""
    angles: dict[str, float] = field(default_factory=lambda: {"pcn": 1.0, "hmc": 1.0})
    gains: dict[str, float] = field(default_factory=dict)

    @property
    def chains(self) -> int:
        """On each island."""
        return self.particles.points.shape[1]

    @property
    def snapshots(self) -> list[Particles]:
        """The `history`, from the start of the stage to now."""
        parts = (part.split(self.chains, 1) for part in self.history)
        return [Particles(*pair) for pair in zip(*parts, strict=True)]

    def draws(self, count: int) -> list[Particles]:
        """Snapshots evenly spaced from the start, that hold at least `count` points if any do."""
        snapshots = self.snapshots
        blocks, each = len(snapshots) - 1, -(-count // self.particles.log_likelihood.numel())
        return [snapshots[-(-blocks * n // each)] for n in range(1, each + 1)]

    def save(self, path: Path, key: str) -> None:
        """Write atomically, for a run whose fingerprint is `key`."""
        tensors: dict[str, Tensor] = {}
        numbers = {}
        for name, value in vars(self).items():
            if isinstance(value, Particles | Mixture):
                tensors |= {f"{name}.{n}": part for n, part in enumerate(value)}
            elif isinstance(value, Tensor):
                tensors[name] = value
            else:
                numbers[name] = value
        save_tensors(path, _KIND, tensors, {"key": key, "numbers": numbers})

    @classmethod
    def load(cls, path: Path | None, key: str, device: device) -> "State | None":
        """The state that was saved under this `key`, if there is one."""
        tensors, description = load_state(path, _KIND, key)
        if not tensors:
            return None
        values = description["numbers"] | {name: part.to(device) for name, part in tensors.items()}
        for name, kind in _GROUPS.items():
            if name not in values:
                values[name] = kind(*(values.pop(f"{name}.{n}") for n in range(len(kind._fields))))
        return cls(**values)


_GROUPS: dict[str, type[Particles | Mixture]] = {
    **dict.fromkeys(("particles", "history", "memory", "leads"), Particles),
    "peaks": Mixture,
}
