"""VT from a network that imitates the injection sum: finding or training it."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowpop.devices import full_precision
from flowpop.emulators.library import Training, find
from flowpop.emulators.vt import VTEmulator, VTIntegrator
from flowpop.emulators.vt_training import train_vt
from flowpop.errors import InputError
from flowpop.integrals.fitting import TableFitter
from flowpop.integrals.reduction import Guide, Reduction, thinned
from flowpop.integrals.tabulated import Tabulated
from flowpop.population.assembly.caps import CappedCube
from flowpop.population.priors import Hyper
from flowpop.sums.base import MOST_ERROR, Check, scatter
from flowpop.sums.fit import Fit
from flowpop.sums.guide import around, with_prior
from flowpop.sums.selection import FittedVT, InjectionSum, Selection
from flowpop.sums.study import Study

# The tables behind the labels: the error that each may make near the posterior, the least nodes
# along a mass, and the injections on which that error is measured. `TableFitter` counts an error in
# ln VT ten times, so this allows 0.0005 in ln VT.
_LABEL_ERROR, _LABEL_NODES, _LABEL_PROBES = 5e-3, 1025, 4096
# A campaign of more than twice this many injections is reduced to this many for labelling, in bands
# of the second size.
_LABELLING_ROWS, _BAND = 2**16, 256


@dataclass(frozen=True, eq=False)
class NeuralVT(Selection):
    """VT from the `emulator`. If that is None, one is trained around the posterior, and cached."""

    emulator: VTEmulator | None

    def fitted(self, fit: Fit) -> FittedVT:
        study = self.study
        train = partial(new_vt, study, fit.points, fit.guide)
        emulator = self.emulator or _training(study).run(train, study.key)
        network, full = VTIntegrator(emulator, study.device), fit.full(study.found.integrand)
        # Its variance is good to about 2%.
        return FittedVT(
            "neural_vt", network, full, study.found, network, full, emulator, emulator.box, 1.02
        )

    def after(self, vt: FittedVT, check: Check) -> Selection:
        """The sum itself takes over, unless the network's errors are plainly not the trouble."""
        if scatter(check.vt_errors) > min(MOST_ERROR, scatter(check.errors)) / 2:
            return InjectionSum(self.study)
        assert isinstance(vt.emulator, VTEmulator)
        return replace(self, emulator=vt.emulator)


def stored_vt(study: Study, only_if_faster: bool) -> VTEmulator | None:
    """The named VT emulator, or else a shipped or cached one that matches.

    With `only_if_faster`, one that is too rough to pass the check of the sums does not match.
    """
    events = study.exact.p_astro.sum().item()

    def check(emulator: VTEmulator) -> None:
        emulator.require_match(study.model, study.prior, study.injections)
        emulator.require_reproduced(study.found)
        # An error in ln VT counts once for each event.
        if only_if_faster and events * emulator.card["rms_error"]["posterior"] > MOST_ERROR:
            raise InputError(f"{emulator.source} is too rough for so many events.")

    return find(VTEmulator, _training(study), check, study.checkpoint, study.folder)


def _training(study: Study) -> Training:
    return Training("vt", study.injections.fingerprint(), study.vt, study.seed)


@torch.no_grad()
@full_precision()
def new_vt(study: Study, points: Tensor, guide: Hyper, state_file: Path | None) -> VTEmulator:
    """A VT emulator that is most accurate around the posterior.

    Args:
        study: The analysis.
        points: Points of the unit cube that cover the posterior.
        guide: Hyper-parameters around those.
        state_file: A file from which an interrupted training can continue.
    """
    points = CappedCube(study.model, study.prior).uncapped(points)
    injections, tester = study.found.integrand, study.found
    fitter = TableFitter([(thinned(injections, _LABEL_PROBES), np.ones(1))], guide, study.device)
    tables = fitter.tables(_LABEL_ERROR, _LABEL_NODES, min(len(injections), _LABELLING_ROWS))
    labeller = Tabulated(injections, tables)
    if len(injections) > 2 * _LABELLING_ROWS:
        wide = Guide(with_prior(guide, study.prior, 576, 576), labeller.most_points)
        labeller = Reduction(labeller, wide, _LABELLING_ROWS // _BAND).reduced(_BAND, tables)
        # Testing the network in double precision would take several times as long as its training.
        fine = fitter.tables(_LABEL_ERROR / 4, 4 * _LABEL_NODES - 3, len(injections))
        tester = Tabulated(injections, fine)
    emulator = train_vt(
        replace(study.exact, selection=tester),
        labeller,
        study.injections,
        study.vt,
        around(points, study.vt.points // 4, study.seed),
        points,
        seed=study.seed,
        state_file=state_file,
        progress=study.progress,
    )
    emulator.record_sums(study.found)
    return emulator
