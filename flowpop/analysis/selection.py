"""Choosing the selection evaluator, and finding or training the emulator that it needs."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from flowpop.analysis.config import Inference
from flowpop.analysis.paths import FastPath
from flowpop.analysis.sampling import pilot_posterior
from flowpop.analysis.study import Study
from flowpop.devices import is_first_rank
from flowpop.emulators.library import cache_path, first_match, locate
from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.pdet_training import train_pdet
from flowpop.emulators.vt import VTEmulator
from flowpop.emulators.vt_training import train_vt
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.learning.storage import stored_kind
from flowpop.progress import Progress

logger = logging.getLogger(__name__)

Emulator = TypeVar("Emulator", VTEmulator, PDetEmulator)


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
        threshold = study.injections.ifar_threshold_yr
        pdet = _find(
            PDetEmulator,
            "pdet",
            study.campaign.fingerprint(),
            checkpoint or None,
            lambda one: one.require_match(study.campaign, threshold),
        )
        if pdet is None:
            path = cache_path(
                "pdet", study.campaign.fingerprint(), fingerprint(inference.pdet.model_dump())
            )
            pdet = _kept(path, lambda state: new_pdet(study, inference, state, progress))
            pdet.require_match(study.campaign, threshold)
        return replace(direct, selection=selection, emulator=pdet)

    vt = _find(
        VTEmulator,
        "vt",
        study.injections.fingerprint(),
        checkpoint or None,
        lambda one: one.require_match(study.model, study.prior, study.injections),
    )
    if vt is None:
        if selection == "auto" and (study.factorises or study.prior.sampled == ["rate"]):
            return direct
        path = cache_path("vt", study.injections.fingerprint(), study.key)
        vt = _kept(path, lambda state: new_vt(study, inference, state, progress))
    return replace(direct, selection="neural_vt", emulator=vt)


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


def train_into(path: Path, train: Callable[[Path], Emulator]) -> Emulator:
    """Save what `train` gives. Its resumable state lies beside `path` until then."""
    state = path.with_name(f".{path.name}.state")
    emulator = train(state)
    if is_first_rank():
        emulator.save(path)
        state.unlink(missing_ok=True)
    return emulator


def _kept(path: Path, train: Callable[[Path], Emulator]) -> Emulator:
    emulator = train_into(path, train)
    logger.info("The emulator is kept for reuse in %s", path)
    return replace(emulator, source="trained for this run")


def _find(
    kind: type[Emulator],
    suffix: str,
    campaign: str,
    checkpoint: Path | None,
    check: Callable[[Emulator], None],
) -> Emulator | None:
    if checkpoint is None:
        return first_match(suffix, campaign, kind.load, check)
    emulator = kind.load(checkpoint)
    check(emulator)
    return emulator
