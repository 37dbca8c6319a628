"""The sums of a model that is nearly all bins. They need no fit, and hold everywhere."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flowpop.emulators.pdet_sums import PDetSums
from flowpop.files import fingerprint
from flowpop.integrals.collapsed import Collapsed
from flowpop.integrals.direct import Direct
from flowpop.integrals.groups import Layout
from flowpop.integrals.integrator import SampleSum
from flowpop.integrals.tables import Tables, even
from flowpop.integrals.tabulated import Tabulated
from flowpop.likelihood import Likelihood
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper
from flowpop.sums.base import Check, Sums
from flowpop.sums.neural_pdet import NeuralPDet
from flowpop.sums.pools import pooled_again
from flowpop.sums.study import Study

# The nodes of the judge's tables of one coordinate. Other factors are evaluated at the samples.
_NODES = 256


@dataclass(frozen=True, eq=False, kw_only=True)
class BinnedSums(Sums):
    """`Collapsed` sums over every sample, with nodes that each refinement doubles.

    Attributes:
        way: The p_det emulator that gives VT, or None for the injection sum.
    """

    way: NeuralPDet | None

    @classmethod
    @torch.no_grad()
    def of(cls, study: Study, way: NeuralPDet | None, guide: Hyper, level: int = 0) -> "BinnedSums":
        """The sums after so many refinements. An emulator's points gather at the `guide`."""
        exact, example, times = study.exact, study.prior.sample(1), 2**level
        points = way and way.quadrature(guide)
        events, judging = exact.events.integrand, (points or study.found).integrand
        own = points.for_sampler() if points else judging

        def likelihood(events: SampleSum, vt: SampleSum) -> Likelihood:
            return replace(exact, events=events, selection=PDetSums(vt, points) if points else vt)

        layout = Layout(study.model, example)
        groups = layout.groups(example, Domain(study.model.support))
        knots = {g: even(times * _NODES) for g in groups if len(g.axes) == 1 and not g.fixed}
        knots |= {group: () for group in groups if group.bins}
        tables = Tables(layout, knots, Domain(study.model.support, torch.float32, study.device))
        fast = [Collapsed(rows, example, study.device, times) for rows in (events, own)]
        full = [Tabulated(rows, tables) for rows in (events, judging)]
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
