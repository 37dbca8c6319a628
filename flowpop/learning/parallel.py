"""Data-parallel training in the processes of a `torchrun` launch, through Lightning Fabric.

Lightning takes seconds to import, so this module is imported only when there are several processes.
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


def with_averaged_gradients(
    network: nn.Module, loss: Callable[[torch.Generator], Tensor], ranks: int
) -> Callable[[torch.Generator], Tensor]:
    """Wrap a loss so that its `backward` averages the gradients over all processes.

    Args:
        network: The network that is being trained, on this process's device.
        loss: Draws a batch with a random generator, and returns the network's loss on it.
        ranks: The total number of processes, on all nodes.

    Returns:
        A function to call in place of `loss`.
    """
    device, per_node = next(network.parameters()).device, int(os.environ["LOCAL_WORLD_SIZE"])
    with _quiet():
        # Without this plug-in, Lightning would follow SLURM's variables instead of torchrun's.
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
    """The loss as a module. Lightning averages only gradients that pass through a `forward`."""

    def __init__(self, network: nn.Module, loss: Callable[[torch.Generator], Tensor]) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, generator: torch.Generator) -> Tensor:
        return self.loss(generator)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence Lightning's advice about hardware and launchers."""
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
