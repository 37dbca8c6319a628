"""The sums of a binned model as a sparse matrix product, whose cost hardly grows with the samples.

This serves models whose parametric factors depend only on redshift and mass ratio. Those factors
are read at a few nodes and interpolated linearly, so the sum over a set of samples is

    Σ weight(set, node, cell) · bins(cell) · factors(node),

over nodes and cells. The weights do not depend on the parameters, and are added up once.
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
from flowpop.integrals.sparse import SparseMatrix
from flowpop.population.binned import binned_and_others
from flowpop.population.component import axes_of, product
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
        refinement: Multiplies the number of nodes along each interpolated coordinate.
    """

    def __init__(
        self, integrand: Integrand, hyper: Hyper, device: torch.device, refinement: int = 1
    ) -> None:
        super().__init__(integrand, device)
        support, intervals = integrand.model.support, _INTERVALS * refinement
        (factors,) = integrand.model.factors(hyper, Domain(support))
        binned, others = binned_and_others(factors)
        axes, columns = sorted(axes_of(others)), as_columns(integrand.sources, axes_of(factors))

        unit = torch.linspace(0, 1, intervals + 1, dtype=torch.float64)
        mesh = itertools.product(*(support.nodes(axis, unit).tolist() for axis in axes))
        nodes = self.domain.tensor(np.array(list(mesh)))
        self._nodes = {axis: nodes[:, index, None] for index, axis in enumerate(axes)}
        self._node_count = len(nodes)

        # With several binned factors, a "cell" is one combination of their cells that has samples.
        located = np.stack([factor.lattice.locate(columns).numpy().ravel() for factor in binned], 1)
        cells, cell = np.unique(located, axis=0, return_inverse=True)
        self._cells = torch.tensor(cells, device=device).T.contiguous()

        places = [support.to_unit(axis, columns[axis]).numpy().ravel() for axis in axes]
        node, share = _interpolation(places, intervals, len(integrand))
        rows = (integrand.owners * len(nodes) + node).ravel()
        shape = integrand.set_count * len(nodes), len(cells)
        weights = integrand.weights * np.ravel(math.prod(f.jacobian(columns) for f in binned))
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
        binned, others = binned_and_others(factors)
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
    binned, others = binned_and_others(factors)
    return bool(binned) and not further and axes_of(others) <= set(_SMOOTH_AXES)


def _interpolation(places: list[Array], intervals: int, count: int) -> tuple[Indices, Array]:
    """The nodes around each of `count` samples and their weights, each as (corners, samples).

    `places` says where the samples lie along each axis, from 0 to 1.
    """
    node, share = np.zeros((1, count), np.intp), np.ones((1, count))
    for place in places:
        below = (place * intervals).astype(np.intp).clip(max=intervals - 1)
        fraction, node = place * intervals - below, node * (intervals + 1) + below
        node, share = (
            np.vstack([node, node + 1]),
            np.vstack([share * (1 - fraction), share * fraction]),
        )
    return node, share
