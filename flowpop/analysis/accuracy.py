"""Measuring the configured fast likelihood against the exact one, for `flowpop validate`."""

from dataclasses import dataclass, replace

import pandas as pd
import torch

from flowpop.analysis.config import Inference
from flowpop.analysis.loop import Position, finish
from flowpop.likelihood import Terms
from flowpop.population.priors import Hyper, select
from flowpop.samplers.smc import SMC
from flowpop.validation.certificate import Certificate

# The two likelihoods are compared at this many draws of the prior, and as many of the posterior.
_DRAWS = 500
# Large data get fewer, down to the least, to keep the exact sums to this many (sample, draw) pairs.
_LEAST_DRAWS, _PAIRS = 100, 10**8


@dataclass(frozen=True, eq=False)
class Accuracy:
    """How far the fast likelihood is from the exact one.

    Attributes:
        path: The name of the selection's integrator, and of its emulator if it has one.
        errors: The rows "prior" and "posterior". The columns are the number of `draws`, the rms
            error of ln VT (`log_vt_rms`), the median and the rms size of the error of ln L
            (`log_likelihood_median`, `log_likelihood_rms`), and the number of draws at which the
            fast ln L is NaN (`undefined`).
        certificate: The certificate of a run whose sums are never refined.
    """

    path: str
    errors: pd.DataFrame
    certificate: Certificate


@torch.no_grad()
def measure_accuracy(start: Position, settings: Inference) -> Accuracy:
    """Run on from `start` with no refinement, and compare the two likelihoods."""
    sums, study = start.sums, start.sums.study

    def errors(hyper: Hyper) -> dict[str, float]:
        return _errors(sums.everywhere.terms(hyper), study.whole.terms(hyper))

    sampler = "nuts" if study.is_moved_by_nuts else "smc"
    settings = settings.model_copy(update={"sampler": sampler, "smc": SMC(particles=2000)})
    _, judged = finish(replace(start, sums=replace(sums, level=study.refinements)), settings, None)
    rows = len(study.whole.events.integrand) + len(study.found.integrand)
    count = min(max(_PAIRS // rows, _LEAST_DRAWS), _DRAWS)
    # The seed differs from that of training, so that an emulator has seen none of these points.
    points = study.prior.sample_cube(count, study.seed + 1000).to(study.device)
    table = {
        "prior": errors(sums.posterior.hyper(points)),
        "posterior": errors(select(judged.fast.hyper, slice(count))),
    }
    return Accuracy(str(sums), pd.DataFrame(table).T, judged.certificate)


def _errors(fast: Terms, exact: Terms) -> dict[str, float]:
    log_vt, log_likelihood = fast.log_vt - exact.log_vt, fast.log_likelihood - exact.log_likelihood
    log_vt, log_likelihood = (error[error.isfinite()] for error in (log_vt, log_likelihood))
    return {
        "draws": len(exact.expected),
        "log_vt_rms": log_vt.square().mean().sqrt().item(),
        "log_likelihood_median": log_likelihood.abs().median().item(),
        "log_likelihood_rms": log_likelihood.square().mean().sqrt().item(),
        "undefined": fast.log_likelihood.isnan().sum().item(),
    }
