"""The sums of a binned model as a sparse matrix product, whose cost hardly grows with the samples.

This serves models whose parametric factors depend only on the redshift, or only on the mass ratio.
Those factors are read at a few nodes and interpolated linearly, so the sum over a set is

    Σ weight(set, node, cell) · bins(cell) · factors(node),

over nodes and cells. The weights do not depend on the parameters, and are added up once. With
nodes in two coordinates, an event would have more of those than it has samples.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flowpop.integrals.direct import Direct
from flowpop.integrals.integrand import Indices, Integrand
from flowpop.integrals.integrator import Batch
from flowpop.integrals.sparse import SparseMatrix
from flowpop.population.binned import BinnedFactor
from flowpop.population.component import Factor, axes_of, product
from flowpop.population.coordinates import as_columns
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper, batch_size

# Parametric factors of these coordinates are smooth enough for this many intervals between nodes.
_SMOOTH_AXES, _INTERVALS = ("redshift", "mass_ratio"), 32


class Collapsed(Direct):
    """The sums of `integrand`, for a model for which `can_collapse` is true.

    Single summands are still computed exactly.

    Args:
        integrand: The samples and the model.
        hyper: Any valid batch of the model's parameters.
        device: Where to compute.
        refinement: Multiplies the number of nodes.
    """

    def __init__(
        self, integrand: Integrand, hyper: Hyper, device: torch.device, refinement: int = 1
    ) -> None:
        super().__init__(integrand, device)
        support, intervals = integrand.model.support, _INTERVALS * refinement
        (factors,) = integrand.model.factors(hyper, Domain(support))
        binned, fixed, others = _kinds(factors)
        (axis,) = axes_of(others) or {"redshift"}
        columns = as_columns(integrand.sources, {axis, *axes_of(factors)})
        unit = torch.linspace(0, 1, intervals + 1, dtype=torch.float64)
        nodes = self.domain.tensor(support.nodes(axis, unit))
        self._nodes, self._node_count = {axis: nodes[:, None]}, len(nodes)

        # With several binned factors, a "cell" is one combination of their cells that has samples.
        located = np.stack([factor.lattice.locate(columns).numpy().ravel() for factor in binned], 1)
        cells, cell = np.unique(located, axis=0, return_inverse=True)
        self._cells = torch.tensor(cells, device=device).T.contiguous()

        places = intervals * support.to_unit(axis, columns[axis]).numpy().ravel()
        below = places.astype(np.intp).clip(max=intervals - 1)
        node, share = np.stack([below, below + 1]), np.stack([below + 1 - places, places - below])
        rows = (integrand.owners * len(nodes) + node).ravel()
        shape = integrand.set_count * len(nodes), len(cells)
        weights = integrand.weights * product(fixed, columns).numpy().ravel()
        self._matrices = [
            SparseMatrix(
                (own * share).ravel(), rows, np.tile(cell.ravel(), len(node)), shape, nodes
            )
            for own in (weights, weights**2 * integrand.square_weights)
        ]

    def sums(self, batch: Batch, starts: Indices | None = None) -> Tensor:
        """Σw and Σw² of each set, as (2, sets, batch). Other sets' `starts` give exact sums."""
        if starts is not None:
            return super().sums(batch, starts)
        (factors,) = batch.once("factors", lambda: self._factors(batch))
        binned, _, others = _kinds(factors)
        first, *rest = (
            factor.table.index_select(0, cells)
            for factor, cells in zip(binned, self._cells, strict=True)
        )
        in_cells = math.prod(rest, start=first)

        def at_nodes() -> Tensor:
            values = product(others, self._nodes).to(in_cells)
            values = values.expand(self._node_count, batch_size(batch))
            return torch.stack([values, values.square()])[:, None]

        plain, squared = self._matrices
        totals = torch.stack([plain @ in_cells, squared @ in_cells.square()])
        return (totals.unflatten(1, (-1, self._node_count)) * batch.once("nodes", at_nodes)).sum(2)


def can_collapse(integrand: Integrand, hyper: Hyper) -> bool:
    """Whether `Collapsed` serves the model of `integrand`. `hyper` is any valid batch."""
    factors, *further = integrand.model.factors(hyper, Domain(integrand.model.support))
    binned, _, others = _kinds(factors)
    return bool(binned) and not further and any(axes_of(others) <= {a} for a in _SMOOTH_AXES)


def _kinds(factors: Sequence[Factor]) -> tuple[list[BinnedFactor], list[Factor], list[Factor]]:
    """Those of `factors` that are binned, those that no parameter changes, and the others."""
    binned = [factor for factor in factors if isinstance(factor, BinnedFactor)]
    rest = [factor for factor in factors if not isinstance(factor, BinnedFactor)]
    return binned, [one for one in rest if one.fixed], [one for one in rest if not one.fixed]
