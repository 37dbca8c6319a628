"""What a posterior shows about its own inputs: priors that cut it, and poorly sampled events."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.data.samples import Event, Injections
from flowpop.likelihood import Terms
from flowpop.population.coordinates import Support
from flowpop.population.model import PopulationModel
from flowpop.population.normalisation.checks import normalisation_faults
from flowpop.population.priors import Hyper, JointPrior, select
from flowpop.validation.certificate import Finding
from flowpop.validation.cut_priors import cut_priors
from flowpop.validation.uncovered import uncovered_population

# A parameter piles against an edge of its prior if its median is within `_PILED_MEDIAN` of it,
# and its 5% level within `_PILED_RATIO` of that distance. Distances are in shares of the prior. The
# ratio is 0.1 for a posterior that is flat from the edge, and less for one that falls away from it.
_PILED_RATIO, _PILED_MEDIAN = 0.13, 0.25
# An event is named if more than the first share of its samples is outside the population's support.
# Above the second, a likely signal makes the result unreliable.
_NAMED_OUTSIDE, _DENYING_OUTSIDE = 0.5, 0.9
# The same two steps for an event with fewer effective samples than this.
_NAMED_SAMPLES, _DENYING_SAMPLES = 10, 4
# The model's normalisation is checked at this many posterior draws.
_NORMALISATION_DRAWS = 4
_MOST_NAMED = 8


def findings(
    events: Sequence[Event],
    injections: Injections,
    model: PopulationModel,
    prior: JointPrior,
    hyper: Hyper,
    terms: Terms,
    weights: Tensor,
) -> tuple[Finding, ...]:
    """Everything that a posterior shows about its inputs and priors.

    Args:
        events: The events.
        injections: The found injections.
        model: The population.
        prior: The prior of its parameters.
        hyper: The posterior draws, in random order.
        terms: The parts of the exact likelihood at the draws.
        weights: The draws' weights, (draws,).
    """
    names = np.array([event.name for event in events])
    is_signal = (weights @ terms.p_astro).cpu().numpy() > 0.5
    outside = np.array([share_outside(event, injections, model.covered) for event in events])
    samples = effective_samples(events, (weights @ terms.sample_variance).cpu().numpy())
    draws = select(hyper, (weights > 0).nonzero()[:_NORMALISATION_DRAWS, 0])
    return (
        *(
            Finding("normalisation", {}, fault, True)
            for fault in normalisation_faults(model, draws)
        ),
        *prior_findings(prior, hyper, weights),
        *_outside(names, outside, is_signal),
        *_few_samples(names, samples, is_signal),
        *uncovered_population(model, injections, hyper, weights, float(is_signal.sum())),
    )


def share_outside(event: Event, injections: Injections, support: Support) -> float:
    """The share of an event's samples outside the `support`, or where no injection was drawn."""
    samples = event.samples
    outside = ~support.holds(samples.coordinates) | injections.uncovered(samples)
    return float(samples.weight @ outside / samples.weight.sum())


def effective_samples(events: Sequence[Event], variance: Array) -> Array:
    """Each event's effective number of samples under the inferred population, (events,).

    It follows from the posterior mean of its `Terms.sample_variance`, which is `variance`.
    """
    draws = np.array([event.samples.independent_draws for event in events])
    return 1 / (variance + 1 / draws).clip(1e-12, 1)


def prior_findings(prior: JointPrior, hyper: Hyper, weights: Tensor) -> list[Finding]:
    """What the posterior draws `hyper`, with their `weights` (draws,), show about the `prior`."""
    before, piled = prior.sample(2**10 if prior.arrays else 2**13), {}
    for name in prior.sampled:
        values, order = hyper[name].cpu().sort()
        cumulative = weights.cpu()[order].cumsum(0)
        rows = torch.searchsorted(cumulative, cumulative[-1] * torch.tensor([0.05, 0.5, 0.95]))
        # The posterior's 5, 50 and 95% levels are turned into quantiles of the prior.
        ranked = np.sort(before[name].numpy())
        knots = np.concatenate([prior.box[name][:1], ranked[63:-1:64], prior.box[name][1:]])
        shares = np.interp(values[rows].numpy(), knots, np.linspace(0, 1, len(knots)))
        for edge, (near, middle, _) in zip(
            prior.box[name], (shares, 1 - shares[::-1]), strict=True
        ):
            if middle < _PILED_MEDIAN and near <= _PILED_RATIO * middle:
                piled[name] = edge
    found = cut_priors(prior)
    if "rate" in piled:
        edge = piled.pop("rate")
        message = (
            f"The rate piles against the edge of its prior, {edge:g} Gpc⁻³ yr⁻¹, so the prior "
            "sets it and not the data. Check the injections' time and counts, or widen the prior."
        )
        found.append(Finding("piled_prior", {"rate": edge}, message, True))
    if piled:
        message = (
            f"These parameters pile against an edge of their prior: {_listed(piled, 'at {:g}')}."
        )
        found.append(Finding("piled_prior", piled, message))
    return found


def _outside(names: np.ndarray, shares: Array, is_signal: np.ndarray) -> list[Finding]:
    named = sorted(np.flatnonzero(shares > _NAMED_OUTSIDE), key=lambda index: -shares[index])
    if not named:
        return []
    values = {str(names[index]): float(shares[index]) for index in named}
    message = (
        "These events lie mostly outside the masses and redshifts that the population covers, so "
        f"only the rest of their samples counts: {_listed(values, '{:.0%} outside')}."
    )
    denies = bool((is_signal & (shares > _DENYING_OUTSIDE)).any())
    if denies:
        message += " Use injections that reach further, or leave such events out."
    return [Finding("outside_support", values, message, denies)]


def _few_samples(names: np.ndarray, samples: Array, is_signal: np.ndarray) -> list[Finding]:
    named = sorted(np.flatnonzero(samples < _NAMED_SAMPLES), key=lambda index: samples[index])
    if not named:
        return []
    values = {str(names[index]): float(samples[index]) for index in named}
    message = (
        f"These events have under {_NAMED_SAMPLES} effective samples inside the inferred "
        f"population, so their part in the result is rough: {_listed(values, '{:.1f}')}."
    )
    denies = bool((is_signal & (samples < _DENYING_SAMPLES)).any())
    if denies:
        message += " Give them more distinct samples, or a model that reaches them."
    return [Finding("few_samples", values, message, denies)]


def _listed(values: Mapping[str, float], pattern: str) -> str:
    shown = [f"{name} ({pattern.format(value)})" for name, value in values.items()]
    more = f" and {len(shown) - _MOST_NAMED} more" if len(shown) > _MOST_NAMED else ""
    return ", ".join(shown[:_MOST_NAMED]) + more
