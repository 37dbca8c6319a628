"""Everything that an SMC run carries from one block of steps to the next."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, device

from flowpop.learning.storage import load_state, save_tensors
from flowpop.samplers.moves import Particles

_KIND = "smc"


@dataclass
class State:
    """Tensors lead with the island, except `waypoints` (temperature, point, dimension) and
    `weights` (step, 2, chain), the log importance weights of the last stage's points and proposals.
    """

    particles: Particles
    start: Particles
    """The particles as this stage began."""
    memory: Particles
    """Recent positions at this temperature, to which proposals are fitted."""
    waypoints: Tensor
    weights: Tensor
    log_evidence: float
    """Of the tempered likelihood, by the product of the stages' mean weights."""
    scarce: bool
    """Whether the first particles are mostly copies, for want of prior draws with L > 0."""
    calls: int
    beta: float = 0.0
    stage: int = 0
    last_stage: bool = False
    stalled: bool = False
    blocks: int = 0
    correlation: float = 0.0
    """The highest between `start` and `particles`."""
    angles: dict[str, float] = field(default_factory=lambda: {"pcn": 1.0, "hmc": 1.0})
    gains: dict[str, float] = field(default_factory=dict)
    """How far each kind of step last moved the particles, for its cost."""

    def save(self, path: Path, key: str) -> None:
        tensors, numbers = {}, {}
        for name, value in vars(self).items():
            if isinstance(value, Particles):
                tensors[name], tensors[f"{name}.log_likelihood"] = value
            elif isinstance(value, Tensor):
                tensors[name] = value
            else:
                numbers[name] = value
        save_tensors(path, _KIND, tensors, {"key": key, "numbers": numbers})

    @classmethod
    def load(cls, path: Path | None, key: str, device: device) -> "State | None":
        tensors, description = load_state(path, _KIND, key)
        if not tensors:
            return None
        values = description["numbers"] | {name: part.to(device) for name, part in tensors.items()}
        for name in ("particles", "start", "memory"):
            values[name] = Particles(values[name], values.pop(f"{name}.log_likelihood"))
        return cls(**values)
