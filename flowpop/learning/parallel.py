"""Training in the several processes of a `torchrun` launch, through Lightning Fabric.

Importing Lightning takes seconds, and one process needs nothing of it, so only this module does.
Lightning's `Trainer` is not used: it turns SIGTERM into exit status 0, and its state is a pickle.
"""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from torch import Tensor, nn


def sharing_gradients(
    network: nn.Module, loss: Callable[[torch.Generator], Tensor], ranks: int
) -> Callable[[torch.Generator], Tensor]:
    """`loss`, made so that its gradients for `network` are averaged over all `ranks` processes."""
    device, per_node = next(network.parameters()).device, int(os.environ["LOCAL_WORLD_SIZE"])
    with _quiet():
        # The environment is stated, or Lightning would act on a SLURM launch that it detects.
        fabric = Fabric(
            accelerator=device.type,
            strategy="ddp",
            devices=per_node,
            num_nodes=ranks // per_node,
            plugins=[TorchElasticEnvironment()],
        )
        fabric.launch()
        return fabric.setup_module(_LossModule(network, loss))


class _LossModule(nn.Module):
    """The loss as a module, since data-parallel training shares the gradients of `forward`."""

    def __init__(self, network: nn.Module, loss: Callable[[torch.Generator], Tensor]) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, generator: torch.Generator) -> Tensor:
        return self.loss(generator)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back Lightning's advice about hardware and launchers."""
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
