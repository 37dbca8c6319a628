"""VT from a p_det emulator: finding or training the network, and summing over it."""

import math
from dataclasses import dataclass
from pathlib import Path

from flowpop.emulators.library import Training, find
from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.pdet_sums import PDetSums, Quadrature
from flowpop.emulators.pdet_training import FEWEST_FOUND, thresholds, train_pdet
from flowpop.integrals.direct import Direct
from flowpop.population.priors import Hyper
from flowpop.sums.base import Check
from flowpop.sums.fit import Fit
from flowpop.sums.guide import with_prior
from flowpop.sums.selection import FittedVT, InjectionSum, Selection
from flowpop.sums.study import Study

# Runs of every seed share one cached emulator, which must not depend on which came first.
_SHARED_SEED = 1
# An error in ln VT counts once for each signal. The emulator's is smooth, but the quadrature's is
# rough enough to make false peaks. So each of its sets has at least this many points for a signal.
_POINTS_PER_SIGNAL = 128


@dataclass(frozen=True, eq=False)
class NeuralPDet(Selection):
    """VT as a sum of p_det over quasi-random points.

    Its judges use the emulator too. Reweighting to the injection sum would bring back the noise
    that the emulator removes, so the certificate tests it against that sum instead.
    """

    emulator: PDetEmulator

    @classmethod
    def of(cls, study: Study) -> "NeuralPDet":
        """With the named emulator, a shipped or cached one that matches, or else a new one."""

        def check(emulator: PDetEmulator) -> None:
            emulator.require_match(study.campaign, study.injections.ifar_threshold_yr)

        training = Training("pdet", study.campaign.fingerprint(), study.pdet, _SHARED_SEED)
        emulator = find(PDetEmulator, training, check, study.checkpoint, study.folder)
        if emulator is None:
            emulator = training.run(lambda state: new_pdet(study, state, training.seed))
            check(emulator)
        return cls(study, emulator)

    def quadrature(self, guide: Hyper, count: int) -> Quadrature:
        """Sets of `count` points, which gather where the `guide` is detected."""
        threshold = self.study.injections.ifar_threshold_yr
        return self.emulator.quadrature(self.study.model, guide, threshold, count)

    def fitted(self, fit: Fit) -> FittedVT:
        study = self.study
        least = _POINTS_PER_SIGNAL * max(study.exact.p_astro.sum().item(), 1)
        count = max(self.emulator.quadrature_points, 2 ** math.ceil(math.log2(least)))
        count *= min(fit.effort.times, 2)
        points = self.quadrature(with_prior(fit.guide, study.prior, 96, 32), count)
        sums = fit.full(points.integrand)
        fast, full, exact = (
            PDetSums(own, points)
            for own in (fit.fast_vt(sums), sums, Direct(points.integrand, study.device))
        )
        return FittedVT("neural_pdet", fast, full, exact, full, sums, self.emulator)

    def after(self, vt: FittedVT, check: Check) -> Selection:
        """The sum itself takes over if it refutes the emulator."""
        return InjectionSum(self.study) if check.refutes_pdet else self


def could_use_pdet(study: Study) -> bool:
    """Whether an emulator of this campaign could serve this analysis."""
    found, threshold = study.campaign.samples, study.injections.ifar_threshold_yr
    has_spins = found.has_spins or study.model.has_isotropic_spins
    return len(found) >= FEWEST_FOUND and has_spins and threshold <= thresholds(study.campaign)[-1]


def new_pdet(study: Study, state_file: Path | None, seed: int) -> PDetEmulator:
    """A p_det emulator trained on the whole campaign."""
    return train_pdet(
        study.campaign,
        study.pdet,
        device=study.device,
        seed=seed,
        state_file=state_file,
        progress=study.progress,
    )
