"""Normalising flows and splines, built on nflows. This is the only module that imports it."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from nflows.transforms import (
    CompositeTransform,
    MaskedPiecewiseRationalQuadraticAutoregressiveTransform,
    ReversePermutation,
)
from nflows.transforms.splines import rational_quadratic_spline
from torch import Tensor, nn
from torch.nn.functional import pad, softplus
from torch.overrides import TorchFunctionMode

from flowpop.learning.mlp import MLP

CELLS = 512
"""The number of equal cells in each of a `ChainFlow`'s histograms."""

# No piece of a `ChainFlow`'s spline is smaller than this, which single precision still resolves.
_LEAST = 2e-5
_fine_spline = partial(
    rational_quadratic_spline, min_bin_width=_LEAST, min_bin_height=_LEAST, min_derivative=_LEAST
)
# Its knots start evenly spaced in the logit, out to this value, so that the tails have some too.
_OUTER_LOGIT = 6.0


def spline(
    points: Tensor, log_widths: Tensor, log_heights: Tensor, slopes: Tensor
) -> tuple[Tensor, Tensor]:
    """Evaluate a rational-quadratic spline, which is a smooth, rising map of [0, 1] onto itself.

    Args:
        points: Where to evaluate it, of any shape (...).
        log_widths: The logs of its pieces' widths, (..., pieces). The widths are scaled to sum to
            1.
        log_heights: The same for their heights.
        slopes: Sets the slope at each end of a piece to 0.001 + softplus(`slopes`), (..., pieces +
            1).

    Returns:
        The spline's values and the logs of its slopes, both shaped like `points`.
    """
    return rational_quadratic_spline(points, log_widths, log_heights, slopes)


class BoxFlow(nn.Module):
    """A trainable density on the unit box, made of two autoregressive spline transforms.

    Unlike a flow from a normal distribution, it can stay non-zero right up to the box's edges.

    Args:
        dimensions: The number of coordinates.
        seed: The seed of the initial weights.
    """

    def __init__(self, dimensions: int, seed: int = 0) -> None:
        super().__init__()
        self.dimensions = dimensions
        with _OwnGenerator(seed):
            first, second = (
                MaskedPiecewiseRationalQuadraticAutoregressiveTransform(
                    dimensions, hidden_features=32, num_bins=8, num_blocks=1
                )
                for _ in range(2)
            )
        self.transform = CompositeTransform(
            [first, ReversePermutation(dimensions), _ClampToBox(), second]
        )

    def forward(self, points: Tensor) -> Tensor:
        """The log density at `points` (rows, dimensions), as (rows,)."""
        return self.transform(points)[1]

    def sample(self, uniform: Tensor) -> Tensor:
        """Turn uniform points (rows, dimensions) into draws from the density."""
        return self.transform.inverse(uniform)[0].clamp(0, 1)


class ChainFlow(nn.Module):
    """An ensemble of conditional densities on the unit box: p(x₁ | c) p(x₂ | x₁, c) ...

    Each coordinate is first mapped through the cumulative sum of a fixed histogram, which flattens
    its narrow peaks. It then passes through a spline, which a network shapes from the conditions c
    and the earlier coordinates. Every link of the chain is normalised on its own.

    Args:
        dimensions: The number of coordinates.
        conditions: The number of conditions, which should lie from about −1 to 1.
        members: The number of independent flows.
        width: The size of the networks' two hidden layers.
        pieces: The number of pieces in a spline.
        seed: The seed of the initial weights.

    Attributes:
        histograms: Positive densities whose mean is 1, (members, dimensions, `CELLS`).
    """

    histograms: Tensor
    links: Any

    def __init__(
        self, dimensions: int, conditions: int, members: int, width: int, pieces: int, seed: int = 0
    ) -> None:
        super().__init__()
        self.conditions = conditions
        self.register_buffer("histograms", torch.ones(members, dimensions, CELLS))
        self.links = nn.ModuleList(
            MLP([conditions + 2 * axis, width, width, 3 * pieces + 1], members, seed * 8 + axis)
            for axis in range(dimensions)
        )
        sizes = torch.linspace(-_OUTER_LOGIT, _OUTER_LOGIT, pieces + 1).sigmoid().diff().log()
        slopes = torch.full((pieces + 1,), math.log(math.e - 1))
        # Each spline starts near the identity, so the flow starts as the product of the histograms.
        for link in self.links:
            link.layers[-1].data *= 0.01
            link.layers[-1].data[:, -1] = torch.cat([sizes, sizes, slopes])

    def forward(
        self,
        points: Tensor,
        conditions: Tensor,
        axes: Iterable[int] | None = None,
        members: slice = slice(None),
    ) -> Tensor:
        """The log density, (members, rows).

        Args:
            points: (members, rows, coordinates). Those after the last of `axes` may be left out.
            conditions: (members, rows, conditions).
            axes: The links of the chain to multiply. By default all.
            members: The members to evaluate.
        """
        heights, below = (x[:, : points.shape[2]].mT for x in self._histograms(members))
        cells = (points * CELLS).long().clamp(max=CELLS - 1)
        heights = heights.gather(1, cells)
        flat = (below.gather(1, cells) + heights * (points - cells / CELLS)).clamp(0, 1)
        total = torch.zeros_like(flat[..., 0])
        for axis in range(len(self.links)) if axes is None else axes:
            shape = self._shape(points[..., :axis], flat[..., :axis], conditions, members)
            total = total + (_slope(flat[..., axis], *shape) * heights[..., axis]).log()
        return total

    @torch.no_grad()
    def sample(self, uniform: Tensor, conditions: Tensor, members: slice = slice(None)) -> Tensor:
        """Turn `uniform` points into draws from the density. The shapes are as in `forward`."""
        heights, below = self._histograms(members)
        points, flat = torch.zeros_like(uniform), torch.zeros_like(uniform)
        for axis in range(len(self.links)):
            shape = self._shape(points[..., :axis], flat[..., :axis], conditions, members)
            # The inverse solves a quadratic, which needs double precision.
            double = (x.double() for x in (uniform[..., axis], *shape))
            flat[..., axis] = level = _fine_spline(*double, inverse=True)[0].to(uniform.dtype)
            cells = torch.searchsorted(below[:, axis, 1:].contiguous(), level)
            start, height = (x[:, axis].gather(1, cells) for x in (below, heights))
            points[..., axis] = (cells + ((level - start) * CELLS / height).clamp(0, 1)) / CELLS
        return points

    def dependence(self) -> Tensor:
        """The summed sizes of the weights on each condition. As a penalty, it is a group lasso."""
        weights = [link.layers[0][:, : self.conditions] for link in self.links]
        return torch.cat(weights, 1).norm(dim=2).sum()

    def _histograms(self, members: slice) -> tuple[Tensor, Tensor]:
        """The histograms, and their integrals up to the start of each cell."""
        heights = self.histograms[members]
        return heights, (heights.cumsum(2) - heights) / CELLS

    def _shape(
        self, earlier: Tensor, flat: Tensor, conditions: Tensor, members: slice
    ) -> tuple[Tensor, ...]:
        """The widths, heights and slopes of the spline that follows the `earlier` coordinates."""
        inputs = torch.cat([conditions, 6 * earlier - 3, 4 * flat - 2], dim=2)
        outputs = self.links[earlier.shape[2]].of_members(inputs, members)
        pieces = outputs.shape[2] // 3
        return outputs.split([pieces, pieces, pieces + 1], dim=2)


class ConditionalFlow(nn.Module):
    """An ensemble of densities of unbounded coordinates: p(x₁ | c) p(x₂ | x₁, c) ...

    A network shifts and scales each coordinate, and shapes the spline that follows. So unlike a
    `ChainFlow`, it suits a narrow peak whose place depends on the conditions c.

    The arguments are those of `ChainFlow`.

    Attributes:
        trend: A linear fit of the coordinates to the conditions, (conditions + 1, dimensions).
        scatter: The standard deviations about it, (dimensions,).
    """

    trend: Tensor
    scatter: Tensor

    def __init__(
        self, dimensions: int, conditions: int, members: int, width: int, pieces: int, seed: int = 0
    ) -> None:
        super().__init__()
        self.dimensions, self.members = dimensions, members
        widths = [conditions + dimensions, width, width, 3 * pieces + 3]
        self.links = MLP(widths, dimensions * members, seed)
        # Each link starts as a logistic distribution of about unit variance.
        sizes = torch.linspace(-3, 3, pieces - 1).sigmoid()
        sizes = sizes.diff(prepend=torch.zeros(1), append=torch.ones(1)).log()
        slopes = torch.full((pieces + 1,), math.log(math.e - 1))
        self.links.layers[-1].data *= 0.01
        self.links.layers[-1].data[:, -1] = torch.cat(
            [sizes, sizes, slopes, torch.tensor([0, -0.6])]
        )
        self.register_buffer("trend", torch.zeros(conditions + 1, dimensions))
        self.register_buffer("scatter", torch.ones(dimensions))

    def set_scales(self, points: Tensor, conditions: Tensor) -> None:
        """Fit `trend` and `scatter` to rows, (rows, dimensions) and (rows, conditions)."""
        inputs = pad(conditions, (0, 1), value=1)
        self.trend.copy_(torch.linalg.pinv(inputs.T @ inputs) @ (inputs.T @ points))
        self.scatter.copy_((points - inputs @ self.trend.to(points)).std(0).clamp(min=1e-6))

    def forward(self, points: Tensor, conditions: Tensor) -> tuple[Tensor, Tensor]:
        """The log density, (members, rows), and each coordinate's quantile given the earlier ones.

        `points` is (members, rows, dimensions), as are the quantiles. `conditions` is (members,
        rows, conditions).
        """
        residuals = (points - self._centres(conditions)) / self.scatter
        earlier = points.new_ones(self.dimensions, self.dimensions).tril(-1)[:, None, None]
        inputs = [conditions.expand(self.dimensions, -1, -1, -1), residuals.clamp(-6, 6) * earlier]
        outputs = self.links(torch.cat(inputs, 3).flatten(0, 1)).unflatten(0, (self.dimensions, -1))
        *shape, shift, log_scale = self._parts(outputs)
        scaled = (residuals.movedim(-1, 0) - shift) * torch.exp(-log_scale)
        levels, log_slope = _fine_spline(scaled.sigmoid(), *shape)
        logs = log_slope - softplus(scaled) - softplus(-scaled) - log_scale
        return logs.sum(0) - self.scatter.log().sum(), levels.movedim(0, -1)

    @torch.no_grad()
    def sample(self, uniform: Tensor, conditions: Tensor) -> Tensor:
        """Turn `uniform` points into draws from the density. The shapes are as in `forward`."""
        residuals = torch.zeros_like(uniform)
        for axis in range(self.dimensions):
            inputs = torch.cat([conditions, residuals.clamp(-6, 6)], 2)
            links = slice(axis * self.members, (axis + 1) * self.members)
            *shape, shift, log_scale = self._parts(self.links.of_members(inputs, links))
            # The inverse solves a quadratic, which needs double precision.
            double = (x.double() for x in (uniform[..., axis], *shape))
            scaled = _fine_spline(*double, inverse=True)[0].logit(1e-12).to(uniform.dtype)
            residuals[..., axis] = shift + scaled * log_scale.exp()
        return self._centres(conditions) + residuals * self.scatter

    def _centres(self, conditions: Tensor) -> Tensor:
        # A sum, since a GPU may round a matrix product to fewer digits.
        return (conditions[..., None] * self.trend[:-1]).sum(-2) + self.trend[-1]

    @staticmethod
    def _parts(outputs: Tensor) -> tuple[Tensor, ...]:
        """A link's spline, as its widths, heights and slopes, and then its shift and log scale."""
        pieces = outputs.shape[-1] // 3 - 1
        *shape, affine = outputs.split([pieces, pieces, pieces + 1, 2], dim=-1)
        return *shape, affine[..., 0], affine[..., 1].clamp(-9, 3)


def _slope(points: Tensor, log_widths: Tensor, log_heights: Tensor, slopes: Tensor) -> Tensor:
    """The slope of `_fine_spline`: Eq. 5 of Durkan et al., arXiv:1906.04032.

    A density needs only this, at millions of points. With the pieces along the first axis and no
    values to find, it takes a fifth of the time that nflows does.
    """
    sizes = torch.stack([log_widths.movedim(-1, 0), log_heights.movedim(-1, 0)]).contiguous()
    widths, heights = sizes.softmax(1).mul(1 - _LEAST * sizes.shape[1]).add_(_LEAST)
    ends = widths.cumsum(0)
    piece = (points - ends[:-1]).detach().sign_().clamp_(min=0).sum(0, keepdim=True).long()
    end, width, height = (x.gather(0, piece)[0] for x in (ends, widths, heights))
    first, last = softplus(slopes.movedim(-1, 0).gather(0, torch.cat([piece, piece + 1]))) + _LEAST
    left, mean = ((end - points) / width).clamp(0, 1), height / width
    both = left * (1 - left)
    top = last * (1 - left).square() + 2 * mean * both + first * left.square()
    return top * (mean / (mean + (first + last - 2 * mean) * both)).square()


class _OwnGenerator(TorchFunctionMode):
    """Gives the layers of nflows a generator. They would use torch's, which all threads share."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        own = {"generator": self.generator} if "generator" in kwargs else {}
        return func(*args, **kwargs | own)


class _ClampToBox(nn.Module):
    """Rounding can put a spline's output just outside [0, 1], which the next one would refuse."""

    def forward(self, points: Tensor, context: None = None) -> tuple[Tensor, float]:
        return points.clamp(0, 1), 0.0

    inverse = forward
