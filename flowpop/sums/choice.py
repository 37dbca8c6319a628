"""The one place that chooses how an analysis's sums are computed."""

import logging

import torch
from torch import Tensor

from flowpop.devices import full_precision
from flowpop.emulators.library import locate
from flowpop.errors import InputError
from flowpop.integrals.collapsed import can_collapse
from flowpop.learning.storage import stored_kind
from flowpop.sums.base import Sums
from flowpop.sums.binned import BinnedSums
from flowpop.sums.fitted import FittedSums
from flowpop.sums.guide import guide_around
from flowpop.sums.neural_pdet import NeuralPDet, could_use_pdet
from flowpop.sums.neural_vt import NeuralVT, stored_vt
from flowpop.sums.rough import RoughSums
from flowpop.sums.selection import InjectionSum, Selection
from flowpop.sums.study import Study

logger = logging.getLogger(__name__)


@torch.no_grad()
@full_precision()
def first_sums(study: Study) -> Sums:
    """The sums that a run starts with. Most are rough, and lead on to fitted ones."""
    name, exact = _asked(study), study.exact
    if name == "exact":
        return Sums(
            study=study,
            selection=name,
            fast=exact,
            full=exact,
            exact=exact,
            detected=study.found,
            key=study.key,
            limit=study.ceiling,
        )
    if study.model.has_arrays and name == "neural_vt":
        raise InputError("No VT emulator serves a binned model, or any with array parameters.")
    if name != "separable" and can_collapse(exact.events.integrand, study.prior.sample(1)):
        way = NeuralPDet.of(study) if name == "neural_pdet" else None
        return BinnedSums.of(study, way, study.prior.sample(64))
    return RoughSums.of(study, _selection(study, name))


def may_take_pdet(study: Study) -> bool:
    """Whether the run is to decide between the injection sum and a p_det emulator."""
    return study.selection == "auto" and not study.checkpoint and could_use_pdet(study)


@torch.no_grad()
@full_precision()
def with_pdet(sums: Sums, points: Tensor) -> Sums:
    """Sums like these, with VT from a p_det emulator, for the posterior that `points` cover."""
    logger.info("The noise of the injection sum matters, so VT comes from a p_det emulator.")
    study, way = sums.study, NeuralPDet.of(sums.study)
    if isinstance(sums, RoughSums | FittedSums):
        guide = sums.guide or guide_around(sums.posterior, points)
        return FittedSums.of(way, sums.probes, points, guide, 0)
    return BinnedSums.of(study, way, sums.posterior.hyper(points[:64]))


def _asked(study: Study) -> str:
    """The configured `selection`. Under "auto", a checkpoint decides it."""
    checkpoint = study.checkpoint and locate(study.checkpoint, study.folder)
    if checkpoint and study.selection == "auto":
        return "neural_pdet" if stored_kind(checkpoint) == "pdet" else "neural_vt"
    if checkpoint and not study.selection.startswith("neural"):
        raise InputError(f"A checkpoint has no use with selection = '{study.selection}'.")
    return study.selection


def _selection(study: Study, name: str) -> Selection:
    if name == "neural_pdet":
        return NeuralPDet.of(study)
    if name == "neural_vt":
        return NeuralVT(study, stored_vt(study, only_if_faster=False))
    # Training a VT emulator takes longer than all that a run spends on the reduced injections,
    # however many were found. So "auto" takes an emulator only if a good one is already at hand.
    may_emulate = name == "auto" and not study.model.has_arrays
    if may_emulate and (emulator := stored_vt(study, only_if_faster=True)):
        return NeuralVT(study, emulator)
    return InjectionSum(study, local=name != "separable")
