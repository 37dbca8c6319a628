"""Training with Lightning: seeded, resumable, stopped early, and data-parallel under `torchrun`.

Importing this module imports Lightning, which takes seconds: import it where training starts.
"""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from torch import Tensor, nn

from flowpop.devices import is_first_rank, join_ranks
from flowpop.files import fingerprint
from flowpop.learning.soap import Soap
from flowpop.learning.storage import load_state, save_tensors
from flowpop.progress import Progress, silent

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

    A job killed part way continues from `state_file` to the same weights, provided that
    `data_key`, a fingerprint of whatever `loss` reads, and all else is unchanged.
    """
    device = next(network.parameters()).device
    rank, ranks = join_ranks(device)
    initial = [tensor.cpu().numpy() for tensor in network.state_dict().values()]
    key = fingerprint(data_key, asdict(schedule), seed, ranks, *initial)
    module = _Training(network, loss, validation_loss, schedule, (seed, rank), state_file, key)
    module.report = lambda done: progress(stage, done)
    if not module.finished:
        with _quiet(), torch.enable_grad():
            lightning.Trainer(
                accelerator=device.type,
                devices=_lightning_devices(device, ranks),
                num_nodes=ranks // _local_ranks(ranks),
                strategy="ddp" if ranks > 1 else "auto",
                plugins=[TorchElasticEnvironment() if ranks > 1 else LightningEnvironment()],
                max_epochs=1,
                barebones=True,
            ).fit(module, iter(range(module.done, schedule.steps)))
    # Lightning moves the network to the CPU when it is done.
    network.to(device).eval()
    if module.best:
        network.load_state_dict(module.best)
    progress(stage, 1.0)


def _local_ranks(ranks: int) -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if ranks > 1 else 1


def _lightning_devices(device: torch.device, ranks: int) -> int | list[int]:
    return [device.index] if device.type == "cuda" and ranks == 1 else _local_ranks(ranks)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back Lightning's advice about hardware, loggers and data loaders."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


class _Training(lightning.LightningModule):
    """Keeps its own state in safetensors, because Lightning's checkpoints are pickles."""

    report: Callable[[float], None]

    def __init__(
        self,
        network: nn.Module,
        loss: Loss,
        validation_loss: Callable[[], float] | None,
        schedule: Schedule,
        seed: tuple[int, int],
        state_file: Path | None,
        key: str,
    ) -> None:
        super().__init__()
        self.network = network.train()
        self.loss, self.validation_loss = loss, validation_loss
        self.schedule, self.seed, self.state_file, self.key = schedule, seed, state_file, key
        self.soap = Soap(network.parameters(), schedule.learning_rate, schedule.weight_decay)
        self.done, self.stale_checks, self.best_loss = 0, 0, math.inf
        self.best: dict[str, Tensor] = {}
        self._restore()

    @property
    def finished(self) -> bool:
        return self.done >= self.schedule.steps or self.stale_checks >= self.schedule.patience

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.soap

    def training_step(self, step: int) -> Tensor:
        warm_up = min(1.0, (step + 1) / 50)
        remaining = 1 - step / self.schedule.steps
        self.soap.param_groups[0]["lr"] = self.schedule.learning_rate * warm_up * remaining
        # A batch depends on the step alone, so a resumed job sees the same ones.
        batch_seed = np.random.SeedSequence([*self.seed, step]).generate_state(1)[0]
        return self.loss(torch.Generator(self.device).manual_seed(int(batch_seed)))

    def on_train_batch_end(self, *_: Any) -> None:
        self.done += 1
        if self.done % self.schedule.check_every == 0 or self.finished:
            self._validate()
            self._save()
            self.trainer.should_stop = self.finished
        self.report(self.done / self.schedule.steps)

    def _validate(self) -> None:
        if self.validation_loss is None:
            return
        self.network.eval()
        with torch.no_grad():
            loss = self.validation_loss()
        self.network.train()
        self.stale_checks += 1
        if loss < self.best_loss:
            self.best_loss, self.stale_checks = loss, 0
            self.best = {name: value.clone() for name, value in self.network.state_dict().items()}

    def _save(self) -> None:
        if self.state_file is None or not is_first_rank():
            return
        groups = {"network": self.network.state_dict(), "best": self.best}
        groups |= {str(index): state for index, state in self.soap.state_dict()["state"].items()}
        tensors = {
            f"{group}/{name}": value
            for group, members in groups.items()
            for name, value in members.items()
        }
        counters = [self.done, self.stale_checks, self.best_loss]
        save_tensors(self.state_file, "training", tensors, {"key": self.key, "counters": counters})

    def _restore(self) -> None:
        tensors, description = load_state(self.state_file, "training", self.key)
        if not tensors:
            return
        groups: dict[str, dict[str, Tensor]] = {}
        for path, value in tensors.items():
            group, name = path.split("/", 1)
            groups.setdefault(group, {})[name] = value
        self.done, self.stale_checks, self.best_loss = description["counters"]
        self.network.load_state_dict(groups.pop("network"))
        self.best = groups.pop("best", {})
        state = self.soap.state_dict()
        state["state"] = {int(index): members for index, members in groups.items()}
        state["param_groups"][0]["step"] = self.done
        self.soap.load_state_dict(state)
