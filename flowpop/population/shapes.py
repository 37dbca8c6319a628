"""Densities that models are built from. All broadcast, and have finite gradients everywhere.

Each takes its parameters first and returns a function, so that it is normalised once per batch.
"""

import math
from collections.abc import Callable, Sequence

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


def normal_share(lower: Tensor, upper: Tensor) -> Tensor:
    """The share of a standard normal between two scores, in double precision."""
    lower, upper = lower.double(), upper.double()
    # Reflect into the left tail, where erfc keeps its precision.
    near, far = upper.minimum(-lower), lower.minimum(-upper)
    return (torch.erfc(near * -(0.5**0.5)) - torch.erfc(far * -(0.5**0.5))) / 2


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


def with_remainder(shares: Sequence[Tensor]) -> list[Tensor]:
    """What `shares` leave of the whole, followed by the shares themselves."""
    return [(1 - sum(shares[1:], shares[0])).clamp(min=0), *shares]


def mixture(densities: Sequence[Density], shares: Sequence[Tensor]) -> Density:
    """A weighted sum. `shares` are those of all densities but the first, which has the rest."""
    weights = with_remainder(shares)

    def density(x: Tensor) -> Tensor:
        total = weights[0] * densities[0](x)
        for weight, other in zip(weights[1:], densities[1:], strict=True):
            total = torch.addcmul(total, weight, other(x))
        return total

    return density


def taper(low: Tensor, width: Tensor) -> Density:
    """S(m): zero up to `low`, rising smoothly to 1 at `low + width`."""
    steepness = width.clamp(min=1e-9).reciprocal()
    return level_above(low + width, lambda mass: unit_taper((mass - low) * steepness))


def level_above(top: Tensor, function: Density) -> Density:
    """`function`, which is constant above `top`. A rising column skips the rows that lie there."""

    def shortened(x: Tensor) -> Tensor:
        # Elsewhere, a shape that depends on values costs more than it saves.
        is_column = x.ndim == 2 and x.shape[1] == 1 and top.ndim == 1
        if x.device.type != "cpu" or not is_column or len(x) * len(top) < 2**14:
            return function(x)
        below = (x[:, 0] < 1.001 * top.detach().max()).nonzero()
        level = int(below[-1]) + 1 if len(below) else 0
        if level > 0.8 * len(x):
            return function(x)
        values = function(x[: level + 1])
        return torch.cat([values, values[-1:].expand(len(x) - level - 1, -1)])

    return shortened


def unit_taper(position: Tensor) -> Tensor:
    """S at a fraction `position` of the way across the taper."""
    # At these limits the sigmoid is exactly 0 and 1.
    position = position.clamp(1e-3, 1 - 1e-3)
    return torch.sigmoid((2 * position - 1) / torch.addcmul(position, position, position, value=-1))
