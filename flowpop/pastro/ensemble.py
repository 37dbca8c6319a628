"""From the log odds of an ensemble's members to p_astro."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.special import ndtr, stdtrit
from torch import Tensor

from flowpop.cosmology import Array

_CHUNK = 2048


def chunks(values: Array, like: Tensor) -> tuple[Tensor, ...]:
    """The rows of `values` in pieces that fit the cache, with the device and dtype of `like`."""
    return torch.tensor(values).to(like).split(_CHUNK)


def continued(
    log_odds: Callable[[Tensor, Tensor], Tensor], features: Tensor, excess: Tensor, end: float
) -> Tensor:
    """`log_odds(features, excess)`, as (members, rows), continued as a straight line past `end`.

    `end` is the excess of the loudest background, past which no trigger informs the odds. They keep
    the slope that they have there, but at least e-fold over each further stretch as long as `end`.
    """
    values, beyond = log_odds(features, excess.clamp(max=end)), excess > end
    if beyond.any():
        step, further = 1e-3 * end, excess[beyond] - end
        before = log_odds(features[beyond], torch.full_like(further, end - step))
        values[:, beyond] += ((values[:, beyond] - before) / step).clamp(min=1 / end) * further
    return values


def mean_and_error(log_odds: Tensor) -> tuple[Array, Array]:
    """p_astro from the mean of log odds (members, rows), and its error from their spread."""
    p_astro, error = log_odds.mean(0).sigmoid(), log_odds.sigmoid().std(0)
    # A few members measure their spread only roughly: Student's t keeps two errors at 95%.
    widening = stdtrit(len(log_odds) - 1, ndtr(2)) / 2
    return p_astro.cpu().numpy(), np.minimum(widening * error.cpu().numpy(), 0.5)
