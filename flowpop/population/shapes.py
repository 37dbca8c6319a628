"""Densities that models are built from. All broadcast, and have finite gradients everywhere."""

import math

import torch
from torch import Tensor


def floored_exp(exponent: Tensor) -> Tensor:
    """exp, held above underflow, where vector libraries leave their fast path."""
    return exponent.clamp(min=-600 if exponent.dtype == torch.float64 else -60).exp()


def power_integral(slope: Tensor, log_range: Tensor) -> Tensor:
    """∫ x^slope dx from 1 to exp(`log_range`), at slope = −1 too."""
    exponent = slope + 1
    # A nudge, unlike a branch, keeps the gradient of the limit.
    nudge = 1e-8 if slope.dtype == torch.float64 else 1e-4
    exponent = torch.where(exponent.abs() < nudge, exponent + 2 * nudge, exponent)
    return torch.expm1(exponent * log_range) / exponent


def power_law(x: Tensor, slope: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """x^slope, normalised on [low, high] and zero above it. Callers cut or taper it below."""
    log_low = low.log()
    offset = -(slope + 1) * log_low - power_integral(slope, high.log() - log_low).log()
    return torch.addcmul(offset, slope, x.log()).exp() * at_most(x, high)


def at_most(x: Tensor, edge: Tensor | float) -> Tensor:
    """1 where x ≤ edge, else 0."""
    # Comparing in place avoids a boolean tensor, whose conversion is not vectorised.
    return (x - edge).detach().le_(0)


def truncated_normal(
    x: Tensor, mean: Tensor, width: Tensor, low: Tensor | float, high: Tensor | float
) -> Tensor:
    """A normal density normalised on [low, high], however far out that is. Callers cut it."""
    width = width.clamp(min=1e-6)
    lower, upper = (low - mean) / width, (high - mean) / width
    # Reflect into the left tail, where ln Φ keeps its precision.
    near = torch.special.log_ndtr(torch.minimum(upper, -lower))
    far = torch.special.log_ndtr(torch.minimum(lower, -upper))
    log_mass = near + torch.log1p(-(far - near).exp())
    offset = -log_mass - width.log() - 0.5 * math.log(2 * math.pi)
    score = (x - mean) / width
    return floored_exp(torch.addcmul(offset, score, score, value=-0.5))


def taper(mass: Tensor, low: Tensor, width: Tensor) -> Tensor:
    """S(m): zero up to `low`, rising smoothly to one at `low + width`."""
    return unit_taper((mass - low) * width.clamp(min=1e-9).reciprocal())


def unit_taper(position: Tensor) -> Tensor:
    """S at a fraction `position` of the way across the taper."""
    # At these limits the sigmoid is exactly 0 and 1.
    position = position.clamp(1e-3, 1 - 1e-3)
    return torch.sigmoid((2 * position - 1) / torch.addcmul(position, position, position, value=-1))
