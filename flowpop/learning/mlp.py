"""A stack of independent multilayer perceptrons, evaluated together."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from flowpop.devices import full_precision


class MLP(nn.Module):
    """Maps (batch, inputs) or (members, batch, inputs) to (members, batch, outputs).

    Args:
        widths: The sizes of the input, of each hidden layer and of the output.
        members: How many perceptrons there are.
        seed: Seed of the first weights.
    """

    def __init__(self, widths: Sequence[int], members: int = 1, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        # The last row is the bias: preconditioned with the weights, it trains several times faster.
        self.layers = nn.ParameterList(
            torch.randn(members, inputs + 1, outputs, generator=generator) / (inputs + 1) ** 0.5
            for inputs, outputs in pairwise(widths)
        )

    def __len__(self) -> int:
        return len(self.layers[0])

    def forward(self, inputs: Tensor) -> Tensor:
        """Every member's outputs. All members see the same batch unless each is given its own."""
        values = inputs.expand(len(self), -1, -1)
        with full_precision():
            for index, layer in enumerate(self.layers):
                if index:
                    values = nn.functional.silu(values)
                values = torch.baddbmm(layer[:, -1:], values, layer[:, :-1])
        return values
