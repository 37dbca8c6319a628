"""Every candidate's own term of ln L, in a run that pooled the faint ones."""

from collections.abc import Iterator

import torch
from torch import Tensor

from flowpop.devices import full_precision
from flowpop.integrals.integrator import batches
from flowpop.integrals.resumable import Job
from flowpop.likelihood import Terms
from flowpop.population.priors import Hyper, batch_size
from flowpop.sums.base import Sums

# The terms of all candidates are held at only this many draws at a time, to bound the memory.
_DRAWS_AT_ONCE = 64


class Unpooled:
    """The sums over every sample of every candidate, of the same kind as those of `sums.full`."""

    def __init__(self, sums: Sums) -> None:
        assert sums.study.pools
        self._pools, self._whole = sums.study.pools, sums.study.whole
        self.events = sums.full.events.on(self._whole.events.integrand)

    def terms(self, hyper: Hyper) -> Iterator[Terms]:
        """`Likelihood.of_events` at consecutive batches of `hyper`."""
        for batch in batches(hyper, _DRAWS_AT_ONCE):
            with full_precision():
                events = self.events(batch)
            yield self._whole.of_events(events, batch["rate"])

    def restored(self, terms: Terms, hyper: Hyper, job: Job) -> Terms:
        """The pooled `terms` at `hyper`, with each pool's replaced by the sums of its members'."""
        entries = torch.as_tensor(self._pools.entries, device=terms.p_astro.device)

        def totals(part: Hyper) -> Tensor:
            (own,) = self.terms(part)
            sums = terms.p_astro.new_zeros(3, batch_size(part), terms.p_astro.shape[1])
            for total, values in zip(sums, own[:3], strict=True):
                total.index_add_(1, entries, values)
            return sums.transpose(0, 1)

        table = job.named("Checking every faint candidate").values(totals, hyper, _DRAWS_AT_ONCE)
        single = self._pools.single
        log_likelihood, variance, p_astro = (
            torch.cat([own[:, :single], new[:, single:]], 1)
            for own, new in zip(terms[:3], table.unbind(1), strict=True)
        )
        return terms._replace(
            event_log_likelihood=log_likelihood, event_variance=variance, p_astro=p_astro
        )
