"""Sample, certify, and refine until the certificate holds."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from flowpop.analysis.config import Inference
from flowpop.analysis.paths import FastPath
from flowpop.analysis.sampling import sample
from flowpop.analysis.selection import new_vt
from flowpop.emulators.vt import VTEmulator
from flowpop.progress import Progress
from flowpop.samplers.base import Draws
from flowpop.validation.certificate import (
    MAX_NOISY_FRACTION,
    MIN_ESS_FRACTION,
    NOISY_SHARE_OF_LIMIT,
)
from flowpop.validation.reweighting import Judged, judge

logger = logging.getLogger(__name__)

_HOPELESS = 0.1


def infer(
    path: FastPath, inference: Inference, state_dir: Path | None, progress: Progress
) -> tuple[Judged, FastPath]:
    """The judged posterior, and the path that gave it."""
    sampler = inference.multinest if inference.sampler == "multinest" else inference.smc
    attempt = 0
    while True:
        logger.info("Selection: %s.", path)
        folder = state_dir and state_dir / f"attempt_{attempt}"
        draws = sample(path, sampler, inference.seed, folder, progress)
        judged = certify(path, draws, progress)
        certificate = judged.certificate
        only_unconverged = not draws.converged and certificate.ess_fraction >= MIN_ESS_FRACTION
        if certificate.status != "failed" or only_unconverged or attempt == inference.refinements:
            return judged, path
        logger.info("Refining and sampling again, since %s", certificate.verdict.split(": ", 1)[1])
        path = path.refined(judged.fast.hyper)
        # Tuning to a posterior that is the grid's own artefact would leave the true one uncovered.
        astray = path.emulator is None and certificate.ess_fraction < _HOPELESS
        if (attempt or astray) and certificate.selection_checked:
            # Sums over every sample serve any model.
            path = replace(path, selection="separable", emulator=None)
        elif isinstance(path.emulator, VTEmulator):
            state = folder and folder / "refining.safetensors"
            better = new_vt(path.study, inference, state, progress, path.emulator, draws.points)
            path = replace(path, emulator=replace(better, source=f"{better.source}, refined"))
        attempt += 1


def certify(path: FastPath, draws: Draws, progress: Progress) -> Judged:
    study = path.study
    checked = path.selection != "neural_pdet" or _injections_can_judge(path, draws)
    exact = study.exact if checked else path.with_exact_quadrature
    target = study.on_cube(path.likelihood)
    return judge(target, draws, exact, study.names, selection_checked=checked, progress=progress)


@torch.no_grad()
def _injections_can_judge(path: FastPath, draws: Draws) -> bool:
    """Not if the noise of their sum, more than the events', would limit the run."""
    study = path.study
    fast = study.on_cube(path.likelihood).evaluate(draws.points[:256])
    variance = fast.terms.expected.square() * study.exact_selection(fast.hyper).variance[:, 0]
    total = fast.terms.event_variance.sum(1) + variance
    noisy = (total > NOISY_SHARE_OF_LIMIT * study.max_variance) & (variance > total / 2)
    return noisy.double().mean().item() <= MAX_NOISY_FRACTION
