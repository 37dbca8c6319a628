"""The sums of a model with bins or other arrays, whose posterior no guide could cover."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flowpop.emulators.pdet_sums import PDetSums
from flowpop.files import fingerprint
from flowpop.integrals.binned_tables import BinnedTables, BinnedTabulated
from flowpop.integrals.collapsed import Collapsed, can_collapse
from flowpop.integrals.direct import Direct
from flowpop.integrals.integrand import Integrand
from flowpop.integrals.integrator import SampleSum
from flowpop.likelihood import Likelihood
from flowpop.population.priors import Hyper
from flowpop.sums.base import Check, Sums
from flowpop.sums.neural_pdet import NeuralPDet
from flowpop.sums.pools import pooled_again
from flowpop.sums.study import Study

# The sets of a p_det emulator's points have this many each. Bins need more than a smooth model.
_PDET_POINTS = 2**15


@dataclass(frozen=True, eq=False, kw_only=True)
class BinnedSums(Sums):
    """Sums over every sample, with fixed nodes that each refinement doubles.

    Attributes:
        way: The p_det emulator that gives VT, or None for the injection sum.
    """

    way: NeuralPDet | None

    @classmethod
    @torch.no_grad()
    def of(cls, study: Study, way: NeuralPDet | None, guide: Hyper, level: int = 0) -> "BinnedSums":
        """The sums after so many refinements. An emulator's points gather at the `guide`."""
        exact, example, times = study.exact, study.prior.sample(1), 2**level
        points = way and way.quadrature(guide, _PDET_POINTS)
        events, judging = exact.events.integrand, (points or study.found).integrand
        own = points.first_half() if points else judging

        def tabulated(vt: Integrand, times: int) -> list[SampleSum]:
            tables = BinnedTables(study.model, example, study.device, times)
            return [BinnedTabulated(rows, tables) for rows in (events, vt)]

        def likelihood(events: SampleSum, vt: SampleSum) -> Likelihood:
            return replace(exact, events=events, selection=PDetSums(vt, points) if points else vt)

        fast: list[SampleSum]
        if can_collapse(events, example):
            fast = [Collapsed(rows, example, study.device, times) for rows in (events, own)]
            full = tabulated(judging, times)
        else:
            fast, full = tabulated(own, times), tabulated(judging, 2 * times)
        if points:
            exact = likelihood(exact.events, Direct(judging, study.device))
        return cls(
            study=study,
            selection="neural_pdet" if way else "binned",
            fast=likelihood(*fast),
            full=likelihood(*full),
            exact=exact,
            detected=full[1],
            key=fingerprint(study.key, "binned", level, own.weights),
            limit=study.ceiling,
            level=level,
            guide=guide,
            emulator=way.emulator if way else None,
            way=way,
        )

    @torch.no_grad()
    def refined(self, points: Tensor, check: Check) -> Sums:
        way = (
            None if check.refutes_pdet else self.way and self.way.finer(self.fast.selection, check)
        )
        return self.of(pooled_again(self, points), way, self.guide, self.level + 1)
