"""Evaluating an ensemble of networks, and combining its members' log odds into p_astro."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.special import ndtr, stdtrit
from torch import Tensor

from flowpop.cosmology import Array

# The rows that are evaluated at once, chosen to fit the processor's cache.
_CHUNK = 2048


def chunks(values: Array, like: Tensor) -> tuple[Tensor, ...]:
    """Split the rows of `values` into small tensors, with the device and dtype of `like`."""
    return torch.tensor(values).to(like).split(_CHUNK)


def continued(
    log_odds: Callable[[Tensor, Tensor], Tensor], features: Tensor, excess: Tensor, end: float
) -> Tensor:
    """Evaluate log odds, extrapolating them linearly past the loudest background trigger.

    No noise trigger constrains the odds out there. They keep the slope that they have at `end`, but
    it is at least 1/`end`, so that they always keep rising.

    Args:
        log_odds: A function of features and excesses that returns (members, rows).
        features: The templates' features, as (rows, inputs).
        excess: The statistics on the scale of `Ranking`, as (rows,).
        end: The excess of the loudest background trigger.

    Returns:
        A tensor of shape (members, rows).
    """
    values, beyond = log_odds(features, excess.clamp(max=end)), excess > end
    if beyond.any():
        step, further = 1e-3 * end, excess[beyond] - end
        before = log_odds(features[beyond], torch.full_like(further, end - step))
        values[:, beyond] += ((values[:, beyond] - before) / step).clamp(min=1 / end) * further
    return values


def mean_and_error(log_odds: Tensor) -> tuple[Array, Array]:
    """p_astro and its standard error, each (rows,), from an ensemble's `log_odds` (members, rows).

    p_astro comes from the mean of the log odds, and the error from the members' spread.
    """
    p_astro, error = log_odds.mean(0).sigmoid(), log_odds.sigmoid().std(0)
    # A few members give only a rough spread. Widening it by Student's t makes ±2 errors cover 95%.
    widening = stdtrit(len(log_odds) - 1, ndtr(2)) / 2
    return p_astro.cpu().numpy(), np.minimum(widening * error.cpu().numpy(), 0.5)
