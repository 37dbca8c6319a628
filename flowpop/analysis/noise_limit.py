"""Looking past the variance limit, to see what it hides and what would clear it."""

import math
from dataclasses import replace
from pathlib import Path

import torch

from flowpop.analysis.choice import Choice
from flowpop.analysis.exact import as_sum
from flowpop.analysis.inference import sampler_problem
from flowpop.analysis.inputs import Inputs
from flowpop.analysis.pilot import PILOT_SAMPLER, renamed
from flowpop.analysis.uncertainty import errors_of
from flowpop.samplers.smc import HALF_WAY
from flowpop.validation.errors import MonteCarloError
from flowpop.validation.remedy import LEAST_DRAWS, find_remedy, in_words, worth
from flowpop.validation.reweighting import Judged, Weighted

# A short run samples with the limit this many times higher. The second is tried only if the first
# runs away, to a peak that is nothing but noise.
_LOOSER = (16.0, 4.0)
# A pilot run will do if it reaches this effective sample size. Otherwise a longer run is made.
_LEAST_EFFECTIVE_SIZE, _PARTICLES = 250, 500
_UNKNOWN = (
    "What lies past the limit is not known. Run again with a higher max_variance, "
    "and compare the medians and their Monte Carlo errors."
)


@torch.no_grad()
def with_remedy(
    inputs: Inputs, choice: Choice, judged: Judged, state_dir: Path | None = None
) -> Judged:
    """`judged`, with the way out in its certificate if that is "noise_limited"."""
    certificate = judged.certificate
    if certificate.status != "noise_limited":
        return judged
    if (wider := _look_past(inputs, choice, judged, state_dir)) is None:
        verdict = f"{certificate.verdict} {_UNKNOWN}"
        return replace(judged, certificate=replace(certificate, verdict=verdict))

    def errors(draws: Weighted) -> MonteCarloError:
        values = {name: draws.fast.hyper[name].cpu().numpy() for name in inputs.prior.sampled}
        return errors_of(inputs, choice, draws, values)

    may_use_pdet = (
        choice.quadrature is None and "a_1" in as_sum(inputs.exact.selection).integrand.sources
    )
    remedy = find_remedy(judged, wider, errors, may_use_pdet)
    verdict = f"{certificate.verdict} {in_words(remedy)}"
    return replace(judged, certificate=replace(certificate, verdict=verdict, remedy=remedy))


def _look_past(
    inputs: Inputs, choice: Choice, judged: Judged, state_dir: Path | None
) -> Weighted | None:
    """Draws under a higher limit, if any can be had."""
    # Where no draw is within the limit, the search starts from the variance that they have.
    start = max(judged.terms.variance.median().item(), inputs.settings.max_variance)
    # The SMC cannot follow the hundreds of parameters of a binned model.
    if inputs.prior.arrays or not math.isfinite(start):
        return None
    wider = None
    # Where chains mix slowly, there is time for only one run, so it is the safer one.
    for index, looser in enumerate(_LOOSER if choice.pilot_mixed else [min(_LOOSER)]):
        folder = state_dir and state_dir / f"past_the_limit_{index}"
        wider = _sample_past(inputs, choice, judged, looser * start, folder) or wider
        if wider and worth(wider, min(_LOOSER) * start) >= LEAST_DRAWS:
            break
    return wider


def _sample_past(
    inputs: Inputs, choice: Choice, judged: Judged, limit: float, state_dir: Path | None
) -> Weighted | None:
    """Exactly weighted draws under another `limit`, or None if the sampler does not converge."""
    progress = renamed(inputs.progress, "Looking past the variance limit")
    fast, exact = (replace(one, max_variance=limit) for one in (choice.fast, judged.likelihood))
    looser = replace(choice, fast=fast, key=f"{choice.key} {limit}")
    problem = sampler_problem(looser, inputs.settings.seed, state_dir, progress)
    draws = PILOT_SAMPLER.sample(problem) if choice.pilot_mixed else None
    if draws is None or draws.effective_size < _LEAST_EFFECTIVE_SIZE:
        sampler = inputs.settings.smc.model_copy(update={"particles": _PARTICLES})
        # Past the limit the reduced sums can have false peaks, on which the populations would
        # disagree and start again. The exact weights remove those for less.
        draws = sampler.glimpse(problem)
        if draws.trouble not in (None, HALF_WAY):
            return None
    found = looser.posterior.evaluate(draws.points)
    terms = exact.terms(found.hyper)
    change = terms.log_likelihood - found.terms.log_likelihood + found.penalty
    log_weights = torch.where(terms.variance <= limit, change, -torch.inf)
    return Weighted(found, exact, terms, log_weights.softmax(0).nan_to_num(0))
