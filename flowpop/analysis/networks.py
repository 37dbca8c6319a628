"""Finding or training the neural emulator that an analysis asks for."""

import logging
from collections.abc import Callable
from pathlib import Path

from flowpop.analysis.inputs import Inputs
from flowpop.emulators.library import Emulator, cache_path, find, locate, train_into
from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.pdet_training import train_pdet
from flowpop.emulators.vt import VTEmulator
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.learning.storage import stored_kind

logger = logging.getLogger(__name__)


def asked_selection(inputs: Inputs) -> str:
    """The configured `selection`. Under "auto", a checkpoint decides it."""
    selection, name = inputs.settings.selection, inputs.settings.checkpoint
    checkpoint = name and locate(name, inputs.folder)
    if checkpoint and selection == "auto":
        return "neural_pdet" if stored_kind(checkpoint) == "pdet" else "neural_vt"
    if checkpoint and not selection.startswith("neural"):
        raise InputError(f"A checkpoint has no use with selection = '{selection}'.")
    return selection


def stored_vt(inputs: Inputs) -> VTEmulator | None:
    """The named VT emulator, or else a shipped or cached one that matches."""
    injections = inputs.data.injections

    def check(emulator: VTEmulator) -> None:
        emulator.require_match(inputs.model, inputs.prior, injections)

    checkpoint = inputs.settings.checkpoint
    return find(VTEmulator, "vt", injections.fingerprint(), check, checkpoint, inputs.folder)


def cached_vt(inputs: Inputs, train: Callable[[Path], VTEmulator]) -> VTEmulator:
    """The emulator that `train` gives, which is kept for later runs."""
    return _kept(cache_path("vt", inputs.data.injections.fingerprint(), inputs.key), train)


def pdet_emulator(inputs: Inputs) -> PDetEmulator:
    """The named p_det emulator, a shipped or cached one that matches, or else a new one."""
    _, injections, campaign = inputs.data
    if inputs.model.frame:
        raise InputError(
            "A p_det emulator cannot serve a cosmology with priors. Use selection = 'auto' or "
            "'neural_vt'."
        )

    def check(emulator: PDetEmulator) -> None:
        emulator.require_match(campaign, injections.ifar_threshold_yr)

    settings, key = inputs.settings, campaign.fingerprint()
    emulator = find(PDetEmulator, "pdet", key, check, settings.checkpoint, inputs.folder)
    if emulator is None:
        path = cache_path("pdet", key, fingerprint(settings.pdet.model_dump()))
        emulator = _kept(path, lambda state: new_pdet(inputs, state))
        check(emulator)
    return emulator


def new_pdet(inputs: Inputs, state_file: Path | None) -> PDetEmulator:
    """A p_det emulator trained on the whole campaign."""
    return train_pdet(
        inputs.data.campaign,
        inputs.settings.pdet,
        device=inputs.exact.device,
        seed=inputs.settings.seed,
        state_file=state_file,
        progress=inputs.progress,
    )


def _kept(path: Path, train: Callable[[Path], Emulator]) -> Emulator:
    emulator = train_into(path, train)
    logger.info("The emulator is kept for reuse in %s", path)
    return emulator
