"""Handing a fast path to a sampler."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from flowpop.analysis.paths import FastPath
from flowpop.progress import Progress, silent
from flowpop.samplers.base import Draws, LogLikelihood, NoSupport, Problem
from flowpop.samplers.multinest import MultiNest
from flowpop.samplers.smc import SMC

logger = logging.getLogger(__name__)


def problem(
    path: FastPath, seed: int, state_dir: Path | None = None, progress: Progress = silent
) -> Problem:
    target = path.study.on_cube(path.likelihood)
    return Problem(
        target,
        target.dimension,
        path.study.device,
        seed,
        path.key,
        state_dir,
        progress,
        single=lambda: one_at_a_time(path),
    )


def sample(
    path: FastPath, sampler: SMC | MultiNest, seed: int, state_dir: Path | None, progress: Progress
) -> Draws:
    try:
        return sampler.sample(problem(path, seed, state_dir, progress))
    except NoSupport:
        raise path.study.explain_no_support() from None


def pilot_posterior(path: FastPath, seed: int, progress: Progress) -> Tensor:
    """A rough posterior on the unit cube, to show training where accuracy matters."""

    def renamed(stage: str, fraction: float) -> None:
        progress("Locating the posterior", fraction)

    return sample(path, SMC(particles=1000), seed + 1, None, renamed).points


def one_at_a_time(path: FastPath) -> LogLikelihood:
    """The likelihood for a single point, fused into one kernel where there is a compiler."""
    target = path.study.on_cube(replace(path, batch=1).likelihood)
    if path.selection == "exact" or path.selection == "separable" or not path.study.factorises:
        # Per-sample sums are long already, and their loops would take minutes to unroll.
        return target
    logger.info("Compiling the likelihood; the first time, this takes about a minute.")
    compiled = torch.compile(target.__call__, dynamic=False, fullgraph=True)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            compiled(target.stand_in.clone())
    except torch._dynamo.exc.TorchDynamoException as error:
        logger.info("It runs unfused, as it could not be compiled: %s", str(error).splitlines()[0])
        return target
    return compiled
