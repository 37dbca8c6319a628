"""Smooth step functions along each template column, as extra inputs to the network.

They let a small network follow narrow peaks and sharp edges in the odds of a signal.
"""

import numpy as np
import torch
from torch import Tensor, nn

from flowpop.cosmology import Array

STEPS = 12
"""The number of steps along each column that the network is given."""

# Each step runs from minus this value to plus it.
_HEIGHT = 0.3
# `ColumnTerms` has this many steps at each of its resolutions, tabulated at this many points.
_RESOLUTIONS = (6, 12, 24, 48)
_TABLE = 192


def step_edges(features: Array, steps: int) -> Tensor:
    """The ranges of `steps` steps along each column of `features` (rows, columns).

    Returns:
        Edges of shape (columns, steps + 1). They lie halfway between even spacing and the spacing
        that gives each step an equal number of rows.
    """
    quantiles = np.quantile(features, np.linspace(0, 1, steps + 1), axis=0)
    even = np.linspace(quantiles[0], quantiles[-1], steps + 1)
    return torch.tensor((quantiles + even).T / 2)


def _steps(features: Tensor, edges: Tensor) -> Tensor:
    """(..., columns, steps): tanh(1.5 x), with x in widths from a step's middle."""
    sharpness = 3 / (edges.diff() + 1e-6)
    # The same function written with a sigmoid is several times faster.
    steps = torch.addcmul(-1.5 - edges[:, :-1] * sharpness, features[..., None], sharpness)
    return steps.sigmoid_().sub_(0.5).mul_(2 * _HEIGHT)


def with_steps(features: Tensor, edges: Tensor) -> Tensor:
    """`features` (..., columns), with the values of the steps between `edges` appended."""
    return torch.cat([features, _steps(features, edges).flatten(-2)], dim=-1)


def look_up(tables: Tensor, place: Tensor) -> Tensor:
    """Interpolate linearly along the last axis of `tables`, at the fractional indices `place`.

    The other axes of the two must match. The result is shaped like `place`.
    """
    cell = place.long().clamp(max=tables.shape[-1] - 2)
    return tables.gather(-1, cell).lerp(tables.gather(-1, cell + 1), place - cell)


class ColumnTerms(nn.Module):
    """A trainable sum of one function of each template column, for each member of an ensemble.

    Each function is a sum of steps at several resolutions. Training penalises their heights, so a
    function is sharp only where the triggers require it.

    Args:
        columns: The number of columns.
        members: The size of the ensemble.
    """

    basis: Tensor
    limits: Tensor

    def __init__(self, columns: int, members: int) -> None:
        super().__init__()
        self.heights = nn.Parameter(torch.zeros(members, columns, sum(_RESOLUTIONS)))
        self.register_buffer("basis", torch.zeros(_TABLE, columns, sum(_RESOLUTIONS)))
        self.register_buffer("limits", torch.zeros(2, columns))

    def set_scales(self, features: Array) -> None:
        """Spread the steps over the range of `features` (rows, columns), before training."""
        points = torch.tensor(np.linspace(features.min(0), features.max(0), _TABLE))
        # Narrower steps are scaled down, so that using one takes more evidence.
        parts = [
            _steps(points, step_edges(features, steps)) * (_RESOLUTIONS[0] / steps) ** 0.5
            for steps in _RESOLUTIONS
        ]
        self.basis.copy_(torch.cat(parts, dim=-1))
        self.limits.copy_(points[[0, -1]])

    def forward(self, features: Tensor) -> Tensor:
        """The sums, (members, rows), at `features` (rows, columns) or (members, rows, columns)."""
        tables = torch.einsum("mcs,tcs->mct", self.heights, self.basis)
        low, high = self.limits
        place = ((features - low) / (high - low + 1e-6)).clamp(0, 1) * (_TABLE - 1)
        return look_up(tables, place.expand(len(tables), -1, -1).mT).sum(1)
