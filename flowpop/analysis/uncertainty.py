"""The Monte Carlo errors of an analysis's posterior."""

from collections.abc import Mapping

import numpy as np
import torch

from flowpop.analysis.choice import Choice
from flowpop.analysis.exact import as_sum, reference_sums
from flowpop.analysis.inputs import Inputs
from flowpop.cosmology import Array
from flowpop.devices import full_precision
from flowpop.integrals.integrator import Batch
from flowpop.validation.errors import MonteCarloError
from flowpop.validation.influences import Influences
from flowpop.validation.propagation import monte_carlo_error
from flowpop.validation.reweighting import Weighted


@torch.no_grad()
@full_precision()
def errors_of(
    inputs: Inputs, choice: Choice, judged: Weighted, values: Mapping[str, Array]
) -> MonteCarloError:
    """The Monte Carlo errors of ln Z and of some medians.

    Args:
        inputs: The analysis.
        choice: Its integrators.
        judged: Its weighted posterior draws.
        values: The quantities whose medians are wanted, each (draws,).
    """
    events, injections, _ = inputs.data
    influences = Influences(
        judged.likelihood,
        as_sum(choice.fast.events),
        judged.fast.hyper,
        judged.terms,
        [event.samples for event in events],
        injections.samples,
        _reference_shares(inputs),
    )
    return monte_carlo_error(influences, judged.fast.hyper, judged.weights, values)


def _reference_shares(inputs: Inputs) -> dict[int, Array]:
    """For each marginal event, by its index, each sample's share of E(λ0)."""
    (events, _, campaign), reference = inputs.data, inputs.reference_population
    marginal = [n for n, event in enumerate(events) if 0 < (event.p_astro or 0) < 1]
    if reference is None or not marginal:
        return {}
    shares = {n: np.zeros(len(events[n].samples)) for n in marginal}
    chosen = [events[n] for n in marginal]
    for sums, hyper in reference_sums(chosen, reference, campaign, inputs.folder):
        batch, integrand = Batch(hyper), sums.integrand
        summands = torch.cat([sums.summands(batch, rows) for rows in sums.chunks(batch)])[:, 0]
        scales = hyper["rate"].item() * np.exp(integrand.log_scale)
        for index, own in enumerate(shares.values()):
            rows = slice(*integrand.starts[index : index + 2])
            own += scales[index] * np.bincount(integrand.rows[rows], summands[rows], len(own))
    return {n: own / own.sum() for n, own in shares.items()}
