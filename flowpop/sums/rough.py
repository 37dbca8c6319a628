"""The sums that a run starts with: thinned samples and coarse tables, fair over the whole prior."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from flowpop.files import fingerprint
from flowpop.integrals.fitting import TableFitter
from flowpop.integrals.integrand import Integrand
from flowpop.integrals.integrator import Batch
from flowpop.integrals.reduction import thinned
from flowpop.integrals.tabulated import Tabulated
from flowpop.likelihood import Likelihood
from flowpop.population.priors import Hyper, as_hyper
from flowpop.posterior import Posterior
from flowpop.sums.base import Sums
from flowpop.sums.fit import Probes, event_probe
from flowpop.sums.fitted import FittedSums
from flowpop.sums.guide import guide_around
from flowpop.sums.selection import Selection
from flowpop.sums.slopes import with_mean_slopes
from flowpop.sums.study import Study, ceiling

# The injections that are kept for each event.
_INJECTIONS = 96
# Small catalogues keep as many injections as one of this many events would.
_LEAST_EVENTS = 40
# They are picked from at most this many, which bounds the time for weighing them.
_WEIGHED_INJECTIONS = 2**18
# The error in ln L that each table may make, in nats, and the least nodes along a mass.
_TABLE_ERROR, _TABLE_NODES = 0.3, 257


@dataclass(frozen=True, eq=False, kw_only=True)
class RoughSums(Sums):
    """Sums that only lead the particles to the posterior. See `Sums` for the other attributes.

    The variance that `fast` gives is that of its own few rows, so the limit keeps the particles
    away from the false peaks that thinning makes. `full` estimates the variance of all the rows.

    Attributes:
        way: The way in which the sums that follow will get VT.
        probes: The thinned rows.
    """

    way: Selection
    probes: Probes

    @classmethod
    def of(cls, study: Study, way: Selection) -> "RoughSums":
        """Thin the samples and the injections, and choose tables that suit the prior."""
        exact, draws = study.exact, study.prior.sample(24)
        events, p_astro = event_probe(study)
        found = _thinned_injections(study, draws, _INJECTIONS * max(len(p_astro), _LEAST_EVENTS))
        probes = [(events, p_astro), (found, np.array([-max(p_astro.sum(), 1)]))]
        fitter = TableFitter(probes, draws, study.device)
        tables = fitter.tables(_TABLE_ERROR, _TABLE_NODES, len(events) + len(found))

        def likelihood(*rows: Integrand) -> Likelihood:
            sums, vt = (Tabulated(own, tables) for own in rows)
            return replace(exact, events=sums, selection=vt)

        return cls(
            study=study,
            selection="rough",
            fast=likelihood(events.on_its_own(), found.on_its_own()),
            full=likelihood(events, found),
            exact=exact,
            detected=study.found,
            key=fingerprint(study.key, "rough", found.weights),
            limit=ceiling(p_astro.sum()),
            way=way,
            probes=probes,
        )

    def fitted(self, points: Tensor) -> Sums:
        """The first accurate sums, for the posterior that these `points` of the cube cover."""
        return FittedSums.of(self.way, self.probes, points, guide_around(self.posterior, points), 0)

    @cached_property
    def posterior(self) -> Posterior:
        """Only what moves the particles samples it, and the SMC does not need it smooth."""
        smooth, fast = self.study.is_moved_by_nuts, replace(self.fast, max_variance=self.limit)
        return _Wary(with_mean_slopes(fast) if smooth else fast, self.slack, smooth)


class _Wary(Posterior):
    """A posterior that allows for the noise of thinned sums, from half of the limit on.

    Noise of variance v in ln L raises the mean of L by exp(v / 2). For hundreds of events that
    would gather every particle on one false peak, from which they could hardly anneal away.
    """

    def penalty(self, variance: Tensor) -> Tensor:
        limit = self.likelihood.max_variance
        return super().penalty(variance) + (variance.clamp(limit / 2, limit) - limit / 2) / 2


def _thinned_injections(study: Study, draws: Hyper, count: int) -> Integrand:
    """About `count` found injections: half evenly, and half by their share of VT at `draws`.

    Even thinning alone would drop the few that stand for a sparsely drawn region. Mergers there
    would then seem to cost no expected detections, and the particles would crowd in.
    """
    found = study.found.on(thinned(study.found.integrand, max(_WEIGHED_INJECTIONS, count)))
    summands = found.all_summands(Batch(as_hyper(draws, study.device)))
    shares = (summands / summands.sum(0)).nan_to_num(0, 0, 0).clamp(min=0).mean(1).cpu().numpy()
    even = np.sign(found.integrand.weights)
    return thinned(found.integrand, count, shares + even / even.sum())
