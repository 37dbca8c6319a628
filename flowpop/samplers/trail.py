"""Points of known density, spread from the prior to the posterior, for checking a likelihood."""

import math

import torch
from torch import Tensor

from flowpop.samplers.mixture import fit_one
from flowpop.samplers.probit import log_prior, to_cube
from flowpop.samplers.randomness import normal

WAYPOINT_SIZE = 250
"""The points that a sampler keeps from each stage between the prior and the posterior."""
# The points in each third of the trail.
_SHARE = 100


def lay_trail(
    waypoints: Tensor, posterior: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Points in the cube, and the log density there of the mixture that they come from.

    A third each come from the prior, from Student-t fits to the `waypoints` (temperature, point,
    dimension), and from such a fit to the `posterior` points. The fits reach where the likelihood
    is zero.
    """
    early = fit_one(waypoints, waypoints.shape[1])
    late = fit_one(posterior[None], len(posterior))
    each = math.ceil(_SHARE / len(waypoints))
    parts = [
        normal(posterior, generator, _SHARE, posterior.shape[-1]),
        early.sample(each, generator).flatten(0, 1),
        late.sample(_SHARE, generator)[0],
    ]
    points = torch.cat(parts)
    prior = log_prior(points)
    densities = [
        torch.zeros_like(prior),
        early.log_density(points.expand(len(waypoints), -1, -1)).logsumexp(0)
        - math.log(len(waypoints))
        - prior,
        late.log_density(points[None])[0] - prior,
    ]
    shares = prior.new_tensor([len(part) / len(points) for part in parts])
    return to_cube(points), (torch.stack(densities, -1) + shares.log()).logsumexp(-1)
