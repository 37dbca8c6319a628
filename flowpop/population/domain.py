"""The region, the precision and the device in which a model is evaluated."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowpop.population.coordinates import Support
from flowpop.population.normalisation.taper_rule import taper_rule

FINEST = 32
"""The highest `fineness` of a `Domain`, which the exact likelihood uses."""


def _keep_freed_memory() -> None:
    """Let the C library reuse large temporaries, instead of fetching fresh pages for each.

    glibc keeps freed blocks up to the size of the largest that it has seen, with a limit of 32 MB.
    Showing it one makes a model twice as fast. Elsewhere this does nothing.
    """
    np.empty(31 * 2**20, np.uint8)


class Domain:
    """A support, with the quadrature rules that normalise models on it.

    Args:
        support: The masses and redshifts that a population may occupy.
        dtype: The precision. Single precision also gets coarser rules.
        device: Where the rules are held.
        fineness: How closely a user's function is searched for narrow features, from 1 to 32.

    Attributes:
        components: For each part of a model that was evaluated here, its component on this device.
    """

    def __init__(
        self,
        support: Support,
        dtype: torch.dtype = torch.float64,
        device: torch.device | str = "cpu",
        fineness: int = FINEST,
    ) -> None:
        _keep_freed_memory()
        self.support, self.fineness = support, fineness
        self.dtype, self.device = dtype, torch.device(device)
        self.is_exact = dtype == torch.float64
        nodes, weights = np.polynomial.legendre.leggauss(32 if self.is_exact else 12)
        self.unit_nodes = self.tensor((nodes[:, None] + 1) / 2)
        self.unit_weights = self.tensor(weights[:, None] / 2)
        order = 5 if self.is_exact else 2
        self.taper_rule, self.fine_taper_rule = (self.tensor(taper_rule(n * order)) for n in (1, 2))
        self.components: dict[Any, Any] = {}
        self._constants: dict[bytes, Tensor] = {}

    def tensor(self, values: np.ndarray | Tensor) -> Tensor:
        """`values` on this domain's device, in its precision."""
        return torch.as_tensor(values).to(self.device, self.dtype)

    def constant(self, values: np.ndarray) -> Tensor:
        """`tensor` for a list of numbers that is needed at every call, and so is copied once."""
        if (key := values.tobytes()) not in self._constants:
            self._constants[key] = self.tensor(values)
        return self._constants[key]

    def integrate(
        self, density: Callable[[Tensor], Tensor], low: Tensor, breaks: Sequence[Tensor]
    ) -> Tensor:
        """∫ density(m) dm from `low` to the largest mass, by Gauss–Legendre quadrature in ln m.

        `breaks` are the masses at which the density has a step, a kink or the flank of a peak.
        """
        high = self.support.mass_max
        edges = torch.stack(torch.broadcast_tensors(low, *breaks, torch.full_like(low, high)))
        edges = edges.maximum(low).clamp(max=high).log().sort(0).values[:, None]
        widths = edges[1:] - edges[:-1]
        nodes = torch.addcmul(edges[:-1], widths, self.unit_nodes).exp()
        weights = nodes * widths * self.unit_weights
        return (density(nodes.flatten(0, 1)) * weights.flatten(0, 1)).sum(0)
