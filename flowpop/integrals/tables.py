"""A population's factors as tables of logarithms, and the way to read them at samples.

Factors that depend on the same one or two coordinates form a group, whose product is tabulated on
some nodes. Tables hold base-2 logarithms, so a sample's whole density is one exponential of a
weighted sum of table rows. A group that no table can follow is evaluated at the samples instead.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import accumulate
from operator import add
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from flowpop.files import fingerprint
from flowpop.integrals.groups import Group, Groups, Layout, Term
from flowpop.population.binned import BinnedFactor
from flowpop.population.component import Factor, product
from flowpop.population.coordinates import as_columns
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper, batch_size
from flowpop.population.shapes import at_most

ZERO = -1e4
"""The logarithm that stands for a density of zero."""

# From this many nodes on, a sudden fall within one cell is taken for a step of the density.
_FINE = 129
# A density whose logarithm falls evenly by this many powers of 2 averages half of its first value.
_FALL_AT_A_STEP = 2.3
# A second difference of more than this many powers of 2 is an edge, and no curve.
_MOST_CURVATURE = 6.0


class TableValues(NamedTuple):
    """The tables at a batch of points.

    Attributes:
        logs: All the tables, stacked as (rows, batch).
        rest: Each term's factors that have no table and are not fixed.
        undefined: Where a user's model is NaN or negative, (batch,). None for a built-in one.
    """

    logs: Tensor
    rest: list[list[Factor]]
    undefined: Tensor | None


def log_product(factors: Sequence[Factor], columns: Mapping[str, Tensor]) -> Tensor:
    """The base-2 logarithm of a product of factors, in single precision and always finite."""
    return finite_log(product(factors, columns))


def finite_log(values: Tensor) -> Tensor:
    """The base-2 logarithm in single precision, or `ZERO` where that is not a finite number."""
    if values.requires_grad:
        # Keeping zeros away from the logarithm keeps NaN out of the gradient.
        positive = values > torch.finfo(values.dtype).tiny ** 0.9
        return torch.where(positive, torch.where(positive, values, 1.0).log2().float(), ZERO)
    if values.shape[-1:].numel() == 1:
        return values.log2().float().nan_to_num(ZERO, ZERO, ZERO)
    # In a batch it pays to avoid the logarithm of zero, which takes five times as long as others.
    least = torch.finfo(values.dtype).tiny
    logs = values.clamp(min=least).log2_().float().nan_to_num_(ZERO, ZERO, ZERO)
    return torch.threshold_(logs, math.log2(least) + 1, ZERO)


def with_fair_steps(table: Tensor, axis: int, steep_fall: Tensor | float = 1.0) -> Tensor:
    """`table`, corrected so that a cell in which the density steps keeps half of its weight.

    Where a density drops to zero, as at a largest mass, its logarithm drops to `ZERO`.
    Interpolating that would empty the whole cell, though on average the step lies half way across
    it. So the node beyond the step is raised to `_FALL_AT_A_STEP` below the one before. A fall that
    follows a steep stretch is the flank of a peak and not a step, so it is left alone. A cell is
    steep if the table changes across it by more than `steep_fall`, which may differ between cells.
    """
    count = table.shape[axis]
    steep = (table.diff(dim=axis).detach().abs() - steep_fall).clamp(min=0) * ZERO - _FALL_AT_A_STEP
    inner, ends = table.narrow(axis, 1, count - 2), table.narrow(axis, 0, 2) * 0 + ZERO
    before = torch.cat([ends, inner + steep.narrow(axis, 0, count - 2)], axis)
    after = torch.cat([inner + steep.narrow(axis, 1, count - 2), ends], axis)
    return table.maximum(before).maximum(after)


def without_sag(table: Tensor, axis: int) -> Tensor:
    """`table`, moved so that straight lines between its even nodes are right on average.

    Such lines all lie on one side of a curve, by a twelfth of its second difference on average.
    That error is the same for every sample, so it adds up. What is left averages away, and a table
    then needs only a fraction of the nodes.
    """
    curvature = table.diff(2, axis)
    sag = curvature * at_most(curvature.abs(), _MOST_CURVATURE) / 12
    ends = sag.narrow(axis, 0, 1), sag.narrow(axis, sag.shape[axis] - 1, 1)
    return table - torch.cat([ends[0], sag, ends[1]], axis)


def _relative_widths(knots: Tensor) -> Tensor:
    """Each cell's width over that of its wider neighbour, and at most 1."""
    widths = knots.diff()
    return widths / max_pool1d(widths[None], 3, stride=1, padding=1)[0]


def even(*counts: int) -> tuple[Tensor, ...]:
    """Evenly spaced knots: so many along each axis."""
    return tuple(torch.linspace(0, 1, count, dtype=torch.float64) for count in counts)


class Tables:
    """The nodes of a model's tables.

    Args:
        layout: The population, with its groups and terms.
        knots: For each group that is tabulated, its nodes along each axis. They run from 0 to 1,
            on the scale of `Support.to_unit`. A group of bins has none.
        domain: A single-precision domain.

    Attributes:
        region: What the nodes span: the population's masses, and the samples' redshifts.
        counts: The number of nodes, or of bins, along each axis of each table.
        starts: The index of each table's first node.
        key: Equal for two sets of tables exactly when they are the same.
    """

    def __init__(
        self, layout: Layout, knots: Mapping[Group, tuple[Tensor, ...]], domain: Domain
    ) -> None:
        self.layout, self.knots, self.domain = layout, dict(knots), domain
        self.model = model = layout.model
        self.region = replace(model.reach, redshift_max=model.covered.redshift_max)
        self.counts = {
            group: group.bins.shape if group.bins else tuple(map(len, own))
            for group, own in knots.items()
        }
        sizes = map(math.prod, self.counts.values())
        self.starts = dict(zip(self.counts, accumulate(sizes, initial=0), strict=False))
        arrays = (axis.numpy() for own in knots.values() for axis in own)
        self.key = fingerprint(repr(self.counts), domain.fineness, *arrays)
        self._nodes = {
            group: {
                axis: domain.tensor(self.region.nodes(axis, unit)).view(-1, *[1] * (len(own) - n))
                for n, (axis, unit) in enumerate(zip(group.axes, own, strict=True))
            }
            for group, own in knots.items()
            if not group.bins
        }
        self._steep_falls = {
            group: [
                domain.tensor(_relative_widths(unit)).view(-1, *[1] * (len(own) - n))
                for n, unit in enumerate(own)
            ]
            for group, own in knots.items()
        }

    @cached_property
    def _cells(self) -> dict[Group, Tensor]:
        """For each table, the corners of some cells inside the support, (cells, corners)."""
        axes = {axis for group in self._nodes for axis in group.axes}
        places = {n: x[:, 0] for n, x in as_columns(self.model.places(), axes).items()}
        corners = {group: Tables._interpolation(self, places, group)[0] for group in self._nodes}
        return {g: torch.stack(own, 1).long().to(self.domain.device) for g, own in corners.items()}

    def __call__(self, hyper: Hyper) -> TableValues:
        """The tables at the single-precision points `hyper`."""
        return self.of_groups(self.layout.groups(hyper, self.domain), batch_size(hyper))

    def of_groups(self, groups: Groups, batch: int) -> TableValues:
        """The tables of factors that are already grouped."""
        logs, device = [], self.domain.device
        undefined = (
            None if self.model.is_built_in else torch.zeros(batch, dtype=torch.bool, device=device)
        )
        for group, counts in self.counts.items():
            if group.bins:
                tables = (cast(BinnedFactor, factor).table for factor in groups[group])
                logs.append(reduce(add, map(finite_log, tables)))
                continue
            values = product(groups[group], self._nodes[group]).to(device)
            if undefined is not None:
                # A single node may lie on an edge or a pole. A whole cell cannot.
                corners = values.expand(*counts, batch).flatten(0, -2)[self._cells[group]]
                undefined = undefined | ~(corners >= 0).any(1).all(0)
            table = finite_log(values).expand(*counts, batch)
            for axis, count in enumerate(counts):
                if len(counts) > 1 and (group.smooth or not group.axes[axis].endswith("_source")):
                    table = without_sag(table, axis)
                if count >= _FINE and not group.smooth:
                    table = with_fair_steps(table, axis, self._steep_falls[group][axis])
            logs.append(table.flatten(0, -2))
        left = [group for group in groups if not (group in self.counts or group.fixed)]
        rest = [[f for g in left if term.has(g) for f in groups[g]] for term in self.layout.terms]
        return TableValues(torch.cat(logs), rest, undefined)

    @cached_property
    def shared_taps(self) -> int:
        """How many of the first `taps` are the same for all terms."""
        shared = [g for g in self.counts if all(term.has(g) for term in self.layout.terms)]
        nowhere = {axis: torch.zeros(0, dtype=torch.float64) for g in shared for axis in g.axes}
        return sum(len(self._interpolation(nowhere, group)[0]) for group in shared)

    def taps(self, sources: Mapping[str, Tensor], term: Term) -> tuple[Tensor, Tensor]:
        """The table rows that each source reads for a `term`, and their weights.

        Each such pair is called a tap, as in a digital filter. Both are (sources, taps). Those
        that all terms of a sub-population share come first.
        """
        rows, weights = [], []
        for group in sorted(filter(term.has, self.counts), key=lambda own: bool(own.addend)):
            index, weight = self._interpolation(sources, group)
            rows += [self.starts[group] + one for one in index]
            weights += weight
        return torch.stack(rows, dim=1), torch.stack(weights, dim=1)

    def _interpolation(
        self, sources: Mapping[str, Tensor], group: Group
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The corners of each source's cell, and their weights in linear interpolation."""
        like = sources[group.axes[0]]
        index = [torch.zeros_like(like, dtype=torch.int32)]
        weights = [torch.ones_like(like, dtype=torch.float32)]
        if group.bins:
            return [group.bins.locate(sources).int()], weights
        for axis, knots in zip(group.axes, self.knots[group], strict=True):
            unit, knots = self.region.to_unit(axis, sources[axis]), knots.to(like.device)
            below = torch.searchsorted(knots[1:-1], unit, out_int32=True)
            starts, widths = (x.index_select(0, below) for x in (knots, knots.diff()))
            above = ((unit - starts) / widths).float()
            index = [len(knots) * one + below + side for side in (0, 1) for one in index]
            weights = [one * share for share in (1 - above, above) for one in weights]
        return index, weights
