"""Densities that models are built from. All broadcast, and have finite gradients everywhere.

Each takes its parameters first and returns a function, so that it is normalised once per batch.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Density = Callable[[Tensor], Tensor]


LOG2_E = 1 / math.log(2)
"""Inner loops raise 2 to a power, which torch does up to three times as fast as e."""


def bounded_exp2(exponent: Tensor) -> Tensor:
    """2^exponent, held above underflow, where vector libraries leave their fast path.

    It is also capped, far above any true density. One that is normalised far out in its tail
    would overflow beyond its edge, and a cut would turn that into NaN.
    """
    return exponent.clamp(-860 if exponent.dtype == torch.float64 else -86, 40).exp2()


def power_integral(slope: Tensor, log_range: Tensor, height: Tensor | float = 1.0) -> Tensor:
    """∫ height · x^slope dx from 1 to exp(`log_range`), at slope = −1 too."""
    exponent = slope + 1
    # A nudge, unlike a branch, keeps the gradient of the limit.
    nudge = 1e-8 if slope.dtype == torch.float64 else 1e-4
    exponent = torch.where(exponent.abs() < nudge, exponent + 2 * nudge, exponent)
    return torch.expm1(exponent * log_range) * (height / exponent)


def power_law(slope: Tensor, low: Tensor, high: Tensor) -> Density:
    """x^slope, normalised on [low, high] and zero above it. Callers cut or taper it below."""
    log_low = low.log()
    offset = -(slope + 1) * log_low - power_integral(slope, high.log() - log_low).log()
    offset = offset * LOG2_E
    return lambda x: torch.addcmul(offset, slope, x.log2()).exp2() * at_most(x, high)


def at_most(x: Tensor, edge: Tensor | float) -> Tensor:
    """1 where x ≤ edge, else 0."""
    # Comparing in place avoids a boolean tensor, whose conversion is not vectorised.
    return (x - edge).detach().le_(0)


def truncated_normal(
    mean: Tensor, width: Tensor, low: Tensor | float, high: Tensor | float
) -> Density:
    """A normal density normalised on [low, high], however far out that is. Callers cut it."""
    # From 100 widths outside, it is a spike at the edge either way; farther, the arithmetic fails.
    precision = width.maximum(torch.maximum(low - mean, mean - high) / 100).clamp(min=1e-6) ** -1
    lower, upper = (low - mean) * precision, (high - mean) * precision
    # Reflect into the left tail, where ln Φ keeps its precision.
    ends = torch.stack([upper.minimum(-lower), lower.minimum(-upper)])
    near, far = torch.special.log_ndtr(ends.clamp(-200, 200))
    offset = precision.log() - near - torch.log1p(-(far - near).exp()) - 0.5 * math.log(2 * math.pi)
    shift, offset = -mean * precision, offset * LOG2_E

    def density(x: Tensor) -> Tensor:
        score = torch.addcmul(shift, x, precision)
        return bounded_exp2(torch.addcmul(offset, score, score, value=-0.5 * LOG2_E))

    return density


def taper(low: Tensor, width: Tensor, height: Tensor | float = 1.0) -> Density:
    """S(m): zero up to `low`, rising smoothly to `height` at `low + width`."""
    steepness = width.clamp(min=1e-9).reciprocal()
    return level_above(low + width, lambda mass: unit_taper((mass - low) * steepness) * height)


def level_above(top: Tensor, function: Density) -> Density:
    """`function`, which is constant above `top`. Long columns skip the rows that lie there."""

    def shortened(x: Tensor) -> Tensor:
        # Elsewhere, a shape that depends on values costs more than it saves.
        if x.device.type != "cpu" or x.ndim != 2 or x.shape[1] != 1 or len(x) * len(top) < 2**14:
            return function(x)
        highest = 1.001 * top.detach().max()
        rows = (x[:, 0] < highest).nonzero()[:, 0]
        if len(rows) > 0.8 * len(x):
            return function(x)
        values = function(torch.cat([x[rows], highest.view(1, 1)]))
        if not len(rows):
            return values.expand(len(x), -1)
        index = torch.full((len(x),), len(rows)).index_copy_(0, rows, torch.arange(len(rows)))
        return values.index_select(0, index)

    return shortened


def unit_taper(position: Tensor) -> Tensor:
    """S at a fraction `position` of the way across the taper."""
    # At these limits the sigmoid is exactly 0 and 1.
    position = position.clamp(1e-3, 1 - 1e-3)
    return torch.sigmoid((2 * position - 1) / torch.addcmul(position, position, position, value=-1))
