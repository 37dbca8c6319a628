"""Simple densities from which models are built.

A density's function takes its parameters, as tensors of shape (batch,), and returns a function of
the coordinate. The normalisation is thus computed once per batch. Coordinates of shape (points, 1)
give values of shape (points, batch). All gradients are finite.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Density = Callable[[Tensor], Tensor]
"""A function from the values of one coordinate to a density there."""


LOG2_E = 1 / math.log(2)
r"""$\log_2 e$. Inner loops compute $e^x$ as $2^{x \log_2 e}$, which is faster in torch."""


def bounded_exp2(exponent: Tensor) -> Tensor:
    """2 to the power `exponent`, with the exponent clamped at both ends.

    The lower limit, about 1e-26 in float32 and 1e-259 in float64, keeps products clear of subnormal
    numbers, which processors handle slowly. The upper limit, about 1e12, is far above any true
    density. Without it, a truncated density could overflow outside its range, and multiplying that
    by zero would give NaN.
    """
    return exponent.clamp(-860 if exponent.dtype == torch.float64 else -86, 40).exp2()


def power_integral(slope: Tensor, log_range: Tensor, height: Tensor | float = 1.0) -> Tensor:
    """The integral of `height` · x^`slope` from x = 1 to exp(`log_range`), for any slope."""
    exponent = slope + 1
    # At slope −1 the formula is 0/0. Moving the slope slightly gives the limit, and unlike a
    # separate branch it gives the right gradient too.
    nudge = 1e-8 if slope.dtype == torch.float64 else 1e-4
    exponent = torch.where(exponent.abs() < nudge, exponent + 2 * nudge, exponent)
    return torch.expm1(exponent * log_range) * (height / exponent)


def power_law(slope: Tensor, low: Tensor, high: Tensor) -> Density:
    """The density ∝ x^`slope`, normalised from `low` to `high`.

    It is zero above `high`, but not below `low`: the caller must cut or taper it there.
    """
    log_low = low.log()
    offset = -(slope + 1) * log_low - power_integral(slope, high.log() - log_low).log()
    offset = offset * LOG2_E
    return lambda x: torch.addcmul(offset, slope, x.log2()).exp2() * at_most(x, high)


def at_most(x: Tensor, edge: Tensor | float) -> Tensor:
    """1 where x ≤ edge, else 0."""
    # Comparing in place avoids a boolean tensor, whose conversion is not vectorised.
    return (x - edge).detach().le_(0)


def normal_share(lower: Tensor, upper: Tensor) -> Tensor:
    """The probability that a standard normal lies between `lower` and `upper`, in float64."""
    lower, upper = lower.double(), upper.double()
    # Reflect into the left tail, where erfc keeps its precision.
    near, far = upper.minimum(-lower), lower.minimum(-upper)
    return (torch.erfc(near * -(0.5**0.5)) - torch.erfc(far * -(0.5**0.5))) / 2


def truncated_normal(
    mean: Tensor, width: Tensor, low: Tensor | float, high: Tensor | float
) -> Density:
    """A normal density with this `mean` and standard deviation `width`, normalised on a range.

    The range runs from `low` to `high`, and may lie far from the mean. The density is not set to
    zero outside it: the caller must do that if such points can occur.

    Examples:
        >>> half_normal = truncated_normal(torch.zeros(1), torch.ones(1), 0.0, 50.0)
        >>> round(half_normal(torch.zeros(1)).item(), 3)
        0.798
    """
    # If the mean is over 100 widths outside the range, the density is just a spike at the nearer
    # end. The width is then raised to keep that distance, past which rounding errors take over.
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
    """The list of fractions `shares`, preceded by 1 minus their sum."""
    return [(1 - sum(shares[1:], shares[0])).clamp(min=0), *shares]


def mixture(densities: Sequence[Density], shares: Sequence[Tensor]) -> Density:
    """The weighted sum of `densities`.

    `shares` are the weights of all but the first, which gets 1 minus their sum.
    """
    weights = with_remainder(shares)

    def density(x: Tensor) -> Tensor:
        total = weights[0] * densities[0](x)
        for weight, other in zip(weights[1:], densities[1:], strict=True):
            total = torch.addcmul(total, weight, other(x))
        return total

    return density


def taper(low: Tensor, width: Tensor) -> Density:
    """The low-mass taper S(m): 0 up to the mass `low`, rising smoothly to 1 at `low + width`."""
    steepness = width.clamp(min=1e-9).reciprocal()
    return level_above(low + width, lambda mass: unit_taper((mass - low) * steepness))


def level_above(top: Tensor, function: Density) -> Density:
    """Speed up a `function` that is constant above `top`, by evaluating it only once up there.

    The saving applies on the CPU, to a large column (points, 1) whose last rows all lie above
    `top`, as in a sorted table. The values are those of `function` in every case.
    """

    def shortened(x: Tensor) -> Tensor:
        # On a GPU, or for a small tensor, finding the rows costs more than skipping them saves.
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
    """The taper S at a fraction `position` of the way from its start to its end."""
    return torch.sigmoid(taper_logit(position))


def taper_logit(position: Tensor) -> Tensor:
    """The logit of `unit_taper`."""
    # At these limits the sigmoid is exactly 0 and 1.
    position = position.clamp(1e-3, 1 - 1e-3)
    return (2 * position - 1) / torch.addcmul(position, position, position, value=-1)


def pick(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, where the other dimensions of `table` broadcast against `index`."""
    if table.ndim == 2 and index.shape[-1] == 1:
        # Whole rows are far quicker to read than single elements.
        return table[index[..., 0]]
    shape = torch.broadcast_shapes(table.shape[1:], index.shape)
    spread = table.movedim(0, -1).expand(*shape, -1)
    return spread.gather(-1, index.expand(shape)[..., None])[..., 0]
