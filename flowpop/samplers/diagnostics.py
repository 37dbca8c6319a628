"""R-hat and effective sizes of Markov chains, as in Vehtari et al., arXiv:1903.08008."""

import math

import torch
from torch import Tensor

from flowpop.samplers.sorting import normal_ranks


def r_hat_and_effective_size(chains: Tensor) -> tuple[Tensor, Tensor]:
    """Split R-hat and the bulk effective size of each column of `chains` (draw, chain, column).

    Both are computed from ranks, on the CPU. R-hat is 1 for chains that agree, and higher if their
    centres or their spreads differ. Any quantity that is derived from the draws may be a column.
    """
    length = len(chains) // 2
    halves = torch.cat([chains[:length], chains[-length:]], 1).cpu().permute(2, 1, 0)
    scores = normal_ranks(halves.flatten(1)).view(halves.shape)
    spreads = normal_ranks(scores.abs().flatten(1)).view(halves.shape)
    r_hat = torch.maximum(*(_variance_ratio(each) for each in (scores, spreads))).sqrt()

    spectrum = torch.fft.rfft(scores - scores.mean(2, keepdim=True), 2 * length)
    covariance = torch.fft.irfft(spectrum.abs().square().mean(1))[:, :length] / length
    total = covariance[:, :1] + scores.mean(2).var(1, keepdim=True)
    correlation = 1 - (covariance[:, :1] - covariance) / total.clamp(min=1e-12)
    # Geyer's rule: sums of neighbouring correlations are positive and fall. The rest is noise.
    pairs = correlation[:, : length // 2 * 2].unflatten(1, (-1, 2)).sum(2)
    time = 2 * pairs.cummin(1).values.relu().sum(1) - 1
    count = halves[0].numel()
    # A column that never changes has nothing to estimate.
    time = torch.where(total[:, 0] > 0, time.clamp(min=1 / math.log10(count)), 1)
    return r_hat, count / time


def _variance_ratio(scores: Tensor) -> Tensor:
    """The variance of all of `scores` (column, chain, draw) over that within a chain."""
    length = scores.shape[2]
    between, within = scores.mean(2).var(1), scores.var(2).mean(1)
    return (length - 1) / length + between / within.clamp(min=1e-12)
