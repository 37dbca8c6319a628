"""Sample the fast posterior, check it, and sample again with finer sums if the check fails."""

import copy
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowpop.analysis.chains import chain_findings, reported_quantities
from flowpop.analysis.choice import Choice, choose_integrators
from flowpop.analysis.empty_bins import empty_bin_findings
from flowpop.analysis.exact import as_sum, explain_no_support
from flowpop.analysis.inputs import Inputs
from flowpop.analysis.one_point import TRIALS, AtOnePoint
from flowpop.analysis.pdet_check import pdet_judges, tested_against_injections
from flowpop.likelihood import Likelihood, Terms
from flowpop.population.priors import Hyper
from flowpop.progress import Progress, silent
from flowpop.samplers.base import Draws, LogLikelihood, NoSupport, Problem
from flowpop.samplers.multinest import MultiNest
from flowpop.samplers.nuts import NUTS
from flowpop.samplers.smc import HALF_WAY, SMC
from flowpop.validation.certificate import Finding
from flowpop.validation.findings import findings
from flowpop.validation.reweighting import Judged, Judges, judge

logger = logging.getLogger(__name__)

# A lower ESS fraction means an error above 1 nat. Doubling the reduced sums would not cure that.
_LEAST_ESS_FOR_REDUCED_SUMS = 0.3
_MOST_DRAWS_FOR_REFIT = 2048
# The rms error in nats above which the sums are fitted again half way. It is well below what the
# certificate allows, since the regions with the largest errors are the last that the chains fill.
_MOST_ERROR_HALF_WAY = 0.12


def infer(inputs: Inputs, choice: Choice, state_dir: Path | None) -> tuple[Judged, Choice]:
    """The posterior with its certificate, and the integrators that gave it."""
    settings = inputs.settings
    sampler = getattr(settings, settings.sampler)
    attempt = 0
    while True:
        logger.info("Selection: %s.", choice)
        folder = state_dir and state_dir / f"attempt_{attempt}"
        needs_refit = not (attempt or choice.pilot_mixed or choice.fast is choice.full)
        if needs_refit and isinstance(sampler, SMC):
            draws, choice = _sample_with_refit(inputs, choice, sampler, folder)
        else:
            draws = sample(inputs, choice, sampler, folder)
        judged = certify(inputs, choice, draws)
        # Finer sums cannot help a sampler that did not converge.
        sums_at_fault = len(judged.faults) > (not draws.converged)
        if not sums_at_fault or attempt == settings.refinements or choice.selection == "exact":
            return judged, choice
        logger.info("Refining and sampling again, since %s.", judged.faults[0])
        attempt += 1
        selection = "separable" if choice.selection == "separable" else "grid"
        if attempt > 1 or judged.certificate.ess_fraction < _LEAST_ESS_FOR_REDUCED_SUMS:
            selection = "separable"
        if choice.quadrature:
            selection = "neural_pdet"
        choice = _refitted(inputs, choice, selection, draws, 2**attempt)


@torch.no_grad()
def _errors(choice: Choice, points: Tensor) -> Tensor:
    """The error that the reduced sums make in ln L, at these `points` of the unit cube."""
    fast = choice.posterior.evaluate(points)
    errors = fast.terms.log_likelihood - choice.unreduced.terms(fast.hyper).log_likelihood
    return errors.nan_to_num()


def _refitted(
    inputs: Inputs, choice: Choice, selection: str, draws: Draws, refinement: int = 1
) -> Choice:
    """New integrators, fitted to the `draws` that `choice` gave and to its errors there."""
    # A first half's draws are in the order of their islands, so they are thinned evenly.
    points = draws.points[:: math.ceil(len(draws.points) / _MOST_DRAWS_FOR_REFIT)]
    earlier = points, _errors(choice, points)
    new = choose_integrators(inputs, selection=selection, earlier=earlier, refinement=refinement)
    return replace(new, pilot_mixed=choice.pilot_mixed)


def _sample_with_refit(
    inputs: Inputs, choice: Choice, sampler: SMC, state_dir: Path | None
) -> tuple[Draws, Choice]:
    """Sample a posterior that the pilot run could not map.

    The fast sums are tested half way. If they are poor, they are fitted again for the second half.
    """

    def sums_are_poor(points: Tensor) -> bool:
        errors = _errors(choice, points)
        return (errors - errors.median()).clamp(-1, 1).std().item() > _MOST_ERROR_HALF_WAY

    seed, progress = inputs.settings.seed, inputs.progress
    with _explaining_no_support(inputs):
        draws = sampler.sample(sampler_problem(choice, seed, state_dir, progress), sums_are_poor)
    if draws.trouble != HALF_WAY:
        return draws, choice
    refitted = _refitted(inputs, choice, choice.selection, draws)
    problem = sampler_problem(refitted, seed, state_dir and state_dir / "second_half", progress)
    return sampler.second_half(problem, draws), refitted


def sample(
    inputs: Inputs, choice: Choice, sampler: SMC | MultiNest | NUTS, state_dir: Path | None = None
) -> Draws:
    """Draw from the fast posterior."""
    problem = sampler_problem(choice, inputs.settings.seed, state_dir, inputs.progress)
    with _explaining_no_support(inputs):
        return sampler.sample(problem)


@contextmanager
def _explaining_no_support(inputs: Inputs) -> Iterator[None]:
    try:
        yield
    except NoSupport:
        raise explain_no_support(inputs.exact, inputs.names) from None


def certify(inputs: Inputs, choice: Choice, draws: Draws) -> Judged:
    """Reweight `draws` of the fast posterior to the exact likelihood, and give the verdict."""
    judges = pdet_judges(inputs, choice) if choice.quadrature else Judges(choice.full, inputs.exact)
    events, injections, _ = inputs.data

    def examine(hyper: Hyper, terms: Terms, weights: Tensor) -> tuple[Finding, ...]:
        found = findings(events, injections, inputs.model, inputs.prior, hyper, terms, weights)
        samples, detected = (
            as_sum(own).integrand for own in (inputs.exact.events, inputs.exact.selection)
        )
        empty = empty_bin_findings(
            samples, detected, inputs.names, inputs.exact.p_astro.cpu().numpy()
        )
        return *found, *empty, *chain_findings(choice.posterior, draws)

    judged = judge(choice.posterior, draws, judges, inputs.names, examine, inputs.progress)
    return tested_against_injections(choice, judged) if choice.quadrature else judged


def sampler_problem(
    choice: Choice, seed: int, state_dir: Path | None = None, progress: Progress = silent
) -> Problem:
    """The fast posterior as samplers take it."""
    posterior = choice.posterior
    return Problem(
        posterior,
        posterior.dimension,
        choice.fast.device,
        seed,
        choice.key,
        state_dir,
        progress,
        single=lambda: _one_at_a_time(choice),
        reported=lambda points: reported_quantities(posterior, points),
    )


def _one_at_a_time(choice: Choice) -> LogLikelihood:
    """The posterior, made quick for a single point."""

    def density(likelihood: Likelihood, points: Tensor) -> tuple[Tensor]:
        posterior = copy.copy(choice.posterior)
        posterior.likelihood = likelihood
        return (posterior(points),)

    if choice.fast.device.type != "cpu" or choice.fast.prior.arrays:
        return choice.posterior
    quick = AtOnePoint(density, choice.fast, choice.fast.prior.sample_cube(TRIALS))
    return lambda point: torch.from_numpy(np.array(quick(point.numpy()[0])))
