"""Multilayer perceptrons: plain, fully connected neural networks."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from flowpop.devices import full_precision


class MLP(nn.Module):
    """An ensemble of independent multilayer perceptrons of one size, with SiLU activations.

    The members' weights are stacked, so that one matrix product evaluates a layer of them all.

    Args:
        widths: The sizes of the input, of each hidden layer and of the output.
        members: The number of perceptrons. It is also the `len` of the ensemble.
        seed: Seed of the random starting weights.

    Attributes:
        layers: Each layer's weights, as (members, inputs + 1, outputs). The last row is the bias.
    """

    def __init__(self, widths: Sequence[int], members: int = 1, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        # With the bias in the same matrix as the weights, SOAP trains it several times faster.
        self.layers = nn.ParameterList(
            torch.randn(members, inputs + 1, outputs, generator=generator) / (inputs + 1) ** 0.5
            for inputs, outputs in pairwise(widths)
        )

    def __len__(self) -> int:
        return len(self.layers[0])

    def forward(self, inputs: Tensor) -> Tensor:
        """Evaluate every member.

        Args:
            inputs: One batch for all members, (batch, inputs), or a batch for each,
                (members, batch, inputs).

        Returns:
            The outputs, (members, batch, outputs).
        """
        return self.last_layer(self.hidden(inputs))

    def of_members(self, inputs: Tensor, members: slice) -> Tensor:
        """Like `forward`, but only these `members` are evaluated, each on a batch of its own."""
        for index in range(len(self.layers) - 1):
            inputs = nn.functional.silu(self._apply_layer(index, inputs, members))
        return self._apply_layer(-1, inputs, members)

    def hidden(self, inputs: Tensor) -> Tensor:
        """The last hidden layer's values, (members, batch, width), for `inputs` as in `forward`."""
        values = inputs.expand(len(self), -1, -1)
        for index in range(len(self.layers) - 1):
            values = nn.functional.silu(self._apply_layer(index, values))
        return values

    def last_layer(self, hidden: Tensor) -> Tensor:
        """The outputs, (members, batch, outputs), given the last hidden layer's values."""
        return self._apply_layer(-1, hidden)

    def _apply_layer(self, index: int, values: Tensor, members: slice = slice(None)) -> Tensor:
        layer = self.layers[index][members]
        with full_precision():
            return torch.baddbmm(layer[:, -1:], values, layer[:, :-1])


def output(layers: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """The single output, (batch,), of one member whose weights are `layers`."""
    return _sums(layers, inputs)[-1][:, 0]


def input_gradient(layers: Sequence[Tensor], inputs: Tensor) -> Tensor:
    """The gradient of `output` at `inputs`, (batch, inputs). It avoids the overhead of autograd."""
    *hidden, last = layers
    gradient = last[:-1].T.expand(len(inputs), -1)
    for layer, summed in zip(reversed(hidden), reversed(_sums(hidden, inputs)), strict=True):
        gradient = torch.ops.aten.silu_backward(gradient, summed) @ layer[:-1].T
    return gradient


def _sums(layers: Sequence[Tensor], inputs: Tensor) -> list[Tensor]:
    """What each layer gives before its activation."""
    sums: list[Tensor] = []
    for layer in layers:
        values = nn.functional.silu(sums[-1]) if sums else inputs
        sums.append(torch.addmm(layer[-1], values, layer[:-1]))
    return sums
