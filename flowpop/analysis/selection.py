"""Choosing the selection evaluator, and finding or training the emulator that it needs."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from flowpop.analysis.config import Inference
from flowpop.analysis.paths import FastPath
from flowpop.analysis.sampling import pilot_posterior
from flowpop.analysis.study import Study
from flowpop.emulators.library import Emulator, cache_path, find, locate, train_into
from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.pdet_training import train_pdet
from flowpop.emulators.vt import VTEmulator
from flowpop.emulators.vt_training import train_vt
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.learning.storage import stored_kind
from flowpop.progress import Progress

logger = logging.getLogger(__name__)


def choose_path(study: Study, inference: Inference, progress: Progress) -> FastPath:
    direct, selection = FastPath.direct(study), inference.selection
    checkpoint = inference.checkpoint and locate(inference.checkpoint, study.folder)
    if checkpoint and selection == "auto":
        selection = "neural_pdet" if stored_kind(checkpoint) == "pdet" else "neural_vt"
    if checkpoint and not selection.startswith("neural"):
        raise InputError(f"A checkpoint has no use with selection = '{selection}'.")
    if selection == "grid" and not study.factorises:
        raise InputError(
            "The grid takes only models of the form A(m1)·B(m2)·C(z), with isotropic spins. "
            "Use selection = 'auto' or 'separable'."
        )
    if selection in ("exact", "grid", "separable"):
        return replace(direct, selection=selection)

    if selection == "neural_pdet":
        return replace(direct, selection=selection, emulator=_pdet(study, inference, progress))

    def check(emulator: VTEmulator) -> None:
        emulator.require_match(study.model, study.prior, study.injections)

    campaign = study.injections.fingerprint()
    vt = find(VTEmulator, "vt", campaign, check, inference.checkpoint, study.folder)
    if vt is None:
        if selection == "auto" and (study.factorises or study.prior.sampled == ["rate"]):
            return direct
        path = cache_path("vt", campaign, study.key)
        vt = _kept(path, lambda state: new_vt(study, inference, state, progress))
    return replace(direct, selection="neural_vt", emulator=vt)


def _pdet(study: Study, inference: Inference, progress: Progress) -> PDetEmulator:
    def check(emulator: PDetEmulator) -> None:
        emulator.require_match(study.campaign, study.injections.ifar_threshold_yr)

    campaign = study.campaign.fingerprint()
    pdet = find(PDetEmulator, "pdet", campaign, check, inference.checkpoint, study.folder)
    if pdet is None:
        path = cache_path("pdet", campaign, fingerprint(inference.pdet.model_dump()))
        pdet = _kept(path, lambda state: new_pdet(study, inference, state, progress))
        check(pdet)
    return pdet


def new_pdet(
    study: Study, inference: Inference, state_file: Path | None, progress: Progress
) -> PDetEmulator:
    return train_pdet(
        study.campaign,
        inference.pdet,
        device=study.device,
        seed=inference.seed,
        state_file=state_file,
        progress=progress,
    )


def new_vt(
    study: Study,
    inference: Inference,
    state_file: Path | None,
    progress: Progress,
    start: VTEmulator | None = None,
    posterior: Tensor | None = None,
) -> VTEmulator:
    """Trained around `posterior`, or else around a quick one from the injection sums."""
    if posterior is None:
        posterior = pilot_posterior(FastPath.direct(study), inference.seed, progress)
    return train_vt(
        study.model,
        study.prior,
        study.injections,
        inference.vt,
        device=study.device,
        seed=inference.seed,
        posterior=posterior,
        start=start,
        state_file=state_file,
        progress=progress,
    )


def _kept(path: Path, train: Callable[[Path], Emulator]) -> Emulator:
    emulator = train_into(path, train)
    logger.info("The emulator is kept for reuse in %s", path)
    return emulator
