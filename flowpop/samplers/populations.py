"""Two independent populations of chains, and whether they agree.

Each population lives in two groups, and each group's proposals are fitted to its partner's
points: a proposal fitted to the chains that it moves would bias them. Groups 0 and 1 are the first
population, and 2 and 3 the second. Until the two have agreed, no point or proposal passes between
them, though a slow run's surrogate learns ln L from both. No chain ever passes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowpop.samplers.estimates import bridge, normal_scores
from flowpop.samplers.particles import Particles

GROUPS = 4
"""The number of groups of chains that are resampled separately."""

# A difference is significant at this many standard errors. The errors assume independent chains, so
# they can be 30% too small. That leaves about four true ones, or one chance in 10,000.
_SIGNIFICANT = 5.0
# Smaller differences are ignored. The shift is in standard deviations, or 3% of a 90% interval.
_NEGLIGIBLE_SHIFT = 0.1
_NEGLIGIBLE_NATS = 0.03
# Resampling leaves copies, so at least this many chains are taken to share an ancestor.
_CHAINS_PER_ANCESTOR = 4
_BOTH = "The sampler's two independent populations"


class Evidence(NamedTuple):
    """ln Z and its standard error."""

    value: float
    error: float

    def exceeds(self, other: "Evidence") -> bool:
        """Whether this is the higher by more than chance explains."""
        allowed = _SIGNIFICANT * math.hypot(self.error, other.error)
        return self.value - other.value > max(allowed, _NEGLIGIBLE_NATS)


def partners(tensor: Tensor) -> Tensor:
    """`tensor` (group, ...) with the two groups of each population exchanged."""
    return tensor.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def others(tensor: Tensor) -> Tensor:
    """For each group of `tensor` (group, point, ...), the points of all the other groups."""
    return torch.cat([tensor.roll(shift, 0) for shift in range(1, GROUPS)], 1)


def each_population(particles: Particles) -> list[Particles]:
    """The particles of each population, in its two groups."""
    return [Particles(*one) for one in zip(*(part.split(2) for part in particles), strict=True)]


def evidences(log_weights: Tensor, groups: int = 2) -> list[Evidence]:
    """An estimate from each set of so many `groups`, which by default is a population.

    `log_weights` are log importance weights (step, point or proposal, group, chain).
    """
    sets = log_weights.split(groups, 2)
    return [Evidence(*bridge(*own.flatten(2).unbind(1))) for own in sets]


def combined_evidence(log_weights: Tensor) -> Evidence:
    """The populations' mean ln Z, from `log_weights` as for `evidences`.

    Its error is the largest of those that the scatter between chains, between groups and between
    populations would give.
    """
    values, errors = np.transpose(evidences(log_weights))
    by_group = np.transpose(evidences(log_weights, 1))[0]
    variances = np.mean(errors**2) / 2, by_group.var(ddof=1) / GROUPS, values.var(ddof=1) / 2
    return Evidence(float(values.mean()), math.sqrt(max(variances)))


def drifts(log_weights: Tensor) -> bool:
    """Whether a population's ln Z still changes, as it does while chains move between modes."""
    early, late = (evidences(steps) for steps in log_weights.tensor_split(2))
    return any(max(pair).exceeds(min(pair)) for pair in zip(early, late, strict=True))


def effective_size(start: Particles, draws: list[Particles]) -> float:
    """How many independent points the `draws` are worth, for the slowest coordinate or ln L.

    They are the same chains at different times, and `start` is where those began. The variance of
    their mean has two parts: the scatter between chains, and what they keep of common ancestors.
    """
    count, chains = len(draws), start.log_likelihood.numel()
    scores = normal_scores(Particles.joined([start, *draws])).unflatten(1, (count + 1, -1))
    first, later = scores[:, 0], scores[:, 1:]
    mean = later.mean(1)
    scatter = mean.square().mean((0, 1)) / later.square().mean((0, 1, 2)).clamp(min=1e-12)
    # The squared correlation with the start, less what chance makes of it at three deviations.
    remembered = ((first * mean).mean((0, 1)).square() - 9 * scatter / chains).relu()
    # The groups' means show how many chains share an ancestor.
    per_ancestor = (first.mean(1).var(0).mean() * first.shape[1]).clamp(min=_CHAINS_PER_ANCESTOR)
    variance = (scatter + (per_ancestor - 1) * remembered) / chains
    return 1 / max(float(variance.max()), 1 / (count * chains))


def disagreement(draws: list[Particles], estimates: list[Evidence]) -> str | None:
    """A sentence that says how the populations differ, or None if they agree.

    Args:
        draws: The chains at one or more times.
        estimates: Each population's evidence.
    """
    low, high = sorted(estimates)
    if high.exceeds(low):
        return f"{_BOTH} gave ln Z = {low.value:.2f} and {high.value:.2f}."
    # A chain's draws count as one observation.
    moments = _moments(draws).mean(1)
    first, second = moments.unflatten(0, (2, 2)).flatten(1, 2)
    if (worst := _largest_shift(first - second, first.var(0) + second.var(0))) > _NEGLIGIBLE_SHIFT:
        return f"{_BOTH} gave posteriors {worst:.1f} standard deviations apart."
    return None


def is_on_its_way(history: Sequence[Particles]) -> bool:
    """Whether the chains' centre or spread differs between the two halves of their `history`.

    Chains that come from a narrower posterior widen, or fill a branch, only slowly. Both
    populations do so alike, so they agree all the way.
    """
    early, late = (half.mean(1).flatten(0, 1) for half in _moments(history).tensor_split(2, 1))
    return _largest_shift(late - early, (late - early).var(0)) > _NEGLIGIBLE_SHIFT


def _moments(draws: Sequence[Particles]) -> Tensor:
    """Centres and spreads, both with unit variance, as (group, time, chain, moment)."""
    scores = normal_scores(Particles.joined(draws)).unflatten(1, (len(draws), -1))
    return torch.cat([scores, scores.square() / math.sqrt(2)], -1)


def _largest_shift(differences: Tensor, variance: Tensor) -> float:
    """The largest mean of `differences` (chain, moment) that is not chance, or 0."""
    shift, error = differences.mean(0).abs(), (variance / len(differences)).sqrt()
    return float((shift * (shift > _SIGNIFICANT * error)).max())
