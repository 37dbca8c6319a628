"""Where a model lives, and the quadrature that normalises it there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flowpop.population.shapes import unit_taper


@dataclass(frozen=True)
class Support:
    """The source-frame masses and redshifts that a population may occupy."""

    mass_min: float = 2.0
    mass_max: float = 100.0
    redshift_max: float = 1.9


class Domain:
    """A support, with quadrature rules held on one device in one precision.

    `resolution` is the relative spacing of masses below which the caller sees nothing, as a grid
    does. Zero asks for the exact model and the finest rules.
    """

    def __init__(
        self,
        support: Support,
        dtype: torch.dtype = torch.float64,
        device: torch.device | str = "cpu",
        resolution: float = 0.0,
    ) -> None:
        self.support, self.resolution = support, resolution
        self.dtype, self.device = dtype, torch.device(device)
        nodes, weights = np.polynomial.legendre.leggauss(12 if resolution else 32)
        self.unit_nodes = self.tensor((nodes[:, None] + 1) / 2)
        self.unit_weights = self.tensor(weights[:, None] / 2)
        self._spin_rule = self.tensor(np.stack(np.polynomial.legendre.leggauss(14)))
        cells, parts = (96, 16) if resolution else (4096, 2)
        position = (
            (torch.arange(parts * cells, dtype=torch.float64) + 0.5).view(cells, parts)
            / cells
            / parts
        )
        height = unit_taper(position) + 1e-300
        self.taper_areas = self.tensor(height.mean(1, keepdim=True) / cells)
        self.taper_centroids = self.tensor((height * position).sum(1) / height.sum(1))[:, None]

    def tensor(self, values: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(values).to(self.device, self.dtype)

    def rule(self, low: Tensor, high: float, breaks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Nodes and weights (node, batch): Gauss–Legendre in ln m between consecutive `breaks`."""
        edges = torch.stack([low, *breaks, torch.full_like(low, high)])
        edges = edges.maximum(low).clamp(max=high).log().sort(0).values[:, None]
        widths = edges[1:] - edges[:-1]
        nodes = torch.addcmul(edges[:-1], widths, self.unit_nodes).exp()
        return nodes.flatten(0, 1), (nodes * widths * self.unit_weights).flatten(0, 1)

    def integrate(
        self, density: Callable[[Tensor], Tensor], low: Tensor, breaks: Sequence[Tensor]
    ) -> Tensor:
        """∫ density(m) dm from `low` to the largest mass; `breaks` are its steps and peaks."""
        nodes, weights = self.rule(low, self.support.mass_max, breaks)
        return (density(nodes) * weights).sum(0)

    def spin_rule(self, pieces: int) -> tuple[Tensor, Tensor]:
        """Nodes and weights on [0, 1], in equal `pieces`, the same at every resolution."""
        nodes, weights = self._spin_rule
        starts = torch.arange(pieces, dtype=self.dtype, device=self.device)[:, None]
        return ((starts + (nodes + 1) / 2) / pieces).flatten(), weights.repeat(pieces) / 2 / pieces
