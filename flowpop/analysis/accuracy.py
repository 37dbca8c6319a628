"""Measuring the configured fast likelihood against the exact one, for `flowpop validate`."""

from dataclasses import dataclass

import pandas as pd
import torch

from flowpop.analysis.choice import Choice
from flowpop.analysis.exact import as_sum
from flowpop.analysis.inference import certify, sample
from flowpop.analysis.inputs import Inputs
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
        certificate: The certificate of a short run, which is not repeated if it fails.
    """

    path: str
    errors: pd.DataFrame
    certificate: Certificate


@torch.no_grad()
def measure_accuracy(inputs: Inputs, choice: Choice) -> Accuracy:
    """Run a short sampler, and compare the two likelihoods on its draws and on the prior's."""

    def errors(hyper: Hyper) -> dict[str, float]:
        return _errors(choice.everywhere.terms(hyper), inputs.exact.terms(hyper))

    sampler = inputs.settings.nuts if inputs.model.has_arrays else SMC(particles=2000)
    judged = certify(inputs, choice, sample(inputs, choice, sampler))
    rows = sum(
        len(as_sum(sums).integrand) for sums in (inputs.exact.events, inputs.exact.selection)
    )
    count = min(max(_PAIRS // rows, _LEAST_DRAWS), _DRAWS)
    # The seed differs from that of training, so that an emulator has seen none of these points.
    points = inputs.prior.sample_cube(count, inputs.settings.seed + 1000).to(inputs.exact.device)
    table = {
        "prior": errors(choice.posterior.hyper(points)),
        "posterior": errors(select(judged.fast.hyper, slice(count))),
    }
    return Accuracy(str(choice), pd.DataFrame(table).T, judged.certificate)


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
