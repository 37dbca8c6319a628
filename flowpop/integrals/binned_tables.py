"""Sums over every sample for any model with bins or other arrays, with a quick gradient.

Parametric factors are read from tables of their logarithms, as for any model. A binned factor is a
table already, and is read without interpolation, which would blur the edges of its bins.
"""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from flowpop.integrals.groups import Group, Layout, Term
from flowpop.integrals.integrand import Integrand
from flowpop.integrals.integrator import Batch
from flowpop.integrals.sparse import SparseMatrix
from flowpop.integrals.tables import Tables, TableValues, even, log_product
from flowpop.integrals.tabulated import LOG_RANGE, Tabulated
from flowpop.population.binned import BinnedFactor, binned_and_others
from flowpop.population.component import Factor
from flowpop.population.domain import Domain
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, batch_size

# The nodes along each axis of a table, by its number of axes. The second are for coordinates in
# which populations have edges or narrow peaks.
_NODES, _SHARP_NODES = {1: 256, 2: 48}, {1: 2048, 2: 192}
_SHARP_AXES = ("mass_1_source", "mass_2_source", "chi_eff")
# A gradient is taken over this many samples at a time, which for 8 chains fit in a CPU's cache.
_ROWS_AT_ONCE = 2**15


class BinnedTables(Tables):
    """The tables of a model with arrays: those of its parametric factors, and then its bins.

    No guide can cover the posterior of so many parameters, so the number of nodes is fixed, and
    the certificate measures the error that is left.

    Args:
        model: The population.
        hyper: Any valid batch of its parameters.
        device: Where to compute.
        refinement: Multiplies the number of nodes along each axis.
    """

    def __init__(
        self, model: PopulationModel, hyper: Hyper, device: torch.device, refinement: int = 1
    ) -> None:
        self._binned, others = _split(model.factors(hyper, Domain(model.support)))
        layout = Layout(model, hyper, splits="none")
        groups = [g for g in layout.grouped(others) if len(g.axes) in _NODES and not g.fixed]
        knots = {group: even(*(refinement * n for n in _counts(group))) for group in groups}
        super().__init__(layout, knots, Domain(model.support, torch.float32, device))

    def __call__(self, hyper: Hyper) -> TableValues:
        """The tables at the single-precision points `hyper`. The last row is all ones."""
        binned, others = _split(self.model.factors(hyper, self.domain))
        logs, rest, undefined = self.of_groups(self.layout.grouped(others), batch_size(hyper))
        tables = [Factor((), factor.table.clone) for own in binned for factor in own]
        bins = [log_product([table], {}) for table in tables]
        return TableValues(
            torch.cat([logs, *bins, logs.new_ones(1, logs.shape[1])]), rest, undefined
        )

    @property
    def row_count(self) -> int:
        """The number of rows in all the tables together."""
        bins = sum(len(factor.table) for own in self._binned for factor in own)
        return sum(map(math.prod, self.counts.values())) + bins + 1

    def taps(self, sources: Mapping[str, Tensor], term: Term) -> tuple[Tensor, Tensor]:
        """The rows and weights, each (sources, taps), that read a sub-population's tables."""
        rows, weights = ([part] for part in super().taps(sources, term))
        columns = {name: values[:, None] for name, values in sources.items()}
        first_row = sum(map(math.prod, self.counts.values()))
        jacobian = ones = torch.ones_like(columns["redshift"])
        for owner, own in enumerate(self._binned):
            for factor in own:
                if owner == term.subpopulation:
                    rows.append((first_row + factor.lattice.locate(columns)).int())
                    weights.append(ones.float())
                    jacobian = jacobian * factor.jacobian(columns)
                first_row += len(factor.table)
        # The row of ones adds each source's Jacobian, which no parameter changes.
        rows.append(torch.full_like(ones, first_row, dtype=torch.int32))
        return torch.cat(rows, 1), torch.cat([*weights, jacobian.log2().float()], 1)


class BinnedTabulated(Tabulated):
    """The sums of `integrand` from `tables`, which for a gradient a sparse matrix reads."""

    tables: BinnedTables

    def on(self, integrand: Integrand) -> "BinnedTabulated":
        """The same kind of sum, over another integrand of the same model."""
        return BinnedTabulated(integrand, self.tables)

    def chunks(self, batch: Batch) -> list[slice]:
        """The rows in pieces of a size that suits this batch."""
        return self._pieces if batch.needs_gradient else super().chunks(batch)

    @property
    def _pieces(self) -> list[slice]:
        total = len(self.integrand)
        return [slice(n, min(n + _ROWS_AT_ONCE, total)) for n in range(0, total, _ROWS_AT_ONCE)]

    @cached_property
    def _matrices(self) -> dict[tuple[int, int], SparseMatrix]:
        """For each piece, the map from the tables to the logarithms of its summands."""
        matrices, width = {}, self.tables.row_count
        for rows in self._pieces:
            # The samples' own weights are also added through the row of ones.
            weights = torch.cat([self._weight[rows], self._offset[rows, :, None]], 2)
            index = torch.nn.functional.pad(self._index[rows], (0, 1), value=width - 1)
            height, taps = weights[..., 0].numel(), weights.shape[2]
            values, columns = (x.cpu().numpy().ravel() for x in (weights, index))
            matrices[rows.start, rows.stop] = SparseMatrix(
                values, np.arange(height).repeat(taps), columns, (height, width), weights
            )
        return matrices

    def summands(self, batch: Batch, rows: slice) -> Tensor:
        """Weight times density for these `rows` of the integrand, as (rows, batch)."""
        if not batch.needs_gradient or (rows.start, rows.stop) not in self._matrices:
            return super().summands(batch, rows)
        exponent = self._matrices[rows.start, rows.stop] @ self._values(batch).logs
        exponent = exponent.unflatten(0, (rows.stop - rows.start, -1))
        if (extra := self._untabulated(batch, rows)) is not None:
            exponent = exponent + extra
        # This is a clamp, with a gradient that takes one pass over the samples instead of four.
        values = torch.nn.functional.hardtanh(exponent, -LOG_RANGE, LOG_RANGE).exp2()
        return values.squeeze(1) if values.shape[1] == 1 else values.sum(1)


def _split(factors: list[list[Factor]]) -> tuple[list[list[BinnedFactor]], list[list[Factor]]]:
    """Each sub-population's binned factors, and then each one's others."""
    pairs = [binned_and_others(own) for own in factors]
    return [binned for binned, _ in pairs], [others for _, others in pairs]


def _counts(group: Group) -> list[int]:
    sharp = [axis in _SHARP_AXES and not group.smooth for axis in group.axes]
    return [(_SHARP_NODES if is_sharp else _NODES)[len(sharp)] for is_sharp in sharp]
