"""VT from a p_det emulator: finding or training the network, and summing over it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from flowpop.emulators.library import Training, find
from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.pdet_sums import SAMPLER_SETS, PDetSums, Quadrature
from flowpop.emulators.pdet_training import FEWEST_FOUND, thresholds, train_pdet
from flowpop.integrals.direct import Direct
from flowpop.integrals.integrator import Integrator, integrate
from flowpop.population.priors import Hyper
from flowpop.sums.base import MOST_ERROR, Check, scatter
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
    that the emulator removes, so the certificate tests it against that sum instead. But the judges
    have twice the points, since chains seek out the places where the sampler's give too low a VT.

    Attributes:
        emulator: The network.
        times: Multiplies the number of points.
    """

    emulator: PDetEmulator
    times: int = 1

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
        # Each bin has a VT of its own, so bins need more points than a smooth model.
        return cls(study, emulator, times=2 if study.model.lattices else 1)

    def quadrature(self, guide: Hyper) -> Quadrature:
        """Sets of points, which gather where the `guide` is detected."""
        least = _POINTS_PER_SIGNAL * max(self.study.exact.p_astro.sum().item(), 1)
        count = max(self.emulator.quadrature_points, 2 ** math.ceil(math.log2(least)))
        model, threshold = self.study.model, self.study.injections.ifar_threshold_yr
        return self.emulator.quadrature(
            model, guide, threshold, self.times * count, 2 * SAMPLER_SETS
        )

    def fitted(self, fit: Fit) -> FittedVT:
        study = self.study
        points = self.quadrature(with_prior(fit.guide, study.prior, 96, 32))
        own, judging = fit.full(points.for_sampler()), fit.full(points.integrand)
        fast, full, exact, far = (
            PDetSums(sums, points)
            for sums in (fit.fast_vt(own), judging, Direct(points.integrand, study.device), own)
        )
        return FittedVT("neural_pdet", fast, full, exact, far, judging, self.emulator)

    def after(self, vt: FittedVT, check: Check) -> Selection:
        """The sum itself takes over if it refutes the emulator."""
        return InjectionSum(self.study) if check.refutes_pdet else self.finer(vt.far, check)

    def finer(self, vt: Integrator, check: Check) -> "NeuralPDet":
        """With twice the points, if they cause much of the error that `check` found.

        `vt` sums over all of the sampler's points.
        """
        log_vt = integrate(vt, check.fast.hyper).log_value[:, 0]
        errors = (check.true.expected * (log_vt - check.true.log_vt)).nan_to_num()
        is_large_part = scatter(errors) > max(scatter(check.errors), MOST_ERROR) / 2
        return replace(self, times=2 * self.times) if is_large_part else self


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
