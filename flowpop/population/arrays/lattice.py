"""The bins of a binned model: where they lie, how large they are, and which holds a source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.population.coordinates import Support, as_columns

LOGARITHMIC = ("mass_1_source", "mass_2_source")
"""The coordinates whose bins are even, and whose densities are given, in the logarithm."""


@dataclass(frozen=True)
class Lattice:
    """A grid of bins that spans the support along each of `axes`.

    A cell is one bin along every axis. Cells are numbered in row-major order.

    Attributes:
        axes: The coordinates, in the order redshift, masses, spins.
        shape: The number of bins along each.
        support: The masses and redshifts that the population may occupy.
        inner_edges: The axes whose bins are not equally wide, each with the edges between its bins.
    """

    axes: tuple[str, ...]
    shape: tuple[int, ...]
    support: Support
    inner_edges: tuple[tuple[str, tuple[float, ...]], ...] = ()

    def only(self, axes: Sequence[str]) -> "Lattice":
        """The same bins, along those of its axes that are among `axes`."""
        kept = {a: count for a, count in zip(self.axes, self.shape, strict=True) if a in axes}
        return replace(self, axes=tuple(kept), shape=tuple(kept.values()))

    def count(self, axis: str) -> int:
        """The number of bins along `axis`."""
        return self.shape[self.axes.index(axis)]

    def edges(self, axis: str) -> Array:
        """The bins' edges along `axis`, (bins + 1,). Masses are in M☉."""
        low, high = self.support.ends(axis)
        if inner := dict(self.inner_edges).get(axis):
            return np.array([low, *inner, high])
        return (np.geomspace if axis in LOGARITHMIC else np.linspace)(
            low, high, self.count(axis) + 1
        )

    def widths(self, axis: str) -> Array:
        """The width of each bin along `axis`; for a mass, in its logarithm."""
        return np.diff(np.log(self.edges(axis)) if axis in LOGARITHMIC else self.edges(axis))

    def volumes(self) -> Array:
        """The volume of each cell that lies in the support, as an array of `shape`.

        For a whole cell it is the product of its `widths` along the axes.
        """
        volumes = np.array(reduce(np.multiply.outer, map(self.widths, self.axes), np.ones(())))
        if (inside := self.mass_plane()) is None:
            return volumes
        later = len(self.axes) - self.axes.index("mass_1_source") - 2
        return volumes * inside.reshape(inside.shape + (1,) * later)

    def mass_plane(self) -> Array | None:
        """The share of each cell in the plane of two masses that has m_min ≤ m2 ≤ m1.

        It is (m1 bins, m2 or q bins), or None if fewer than two axes are masses.
        """
        if {"mass_1_source", "mass_2_source"} <= set(self.axes):
            count = self.count("mass_1_source")
            return np.tri(count) - np.eye(count) / 2
        if not {"mass_1_source", "mass_ratio"} <= set(self.axes):
            return None
        height = np.log(self.edges("mass_1_source") / self.support.mass_min)[:, None]
        ratio = self.edges("mass_ratio")
        # The area, in ln m1 and q, of the allowed region below each corner.
        reach = (height + np.log(ratio)).clip(min=0)
        below = ratio * (reach + np.expm1(-reach))
        shares = np.diff(np.diff(below), axis=0)
        shares /= np.outer(self.widths("mass_1_source"), self.widths("mass_ratio"))
        return np.where(shares > 1e-9, shares, 0)

    def cells(self, sources: Mapping[str, Array]) -> NDArray[np.int64]:
        """`locate`, for sources whose coordinates are arrays (sources,)."""
        return self.locate(as_columns(sources, self.axes)).numpy().ravel()

    def locate(
        self, columns: Mapping[str, Tensor], as_tensor: Callable[[Array], Tensor] = torch.tensor
    ) -> Tensor:
        """The number of each source's cell, from its coordinates by name and in their shape.

        A source outside the support gets the nearest cell. `as_tensor` may keep the edges on a GPU.
        """
        cell = torch.zeros((), dtype=torch.long)
        for axis, count in zip(self.axes, self.shape, strict=True):
            values = columns[axis].detach().contiguous()
            inner = as_tensor(self.edges(axis)[1:-1]).to(values)
            cell = cell * count + torch.bucketize(values, inner, right=True)
        return cell
