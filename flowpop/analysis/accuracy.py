"""The configured fast path against exact Monte Carlo, as it stands and without refinement."""

from dataclasses import dataclass

import pandas as pd
import torch

from flowpop.analysis.inference import certify
from flowpop.analysis.paths import FastPath
from flowpop.analysis.sampling import sample
from flowpop.cube import Evaluation
from flowpop.integrals.base import Integrals
from flowpop.likelihood import Terms
from flowpop.progress import Progress
from flowpop.samplers.smc import SMC
from flowpop.validation.certificate import Certificate

_PRIOR_DRAWS = 500


@dataclass(frozen=True, eq=False)
class Accuracy:
    """`errors` has a row for the prior and one for the posterior."""

    path: str
    errors: pd.DataFrame
    certificate: Certificate


@torch.no_grad()
def measure_accuracy(path: FastPath, seed: int, progress: Progress) -> Accuracy:
    study = path.study
    judged = certify(path, sample(path, SMC(particles=2000), seed, None, progress), progress)
    # Another scramble than training's, so that an emulator has seen none of these points.
    points = study.prior.sample_cube(_PRIOR_DRAWS, seed + 1000).to(study.device)
    wide = study.on_cube(path.likelihood).evaluate(points)
    integrals = study.exact.integrals(wide.hyper)
    rows = {
        "prior": _errors(wide, integrals, study.exact.combine(integrals, wide.hyper["rate"])),
        "posterior": _errors(judged.fast, judged.integrals, judged.terms),
    }
    return Accuracy(str(path), pd.DataFrame(rows).T, judged.certificate)


def _errors(fast: Evaluation, integrals: Integrals, terms: Terms) -> dict[str, float]:
    log_vt = fast.integrals.log_value[:, -1] - integrals.log_value[:, -1]
    log_likelihood = fast.terms.log_likelihood - terms.log_likelihood
    log_vt, log_likelihood = (error[error.isfinite()] for error in (log_vt, log_likelihood))
    return {
        "draws": len(terms.expected),
        "log_vt_rms": log_vt.square().mean().sqrt().item(),
        "log_likelihood_median": log_likelihood.abs().median().item(),
        "log_likelihood_rms": log_likelihood.square().mean().sqrt().item(),
        "undefined": fast.terms.log_likelihood.isnan().sum().item(),
    }
