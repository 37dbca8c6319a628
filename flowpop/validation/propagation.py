"""Carrying the Monte Carlo noise of ln L through to ln Z and to the medians.

To first order, ln L(λ) is a sum of one term u_j(λ) for each sample j. For an event's sample, u_j is
its share of the event's sum, times the event's p_astro. For an injection, it is minus the number of
signals that it stands for. The samples are independent, so with ⟨·⟩ a mean over the posterior,

    var(ln Z) = Σ ⟨u_j⟩²,   var(ln Z − ln Z′) = Σ (⟨u_j⟩ − ⟨u_j⟩′)²,   var(⟨f⟩) = Σ cov(f, u_j)².

A mean over finitely many draws has noise of its own, which a square would add to the answer. So
each square is the product of two estimates, from two halves of the draws.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.population.priors import Hyper
from flowpop.validation.errors import MonteCarloError, sum_of_squares
from flowpop.validation.influences import Influences

# The pass over every sample takes this many pairs of a sample and a draw, within these numbers of
# draws. The medians need more draws, and so take only a weighted choice of the samples.
_PAIRS, _LEAST_DRAWS, _MOST_DRAWS = 2e7, 96, 512
_MEDIAN_DRAWS = 1536
# A median's shift is taken as the mean shift of the quantiles between these levels.
_WINDOW = (0.4, 0.6)


@torch.no_grad()
def monte_carlo_error(
    influences: Influences, hyper: Hyper, weights: Tensor, values: Mapping[str, Array]
) -> MonteCarloError:
    """The errors of a posterior.

    Args:
        influences: The terms u_j at the draws.
        hyper: The draws, in random order.
        weights: Their weights, (draws,).
        values: The quantities whose medians are wanted, at each draw.
    """
    weights = weights.cpu()
    weighted = (weights > 0).nonzero()[:, 0]
    count = int(np.clip(_PAIRS / influences.rows, _LEAST_DRAWS, _MOST_DRAWS))
    few, many = weighted[:count], weighted[:_MEDIAN_DRAWS]
    survey = influences.survey(few, _calibrated(hyper, weights, few))

    low, high = _WINDOW
    columns = []
    for own in values.values():
        ends = np.quantile(own, _WINDOW, weights=weights.numpy(), method="inverted_cdf")
        columns.append(torch.from_numpy(own.clip(*ends) / (high - low)))
    ramps, halves = torch.stack(columns, dim=1)[many], _halves(weights[many])
    centred = ramps - (halves.T @ ramps)[:, None]
    covariances = influences.project(survey, many, halves.T[..., None] * centred)
    medians = dict(zip(values, np.sqrt(sum_of_squares(covariances)).tolist(), strict=True))
    return MonteCarloError(math.sqrt(sum_of_squares(survey.means)), medians, survey.sketch)


def _halves(weights: Tensor) -> Tensor:
    """(draws, 2): the weights of the even and of the odd draws, each adding up to 1."""
    parity = torch.arange(len(weights))[:, None] % 2
    halves = weights[:, None] * (parity == torch.arange(2) % len(weights))
    return halves / halves.sum(0)


def _calibrated(hyper: Hyper, weights: Tensor, draws: Tensor) -> Tensor:
    """`_halves` of some `draws`, adjusted to give each parameter the mean that all draws give it.

    Most of a term's change over the posterior is linear, so this removes most of its mean's noise.
    """
    table = torch.stack([values for values in hyper.values() if values.ndim == 1], dim=1).cpu()
    table = table - weights @ table
    spread = (weights @ table.square()).sqrt()
    table = (table / spread)[draws][:, spread > 1e-12]
    halves = _halves(weights[draws])
    if 6 * table.shape[1] > len(draws):
        return halves
    features = torch.cat([torch.ones_like(table[:, :1]), table], dim=1)
    gram = torch.einsum("dh,di,dj->hij", halves, features, features)
    return halves * (features @ torch.linalg.pinv(gram, rtol=1e-6)[:, 0].T)
