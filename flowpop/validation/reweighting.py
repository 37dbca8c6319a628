"""Reweighting a fast posterior to the exact likelihood, and deciding whether to certify it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.emulators.pdet_sums import PDetSums
from flowpop.integrals.integrator import SampleSum, batches
from flowpop.likelihood import Likelihood, Terms
from flowpop.population.priors import Hyper, batch_size, select
from flowpop.posterior import Evaluation, Posterior
from flowpop.progress import Progress, silent
from flowpop.samplers.base import Draws
from flowpop.validation.certificate import (
    MAX_EMPTIED_FRACTION,
    MAX_NOISY_FRACTION,
    MIN_ESS_FRACTION,
    NOISY_SHARE_OF_LIMIT,
    Certificate,
    Finding,
    Status,
)
from flowpop.validation.noise import describe_noise
from flowpop.weights import kish_size

# The search for regions that the sampler missed tries this many points of each of two kinds.
_PROBES = 200
# A place counts as wrongly ruled out where the fast density is this many nats too low.
_EMPTIED_NATS = 2.0
# The check in double precision evaluates about this many pairs of a sample and a draw, and at least
# this many draws.
_DOUBLE_PRECISION_PAIRS, _LEAST_IN_DOUBLE_PRECISION = 6e6, 32
# Single precision is trusted up to this rms error in nats, which costs 1% of the effective samples.
# Losing one draw in a hundred costs the same, so no single draw counts for more than 1 nat.
_MOST_SINGLE_PRECISION_ERROR = 0.1
_EXACT_BOTH = "The posterior and the evidence are those of the exact Monte Carlo likelihood."
_EXACT_POSTERIOR = "The posterior is that of the exact Monte Carlo likelihood."


class Judges(NamedTuple):
    """The two likelihoods that sum over every sample.

    Attributes:
        full: The quicker one, which reads the model from tables in single precision.
        exact: The one that checks it, in double precision and with no tables.
    """

    full: Likelihood
    exact: Likelihood


@dataclass(frozen=True, eq=False)
class Weighted:
    """Posterior draws under both likelihoods, and the weights that make them exact.

    Attributes:
        fast: The draws, under the fast likelihood.
        likelihood: The exact likelihood, which sums over every sample.
        terms: The parts of that likelihood at the draws.
        weights: The weight of each draw, (draws,). They add up to one.
    """

    fast: Evaluation
    likelihood: Likelihood
    terms: Terms
    weights: Tensor


@dataclass(frozen=True, eq=False)
class Judged(Weighted):
    """Weighted draws, with the verdict on them.

    Attributes:
        log_evidence: ln Z, or NaN if the sampler gave none.
        log_evidence_error: The error of ln Z that comes from having finitely many draws.
        effective_size: How many independent draws the weighted ones are worth.
        certificate: The verdict.
        faults: Why the certificate failed, if it did.
    """

    log_evidence: float
    log_evidence_error: float
    effective_size: float
    certificate: Certificate
    faults: list[str]


def ess_fraction(log_weights: Tensor) -> float:
    """Kish's effective sample size of `log_weights`, (draws,), over the number of draws."""
    if not log_weights.isfinite().any():
        return 0.0
    return kish_size(log_weights.softmax(0)) / len(log_weights)


@torch.no_grad()
def judge(
    posterior: Posterior,
    draws: Draws,
    judges: Judges,
    names: Sequence[str],
    examine: Callable[[Hyper, Terms, Tensor], tuple[Finding, ...]],
    progress: Progress = silent,
) -> Judged:
    """Reweight `draws` of the fast `posterior` to the exact likelihood, and give the verdict.

    Args:
        posterior: The fast posterior.
        draws: A sampler's draws of it, in random order.
        judges: The exact likelihood, in single and in double precision.
        names: The events' names.
        examine: Gives the findings, from the draws, their exact terms and their weights.
        progress: Is told how far the work is.
    """
    fast = posterior.evaluate(draws.points)
    exact, terms, in_double, precision_error = _exact_terms(judges, fast.hyper, progress)
    error = terms.log_likelihood - fast.terms.log_likelihood
    # The sampler's penalty is undone, and the exact limit applied in its place.
    kept = terms.variance <= exact.max_variance
    log_weights = torch.where(kept, error + fast.penalty, -torch.inf)
    anything_kept = bool(log_weights.isfinite().any())
    weights = (log_weights if anything_kept else torch.zeros_like(error)).softmax(0)
    noisy = (weights @ (terms.variance > NOISY_SHARE_OF_LIMIT * exact.max_variance).double()).item()

    exact_density = torch.where(kept, terms.log_likelihood + fast.log_prior, -torch.inf)
    log_evidence = draws.log_evidence + log_weights.logsumexp(0).item() - math.log(len(kept))
    emptied, probes = _ruled_out(posterior, draws, exact, exact_density, log_evidence, progress)
    # A draw past the exact limit gets no weight, whatever its error.
    counted = error[kept] if anything_kept else error
    fraction = ess_fraction(counted)
    kept_fraction = ess_fraction(log_weights[kept]) if anything_kept else 1.0
    faults = _faults(fraction, kept_fraction, emptied, draws.trouble)
    found = examine(fast.hyper, terms, weights)
    denials = [finding.message for finding in found if finding.denies]
    status: Status
    if faults:
        status, verdict = "failed", f"Do not use this result: {'; '.join(faults)}."
    elif noisy > MAX_NOISY_FRACTION:
        status, verdict = (
            "noise_limited",
            describe_noise(terms, weights, noisy, names, anything_kept),
        )
    elif denials:
        status, verdict = "unreliable", " ".join(denials)
    else:
        status = "certified"
        verdict = _EXACT_POSTERIOR if math.isnan(draws.log_evidence) else _EXACT_BOTH
    finite = counted[counted.isfinite()]
    certificate = Certificate(
        status=status,
        error_nats=finite.std().item() if len(finite) > 1 else math.inf,
        ess_fraction=fraction,
        emptied_fraction=emptied,
        noisy_fraction=noisy,
        sampler_converged=draws.converged,
        selection_checked=True,
        exact_evaluations=len(error) + probes,
        verdict=verdict,
        notes=tuple(finding.message for finding in found),
        findings=found,
        double_precision_evaluations=in_double,
        single_precision_error_nats=precision_error,
    )
    final_fraction = ess_fraction(log_weights)
    effective_size = draws.effective_size * final_fraction
    spread = (1 - final_fraction) / effective_size if anything_kept else math.inf
    evidence_error = math.sqrt(draws.log_evidence_error**2 + max(spread, 0))
    evidence = log_evidence, evidence_error
    return Judged(fast, exact, terms, weights, *evidence, effective_size, certificate, faults)


def _faults(
    fraction: float, kept_fraction: float, emptied: float, trouble: str | None
) -> list[str]:
    faults = []
    if fraction < MIN_ESS_FRACTION:
        faults.append(
            f"the fast likelihood is too far from the exact one (ESS fraction {fraction:.2f})"
        )
    elif kept_fraction < MIN_ESS_FRACTION:
        faults.append("the fast variance cuts points that the exact limit keeps")
    if emptied > MAX_EMPTIED_FRACTION:
        faults.append("the fast likelihood rules out a region that the exact one allows")
    if trouble:
        faults.append(f"the sampler did not converge. {trouble.removesuffix('.')}")
    return faults


def _exact_terms(
    judges: Judges, hyper: Hyper, progress: Progress
) -> tuple[Likelihood, Terms, int, float]:
    """The exact likelihood's terms at every draw.

    They are in single precision if, at a random share of the draws, that agrees with double.

    Returns:
        The likelihood that gave the terms, the terms, the number of draws that were evaluated in
        double precision, and the rms difference between the two precisions in nats.
    """
    full, exact = judges
    count, stage = batch_size(hyper), "Checking against exact Monte Carlo"
    selection = exact.selection.sums if isinstance(exact.selection, PDetSums) else exact.selection
    rows = sum(len(s.integrand) for s in (exact.events, selection) if isinstance(s, SampleSum))
    share = max(int(_DOUBLE_PRECISION_PAIRS / rows), _LEAST_IN_DOUBLE_PRECISION)
    terms = None
    # If the first share disagrees, it may hold one rare spike, so a larger one is tried.
    for size in (size for size in (share, 8 * share) if size < count and full is not exact):
        terms = terms or _terms(full, hyper, stage, progress)
        # The draws are in random order, so the first ones are a random share.
        double = exact.terms(select(hyper, slice(size)))
        differences = (terms.log_likelihood[:size] - double.log_likelihood).nan_to_num(0)
        # A draw that both put past the variance limit gets no weight from either.
        is_past = double.variance.minimum(terms.variance[:size]) > exact.max_variance
        squares = differences.masked_fill(is_past, 0).square()
        if squares.clamp(max=1).mean().sqrt() <= _MOST_SINGLE_PRECISION_ERROR:
            return full, terms, size, squares.mean().sqrt().item()
    return exact, _terms(exact, hyper, stage, progress), count, 0.0


def _terms(likelihood: Likelihood, hyper: Hyper, stage: str, progress: Progress) -> Terms:
    parts, done = [], 0
    for batch in batches(hyper, likelihood.events.most_points):
        progress(stage, done / batch_size(hyper))
        parts.append(likelihood.terms(batch))
        done += batch_size(batch)
    progress(stage, 1.0)
    return Terms(*map(torch.cat, zip(*parts, strict=True)))


def _ruled_out(
    posterior: Posterior,
    draws: Draws,
    exact: Likelihood,
    on_posterior: Tensor,
    log_evidence: float,
    progress: Progress,
) -> tuple[float, int]:
    """Look for regions that the exact likelihood allows, but that the fast one ruled out.

    The sampler has no draws there, so reweighting cannot reveal them. Two searches are made.

    1. The sampler's trail is its points from earlier temperatures. As importance samples, they
       measure the posterior mass of any wide region that was missed. This needs an evidence.
    2. Posterior draws are moved part of the way towards the trail, in all coordinates or in one.
       That finds narrow regions beside the posterior. Without a trail, draws of the prior serve.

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
    terms = _terms(exact, fast.hyper, "Checking beyond the posterior", progress)
    true = torch.where(
        terms.variance <= exact.max_variance, terms.log_likelihood + fast.log_prior, -torch.inf
    )
    too_low = true - fast.log_density > _EMPTIED_NATS

    trail = slice(len(draws.trail))
    mass = torch.exp(true[trail] - draws.trail_log_density - log_evidence)
    is_weighed = len(mass) and math.isfinite(log_evidence)
    missed = torch.where(too_low[trail], mass, 0).mean().item() if is_weighed else 0.0
    likely = true > on_posterior[on_posterior.isfinite()].quantile(0.05)
    share = (too_low & likely).sum().item() / max(likely.sum().item(), 1 / MAX_EMPTIED_FRACTION)
    return max(1 - 1 / (1 + missed), share), len(points)
