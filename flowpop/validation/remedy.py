"""What would clear the variance limit, worked out from draws that were made under a higher one.

Taking k times as many samples or injections divides their part of the variance by k. So draws from
past the limit show, for any such change, how much of the posterior would still be near the limit.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from flowpop.emulators.pdet_training import FEWEST_FOUND
from flowpop.integrals.integrator import SampleSum
from flowpop.likelihood import Likelihood
from flowpop.validation.certificate import MAX_NOISY_FRACTION, NOISY_SHARE_OF_LIMIT, Remedy
from flowpop.validation.errors import MonteCarloError
from flowpop.validation.reweighting import Weighted
from flowpop.weights import kish_size

LEAST_DRAWS = 100
"""Nothing is concluded from fewer effective draws than this."""

# Advice aims at half of the share that the certificate allows, since other data scatter about it.
_AIM = MAX_NOISY_FRACTION / 2
# The multiples that advice may name: 1.5, 2, 3, 4, 6, 8, 10, 15, and so on.
_FACTORS = [step * 10**power for power in range(6) for step in (1.5, 2, 3, 4, 6, 8, 10)]
# The share of the injection sum's variance that a p_det emulator is taken to leave, where spin
# magnitudes and tilts are modelled. It is 0.4 on O3 and less on simulations, so this has a margin.
_PDET_SHARE = 0.5
# Below this many standard deviations, a shift of a median is within the noise of the draws.
_NOTABLE_SHIFT = 0.25
_MOST_NAMED = 3


def worth(draws: Weighted, limit: float) -> float:
    """The effective number of `draws` whose variance of ln L is at most `limit`."""
    weights = draws.weights[draws.terms.variance <= limit]
    return kish_size(weights) if weights.any() else 0.0


def find_remedy(
    own: Weighted,
    wider: Weighted,
    errors: Callable[[Weighted], MonteCarloError],
    may_use_pdet: bool,
) -> Remedy:
    """Find what would free a noise-limited run from its variance limit.

    Args:
        own: The run's draws.
        wider: Draws under a higher variance limit.
        errors: Gives the Monte Carlo errors of some draws.
        may_use_pdet: Whether a p_det emulator would have less variance than the present selection.
    """
    limit, terms = own.likelihood.max_variance, wider.terms
    reach = wider.likelihood.max_variance / limit
    factors = [factor for factor in _FACTORS if factor <= 1.001 * reach]

    def clears(samples: float, injections: float) -> bool:
        """Whether so many times the samples and the injections would be enough."""
        variance = terms.event_variance.sum(1) / samples + terms.selection_variance / injections
        weights = wider.weights * (variance <= limit)
        if not weights.any() or kish_size(weights) < LEAST_DRAWS:
            return False
        return bool(weights[variance > NOISY_SHARE_OF_LIMIT * limit].sum() <= _AIM * weights.sum())

    both = _least(factors, lambda factor: clears(factor, factor))
    raised = (both or reach) * limit
    remedy = Remedy(
        searched_up_to=reach * limit,
        max_variance=both and float(f"{raised:.3g}"),
        more_of_both=both,
        more_injections=_least(factors, lambda factor: clears(1, factor)),
        more_samples=_least(factors, lambda factor: clears(factor, 1)),
        neural_pdet=may_use_pdet and _can_train_pdet(own.likelihood) and clears(1, 1 / _PDET_SHARE),
    )
    if worth(wider, raised) < LEAST_DRAWS:
        return remedy
    weights = wider.weights * (terms.variance <= raised)
    freed = replace(wider, weights=weights / weights.sum())
    (before, _), (medians, widths), cost = _summary(own), _summary(freed), errors(freed)
    return replace(
        remedy,
        medians=medians,
        shifts={name: (medians[name] - before[name]) / widths[name] for name in medians},
        log_evidence_error=cost.log_evidence,
        median_errors={name: cost.medians[name] / widths[name] for name in medians},
    )


def _can_train_pdet(likelihood: Likelihood) -> bool:
    """Whether a run with this model and these injections would accept a p_det emulator."""
    model, selection = likelihood.model, likelihood.selection
    if model.frame or model.has_arrays or not isinstance(selection, SampleSum):
        return False
    return bool(np.count_nonzero(selection.integrand.weights) >= FEWEST_FOUND)


def _least(factors: Sequence[float], clears: Callable[[float], bool]) -> float | None:
    """The least of the rising `factors` from which on all of them clear the limit."""
    least = None
    for factor in reversed(factors):
        if not clears(factor):
            break
        least = float(factor)
    return least


def _summary(draws: Weighted) -> tuple[dict[str, float], dict[str, float]]:
    """Each sampled parameter's median and standard deviation."""
    weights, medians, widths = draws.weights.cpu().numpy(), {}, {}
    for name in draws.likelihood.prior.sampled:
        values = draws.fast.hyper[name].cpu().numpy()
        medians[name] = float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
        widths[name] = float(np.sqrt(np.cov(values, aweights=weights)))
    return medians, widths


def in_words(remedy: Remedy) -> str:
    """`remedy` as sentences for a verdict, in which σ is a posterior standard deviation."""
    raised = remedy.max_variance or remedy.searched_up_to
    sentences = [_shifts_in_words(remedy, f"With the limit at {raised:.3g}")]
    if remedy.more_of_both is None:
        sentences.append(
            f"The posterior still presses against any limit up to {raised:.3g}, so a few times "
            "more samples or injections would not be enough. Try priors that exclude very narrow "
            "features, or a smoother model."
        )
        return " ".join(filter(None, sentences))
    ways = ['selection = "neural_pdet"'] * remedy.neural_pdet
    if remedy.more_injections:
        ways.append(f"{remedy.more_injections:g} times the injections")
    if remedy.more_samples:
        ways.append(f"{remedy.more_samples:g} times each event's samples")
    if remedy.more_of_both not in (remedy.more_injections, remedy.more_samples):
        ways.append(f"{remedy.more_of_both:g} times both the samples and the injections")
    sentences.append(f"To clear the limit, use {', or '.join(ways)}.")
    worst = max(remedy.median_errors, key=remedy.median_errors.__getitem__)
    sentences.append(
        f"Or set max_variance = {raised:g}, and accept Monte Carlo errors of "
        f"{remedy.log_evidence_error:.2g} in ln Z and up to {remedy.median_errors[worst]:.1g}σ in "
        f"a median ({worst})."
    )
    return " ".join(sentences)


def _shifts_in_words(remedy: Remedy, start: str) -> str:
    if not remedy.shifts:
        return ""
    ranked = sorted(remedy.shifts.items(), key=lambda item: -abs(item[1]))
    moved = [
        f"{name} by {shift:+.1f}σ to {remedy.medians[name]:.3g}"
        for name, shift in ranked[:_MOST_NAMED]
        if abs(shift) > _NOTABLE_SHIFT
    ]
    if not moved:
        return f"{start}, no median moves by more than {_NOTABLE_SHIFT}σ."
    return f"{start}, the medians move most for {', '.join(moved)}."
