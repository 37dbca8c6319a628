"""What each sum over samples is divided by.

An event's sum is divided by a second sum over the same samples, which cancels some of its noise.
That is E(λ0) for a marginal event, and otherwise the sum of the samples' weights. The injections'
sum is divided by the number that were made, found or not.
"""

import numpy as np

from flowpop.cosmology import Array
from flowpop.data.samples import Samples
from flowpop.integrals.integrator import Batch
from flowpop.sums.exact import reference_sums
from flowpop.sums.study import Study


def event_divisors(study: Study) -> list[Array]:
    """For each event, each sample's share of what its sum is divided by."""
    reference = _reference_shares(study)
    return [reference.get(n, _weight_shares(one.samples)) for n, one in enumerate(study.events)]


def injection_divisors(study: Study) -> list[Array]:
    """The same for the found injections, which are one set."""
    injections = study.injections
    return [np.full(len(injections.samples), 1 / injections.total_generated)]


def _reference_shares(study: Study) -> dict[int, Array]:
    """For each marginal event, by its index, each sample's share of E(λ0)."""
    events, reference = study.events, study.reference
    marginal = [n for n, event in enumerate(events) if 0 < (event.p_astro or 0) < 1]
    if reference is None or not marginal:
        return {}
    shares = {n: np.zeros(len(events[n].samples)) for n in marginal}
    chosen = [events[n] for n in marginal]
    for sums, hyper in reference_sums(chosen, reference, study.campaign, study.folder):
        integrand, summands = sums.integrand, sums.all_summands(Batch(hyper))[:, 0]
        scales = hyper["rate"].item() * np.exp(integrand.log_scale)
        for index, own in enumerate(shares.values()):
            rows = slice(*integrand.starts[index : index + 2])
            own += scales[index] * np.bincount(integrand.rows[rows], summands[rows], len(own))
    return {n: own / own.sum() for n, own in shares.items()}


def _weight_shares(samples: Samples) -> Array:
    """Each sample's share of the weights.

    It is zero for an event whose samples are worth only one independent draw. Their scatter cannot
    be measured, so none of it is taken to cancel.
    """
    return samples.weight / samples.weight.sum() * np.isfinite(samples.independent_draws)
