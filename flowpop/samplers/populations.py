"""Two independent populations of chains, and whether they tell the same story.

Each population lives on two islands, and each island's proposals are fitted to its partner's
points: a proposal fitted to the chains that it moves would bias them. Islands 0 and 1 are the first
population, and 2 and 3 the second. No point or proposal passes from one population to the other.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.samplers.estimates import bridge, normal_scores
from flowpop.samplers.moves import Particles

POPULATIONS = 2
ISLANDS = 2 * POPULATIONS

_SIGNIFICANT = 4.0
"""Standard errors. Chance alone parts one pair of means in 16,000 by more."""
_NEGLIGIBLE_SHIFT = 0.1
"""Posterior standard deviations, or 3% of a 90% interval."""
_NEGLIGIBLE_NATS = 0.03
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
    """`tensor` (island, ...) with the two islands of each population exchanged."""
    return tensor.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def each_population(particles: Particles) -> list[Particles]:
    """The particles of each population, on its two islands."""
    return [Particles(*pair) for pair in zip(*(part.split(2) for part in particles), strict=True)]


def evidences(log_weights: Tensor) -> list[Evidence]:
    """Each population's, from log importance weights (step, point or proposal, island, chain)."""
    return [Evidence(*bridge(*own.flatten(2).unbind(1))) for own in log_weights.split(2, 2)]


def pooled(estimates: list[Evidence]) -> Evidence:
    """The mean. Its error is the larger of what the estimates state and what their spread shows."""
    value, error = torch.tensor(estimates, dtype=torch.float64).T
    variance = max(float(error.square().mean()), float(value.var()))
    return Evidence(float(value.mean()), math.sqrt(variance / len(estimates)))


def effective_size(start: Particles, draws: list[Particles]) -> float:
    """How many independent points the `draws` are worth, for the slowest coordinate or ln L.

    They are the same chains at different times, and `start` is where those began.
    """
    count, chains = len(draws), start.log_likelihood.numel()
    scores = torch.cat(
        [normal_scores(own) for own in each_population(Particles.joined([start, *draws]))]
    )
    scores = scores.unflatten(1, (count + 1, -1))
    mean = scores[:, 1:].mean(1)
    remembered = (scores[:, 0] * mean).mean((0, 1))
    # The chains began as copies from a resampling, which four times fewer points would match.
    variance = (mean.square().mean((0, 1)) + 4 * remembered.square()) / chains
    return 1 / max(float(variance.max()), 1 / (count * chains))


def disagreement(draws: list[Particles], estimates: list[Evidence]) -> str:
    """A sentence that says how the populations differ. It is empty if they agree."""
    low, high = sorted(estimates)
    if high.exceeds(low):
        return f"{_BOTH} gave ln Z = {low.value:.2f} and {high.value:.2f}."
    scores = normal_scores(Particles.joined(draws)).unflatten(1, (len(draws), -1))
    # Centres and spreads, both with unit variance. A chain's draws count as one observation.
    moments = torch.cat([scores, scores.square() / math.sqrt(2)], -1).mean(1)
    first, second = moments.unflatten(0, (POPULATIONS, 2)).flatten(1, 2)
    shift = (first.mean(0) - second.mean(0)).abs()
    error = ((first.var(0) + second.var(0)) / len(first)).sqrt()
    worst = float((shift * (shift > _SIGNIFICANT * error)).max())
    if worst > _NEGLIGIBLE_SHIFT:
        return f"{_BOTH} gave posteriors {worst:.1f} standard deviations apart."
    return ""
