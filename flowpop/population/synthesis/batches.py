"""Random batches of a table's blurred rows, for every member of an ensemble at once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.population.synthesis.box import blurred, to_box
from flowpop.population.synthesis.emulator import CENTRAL, HALF_BLUR, Card


class Batches:
    """Draws rows, blurs them and maps them into the unit box.

    Args:
        card: The channel's support and blur.
        values: ln m of both black holes and perhaps χ_eff, (rows, 2 or 3).
        conditions: What the flow is conditioned on, (rows, conditions).
        chances: Each member's weights of the rows, (members, rows).
        emphasis: A row is drawn this many times as often, and counts for that much less, (rows,).
        device: Where to draw.
    """

    def __init__(
        self,
        card: Card,
        values: Array,
        conditions: Array,
        chances: Array,
        emphasis: Array,
        device: torch.device,
    ) -> None:
        below = (chances * emphasis).cumsum(1)
        weights = below[:, -1:] / chances.sum(1, keepdims=True) / emphasis
        self._support, self._below = card.support, torch.tensor(below / below[:, -1:]).to(device)
        self._values, self._conditions, self._blur, self._weights = (
            torch.tensor(x).float().to(device) for x in (values, conditions, card.blur, weights)
        )

    def draw(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Points, their conditions and weights whose mean is 1, each (members, count, ...)."""
        shape = len(self._below), count
        like: dict[str, Any] = {"generator": generator, "device": self._below.device}
        levels = torch.rand(shape, dtype=self._below.dtype, **like)
        shifts = self._blur * torch.randn(*shape, self._values.shape[1], **like)
        levels[HALF_BLUR], shifts[HALF_BLUR] = levels[CENTRAL], shifts[CENTRAL] / 2
        rows = torch.searchsorted(self._below, levels)
        points, _ = to_box(self._support, blurred(self._support, self._values[rows], shifts))
        return points, self._conditions[rows], self._weights.gather(1, rows)


def emphasis_on_tails(card: Card, values: Array, chances: Array) -> Array:
    """1/√s for each row, where s is the least share of the table beyond it along any axis.

    The optimiser limits its steps, so it learns too little from rows that few batches hold. Yet the
    heaviest events lie among just those rows.
    """
    points, _ = to_box(card.support, blurred(card.support, torch.from_numpy(values), 0))
    beyond = np.ones(len(values))
    for order in points.numpy().argsort(0).T:
        below = (chances[order].cumsum() - chances[order] / 2) / chances.sum()
        beyond[order] = np.minimum(beyond[order], np.minimum(below, 1 - below))
    return (beyond + 1 / card.effective_rows) ** -0.5
