"""Smooth steps along each template column, which let the odds follow peaks and cut-offs."""

import numpy as np
import torch
from torch import Tensor, nn

from flowpop.cosmology import Array

STEPS = 12
"""The steps along each column that a network is given as inputs."""

_HEIGHT = 0.3
# `ColumnTerms` has this many steps at each of its resolutions, tabulated at this many points.
_RESOLUTIONS = (6, 12, 24, 48)
_TABLE = 192


def step_edges(features: Array, steps: int) -> Tensor:
    """Edges (columns, steps + 1), halfway between even spacing and equal counts of `features`."""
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
    """Features (..., columns), followed by the values of the steps between `edges`."""
    return torch.cat([features, _steps(features, edges).flatten(-2)], dim=-1)


def look_up(tables: Tensor, place: Tensor) -> Tensor:
    """Interpolate along the last axis of `tables`, at fractional places; other axes match."""
    cell = place.long().clamp(max=tables.shape[-1] - 2)
    return tables.gather(-1, cell).lerp(tables.gather(-1, cell + 1), place - cell)


class ColumnTerms(nn.Module):
    """For each member of an ensemble, a sum of one free function of each column.

    Each function is a sum of steps at several resolutions. With a prior that favours few steps, it
    is sharp where the triggers insist and smooth elsewhere.
    """

    basis: Tensor
    limits: Tensor

    def __init__(self, columns: int, members: int) -> None:
        super().__init__()
        self.heights = nn.Parameter(torch.zeros(members, columns, sum(_RESOLUTIONS)))
        self.register_buffer("basis", torch.zeros(_TABLE, columns, sum(_RESOLUTIONS)))
        self.register_buffer("limits", torch.zeros(2, columns))

    def set_scales(self, features: Array) -> None:
        """Spread the steps over these features, (rows, columns)."""
        points = torch.tensor(np.linspace(features.min(0), features.max(0), _TABLE))
        # Finer steps are lower, so the prior asks more evidence for them.
        parts = [
            _steps(points, step_edges(features, steps)) * (_RESOLUTIONS[0] / steps) ** 0.5
            for steps in _RESOLUTIONS
        ]
        self.basis.copy_(torch.cat(parts, dim=-1))
        self.limits.copy_(points[[0, -1]])

    def forward(self, features: Tensor) -> Tensor:
        """The sums, (members, rows), at features ([members,] rows, columns)."""
        tables = torch.einsum("mcs,tcs->mct", self.heights, self.basis)
        low, high = self.limits
        place = ((features - low) / (high - low + 1e-6)).clamp(0, 1) * (_TABLE - 1)
        return look_up(tables, place.expand(len(tables), -1, -1).mT).sum(1)
