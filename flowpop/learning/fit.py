"""Training a network: seeded, resumable, stopped early, and data-parallel under `torchrun`."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from flowpop.devices import full_precision, is_first_rank, join_ranks
from flowpop.files import fingerprint
from flowpop.learning.soap import Soap
from flowpop.learning.storage import load_state, save_tensors
from flowpop.progress import Progress, Stage, silent

_STATE_KIND = "network training"
_WARM_UP_STEPS = 50

Loss = Callable[[torch.Generator], Tensor]
"""Draws a batch with the generator, which is on the network's device, and returns its loss."""


@dataclass(frozen=True)
class Schedule:
    """The learning rate warms up, then falls linearly to zero at `steps`.

    Every `check_every` steps the state is saved and the validation loss is taken; training stops
    after `patience` checks in a row that do not improve on the best.
    """

    steps: int
    learning_rate: float = 1e-2
    weight_decay: float = 0.0
    check_every: int = 200
    patience: int = 5

    def learning_rate_at(self, step: int) -> float:
        """The learning rate of the step with this number, counting from zero."""
        return self.learning_rate * min(1.0, (step + 1) / _WARM_UP_STEPS) * (1 - step / self.steps)


def fit(
    network: nn.Module,
    loss: Loss,
    schedule: Schedule,
    *,
    seed: int,
    validation_loss: Callable[[], float] | None = None,
    state_file: Path | None = None,
    data_key: str = "",
    stage: str = "Training",
    progress: Progress = silent,
) -> None:
    """Train `network` in place, on its own device, and leave it with its best weights.

    Args:
        network: The network, whose present weights are the starting point.
        loss: Draws a batch and returns the network's loss on it.
        schedule: The number of steps and the learning rate.
        seed: Seed of the batches.
        validation_loss: The loss on held-out data. Without it, the last weights are kept.
        state_file: A job that was killed continues from this file to the same weights,
            provided that `data_key` and all else is unchanged.
        data_key: A fingerprint of whatever `loss` reads.
        stage: The name under which `progress` hears of the training.
        progress: Called after every step.
    """
    device = next(network.parameters()).device
    rank, ranks = join_ranks(device)
    initial = [tensor.cpu().numpy() for tensor in network.state_dict().values()]
    key = fingerprint(data_key, asdict(schedule), seed, ranks, *initial)
    training = _Training(network, schedule)
    training.restore(state_file, key)
    network.train()
    if ranks > 1:
        from flowpop.learning.parallel import sharing_gradients

        loss = sharing_gradients(network, loss, ranks)

    def report() -> None:
        detail = f"step {training.done:,} of {schedule.steps:,}"
        progress(Stage(stage, detail), training.done / schedule.steps)

    report()
    generator = torch.Generator(device)
    with torch.enable_grad(), full_precision():
        while not training.finished:
            # A batch depends on the step alone, so a resumed job sees the same ones.
            batch_seed = np.random.SeedSequence([seed, rank, training.done]).generate_state(1)[0]
            loss(generator.manual_seed(int(batch_seed))).backward()
            training.step()
            if training.done % schedule.check_every == 0 or training.finished:
                if validation_loss:
                    training.validate(validation_loss)
                if state_file and is_first_rank():
                    training.save(state_file, key)
            report()
    network.eval()
    if training.best:
        network.load_state_dict(training.best)
    progress(stage, 1.0)


class _Training:
    """All that a training carries from one step to the next."""

    def __init__(self, network: nn.Module, schedule: Schedule) -> None:
        self.network, self.schedule = network, schedule
        self.soap = Soap(network.parameters(), schedule.weight_decay)
        self.stale_checks, self.best_loss = 0, math.inf
        self.best: dict[str, Tensor] = {}

    @property
    def done(self) -> int:
        return self.soap.steps

    @property
    def finished(self) -> bool:
        return self.done >= self.schedule.steps or self.stale_checks >= self.schedule.patience

    def step(self) -> None:
        self.soap.step(self.schedule.learning_rate_at(self.done))

    def validate(self, validation_loss: Callable[[], float]) -> None:
        self.network.eval()
        with torch.no_grad():
            loss = validation_loss()
        self.network.train()
        self.stale_checks += 1
        if loss < self.best_loss:
            self.best_loss, self.stale_checks = loss, 0
            self.best = {name: value.clone() for name, value in self.network.state_dict().items()}

    def save(self, path: Path, key: str) -> None:
        groups = {"network": self.network.state_dict(), "best": self.best}
        groups |= {str(index): state for index, state in enumerate(self.soap.states)}
        tensors = {
            f"{group}/{name}": value
            for group, members in groups.items()
            for name, value in members.items()
        }
        counters = [self.done, self.stale_checks, self.best_loss]
        save_tensors(path, _STATE_KIND, tensors, {"key": key, "counters": counters})

    def restore(self, path: Path | None, key: str) -> None:
        tensors, description = load_state(path, _STATE_KIND, key)
        if not tensors:
            return
        device = next(self.network.parameters()).device
        groups: dict[str, dict[str, Tensor]] = {}
        for label, value in tensors.items():
            group, name = label.split("/", 1)
            groups.setdefault(group, {})[name] = value.to(device)
        self.soap.steps, self.stale_checks, self.best_loss = description["counters"]
        self.network.load_state_dict(groups["network"])
        self.best = groups.get("best", {})
        for index, state in enumerate(self.soap.states):
            state.update(groups.get(str(index), {}))
