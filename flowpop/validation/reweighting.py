"""Judging a fast posterior with the exact likelihood, and correcting it to that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flowpop.cube import CubeLikelihood, Evaluation
from flowpop.integrals.base import Integrals
from flowpop.likelihood import Likelihood, Terms
from flowpop.progress import Progress, silent
from flowpop.samplers.base import Draws
from flowpop.validation.certificate import (
    MAX_EMPTIED_FRACTION,
    MAX_NOISY_FRACTION,
    MIN_ESS_FRACTION,
    NOISY_SHARE_OF_LIMIT,
    Certificate,
    Status,
)
from flowpop.validation.noise import noise_advice, under_sampled

_PROBES = 200
_UNCHECKED = (
    "The event terms are exact, but too few injections fall in this population to check the p_det "
    "emulator. The result is as good as the emulator is."
)
_EMPTIED_NATS = 2.0


@dataclass(frozen=True, eq=False)
class Judged:
    """Posterior draws under both likelihoods, and the `weights` that make them exact."""

    fast: Evaluation
    integrals: Integrals
    terms: Terms
    weights: Tensor
    log_evidence: float
    log_evidence_error: float
    effective_size: float
    certificate: Certificate


def ess_fraction(log_weights: Tensor) -> float:
    """Kish's effective sample size over the number of draws."""
    if not log_weights.isfinite().any():
        return 0.0
    return 1 / (log_weights.softmax(0).square().sum().item() * len(log_weights))


@torch.no_grad()
def judge(
    target: CubeLikelihood,
    draws: Draws,
    exact: Likelihood,
    names: Sequence[str],
    *,
    selection_checked: bool = True,
    progress: Progress = silent,
) -> Judged:
    """`names` are the events'. Unless `selection_checked`, `exact` holds p_det, not injections."""
    fast = target.evaluate(draws.points)
    integrals = _exact_integrals(exact, fast, "Checking against exact Monte Carlo", progress)
    terms = exact.combine(integrals, fast.hyper["rate"])
    error = terms.log_likelihood - fast.terms.log_likelihood
    # The sampler's penalty is undone, and the exact limit applied in its place.
    kept = terms.variance <= exact.max_variance
    log_weights = torch.where(kept, error + fast.penalty, -torch.inf)
    anything_kept = bool(log_weights.isfinite().any())
    weights = (log_weights if anything_kept else torch.zeros_like(error)).softmax(0)
    final_fraction = ess_fraction(log_weights)
    noisy = (weights @ (terms.variance > NOISY_SHARE_OF_LIMIT * exact.max_variance).double()).item()

    exact_target = torch.where(kept, terms.log_likelihood + fast.log_prior, -torch.inf)
    log_evidence = draws.log_evidence + log_weights.logsumexp(0).item() - math.log(len(kept))
    emptied, probes = _emptied(target, draws, exact, exact_target, log_evidence, progress)
    fraction = ess_fraction(error)
    faults = _faults(
        fraction, ess_fraction(log_weights[kept]), emptied, draws.converged, anything_kept
    )
    status: Status
    if faults:
        status, verdict = "failed", f"Do not use this result: {'; '.join(faults)}."
    elif noisy > MAX_NOISY_FRACTION:
        status, verdict = "noise_limited", noise_advice(terms, weights, noisy, names, anything_kept)
        if not selection_checked:
            verdict += f" {_UNCHECKED}"
    elif not selection_checked:
        status, verdict = "selection_unchecked", _UNCHECKED
    else:
        status = "certified"
        verdict = "The posterior and the evidence are those of the exact Monte Carlo likelihood."
    finite = error[error.isfinite()]
    certificate = Certificate(
        status,
        finite.std().item() if len(finite) > 1 else math.inf,
        fraction,
        emptied,
        noisy,
        draws.converged,
        selection_checked,
        len(error) + probes,
        verdict,
        under_sampled(integrals, weights, names, exact.marginal),
    )
    effective_size = draws.effective_size * final_fraction
    spread = (1 - final_fraction) / effective_size if anything_kept else math.inf
    log_evidence_error = math.sqrt(draws.log_evidence_error**2 + max(spread, 0))
    return Judged(
        fast,
        integrals,
        terms,
        weights,
        log_evidence,
        log_evidence_error,
        effective_size,
        certificate,
    )


def _faults(
    fraction: float, kept_fraction: float, emptied: float, converged: bool, anything_kept: bool
) -> list[str]:
    faults = []
    if fraction < MIN_ESS_FRACTION:
        faults.append(
            f"the fast likelihood is too far from the exact one (ESS fraction {fraction:.2f})"
        )
    elif anything_kept and kept_fraction < MIN_ESS_FRACTION:
        faults.append("the fast variance cuts points that the exact limit keeps")
    if emptied > MAX_EMPTIED_FRACTION:
        faults.append("the fast likelihood rules out a region that the exact one allows")
    if not converged:
        faults.append("the sampler did not converge")
    return faults


def _exact_integrals(
    exact: Likelihood, fast: Evaluation, stage: str, progress: Progress
) -> Integrals:
    count, parts = len(fast.log_prior), []
    step = 4096 if exact.device.type == "cuda" else 256
    for start in range(0, count, step):
        progress(stage, start / count)
        parts.append(exact.integrals({n: v[start : start + step] for n, v in fast.hyper.items()}))
    progress(stage, 1.0)
    return Integrals(*(torch.cat(columns) for columns in zip(*parts, strict=True)))


def _emptied(
    target: CubeLikelihood,
    draws: Draws,
    exact: Likelihood,
    on_posterior: Tensor,
    log_evidence: float,
    progress: Progress,
) -> tuple[float, int]:
    """Look for likely places that the sampler never saw, which reweighting cannot reveal.

    The sampler's trail weighs any such region that is wide. Posterior draws moved part of the way
    to the trail, or along one axis, find the narrow ones beside the posterior.
    """
    if not on_posterior.isfinite().any():
        return 0.0, 0
    generator, device = torch.Generator().manual_seed(0), draws.points.device
    count = min(_PROBES, len(draws.points) // 4)
    near, far = (
        points[torch.randint(len(points), (2 * count,), generator=generator).to(device)]
        for points in (draws.points, draws.trail)
    )
    reach = torch.rand(2 * count, 1, generator=generator, dtype=near.dtype).repeat(1, near.shape[1])
    reach[:count] *= 0.5
    reach[count:] *= torch.eye(near.shape[1])[torch.arange(count) % near.shape[1]]
    points = torch.cat([draws.trail, torch.lerp(near, far, reach.to(device))])
    fast = target.evaluate(points)
    integrals = _exact_integrals(exact, fast, "Checking beyond the posterior", progress)
    terms = exact.combine(integrals, fast.hyper["rate"])
    true = torch.where(
        terms.variance <= exact.max_variance, terms.log_likelihood + fast.log_prior, -torch.inf
    )
    wronged = true - fast.log_target > _EMPTIED_NATS

    trail = slice(len(draws.trail))
    mass = torch.exp(true[trail] - draws.trail_log_density - log_evidence)
    missed = torch.where(wronged[trail], mass, 0).mean().item()
    likely = true > on_posterior[on_posterior.isfinite()].quantile(0.05)
    share = (wronged & likely).sum().item() / max(likely.sum().item(), 1 / MAX_EMPTIED_FRACTION)
    return max(1 - 1 / (1 + missed), share), len(points)
