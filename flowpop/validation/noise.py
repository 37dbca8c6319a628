"""Testing whether Monte Carlo noise, or the limit on its variance, shapes a posterior."""

import math
from dataclasses import replace

from flowpop.validation.certificate import MAX_INFORMATION_LOST, MAX_MEDIAN_SHIFT, Certificate
from flowpop.validation.remedy import find_remedy, in_words
from flowpop.validation.survey import Noise, Survey


def tested_for_noise(certificate: Certificate, survey: Survey, wide: Survey) -> Certificate:
    """`certificate`, with the outcome of both tests in its numbers, its status and its verdict.

    Args:
        certificate: The verdict so far, with the run's variance limit.
        survey: The run's draws.
        wide: Draws under the ceiling, which show what that limit removes. They may be the same.
    """
    limit = certificate.max_variance
    noise = survey.noise(limit)
    certificate = replace(
        certificate,
        removed_fraction=wide.removed(limit),
        information_lost_bits=noise.bits,
        worst_median_shift=noise.worst_shift,
    )
    facts = _facts(certificate, survey.sums.selection, noise)
    if certificate.status == "failed" or not (certificate.is_cut or noise.excess > 1):
        return replace(certificate, verdict=f"{certificate.verdict} {facts}")
    medians = survey.medians(limit)[0] if survey.worth(limit) else {}
    remedy = find_remedy(wide if certificate.is_cut else survey, wide, medians)
    verdict = f"{_reason(survey, limit, certificate.is_cut)} {facts} {in_words(remedy)}"
    return replace(certificate, status="noise_limited", verdict=verdict, remedy=remedy)


def _facts(certificate: Certificate, evaluator: str, noise: Noise) -> str:
    """What a referee needs: the evaluator, the limit, and what it and the noise cost."""
    whose, limit = "stated" if certificate.limit_is_stated else "chosen", certificate.max_variance
    cut = (
        f"the {whose} variance limit of {limit:g} removes "
        f"{certificate.removed_fraction:.1%} of the posterior"
    )
    facts = (
        f"The evaluator is {evaluator}, and {cut if limit < math.inf else 'max_variance is inf'}."
    )
    if math.isfinite(noise.bits):
        facts += f" Monte Carlo noise costs {noise.bits:.2f} bit of information."
    if noise.shifts:
        worst = max(noise.shifts, key=noise.shifts.__getitem__)
        facts += f" It moves a median by up to {noise.worst_shift:.2f}σ ({worst})."
    return facts


def _reason(survey: Survey, limit: float, is_cut: bool) -> str:
    """Say why a run is noise-limited, and what makes its variance.

    Args:
        survey: Its draws.
        limit: Its variance limit.
        is_cut: Whether that removes too much of the posterior.
    """
    terms, weights = survey.terms, survey.within(limit)
    if not weights.any():
        finding = "No draw is within the variance limit, so the draws shown are not a posterior."
        weights = weights + 1 / len(weights)
    elif is_cut:
        finding = "The variance limit shapes the answer."
    else:
        finding = (
            "Monte Carlo noise shapes the answer: halves of the samples and injections disagree by "
            f"more than the {MAX_INFORMATION_LOST:g} bit or {MAX_MEDIAN_SHIFT:g}σ that is allowed."
        )
    by_event = weights @ terms.event_variance
    events = by_event.sum().item()
    # An infinite variance at a draw of no weight would make the mean NaN.
    selection = (weights @ terms.limited_selection_variance.clamp(max=1e12)).item()
    shares = f"The events add {events:.2g} to the variance and the selection {selection:.2g}."
    if events > selection:
        names = survey.sums.study.names
        worst = ", ".join(names[index] for index in by_event.argsort(descending=True)[:3])
        shares += f" The noisiest events are {worst}."
    return f"{finding} {shares}"
