"""Interpolation tables for a free cosmology, in which the samples' masses and redshifts move.

With a fixed cosmology, each sample reads the same table nodes at every point of the batch (see
tables.py). Here its redshift and masses depend on the point (see population/expansion/frame.py):

- A factor of the redshift is tabulated against the redshift in the files' cosmology. So along
  that axis, each sample still reads the same nodes at every point.
- Along a mass, the nodes are evenly spaced in ln m. So the node that a sample reads follows from
  its shift by arithmetic, with no search.
- The shift itself is one more table, which is stored after all the others.
"""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from flowpop.integrals.groups import Group, Layout
from flowpop.integrals.tables import ZERO, Tables, TableValues, even
from flowpop.integrals.threads import on_threads
from flowpop.population.component import Factor, product
from flowpop.population.domain import Domain
from flowpop.population.expansion.frame import SHIFTED_MASSES, Shifts, shift_range, shifted
from flowpop.population.priors import Hyper, batch_size

# Linear interpolation between this many redshifts follows a shift and its weight to about 1e-5.
_REDSHIFT_NODES = 257


def _mass_axes(group: Group) -> list[str]:
    return [axis for axis in group.axes if axis in SHIFTED_MASSES]


class MovingTables(Tables):
    """The `Tables` of a model with a free cosmology.

    The arguments are those of `Tables`, but the knots must be evenly spaced. Factors that depend on
    both masses get no table, and are evaluated at each sample.

    Attributes:
        merged: The coarse tables of smooth factors that are added into the fine table of the same
            mass. Adding them once is much cheaper than reading two tables for every sample.
    """

    def __init__(
        self, layout: Layout, knots: Mapping[Group, tuple[Tensor, ...]], domain: Domain
    ) -> None:
        finer = {}
        for group, own in knots.items():
            nodes = [len(axis) for axis in own]
            if group.axes[-1] == "redshift":
                # The knots were fitted in the files' cosmology, and others stretch the redshifts.
                nodes[-1] = max(2 * nodes[-1] - 1, _REDSHIFT_NODES if len(own) == 1 else 0)
            if len(_mass_axes(group)) < 2:
                finer[group] = even(*nodes)
        super().__init__(layout, finer, domain)
        redshifts = self.region.nodes("redshift", *even(_REDSHIFT_NODES))
        self._redshifts = domain.tensor(redshifts)[:, None]
        self.merged = {}
        for group, counts in self.counts.items():
            sharp = group._replace(smooth=False)
            if group.smooth and len(counts) == 1 and self.counts.get(sharp, (0,)) >= counts:
                below, fraction = _cell(self.knots[sharp][0], counts[0])
                rows = (self.starts[group] + below).long().to(domain.device)
                self.merged[group] = self.starts[sharp], rows, domain.tensor(fraction)[:, None]

    def __call__(self, hyper: Hyper) -> TableValues:
        assert self.model.frame
        shifts, groups = self.model.frame.shifts(hyper), self.layout.groups(hyper, self.domain)
        for group in self.counts:
            if "redshift" in group.axes:
                density = partial(self._at_true_redshift, shifts, group, groups[group])
                groups[group] = [Factor(group.axes, density)]
        logs, rest, undefined = self.of_groups(groups, batch_size(hyper))
        for start, nodes, fraction in self.merged.values():
            stop, smooth = start + len(nodes), torch.lerp(logs[nodes], logs[nodes + 1], fraction)
            logs = torch.cat([logs[:start], logs[start:stop] + smooth, logs[stop:]])
        return TableValues(torch.cat([logs, shifts.at(self._redshifts)[0]]), rest, undefined)

    def _at_true_redshift(
        self, shifts: Shifts, group: Group, factors: list[Factor], *nodes: Tensor
    ) -> Tensor:
        """The product of `factors` at `nodes`, whose last axis is the files' redshift."""
        shift, weight = shifts.at(nodes[-1])
        redshift = shifted({"redshift": nodes[-1]}, shift)["redshift"]
        columns = dict(zip(group.axes, nodes, strict=True))
        columns["redshift"] = redshift.clamp(max=self.model.support.redshift_max)
        # The weight counts once: all terms of a sub-population share a table of the redshift alone.
        return product(factors, columns) * (1 if group.addend or len(nodes) > 1 else weight)

    def _interpolation(
        self, sources: Mapping[str, Tensor], group: Group
    ) -> tuple[list[Tensor], list[Tensor]]:
        return ([], []) if _mass_axes(group) else super()._interpolation(sources, group)


def _cell(unit: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The node below each position in [0, 1] among `count` even nodes, and the fraction past it."""
    place = unit * (count - 1)
    below = place.floor().clamp(max=count - 2)
    return below, place - below


class MovingRows:
    """Reads the mass tables for a set of samples, at masses that depend on the cosmology.

    A *tap* is one linear interpolation along a mass. A table of one mass takes one tap. A table
    with a second axis takes two, at the nodes on either side of the sample along that axis. A
    sample that leaves the population's support gets zero density.

    In the methods, `logs` is the tables' values (nodes, batch), and `rows` selects samples.

    Args:
        tables: The tables.
        sources: The samples' coordinates in the files' cosmology, each (rows,).
    """

    def __init__(self, tables: MovingTables, sources: Mapping[str, Tensor]) -> None:
        model, device = tables.model, tables.domain.device
        support, redshift = tables.region, sources["redshift"]
        taps: list[list[tuple[Tensor, Tensor, Tensor, int, int]]] = [
            [] for _ in tables.layout.terms
        ]
        for group, counts in tables.counts.items():
            for mass in [] if group in tables.merged else _mass_axes(group):
                along, strides = group.axes.index(mass), [math.prod(counts[1:]), 1]
                lines = [(torch.zeros_like(redshift), torch.ones_like(redshift))]
                if len(counts) == 2:
                    axis, stride = group.axes[1 - along], strides[1 - along]
                    below, fraction = _cell(support.to_unit(axis, sources[axis]), counts[1 - along])
                    lines = [(below * stride, 1 - fraction), ((below + 1) * stride, fraction)]
                unit = support.to_unit(mass, sources[mass])
                reads = [
                    (tables.starts[group] + first, weight, unit, strides[along], counts[along] - 1)
                    for first, weight in lines
                ]
                for own, term in zip(taps, tables.layout.terms, strict=True):
                    own += reads if term.has(group) else []

        # Terms with fewer taps are padded with taps of zero weight.
        shape = len(redshift), len(taps), max(map(len, taps))
        first_node = torch.zeros(shape, dtype=torch.int32)
        weights, units = (torch.zeros(shape, dtype=torch.float32) for _ in range(2))
        layout = torch.ones(2, *shape[1:], dtype=torch.int32)
        for part, own in enumerate(taps):
            for tap, (first, weight, unit, stride, cells) in enumerate(own):
                first_node[:, part, tap], weights[:, part, tap] = first, weight
                units[:, part, tap], layout[:, part, tap] = unit, torch.tensor([stride, cells])
        below, fraction = _cell(support.to_unit("redshift", redshift), _REDSHIFT_NODES)
        edges = torch.stack(shift_range(sources, model.reach), dim=1)
        shift_node = sum(map(math.prod, tables.counts.values())) + below
        by_row = shift_node.int(), fraction.float(), edges.float(), first_node, weights, units
        self._by_row, self._layout = [x.to(device) for x in by_row], layout.to(device)
        self._unit_per_shift = 1 / math.log(support.mass_max / support.mass_min)

    def _shift(self, logs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """The shifts (rows, batch), clamped to the support, and whether each lay inside it."""
        below, fraction, edges = (x[rows] for x in self._by_row[:3])
        shift = torch.lerp(logs[below], logs[below + 1], fraction[:, None])
        held = shift.clamp(edges[:, :1], edges[:, 1:])
        return held, held == shift

    def columns(
        self, logs: Tensor, rows: slice, columns: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The coordinates `columns` (rows, 1) of these `rows` in each cosmology, (rows, batch)."""
        return shifted(columns, self._shift(logs, rows)[0])

    def read(self, logs: Tensor, rows: slice) -> Tensor:
        """log2 of the product of the mass tables, as (rows, terms, batch)."""
        shift, inside = self._shift(logs, rows)
        first, weights, units = (x[rows, ..., None] for x in self._by_row[3:])
        strides, cells = self._layout[..., None]
        place = (units - self._unit_per_shift * shift[:, None, None]).clamp(0, 1) * cells
        below = place.detach().floor().minimum(cells - 1)
        nodes = first + below.long() * strides
        lower, upper = (
            logs.gather(0, x.flatten(0, 2)).view(x.shape) for x in (nodes, nodes + strides)
        )
        total = (torch.lerp(lower, upper, place - below) * weights).sum(2)
        return torch.where(inside[:, None], total, ZERO)

    def read_blocks(self, tables: np.ndarray, rows: slice) -> np.ndarray:
        """The same as `read`, by the compiled loop. Its arrays are (blocks, ..., lanes)."""
        from flowpop.integrals.moving_kernel import read_moving

        by_row = [x[rows].numpy() for x in self._by_row]
        out = np.empty((len(tables), *by_row[-1].shape[:2], tables.shape[-1]), np.float32)
        layout, speed = self._layout.numpy(), np.float32(self._unit_per_shift)
        on_threads(read_moving, len(by_row[0]), tables, *by_row, layout, speed, out)
        return out
