"""Sums that are fitted around a posterior: what nearly every run ends with."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from flowpop.devices import full_precision
from flowpop.files import fingerprint
from flowpop.likelihood import Likelihood
from flowpop.population.priors import Hyper, select
from flowpop.sums.base import CHECKED_POINTS, Check, Sums
from flowpop.sums.fit import Fit, Probes, event_probe
from flowpop.sums.guarded import GuardedPeaks, GuardedTails
from flowpop.sums.guide import corrective_guide
from flowpop.sums.pools import pooled_again
from flowpop.sums.selection import FittedVT, Selection

_STAGE = "Fitting the fast sums"


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedSums(Sums):
    """Tables, read at a few rows whose weights are fitted. See `Sums` for the other attributes.

    Attributes:
        way: The way in which VT is got.
        vt: Its integrators.
        far: What takes the place of `fast` far from the posterior.
        probes: The rows on which the tables' errors are measured.
    """

    way: Selection
    vt: FittedVT
    far: Likelihood
    probes: Probes

    @classmethod
    @torch.no_grad()
    @full_precision()
    def of(
        cls, way: Selection, probes: Probes, points: Tensor, guide: Hyper, level: int
    ) -> "FittedSums":
        """Fit the sums. The arguments are those of `Fit`, and the `way` to get VT."""
        study, exact = way.study, way.study.exact
        study.progress(_STAGE, 0.0)
        fit = Fit(study, probes, points, guide, level, way.local)
        vt, full = way.fitted(fit), fit.full(exact.events.integrand)
        study.progress(_STAGE, 0.5)
        fast = fit.fast_events(full)
        study.progress(_STAGE, 1.0)
        weights = vt.emulator.network.state_dict().values() if vt.emulator else ()
        arrays = (tensor.cpu().numpy() for tensor in (points, *weights))
        sums = cls(
            study=study,
            selection=vt.name,
            fast=replace(exact, events=fast, selection=vt.fast, trained_box=vt.box or {}),
            full=replace(exact, events=full, selection=vt.full),
            exact=replace(exact, selection=vt.exact),
            detected=vt.detected,
            key=fingerprint(study.key, vt.name, level, *arrays),
            limit=study.ceiling,
            level=level,
            guide=guide,
            emulator=vt.emulator,
            slack=vt.slack,
            way=way,
            vt=vt,
            far=replace(exact, events=full if fit.local else fast, selection=vt.far),
            probes=probes,
        )
        # A GPU would wait to learn which points to guard, and can afford more refinements instead.
        if fit.needs_guard and study.device.type == "cpu":
            some = select(guide, slice(CHECKED_POINTS))
            return replace(sums, fast=GuardedPeaks.of(sums.fast, sums.far, some))
        return sums

    @torch.no_grad()
    def refined(self, points: Tensor, check: Check) -> Sums:
        guide = corrective_guide(self.posterior, points, check)
        way = replace(self.way.after(self.vt, check), study=pooled_again(self, points))
        probes = [event_probe(way.study), self.probes[1]] if way.study.pools else self.probes
        return self.of(way, probes, points, guide, self.level + 1)

    @cached_property
    def everywhere(self) -> Likelihood:
        """`fast` near the posterior, and `far` elsewhere."""
        return GuardedTails.of(replace(self.fast, max_variance=self.limit), self.far, self.guide)
