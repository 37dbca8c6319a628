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
        return self.last_layer(self.hidden(inputs))

    def hidden(self, inputs: Tensor) -> Tensor:
        """The values of each member's last hidden layer, (members, batch, width)."""
        values = inputs.expand(len(self), -1, -1)
        for index in range(len(self.layers) - 1):
            values = nn.functional.silu(self._apply_layer(index, values))
        return values

    def last_layer(self, hidden: Tensor) -> Tensor:
        """The outputs that follow from the values that `hidden` gave."""
        return self._apply_layer(-1, hidden)

    def _apply_layer(self, index: int, values: Tensor) -> Tensor:
        layer = self.layers[index]
        with full_precision():
            return torch.baddbmm(layer[:, -1:], values, layer[:, :-1])
