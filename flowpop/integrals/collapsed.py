"""The sums of a binned model as one matrix product, whose cost hardly depends on the samples.

Samples of one set that lie in the same cells share their binned factors, and so form one group. The
other factors are read at a few nodes and interpolated linearly. A group's sum is then its cells'
values times Σ weight(group, node) · factors(node), and those weights are computed once.
"""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.integrals.direct import Direct
from flowpop.integrals.integrand import Indices, Integrand
from flowpop.integrals.integrator import Batch
from flowpop.population.binned import BinnedFactor
from flowpop.population.component import Factor, axes_of, product
from flowpop.population.coordinates import as_columns
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper, batch_size

# The coordinates in which parametric factors are smooth enough for so few cells.
_INTERPOLATED, _CELLS = ("redshift", "mass_ratio"), 32
_MOST_WEIGHTS = 2**24


def _split(factors: list[Factor]) -> tuple[list[BinnedFactor], list[Factor]]:
    binned = [factor for factor in factors if isinstance(factor, BinnedFactor)]
    return binned, [factor for factor in factors if not isinstance(factor, BinnedFactor)]


class Collapsed(Direct):
    """The sums of `integrand`. Use `collapsed` to make one. Single summands stay exact."""

    def __init__(
        self,
        integrand: Integrand,
        device: torch.device,
        groups: Indices,
        nodes: dict[str, Tensor],
        weights: Array,
    ) -> None:
        super().__init__(integrand, device)
        self._sets, *self._cells = torch.tensor(groups, device=device).T.contiguous()
        self._nodes = {axis: self.domain.tensor(x).reshape(-1, 1) for axis, x in nodes.items()}
        self._node_weights = self.domain.tensor(weights)

    def sums(self, batch: Batch, starts: Indices | None = None) -> Tensor:
        if starts is not None:
            return super().sums(batch, starts)
        binned, others = _split(batch.once("factors", lambda: self._factors(batch))[0])
        first, *rest = (
            factor.table.index_select(0, cells)
            for factor, cells in zip(binned, self._cells, strict=True)
        )
        in_cells = math.prod(rest, start=first)

        def at_nodes() -> Tensor:
            values = product(others, self._nodes).to(in_cells)
            values = values.expand(self._node_weights.shape[2], batch_size(batch))
            return torch.stack([values, values.square()])

        groups = self._node_weights @ batch.once("nodes", at_nodes)
        groups = groups * torch.stack([in_cells, in_cells.square()])
        totals = groups.new_zeros(2, self.integrand.set_count, batch_size(batch))
        return totals.index_add(1, self._sets, groups)


def collapsed(
    integrand: Integrand, hyper: Hyper, device: torch.device, refinement: int = 1
) -> Collapsed | None:
    """The quick sums of `integrand`, or None if its model does not have the form that they need.

    Args:
        integrand: The samples and the model.
        hyper: Any valid batch.
        device: Where to compute.
        refinement: Multiplies the number of nodes along each interpolated coordinate.
    """
    support, cells = integrand.model.support, _CELLS * refinement
    factors, *further = integrand.model.factors(hyper, Domain(support))
    binned, others = _split(factors)
    axes = sorted(axes_of(others))
    if further or not binned or not set(axes) <= set(_INTERPOLATED):
        return None
    columns = as_columns(integrand.sources, axes_of(factors))
    keys = [integrand.owners, *(f.lattice.locate(columns).numpy().ravel() for f in binned)]
    groups, group = np.unique(np.stack(keys, axis=1), axis=0, return_inverse=True)
    node_count = (cells + 1) ** len(axes)
    if len(groups) * node_count > _MOST_WEIGHTS:
        return None
    summands = integrand.weights * np.ravel(math.prod(f.jacobian(columns) for f in binned))
    powers = summands, summands**2 * integrand.square_weights

    def taps(axis: str) -> list[tuple[Indices, Array]]:
        place = support.to_unit(axis, columns[axis]).numpy().ravel() * cells
        below = place.astype(int).clip(max=cells - 1)
        return [(below, 1 - (place - below)), (below + 1, place - below)]

    weights = np.zeros((2, len(groups) * node_count))
    for corner in itertools.product(*map(taps, axes)):
        slot, share = group.ravel(), np.ones(len(summands))
        for node, fraction in corner:
            slot, share = slot * (cells + 1) + node, share * fraction
        weights += [np.bincount(slot, power * share, weights.shape[1]) for power in powers]
    unit = torch.linspace(0, 1, cells + 1, dtype=torch.float64)
    mesh = torch.meshgrid([support.nodes(a, unit) for a in axes], indexing="ij") if axes else ()
    nodes = dict(zip(axes, mesh, strict=True))
    return Collapsed(integrand, device, groups, nodes, weights.reshape(2, len(groups), node_count))
