"""Where to tabulate a model's factors, and how to interpolate between the nodes."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.integrals.base import Integrand
from flowpop.population.component import Factor, product
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper

_CANDIDATES = 4097
_WARPS: dict[str, tuple[Callable, Callable]] = {
    "mass_1_source": (np.log, np.exp),
    "mass_2_source": (np.log, np.exp),
    "redshift": (np.log1p, np.expm1),
}


def warp(axis: str, values: Array) -> Array:
    """The coordinate in which factors are interpolated: power laws are smooth in logarithms."""
    return _WARPS[axis][0](values) if axis in _WARPS else values


def unwarp(axis: str, values: Array) -> Array:
    return _WARPS[axis][1](values) if axis in _WARPS else values


def tabulate(factors: Sequence[Factor], axis: str, nodes: Tensor, batch: int) -> Tensor:
    """The product, at `nodes` (count, 1), of the factors that depend on `axis` alone."""
    own = [factor for factor in factors if factor.axes == (axis,)]
    return (product(own, {axis: nodes}) if own else torch.ones_like(nodes)).expand(-1, batch)


def stencil(nodes: Array, points: Array, taps: int) -> tuple[np.ndarray, Array]:
    """Local Lagrange interpolation: each point's first node, and its weights (points, taps)."""
    first = np.clip(np.searchsorted(nodes, points) - taps // 2, 0, len(nodes) - taps)
    near = [nodes[first + tap] for tap in range(taps)]
    weights = np.ones((taps, len(points)))
    for tap, other in np.ndindex(taps, taps):
        if tap != other:
            weights[tap] *= (points - near[other]) / (near[tap] - near[other])
    return first, weights.T


def chebyshev_nodes(low: float, high: float, count: int) -> Array:
    return low + (high - low) * (1 - np.cos(np.pi * (np.arange(count) + 0.5) / count)) / 2


def span(points: Array) -> tuple[float, float]:
    """The range of `points`, kept from being empty and from rounding past the support."""
    if not len(points):
        return 1.0, 2.0
    return min(points.min() + 1e-6, points.max() - 1e-3), points.max() - 1e-6


class Guide:
    """The model at a few typical hyper-parameters, which shows where its factors are rough."""

    def __init__(self, integrand: Integrand, hyper: Hyper, resolution: float) -> None:
        self.integrand = integrand
        self.count = len(next(iter(hyper.values())))
        domain = Domain(integrand.model.support, resolution=resolution)
        on_host = {name: values.detach().cpu() for name, values in hyper.items()}
        self.factors = integrand.model.factors(on_host, domain)

    def table(self, axis: str, warped: Array) -> Array:
        nodes = torch.from_numpy(unwarp(axis, warped))[:, None]
        return tabulate(self.factors, axis, nodes, self.count).numpy()

    def place_nodes(self, axis: str, count: int, taps: int) -> Array:
        """Warped nodes, found by halving the intervals whose errors would matter most."""
        points = warp(axis, self.integrand.coordinates[axis])
        candidates = np.linspace(*span(points), _CANDIDATES)
        exact = self.table(axis, candidates)
        # An error counts against the factor's mean over about an event's width.
        typical = uniform_filter1d(exact, _CANDIDATES // 16, axis=0, mode="nearest")
        inverse = (1 / np.maximum(typical, 1e-9 * exact.max(0) + 1e-30)).astype(np.float32)
        exact = exact.astype(np.float32)
        occupancy = self._occupancy(points, candidates)[:, None].astype(np.float32)
        chosen = np.linspace(0, _CANDIDATES - 1, 17).astype(int)
        while len(chosen) < count:
            first, weights = stencil(candidates[chosen], candidates, taps)
            table, weights = exact[chosen], weights.astype(np.float32)
            estimate = sum(table[first + tap] * weights[:, tap, None] for tap in range(taps))
            error = np.minimum(np.abs(estimate - exact) * inverse, 1) * occupancy
            harm = np.square(np.add.reduceat(error, chosen[:-1])).mean(1)
            harm[np.diff(chosen) < 2] = -1
            worst = np.argsort(-harm)[: min(len(chosen) // 4, count - len(chosen))]
            chosen = np.union1d(chosen, (chosen[worst] + chosen[worst + 1]) // 2)
        return candidates[chosen]

    def _occupancy(self, points: Array, candidates: Array) -> Array:
        """How much of the data lies at each candidate: half by set, half by sample."""
        sizes = self.integrand.sizes
        shares = np.repeat(1 / np.maximum(sizes, 1) / len(sizes), sizes) + 1 / max(len(points), 1)
        ends = candidates[0], candidates[-1]
        counts = np.histogram(points, _CANDIDATES, ends, weights=shares)[0]
        return uniform_filter1d(counts, _CANDIDATES // 32) + 0.2 / _CANDIDATES
