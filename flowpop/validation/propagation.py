"""Carrying the Monte Carlo noise of ln L through to ln Z and to the medians.

To first order, ln L(λ) is a sum of one term u_j(λ) for each sample j. For an event's sample, u_j is
its share of the event's sum, times the event's p_astro. For an injection, it is minus the number of
signals that it stands for. The samples are independent, so with ⟨·⟩ a mean over the posterior,

    var(ln Z) = Σ ⟨u_j⟩²,   var(ln Z − ln Z′) = Σ (⟨u_j⟩ − ⟨u_j⟩′)²,   var(⟨f⟩) = Σ cov(f, u_j)².

A mean over finitely many draws has noise of its own, which a square would add to the answer. So
each square is the product of two estimates, one from the even draws and one from the odd draws.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.devices import full_precision
from flowpop.population.priors import Hyper
from flowpop.sums.base import Sums
from flowpop.sums.influences import Influences
from flowpop.validation.errors import MonteCarloError, sum_of_squares
from flowpop.validation.reweighting import Weighted

# The pass over every sample evaluates about this many pairs of a sample and a draw. It takes an
# even number of draws, between these two numbers.
_PAIRS, _LEAST_DRAWS, _MOST_DRAWS = 1.6e7, 96, 512
# A weighted choice of the samples is evaluated at this many draws.
_MANY_DRAWS = 1536
# A median's shift is taken as the mean shift of the quantiles between these levels.
_WINDOW = (0.4, 0.6)
# How strongly fitted weights of draws are held to their plain values, relative to the fit itself.
_RIDGE = 1e-3
# Weights are adjusted to reproduce the parameters' means only with this many draws for each.
_DRAWS_PER_PARAMETER = 6


@torch.no_grad()
@full_precision()
def monte_carlo_error(sums: Sums, draws: Weighted, values: Mapping[str, Array]) -> MonteCarloError:
    """The Monte Carlo errors of a posterior's ln Z and medians.

    Args:
        sums: The run's sums.
        draws: Its weighted posterior draws, in random order.
        values: The quantities whose medians are wanted, each (draws,).
    """
    hyper, weights = draws.fast.hyper, draws.weights.cpu()
    influences = Influences(sums, draws.likelihood, hyper, draws.terms)
    many = (weights > 0).nonzero()[:_MANY_DRAWS, 0]
    few = many[: 2 * int(np.clip(_PAIRS / influences.rows, _LEAST_DRAWS, _MOST_DRAWS) / 2)]
    survey = influences.survey(few)
    terms = influences.chosen_terms(survey, many)

    means = terms @ _matching_parameter_means(hyper, weights, many).float()
    fitted = _matching_terms(terms[:, : len(few)], means, _halves(weights[few]))
    sketch = (survey.projections @ fitted).T.numpy()

    ramps = torch.stack([ramp(own, weights) for own in values.values()], dim=1)[many]
    halves = _halves(weights[many]).T
    centred = halves[..., None] * (ramps - (halves @ ramps)[:, None])
    covariances = (terms @ centred.float()).double().numpy()
    medians = dict(zip(values, np.sqrt(sum_of_squares(covariances)).tolist(), strict=True))
    return MonteCarloError(math.sqrt(sum_of_squares(sketch)), medians, sketch)


def ramp(values: Array, weights: Tensor, window: tuple[float, float] = _WINDOW) -> Tensor:
    """A function of `values` whose mean shifts as their median does, but has less noise."""
    ends = np.quantile(values, window, weights=weights.numpy(), method="inverted_cdf")
    return torch.from_numpy(values.clip(*ends) / (window[1] - window[0]))


def _halves(weights: Tensor) -> Tensor:
    """(draws, 2): the weights of the even and of the odd draws, each adding up to 1."""
    parity = torch.arange(len(weights))[:, None] % 2
    halves = weights[:, None] * (parity == torch.arange(2) % len(weights))
    return halves / halves.sum(0)


def _matching_parameter_means(hyper: Hyper, weights: Tensor, draws: Tensor) -> Tensor:
    """`_halves` of some `draws`, adjusted to give each parameter the mean that all draws give it.

    Much of a term's change over the posterior is linear, so this removes much of its mean's noise.
    """
    table = torch.stack([values for values in hyper.values() if values.ndim == 1], dim=1).cpu()
    table = table - weights @ table
    spread = (weights @ table.square()).sqrt()
    table = (table / spread)[draws][:, spread > 1e-12]
    halves = _halves(weights[draws])
    if _DRAWS_PER_PARAMETER * table.shape[1] > len(draws):
        return halves
    features = torch.cat([table.new_ones(len(table), 1), table], dim=1)
    gram = torch.einsum("dh,di,dj->hij", halves, features, features)
    return halves * (features @ torch.linalg.pinv(gram, rtol=1e-6)[:, 0].T)


def _matching_terms(terms: Tensor, means: Tensor, halves: Tensor) -> Tensor:
    """Weights of a few draws, fitted by least squares to reproduce the means over many draws.

    The fit is to the chosen terms, and it carries over to all the others, which are similar
    functions of λ. A plain mean over a few draws would be too noisy for the Bayes factor of two
    similar models, where the means nearly cancel.

    Args:
        terms: The chosen terms at the few draws, (terms, draws).
        means: Their means over each half of the many draws, (terms, 2).
        halves: The plain weights of each half of the few draws, (draws, 2).
    """
    fitted = halves.clone()
    for weights, mean in zip(fitted.T, means.double().T, strict=True):
        own = weights > 0
        columns = terms[:, own].double()
        gram = columns.T @ columns
        ridge = (_RIDGE * gram.diagonal().median() + 1e-30) * torch.eye(len(gram))
        weights[own] += torch.linalg.solve(gram + ridge, columns.T @ mean - gram @ weights[own])
    return fitted
