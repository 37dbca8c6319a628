"""The search for regions of the posterior that a fast likelihood kept the sampler out of."""

import math

import torch
from torch import Tensor

from flowpop.integrals.resumable import Job
from flowpop.likelihood import Likelihood
from flowpop.posterior import Posterior
from flowpop.samplers.base import Draws
from flowpop.validation.certificate import MAX_EMPTIED_FRACTION
from flowpop.validation.reweighting import terms_at

# The search tries this many points of each of two kinds.
_PROBES = 200
# A place counts as wrongly ruled out where the fast density is this many nats too low.
_EMPTIED_NATS = 2.0


def ruled_out(
    posterior: Posterior,
    draws: Draws,
    exact: Likelihood,
    on_posterior: Tensor,
    log_evidence: float,
    job: Job,
) -> tuple[float, int]:
    """Look for regions that the exact likelihood allows, but that the fast one ruled out.

    The sampler has no draws there, so reweighting cannot reveal them. Two searches are made.

    1. `Draws.trail` holds points from earlier temperatures. As importance samples, they
       measure the posterior mass of any wide region that was missed. This needs an evidence.
    2. Posterior draws are moved part of the way towards the trail, in all coordinates or in one.
       That finds narrow regions beside the posterior. Without a trail, draws of the prior serve.

    Args:
        posterior: The fast posterior.
        draws: A sampler's draws of it.
        exact: The likelihood that judges it.
        on_posterior: The log density of the exact posterior at the draws, (draws,).
        log_evidence: Its ln Z, or NaN.
        job: Reports the progress, and saves the work.

    Returns:
        The larger of the shares that the two searches found ruled out, and the points evaluated.
    """
    if not on_posterior.isfinite().any():
        return 0.0, 0
    generator, device = torch.Generator().manual_seed(0), draws.points.device
    count = min(_PROBES, len(draws.points) // 4)
    distant = draws.trail if len(draws.trail) else posterior.prior.sample_cube(_PROBES).to(device)
    near, far = (
        points[torch.randint(len(points), (2 * count,), generator=generator).to(device)]
        for points in (draws.points, distant)
    )
    reach = torch.rand(2 * count, 1, generator=generator, dtype=near.dtype).repeat(1, near.shape[1])
    reach[:count] *= 0.5
    reach[count:] *= torch.eye(near.shape[1])[torch.arange(count) % near.shape[1]]
    points = torch.cat([draws.trail, torch.lerp(near, far, reach.to(device))])
    fast = posterior.evaluate(points)
    terms = terms_at(exact, fast.hyper, job.named("Checking beyond the posterior"))
    is_kept = terms.limited_variance <= exact.max_variance
    true = torch.where(is_kept, terms.log_likelihood + fast.log_prior, -torch.inf)
    too_low = true - fast.log_density > _EMPTIED_NATS

    missed, trail = 0.0, slice(len(draws.trail))
    if len(draws.trail) and math.isfinite(log_evidence):
        # The trail and the draws are one importance sample. So a place that many draws could have
        # reached is left to their weights, and no single point of the trail decides it.
        by_trail = draws.trail_log_density + math.log(len(draws.trail))
        by_draws = fast.log_density[trail] - draws.log_evidence + math.log(draws.effective_size)
        mass = torch.exp(true[trail] - log_evidence - by_trail.logaddexp(by_draws))
        missed = mass[too_low[trail]].sum().item()
    likely = true > on_posterior[on_posterior.isfinite()].quantile(0.05)
    share = (too_low & likely).sum().item() / max(likely.sum().item(), 1 / MAX_EMPTIED_FRACTION)
    return max(1 - 1 / (1 + missed), share), len(points)
