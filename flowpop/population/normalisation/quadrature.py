"""Adaptive quadrature of many functions at once, for densities that users write.

Nothing is known of such a density: it may have steps, narrow peaks and any scale. Cells whose two
estimates disagree are split until they agree. Several coordinates are integrated one inside the
other, unless the density turns out to be a product of independent groups of them.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array

ProblemFunction = Callable[..., Tensor]
"""Called with the index of the problem that each point belongs to, and then its coordinates."""

Edges = Callable[..., Tensor]
"""Called with problems' indices and their outer coordinates; gives cell edges (edges, problems)."""

# A cell in doubt is split into so many, at most so many times.
_SPLITS, _LEVELS = 4, 12
_CELLS_AT_ONCE = 2**14
# The points at which a density is tested for being a product of independent groups.
_PROBES = 96


class TooRough(Exception):
    """The integral needs more evaluations than a run could afford."""


def _clenshaw_curtis(count: int) -> tuple[Array, Array]:
    """`count` Chebyshev extrema on [0, 1], with the weights of all and of every second one.

    The rule takes a cell's ends, and so sees a step anywhere in it. They are moved a hair inwards,
    so that a step exactly on an edge belongs to neither cell.
    """
    angles, weights = np.linspace(0, np.pi, count), np.zeros((2, count))
    for own, stride in zip(weights, (1, 2), strict=True):
        orders = np.arange(len(angles[::stride]))
        moments = np.array([0 if order % 2 else 1 / (1 - order**2) for order in orders])
        own[::stride] = np.linalg.solve(np.cos(np.outer(orders, angles[::stride])), moments)
    return ((1 - np.cos(angles)) / 2).clip(1e-9, 1 - 1e-9)[:, None], weights


# The rule for one cell, and that for a whole range at once.
_CELL_RULE, _WHOLE_RULE = _clenshaw_curtis(9), _clenshaw_curtis(65)


class AdaptiveQuadrature:
    """Integrates `function` for each of `count` problems.

    Args:
        function: See `ProblemFunction`. It works in double precision.
        count: The number of problems.
        device: Where the problems are held.
        tolerance: The error allowed in a cell, relative to the whole integral.
        budget: The most evaluations for each problem, on average.
    """

    def __init__(
        self,
        function: ProblemFunction,
        count: int,
        device: torch.device,
        tolerance: float,
        budget: int,
    ) -> None:
        self.function, self.tolerance = function, tolerance
        self.problems = torch.arange(count, device=device)
        self.nodes, self.weights = (torch.as_tensor(x).to(device) for x in _CELL_RULE)
        self.budget = self.left = budget

    def nested(self, edges: Sequence[Edges], function: ProblemFunction | None = None) -> Tensor:
        """The integral over all coordinates. `edges` go from the outermost to the innermost."""
        function, totals = function or self.function, []
        # The first few problems go alone, so that one that is too rough is refused quickly.
        for problems in self.problems.tensor_split([2]) if len(edges) > 2 else [self.problems]:
            self.left = self.budget * len(problems)
            totals.append(self._nested(function, edges, problems, []))
        return torch.cat(totals)

    def at_once(self, low: float, high: float, edges: Edges) -> Tensor:
        """The integral over one coordinate by a single rule, and by `nested` where that is unsure.

        For a smooth function this is several times quicker, but it may miss a narrow peak.
        """
        nodes, weights = (torch.as_tensor(x).to(self.nodes.device) for x in _WHOLE_RULE)
        values = self.function(self.problems, low + (high - low) * nodes)
        fine, coarse = weights @ values.expand(-1, len(self.problems)) * (high - low)
        unsure = self.problems[~((fine - coarse).abs() < self.tolerance * fine.abs())]
        if not len(unsure):
            return fine
        self.left = self.budget * len(unsure)
        return fine.index_put((unsure,), self._nested(self.function, [edges], unsure, []))

    def by_groups(
        self, ends: Sequence[tuple[float, float]], edges: Callable[[int, int], Edges]
    ) -> Tensor:
        """The integral over a box, as a product over its independent groups of coordinates.

        `edges(axis, size)` are the edges along an axis that is in a group of `size`.
        """
        axes = range(len(ends))
        if len(ends) == 1:
            return self.nested([edges(0, 1)])
        unit = torch.quasirandom.SobolEngine(len(ends), scramble=True, seed=0).draw(_PROBES)
        low, high = torch.tensor(ends, dtype=torch.float64).T
        probes = (low + (high - low) * unit).T[..., None].to(self.nodes.device)
        with torch.no_grad():
            values = self.function(self.problems, *probes)
        # While one group varies, the other coordinates are held at the highest probe.
        anchor = probes[:, values.abs().argmax(0), 0]
        height = self.function(self.problems, *anchor[:, None])[0]

        def along(group: Sequence[int]) -> ProblemFunction:
            def relative(problems: Tensor, *moving: Tensor) -> Tensor:
                places = dict(enumerate(anchor[:, problems])) | dict(
                    zip(group, moving, strict=True)
                )
                return self.function(problems, *places.values()) / height[problems]

            return relative

        def is_product(groups: Sequence[Sequence[int]]) -> bool:
            joined = [axis for group in groups for axis in group]
            whole, *parts = (along(g)(self.problems, *probes[list(g)]) for g in (joined, *groups))
            return whole.allclose(torch.as_tensor(math.prod(parts)), 1e-7, 1e-200, equal_nan=True)

        groups = [[axis] for axis in axes]
        with torch.no_grad():
            for first, second in itertools.combinations(axes, 2):
                if not is_product([[first], [second]]):
                    linked = [group for group in groups if first in group or second in group]
                    others = [group for group in groups if group not in linked]
                    groups = [*others, [axis for group in linked for axis in group]]
            if len(groups) == 1 or not is_product(groups):
                groups = []
        if not groups:
            return self.nested([edges(axis, len(ends)) for axis in axes])
        shares = [self.nested([edges(a, len(g)) for a in g], along(g)) for g in groups]
        return math.prod(shares, start=height)

    def _nested(
        self,
        function: ProblemFunction,
        edges: Sequence[Edges],
        problems: Tensor,
        outer: list[Tensor],
    ) -> Tensor:
        def inner(rows: Tensor, x: Tensor) -> Tensor:
            known = [values[rows] for values in (problems, *outer)]
            if len(edges) == 1:
                self.left -= x.numel()
                if self.left < 0:
                    raise TooRough
                return function(*known, x).expand_as(x)
            owners, *places = (values.expand_as(x).reshape(-1) for values in (*known, x))
            return self._nested(function, edges[1:], owners, places).view_as(x)

        return self._adaptive(inner, edges[0](problems, *outer))

    def _adaptive(self, function: ProblemFunction, edges: Tensor) -> Tensor:
        total = size = edges.new_zeros(edges.shape[1])
        cell, rows = (edges[1:] > edges[:-1]).nonzero().unbind(1)
        starts, widths = edges[cell, rows], edges[cell + 1, rows] - edges[cell, rows]
        offsets = torch.arange(_SPLITS, device=edges.device)[:, None]
        for level in range(_LEVELS):
            if not len(rows):
                break
            pieces = zip(*(x.split(_CELLS_AT_ONCE) for x in (rows, starts, widths)), strict=True)
            fine, coarse = torch.cat(
                [self.weights @ function(r, s + w * self.nodes) * w for r, s, w in pieces], dim=1
            )
            error, sizes = (fine - coarse).detach().abs(), fine.detach().abs()
            # A cell that is still in doubt may be far too high, so it must not set the scale.
            scale = size.index_add(0, rows, (sizes - 2 * error).clamp(min=0))
            doubtful = (error > self.tolerance * scale[rows]) & (level < _LEVELS - 1)
            total = total.index_add(0, rows, fine.masked_fill(doubtful, 0))
            # One factor of a function may be negative, so errors count against ∫|f|.
            size = size.index_add(0, rows, sizes.masked_fill(doubtful, 0))
            rows, starts, widths = rows[doubtful], starts[doubtful], widths[doubtful] / _SPLITS
            starts = (starts + offsets * widths).flatten()
            rows, widths = rows.repeat(_SPLITS), widths.repeat(_SPLITS)
        return total
