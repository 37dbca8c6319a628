"""Tabulating a model's factors along one axis, and interpolating between the nodes."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.population.component import Factor, product


class Axis:
    """`count` even nodes over `values`, in the logarithm where power laws are smooth in that."""

    def __init__(self, name: str, values: Array, count: int) -> None:
        self.name, self.count = name, count
        self._shift = {"mass_1_source": 0.0, "mass_2_source": 0.0, "redshift": 1.0}.get(name)
        warped = self._warp(values if len(values) else np.ones(1))
        # The ends stay just inside the data, so that rounding cannot put one past the support.
        self._high = warped.max() - 1e-6
        self._low = min(warped.min() + 1e-6, self._high - 1e-3)

    def _warp(self, values: Array) -> Array:
        return values if self._shift is None else np.log(values + self._shift)

    def position(self, values: Array) -> Array:
        """Where `values` lie, counted in nodes."""
        unit = (self._warp(values) - self._low) / (self._high - self._low)
        return unit.clip(0, 1) * (self.count - 1)

    @property
    def nodes(self) -> Array:
        warped = np.linspace(self._low, self._high, self.count)
        return warped if self._shift is None else np.exp(warped) - self._shift


def tabulate(factors: Sequence[Factor], nodes: Mapping[str, Tensor], batch: int) -> Tensor:
    """The product, at `nodes` (count, 1), of the factors whose axes are just those."""
    own = [factor for factor in factors if factor.axes == tuple(nodes)]
    return (product(own, nodes) if own else torch.ones_like(*nodes.values())).expand(-1, batch)


def cubic_stencil(nodes: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, Array]:
    """Interpolation through the four nearest nodes: their indices and weights, (points, 4)."""
    starts = np.arange(len(nodes) - 3)[:, None] + np.arange(4)
    gaps = nodes[starts][:, :, None] - nodes[starts][:, None, :] + np.eye(4)
    first = np.clip(np.searchsorted(nodes, points) - 2, 0, len(nodes) - 4)
    a, b, c, d = (points - nodes[first + tap] for tap in range(4))
    near, far = a * b, c * d
    products = np.stack([b * far, a * far, near * d, near * c], axis=1)
    return starts[first], products / gaps.prod(2)[first]
