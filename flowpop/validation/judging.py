"""Judging a sampler's draws: the weights that make them exact, and their certificate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from flowpop.integrals.resumable import Job
from flowpop.likelihood import Terms
from flowpop.population.priors import Hyper
from flowpop.posterior import Posterior
from flowpop.samplers.base import Draws
from flowpop.sums.base import Check, Sums
from flowpop.sums.choice import may_take_pdet
from flowpop.sums.study import Study
from flowpop.validation.certificate import (
    MAX_EMPTIED_FRACTION,
    MIN_ESS_FRACTION,
    NOISY_SHARE_OF_LIMIT,
    Certificate,
    Finding,
    Status,
)
from flowpop.validation.chains import chain_findings
from flowpop.validation.cut_priors import is_part_of_the_model
from flowpop.validation.empty_bins import empty_bin_findings
from flowpop.validation.findings import findings
from flowpop.validation.missed_regions import ruled_out
from flowpop.validation.noise import tested_for_noise
from flowpop.validation.pdet_check import tested_against_injections
from flowpop.validation.reweighting import Weighted, ess_fraction, exact_terms, log_weights
from flowpop.validation.survey import Survey, surveyed
from flowpop.validation.unpooling import Unpooled


@dataclass(frozen=True, eq=False)
class Judged(Weighted):
    """Weighted draws, with the verdict on them.

    Attributes:
        log_evidence: ln Z, or NaN if the sampler gave none.
        log_evidence_error: The error of ln Z that comes from having finitely many draws.
        effective_size: How many independent draws the weighted ones are worth.
        certificate: The verdict.
        check: How the sums did. They are good unless they are why the certificate failed.
    """

    log_evidence: float
    log_evidence_error: float
    effective_size: float
    certificate: Certificate
    check: Check


@torch.no_grad()
def certify(
    sums: Sums,
    draws: Draws,
    state_dir: Path | None = None,
    posterior: Posterior | None = None,
    wide: Survey | None = None,
) -> Judged:
    """Reweight `draws` of a fast posterior to the exact likelihood, and give the verdict.

    Args:
        sums: The fast likelihood and its judges.
        draws: A sampler's draws, in random order.
        state_dir: A folder from which an interrupted check can continue.
        posterior: What they are draws of, if it is not `sums.posterior`.
        wide: Draws under the ceiling. They are needed if `sums.limit` is below it.
    """
    study, posterior = sums.study, posterior or sums.posterior
    path = state_dir and state_dir / "exact"
    job = Job("Checking against exact Monte Carlo", study.progress, path, sums.key)
    fast = posterior.evaluate(draws.points)
    exact, terms, in_double, precision_error = exact_terms(sums, fast.hyper, job)
    if study.pools:
        terms = Unpooled(sums).restored(terms, fast.hyper, job)
    survey = surveyed(sums, fast, terms)
    if sums.limit == study.ceiling:
        wide, limit = survey, study.stated_limit or survey.free_limit
    else:
        limit = sums.limit
    assert wide
    exact, corrections = replace(exact, max_variance=limit), log_weights(fast, terms, limit)
    kept, anything_kept = terms.limited_variance <= limit, bool(corrections.isfinite().any())
    weights = (corrections if anything_kept else torch.zeros_like(corrections)).softmax(0)
    log_evidence = draws.log_evidence + corrections.logsumexp(0).item() - math.log(len(kept))

    exact_density = torch.where(kept, terms.log_likelihood + fast.log_prior, -torch.inf)
    emptied, probes = ruled_out(posterior, draws, exact, exact_density, log_evidence, job)
    error = terms.log_likelihood - fast.terms.log_likelihood
    # A draw past the exact limit gets no weight, whatever its error.
    counted = error[kept] if anything_kept else error
    fraction = ess_fraction(counted)
    faults = _faults(fraction, ess_fraction(corrections[kept]) if anything_kept else 1.0, emptied)
    check = Check(not faults, draws.points, fast, terms)
    if draws.trouble:
        faults.append(f"the sampler did not converge. {draws.trouble.removesuffix('.')}")

    found = _findings(study, draws, fast.hyper, terms, weights)
    has_pdet = sums.exact.selection is not study.found
    status, verdict = _verdict(
        faults, found, has_pdet, has_evidence=not math.isnan(draws.log_evidence)
    )
    finite = counted[counted.isfinite()]
    is_near_limit = terms.limited_variance > NOISY_SHARE_OF_LIMIT * limit
    certificate = Certificate(
        status=status,
        error_nats=finite.std().item() if len(finite) > 1 else math.inf,
        ess_fraction=fraction,
        emptied_fraction=emptied,
        noisy_fraction=(weights @ is_near_limit.double()).item(),
        sampler_converged=draws.converged,
        selection_checked=True,
        exact_evaluations=len(error) + probes,
        verdict=verdict,
        notes=tuple(
            x.message for x in found if not is_part_of_the_model(x, study.model, study.prior)
        ),
        findings=found,
        double_precision_evaluations=in_double,
        single_precision_error_nats=precision_error,
        max_variance=limit,
        limit_is_stated=bool(study.stated_limit),
    )
    certificate = tested_for_noise(certificate, survey, wide)
    if has_pdet:
        summed = sums.detected.on(study.found.integrand)
        tested = tested_against_injections(certificate, summed, fast.hyper, terms, weights)
        certificate, is_refuted = tested
        # An emulator that the run took by itself gives way to the injections.
        if is_refuted and may_take_pdet(study):
            check = check._replace(good=False, refutes_pdet=True)

    final_fraction = ess_fraction(corrections)
    effective_size = draws.effective_size * final_fraction
    spread = (1 - final_fraction) / effective_size if anything_kept else math.inf
    evidence = log_evidence, math.sqrt(draws.log_evidence_error**2 + max(spread, 0))
    return Judged(fast, exact, terms, weights, *evidence, effective_size, certificate, check)


def _verdict(
    faults: list[str], found: Sequence[Finding], has_pdet: bool, has_evidence: bool
) -> tuple[Status, str]:
    """The status and its reason, before the tests for noise and of a p_det emulator."""
    if faults:
        return "failed", f"Do not use this result: {'; '.join(faults)}."
    if denials := [finding.message for finding in found if finding.denies]:
        return "unreliable", " ".join(denials)
    likelihood = "the exact Monte Carlo likelihood"
    if has_pdet:
        likelihood = "the exact event sums, with VT from the p_det emulator"
    what = "posterior and the evidence are those" if has_evidence else "posterior is that"
    return "certified", f"The {what} of {likelihood}."


def _faults(fraction: float, kept_fraction: float, emptied: float) -> list[str]:
    """The ways in which the fast likelihood fell short."""
    faults = []
    if fraction < MIN_ESS_FRACTION:
        faults.append(
            f"the fast likelihood is too far from the exact one (ESS fraction {fraction:.2f})"
        )
    elif kept_fraction < MIN_ESS_FRACTION:
        faults.append("the fast variance cuts points that the exact limit keeps")
    if emptied > MAX_EMPTIED_FRACTION:
        faults.append("the fast likelihood rules out a region that the exact one allows")
    return faults


def _findings(
    study: Study, draws: Draws, hyper: Hyper, terms: Terms, weights: Tensor
) -> tuple[Finding, ...]:
    """What the weighted draws show about the inputs, the priors and the sampler."""
    samples, p_astro = study.exact.events.integrand, study.exact.p_astro.cpu().numpy()
    return (
        *findings(study.events, study.injections, study.model, study.prior, hyper, terms, weights),
        *empty_bin_findings(samples, study.found.integrand, study.names, p_astro),
        *chain_findings(study.model, draws),
    )
