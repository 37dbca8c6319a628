"""The building blocks from nflows. This is the only module that imports it."""

import torch
from nflows.transforms import (
    CompositeTransform,
    MaskedPiecewiseRationalQuadraticAutoregressiveTransform,
    ReversePermutation,
)
from nflows.transforms.splines import rational_quadratic_spline
from torch import Tensor, nn


def spline(
    points: Tensor, log_widths: Tensor, log_heights: Tensor, slopes: Tensor
) -> tuple[Tensor, Tensor]:
    """A rising map of [0, 1] onto itself, and its ln slope, at `points`.

    The other arguments have one more axis, over the spline's pieces or, for `slopes`, their ends.
    Widths and heights are scaled to sum to 1, and a slope is 0.001 + softplus(`slopes`).
    """
    return rational_quadratic_spline(points, log_widths, log_heights, slopes)


class BoxFlow(nn.Module):
    """A density on the unit box: autoregressive splines, which keep a hard edge at its walls."""

    def __init__(self, dimensions: int, seed: int = 0) -> None:
        super().__init__()
        self.dimensions = dimensions
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            first, second = (
                MaskedPiecewiseRationalQuadraticAutoregressiveTransform(
                    dimensions, hidden_features=32, num_bins=8, num_blocks=1
                )
                for _ in range(2)
            )
        self.transform = CompositeTransform([first, ReversePermutation(dimensions), _Box(), second])

    def forward(self, points: Tensor) -> Tensor:
        """ln density of points (rows, dimensions)."""
        return self.transform(points)[1]

    def sample(self, uniform: Tensor) -> Tensor:
        """Turn uniform points (rows, dimensions) into draws from the density."""
        return self.transform.inverse(uniform)[0].clamp(0, 1)


class _Box(nn.Module):
    """Rounding can carry a spline's output just past a wall, which the next one refuses."""

    def forward(self, points: Tensor, context: None = None) -> tuple[Tensor, float]:
        return points.clamp(0, 1), 0.0

    inverse = forward
