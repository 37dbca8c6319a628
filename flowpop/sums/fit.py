"""Fitting tables and reduced sums, so that they are accurate at the points of a guide."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.integrals.fitting import TableFitter
from flowpop.integrals.integrand import Integrand
from flowpop.integrals.reduction import Guide, reduce_to_tolerance, thinned
from flowpop.integrals.tables import Tables
from flowpop.integrals.tabulated import Tabulated
from flowpop.population.priors import Hyper
from flowpop.sums.study import Study


class Effort(NamedTuple):
    """How accurate a fit is made.

    Attributes:
        error: Reduced sums get more rows if their error at the guide passes this many nats, in the
            events or in VT. With None, every row is kept.
        times: Multiplies the rows and the tables' nodes, and divides the tables' errors.
    """

    error: float | None
    times: int


EFFORTS = Effort(0.3, 1), Effort(0.16, 1), Effort(0.08, 2), Effort(None, 2)
"""The effort of the first fit, and of each refinement. The certificate corrects the error that is
left for less than slower sums would cost."""

# For the tables of the reduced sums, and those of the sums over all samples: the error in ln L that
# each table may make, in nats, and the least cells along a mass.
_COARSE_TABLES, _FINE_TABLES = (0.03, 1024), (0.004, 4096)
# The reduced injections have a band of mass for every two signals, and at least this many.
_LEAST_BANDS = 72
# Sums over this many rows take about three times as long as reduced ones, since the tables are most
# of the work. So if reduced sums fail once, the next ones keep every row. With more rows that would
# be too slow, and reduced sums are guarded instead. For a gradient, the rows are most of the work.
_FEW_ROWS = 2**18
# The samples of each event that are among the probes.
_SAMPLES = 128

Probes = list[tuple[Integrand, Array]]
"""The thinned events and the thinned VT, as `TableFitter` takes them."""


def event_probe(study: Study) -> tuple[Integrand, Array]:
    """The first of the `Probes`."""
    return thinned(study.exact.events.integrand, _SAMPLES), study.exact.p_astro.cpu().numpy()


class Fit:
    """One fit of an analysis's sums.

    Args:
        study: The analysis.
        probes: The rows on which the tables' errors are measured.
        points: Points of the unit cube that cover the posterior.
        guide: The hyper-parameters around them at which the sums must be accurate.
        level: Which of the `EFFORTS` to make. From 1 on, the tables are careful ones.
        local: Whether the fast sums need hold only near the guide.

    Attributes:
        needs_guard: Whether they run over a few rows that stand for very many.
    """

    def __init__(
        self, study: Study, probes: Probes, points: Tensor, guide: Hyper, level: int, local: bool
    ) -> None:
        self.points, self.guide, self.effort, self._probes = points, guide, EFFORTS[level], probes
        self._fitter = TableFitter(probes, guide, study.device, careful=level > 0)
        self._rows = len(study.exact.events.integrand) + len(study.found.integrand)
        self.local = local and self.effort.error is not None
        self.needs_guard = self.local and self._rows > _FEW_ROWS
        self._reduces = self.needs_guard or (self.local and (study.smooth or not level))
        self._batches: Guide | None = None

    def full(self, integrand: Integrand) -> Tabulated:
        """The sums over every row of `integrand`, which judge the fast ones."""
        return Tabulated(integrand, self._full_tables)

    def fast_events(self, full: Tabulated) -> Tabulated:
        """The fast form of the `full` sums over the events' samples."""
        (_, p_astro), _ = self._probes
        return self._fast(full, p_astro, bands=1)

    def fast_vt(self, full: Tabulated) -> Tabulated:
        """The fast form of `full` sums whose sets add up to VT."""
        (_, p_astro), (_, sensitivity) = self._probes
        sets = full.integrand.set_count
        bands = max(round(p_astro.sum() / 2), _LEAST_BANDS) // sets
        return self._fast(full, np.full(sets, sensitivity[0] / sets), bands)

    def _fast(self, full: Tabulated, sensitivity: Array, bands: int) -> Tabulated:
        error, times = self.effort
        tables = self._fast_tables
        if not (self._reduces and error):
            return Tabulated(full.integrand, tables)
        self._batches = self._batches or Guide(self.guide, full.most_points)
        return reduce_to_tolerance(full, tables, self._batches, sensitivity, error, bands, times)

    @cached_property
    def _full_tables(self) -> Tables:
        # A judge must differ from what it judges, even if that too sums over every row.
        return self._tables(*_FINE_TABLES, self.effort.times * (1 if self.local else 2), self._rows)

    @cached_property
    def _fast_tables(self) -> Tables:
        if not self.local:
            return self._tables(*_FINE_TABLES, self.effort.times, self._rows)
        rows = 2 * sum(len(probe) for probe, _ in self._probes)
        return self._tables(*_COARSE_TABLES, self.effort.times, rows, local=True)

    def _tables(
        self, error: float, cells: int, times: int, rows: int, local: bool = False
    ) -> Tables:
        return self._fitter.tables(error / times, cells * times + 1, rows, local=local)
