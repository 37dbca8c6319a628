"""A quick run on thinned sums, which shows where the fast integrators must be accurate."""

from pathlib import Path

import torch
from torch import Tensor

from flowpop.analysis.inputs import Inputs
from flowpop.files import fingerprint
from flowpop.population.priors import Hyper, select
from flowpop.posterior import Posterior
from flowpop.progress import Stage
from flowpop.samplers.base import NoSupport, Problem
from flowpop.samplers.smc import SMC

_PARTICLES = 500


def pilot_points(inputs: Inputs, rough: Posterior, name: str, state_dir: Path | None) -> Tensor:
    """A rough posterior on the unit cube, or prior draws if there is none to find.

    `name` is that of the selection in `rough`.
    """
    prior, device = inputs.prior, rough.likelihood.device

    def progress(stage: str, fraction: float) -> None:
        inputs.progress(Stage("Locating the posterior", getattr(stage, "detail", "")), fraction)

    if prior.sampled:
        key, seed = fingerprint(inputs.key, name), inputs.settings.seed + 1
        problem = Problem(rough, rough.dimension, device, seed, key, state_dir, progress)
        try:
            return SMC(particles=_PARTICLES, pilot=True).sample(problem).points
        except NoSupport:
            # Thinning may have dropped the only samples that the population reaches.
            pass
    return prior.sample_cube(_PARTICLES).to(device)


def around(points: Tensor, count: int, seed: int = 0) -> Tensor:
    """`count` points of the cube that cover `points` and reach well into their tails.

    Each is one of `points`, moved part of the way along the difference of two others.
    """
    generator = torch.Generator().manual_seed(seed)
    normal = torch.special.ndtri(points.cpu().clamp(1e-6, 1 - 1e-6))
    picks = normal[torch.randint(len(normal), (3, count), generator=generator)]
    reach = torch.rand(count, 1, generator=generator, dtype=normal.dtype)
    return torch.special.ndtr(picks[0] + reach * (picks[1] - picks[2])).to(points.device)


@torch.no_grad()
def guide(rough: Posterior, points: Tensor, count: int) -> Hyper:
    """`count` hyper-parameters around `points`, in random order, without the most unlikely."""
    tried = rough.evaluate(around(points, 4 * count // 3))
    # A point outside the constraints was replaced by one inside, so any will do at worst.
    best = tried.log_density.nan_to_num(-1e300).argsort(descending=True, stable=True)[:count]
    return select(tried.hyper, best.sort().values)
