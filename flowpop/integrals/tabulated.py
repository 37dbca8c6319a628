"""Sums over samples in single precision, with the model read from tables."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, hardtanh, pad

from flowpop.integrals.direct import Direct
from flowpop.integrals.integrand import Indices, Integrand
from flowpop.integrals.integrator import Batch, Integrals, SampleSum, integrate
from flowpop.integrals.moving import MovingRows, MovingTables
from flowpop.integrals.sparse import SparseMatrix
from flowpop.integrals.tables import ZERO, Tables, TableValues, finite_log
from flowpop.integrals.threads import on_threads
from flowpop.population.component import product
from flowpop.population.priors import batch_size, select

LOG_RANGE = 60
"""Summands are kept within 2^±60, so that their squares fit single precision."""

# Summands are scaled by 2³⁰, which puts the usual ones near the middle of that range.
_LOG_UNIT = 30
# The kernel adds this many rows in single precision before they go into a double.
_SEGMENT = 1024
# The kernel works on 64 points side by side. With fewer than this many, plain torch is quicker.
_KERNEL_POINTS = 12
# Taps are worked out for this many rows at a time, to bound the memory.
_ROWS_AT_ONCE = 2**16
# On a CPU, a batch is cut so that its largest table has about this many values.
_TABLE_ELEMENTS = 3 * 2**19


def _in_blocks(values: Tensor) -> np.ndarray:
    """`values` of shape (..., batch) as the kernel takes them: (blocks, ..., lanes)."""
    from flowpop.integrals.kernel import LANES

    missing = -values.shape[-1] % LANES
    whole = pad(values, (0, missing)) if missing else values
    return whole.unflatten(-1, (-1, LANES)).movedim(-2, 0).contiguous().numpy()


class Tabulated(SampleSum):
    """The sums of `integrand`, for any model, at about a nanosecond for each sample and point."""

    unit = 2.0**_LOG_UNIT
    least_sum = 2.0**-LOG_RANGE

    def __init__(self, integrand: Integrand, tables: Tables) -> None:
        device = tables.domain.device
        super().__init__(integrand, device, elements_on_cpu=2**18)
        self.tables, self.most_points = tables, 4096
        if device.type == "cpu":
            largest = max(map(math.prod, tables.counts.values()))
            self.most_points = 64 * min(max(round(_TABLE_ELEMENTS / largest / 64), 1), 32)
        self._sources = {name: torch.from_numpy(x) for name, x in integrand.sources.items()}
        self._index, self._weight = self._taps()
        blend = integrand.blend[:, [term.subpopulation for term in tables.layout.terms]]
        weights = torch.from_numpy(integrand.weights[:, None] * blend).to(device).contiguous()
        if tables.layout.has_fixed:
            weights = weights * tables.layout.fixed_products(self._sources, device)
        self._offset = (weights.log2() + _LOG_UNIT).clamp(min=ZERO).float()
        self._square_weights = self._square_weights.float()
        self._columns = {key: values.to(device) for key, values in integrand.bases.items()}
        self._matrices: dict[tuple[int, int], SparseMatrix] = {}
        self._moving = (
            MovingRows(tables, self._sources) if isinstance(tables, MovingTables) else None
        )

    def on(self, integrand: Integrand) -> "Tabulated":
        return Tabulated(integrand, self.tables)

    def __call__(self, batch: Batch) -> Integrals:
        found, undefined = super().__call__(batch), self._values(batch).undefined
        if undefined is None or not undefined.any():
            return found
        # It may only have overflowed in single precision. If not, the exact sums are NaN too.
        rows, exact = undefined.nonzero()[:, 0], Direct(self.integrand, self.device)
        return found.with_rows(rows, integrate(exact, select(batch, rows)))

    def _taps(self) -> tuple[Tensor, Tensor]:
        """Rows and weights (samples, terms, taps), padded with weightless taps."""
        terms, like = self.tables.layout.terms, self._log_scale
        parts = range(len(terms))

        def taps(rows: slice, part: int) -> tuple[Tensor, Tensor]:
            return self.tables.taps(
                {n: x[rows].to(self.device) for n, x in self._sources.items()}, terms[part]
            )

        shape = len(self.integrand), len(parts), max(taps(slice(0), n)[0].shape[1] for n in parts)
        index, weight = (like.new_zeros(shape, dtype=own) for own in (torch.int32, torch.float32))
        for start in range(0, shape[0], _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            for part in parts:
                nodes, shares = taps(rows, part)
                index[rows, part, : nodes.shape[1]] = nodes
                weight[rows, part, : nodes.shape[1]] = shares
        return index, weight

    def _values(self, batch: Batch) -> TableValues:
        return batch.once(self.tables.key, lambda: self.tables(batch.cast(torch.float32)))

    def _untabulated(self, batch: Batch, rows: slice) -> Tensor | None:
        """The logarithms of the factors that have no table, (rows, terms, batch)."""
        shape = rows.stop - rows.start, batch_size(batch)
        logs = [finite_log(own).expand(shape) for own in self._rest(batch, rows)]
        return torch.stack(logs, dim=1) if logs else None

    def _rest(self, batch: Batch, rows: slice) -> list[Tensor]:
        """Each term's product of those factors, if any. It broadcasts to (rows, batch)."""
        rest = self._values(batch).rest
        if not any(rest):
            return []
        for axis in {axis for own in rest for factor in own for axis in factor.axes}:
            if axis not in self._columns:
                self._columns[axis] = self.tables.domain.tensor(self._sources[axis])[:, None]
        columns = {axis: column[rows] for axis, column in self._columns.items()}
        if self._moving:
            columns = self._moving.columns(self._values(batch).logs, rows, columns)
        shape = rows.stop - rows.start, batch_size(batch)
        values = [product(own, columns).to(self.device) for own in rest]
        if (undefined := self._values(batch).undefined) is not None:
            for own in values:
                undefined |= ~(own.expand(shape) >= 0).all(0)
        return values

    def _matrix(self, rows: slice, nodes: int) -> SparseMatrix:
        """The taps of these `rows`, in the form whose gradient is quick."""
        if (key := (rows.start, rows.stop)) not in self._matrices:
            weight = self._weight[rows].flatten(0, 1)
            values, columns = (x.cpu().numpy().ravel() for x in (weight, self._index[rows]))
            owners = np.arange(len(weight)).repeat(weight.shape[1])
            self._matrices[key] = SparseMatrix(
                values, owners, columns, (len(weight), nodes), weight
            )
        return self._matrices[key]

    def summands(self, batch: Batch, rows: slice) -> Tensor:
        logs, index, weight = self._values(batch).logs, self._index[rows], self._weight[rows]
        if logs.shape[1] == 1:
            exponent = (logs[:, 0][index] * weight).sum(2, keepdim=True)
        elif batch.needs_gradient:
            exponent = (self._matrix(rows, len(logs)) @ logs).unflatten(0, index.shape[:2])
        else:
            # A weighted bag of rows is linear interpolation, in one vectorised pass.
            flat = index.flatten(0, 1), weight.flatten(0, 1)
            bags = embedding_bag(flat[0], logs, mode="sum", per_sample_weights=flat[1])
            exponent = bags.unflatten(0, index.shape[:2])
        exponent = exponent + self._offset[rows, :, None]
        if (extra := self._untabulated(batch, rows)) is not None:
            exponent = exponent + extra
        if self._moving and self._uses_kernel(batch):
            blocks = torch.from_numpy(self._moving.read_blocks(self._table_blocks(batch), rows))
            exponent = exponent + blocks.movedim(0, -2).flatten(-2)[..., : logs.shape[1]]
        elif self._moving:
            exponent = exponent + self._moving.read(logs, rows)
        # This is a clamp, with a gradient that takes one pass over the rows instead of four.
        values = hardtanh(exponent, -LOG_RANGE - 1, LOG_RANGE).exp2()
        values = torch.threshold(values, self.least_sum, 0.0)
        return values.squeeze(1) if values.shape[1] == 1 else values.sum(1)

    def _uses_kernel(self, batch: Batch) -> bool:
        is_large = batch_size(batch) >= _KERNEL_POINTS
        return self.device.type == "cpu" and is_large and not batch.needs_gradient

    def _table_blocks(self, batch: Batch) -> np.ndarray:
        logs = self._values(batch).logs
        return batch.once(f"{self.tables.key} in blocks", lambda: _in_blocks(logs))

    def sums(self, batch: Batch, starts: Indices | None = None) -> Tensor:
        if not self._uses_kernel(batch):
            return super().sums(batch, starts)
        from flowpop.integrals.kernel import LANES, sum_segments

        starts = self.integrand.starts if starts is None else starts
        count, values, tables = batch_size(batch), self._values(batch), self._table_blocks(batch)
        totals = torch.zeros(len(tables), len(starts) - 1, 2, LANES, dtype=torch.float64)
        nothing = np.empty((len(tables), 0, 1, LANES), np.float32)
        has_extra = any(values.rest) or self._moving
        for rows in self.chunks(batch) if has_extra else [slice(0, len(self.integrand))]:
            inside = starts[(starts > rows.start) & (starts < rows.stop)]
            cuts = np.union1d(np.arange(rows.start, rows.stop, _SEGMENT), [*inside, rows.stop])
            products = self._rest(batch, rows)
            shape = rows.stop - rows.start, len(products), len(tables) * LANES
            rest = torch.empty(shape, dtype=torch.float32, device=self.device)
            for term, own in enumerate(products):
                rest[:, term, :count] = own
            moving = self._moving.read_blocks(tables, rows) if self._moving else nothing
            out = np.empty((len(tables), len(cuts) - 1, 2, LANES), np.float32)
            on_threads(
                sum_segments,
                len(tables) * (len(cuts) - 1),
                tables,
                *(x[rows].numpy() for x in (self._index, self._weight, self._offset)),
                self.tables.shared_taps,
                moving,
                rest.unflatten(2, (len(tables), LANES)).numpy(),
                self._square_weights[rows, 0].numpy(),
                cuts - rows.start,
                out,
            )
            owners = torch.from_numpy(np.searchsorted(starts, cuts[:-1], side="right") - 1)
            totals.index_add_(1, owners, torch.from_numpy(out).double())
        return totals.permute(2, 1, 0, 3).flatten(2)[..., :count]
