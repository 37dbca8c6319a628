"""The ensemble of conditional flows that gives the odds of a signal."""

import torch
from torch import Tensor, nn

from flowpop.cosmology import Array
from flowpop.learning.mlp import MLP
from flowpop.pastro.flows import spline
from flowpop.pastro.steps import STEPS, ColumnTerms, look_up, step_edges, with_steps

_PIECES, _POINTS_PER_PIECE = 24, 4

GRID = _PIECES * _POINTS_PER_PIECE + 1
"""The spline is evaluated at this many excesses and interpolated, which is far cheaper."""

# Where the prior centres the background's three generalised Pareto laws: a nearly exponential core
# and two slower parts for glitches. Rows: ln weight, ln scale, ln tail index.
_NOISE_CENTRE = ((0.0, -2.0, -4.0), (0.3, 1.3, 2.3), (-4.0, -3.0, -2.3))
# The density of signals falls as (ρ̃²)^−5/2, which is (1 + excess)^−5/2.
_SIGNAL_POWER = 2.5
# Below 1, these make the laws' shapes and the spline stiffer than the classes' shares.
_SHAPE_SCALE = 0.7
_CURVE_SCALE = 0.3


class OddsFlows(nn.Module):
    """An ensemble for the density of each class in template and excess.

    Each class has a conditional flow in the excess. A spline, which the two share, carries it to a
    base law: a power law for signals, and a mixture of generalised Pareto laws for noise. A network
    of the template sets the laws' parameters and the classes' shares.

    Args:
        inputs: The number of features of a template.
        members: The size of the ensemble.
        width: The width of the network's two hidden layers.
        seed: Seed of the first weights.

    Attributes:
        network: From a template to the foreground's share and power, and the noise's parameters.
        columns: A further term of the foreground's share, which can be sharp in any one column.
        curves: For each member, the change from knot to knot of the spline's ln slope, and of a
            term of the foreground's ln density that lets the odds take any course.
        grid: The excesses at which the curves are evaluated.
    """

    step_edges: Tensor
    grid: Tensor
    unit: Tensor
    centre: Tensor

    def __init__(self, inputs: int, members: int, width: int, seed: int = 0) -> None:
        super().__init__()
        centre = torch.tensor(_NOISE_CENTRE)[..., None, None, None]
        self.members = members
        self.network = MLP([inputs * (1 + STEPS), width, width, 2 + centre.numel()], members, seed)
        with torch.no_grad():
            self.network.layers[-1].mul_(0.1)
        self.columns = ColumnTerms(inputs, members)
        self.curves = nn.Parameter(torch.zeros(members, 2, _PIECES + 1))
        self.register_buffer("step_edges", torch.zeros(inputs, STEPS + 1))
        self.register_buffer("grid", torch.zeros(GRID))
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("centre", centre)

    def set_scales(self, features: Array, grid: Array, unit: float) -> None:
        """Adapt to the triggers before training.

        Args:
            features: Their templates' features, as (rows, inputs).
            grid: `GRID` rising excesses, from 0 to the highest.
            unit: The background's median excess.
        """
        self.step_edges.copy_(step_edges(features, STEPS))
        self.columns.set_scales(features)
        self.grid.copy_(torch.tensor(grid))
        self.unit.fill_(unit)

    def forward(self, features: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """ln of the foreground's and of the background's density, each shaped like `position`.

        Both lack the same two terms, which cancel in p_astro: one of the template, and one of the
        excess, which includes the spline's Jacobian.

        Args:
            features: Templates, as ([members,] rows, inputs).
            position: For each, one or more fractional places on `grid`: (places, members, rows).
        """
        # Parameters lead, because reductions over a short last axis are slow.
        outputs = self.network(with_steps(features, self.step_edges)).movedim(-1, 0).contiguous()
        share, shapes = outputs[0] + self.columns(features), _SHAPE_SCALE * outputs[1:]
        log_weight, log_scale, log_index = shapes[1:].unflatten(0, (3, -1, 1)) + self.centre
        excess, added = look_up(
            self._tables()[:, None].expand(-1, len(position), -1, -1),
            position.expand(2, -1, -1, -1),
        )
        log_scale = log_scale.clamp(-6, 12) + self.unit.log()
        index = log_index.clamp(-10, 2).exp()
        stretch = torch.log1p(index * torch.exp(-log_scale) * excess)
        noise = torch.addcmul(log_weight - log_scale, stretch, -1 - 1 / index).logsumexp(0)
        return share + added - (_SIGNAL_POWER + shapes[0]) * excess.log1p(), noise

    def log_ratio(self, features: Tensor, excess: Tensor) -> Tensor:
        """ln foreground over background density, (members, rows), at features and excesses."""
        cell = torch.searchsorted(self.grid, excess).clamp(1, GRID - 1) - 1
        position = cell + (excess - self.grid[cell]) / self.grid.diff()[cell]
        signal, noise = self(features, position.expand(1, self.members, -1))
        return (signal - noise)[0]

    def _tables(self) -> Tensor:
        """The excess after the spline, and the added term, on the grid: (2, members, GRID)."""
        log_slope, added = (_CURVE_SCALE * self.curves.cumsum(-1)).unbind(1)
        # The spline acts on a logarithm, so that it treats the bulk and the far tail alike.
        logs = torch.log1p(self.grid / self.unit)
        log_widths = logs[::_POINTS_PER_PIECE].diff().log().expand(self.members, -1)
        log_heights = log_widths + (log_slope[:, 1:] + log_slope[:, :-1]) / 2
        # nflows maps the unit interval onto itself, so the total height is taken out and put back.
        top = log_heights.exp().sum(-1, keepdim=True)
        slopes = (log_slope.exp() * logs[-1] / top).clamp(1e-4, 20).expm1().log()
        pieces = (part[:, None].expand(-1, GRID, -1) for part in (log_widths, log_heights, slopes))
        bent, _ = spline((logs / logs[-1]).expand(self.members, -1), *pieces)
        knots = torch.arange(GRID, device=logs.device, dtype=logs.dtype) / _POINTS_PER_PIECE
        excess = self.unit * torch.expm1((bent * top).clamp(max=30))
        return torch.stack([excess, look_up(added, knots.expand(self.members, -1))])
