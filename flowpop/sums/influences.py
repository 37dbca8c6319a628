"""The term u_j(λ) that each posterior sample and each injection adds to ln L.

`validation/propagation.py` defines these terms, and turns them into Monte Carlo errors. There are
too many of them to keep at every posterior draw, so `Influences` offers two summaries: random
projections of all the terms at a few draws, and a weighted choice of the terms at many draws.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.data.samples import Samples
from flowpop.emulators.pdet_sums import PDetSums
from flowpop.files import fingerprint
from flowpop.integrals.integrand import GRAIN, Indices
from flowpop.integrals.integrator import Batch, SampleSum, batches
from flowpop.likelihood import Likelihood, Terms
from flowpop.population.priors import Hyper, batch_size, select
from flowpop.sums.base import Sums
from flowpop.sums.divisors import event_divisors, injection_divisors

# A standard deviation that is estimated from this many random projections is good to 2%.
_PROJECTIONS = 1024
# `Influences.chosen_terms` takes at most this many of the events' samples, and as many injections.
_CHOSEN_ROWS = 4096
# Most of those are chosen for how much they vary. This share is chosen evenly instead, since a
# sample may matter only at draws that the survey did not include.
_EVEN_SHARE = 0.2


class Survey(NamedTuple):
    """What one pass over every sample and injection gives.

    Attributes:
        projections: Random projections of the terms, (projections, draws).
        spreads: For the events and then for the selection, each term's variance over the draws.
    """

    projections: Tensor
    spreads: list[Array]


class _Draws(NamedTuple):
    """The indices of some draws, and their parameters in batches whose tables all sums share."""

    indices: Tensor
    batches: list[Batch]


class Influences:
    """The terms u_j of the events' samples and of the selection, at posterior draws.

    Args:
        sums: The run's sums. `chosen_terms` uses the tables of the fast ones, which are coarser.
        likelihood: The judge of those that gave the `terms`.
        hyper: The posterior draws.
        terms: The parts of `likelihood` at those draws.

    Attributes:
        rows: The number of samples and injections inside the population's support.
    """

    def __init__(self, sums: Sums, likelihood: Likelihood, hyper: Hyper, terms: Terms) -> None:
        self._hyper, self._quick, self._judge = hyper, sums.fast, likelihood
        events, injections = (
            [one.samples for one in sums.study.events],
            sums.study.injections.samples,
        )
        log_rate = hyper["rate"].log()[:, None]
        log_odds = likelihood.p_astro.log() - likelihood.log_reference
        divisors = event_divisors(sums.study)
        counts = 1 if likelihood.counts is None else likelihood.counts
        slopes = log_rate + log_odds - terms.event_log_likelihood / counts
        self._kinds: list[_SampleTerms | _EmulatorTerms] = [
            _SampleTerms(likelihood.events, events, slopes, terms.p_astro, divisors)
        ]
        selection = likelihood.selection
        if isinstance(selection, SampleSum):
            shares, expected = injection_divisors(sums.study), terms.expected[:, None]
            self._kinds.append(_SampleTerms(selection, [injections], log_rate, expected, shares))
        else:
            assert isinstance(selection, PDetSums)
            self._kinds.append(_EmulatorTerms(selection, terms.expected))
        self.rows = sum(kind.rows for kind in self._kinds)

    def survey(self, draws: Tensor) -> Survey:
        """Visit every term at the draws that have these indices."""
        chosen = self._draws(draws, self._judge)
        projections, spreads = zip(*(kind.survey(chosen) for kind in self._kinds), strict=True)
        return Survey(torch.stack(projections).sum(0), list(spreads))

    def chosen_terms(self, survey: Survey, draws: Tensor) -> Tensor:
        """Some thousands of the terms, as float32 (terms, draws), at the draws with these indices.

        Each term is divided by the root of its chance of being chosen. So a sum of squares over
        the chosen terms estimates the same sum over all of them.
        """
        chosen, pairs = (
            self._draws(draws, self._quick),
            zip(self._kinds, survey.spreads, strict=True),
        )
        return torch.cat([kind.chosen(self._quick, spread, chosen) for kind, spread in pairs])

    def _draws(self, indices: Tensor, likelihood: Likelihood) -> _Draws:
        hyper = select(self._hyper, indices.to(likelihood.device))
        return _Draws(indices, list(batches(hyper, likelihood.events.most_points)))


class _SampleTerms:
    """The terms of one sum over samples, up to their sign.

    Args:
        sums: The integrator.
        sets: The samples of each of its sets.
        log_slopes: ln |d ln L / d(a set's sum)|, (draws, sets).
        totals: What a set's terms add up to before the divisor's part is taken off, (draws, sets).
        divisors: For each set, each sample's share of what the set's sum is divided by.
    """

    def __init__(
        self,
        sums: SampleSum,
        sets: Sequence[Samples],
        log_slopes: Tensor,
        totals: Tensor,
        divisors: Sequence[Array],
    ) -> None:
        self.sums, self.sets, self.totals, self.divisors = sums, sets, totals.cpu(), divisors
        integrand = sums.integrand
        log_scale = torch.tensor(integrand.log_scale, device=sums.device)
        self.scales = (log_slopes + log_scale).exp().nan_to_num(0, 0).cpu()
        self.owners, self.rows = integrand.owners, len(integrand)
        # Where each row of the integrand lies among the samples of all sets, laid end to end.
        self.places = np.cumsum([0, *map(len, sets)])[self.owners] + integrand.rows

    def survey(self, draws: _Draws) -> tuple[Tensor, Array]:
        count, device = len(draws.indices), self.sums.device
        slots = [_slots(len(own), _seed(own)) for own in self.sets]
        row_slots = torch.tensor(np.concatenate(slots)[self.places], device=device)
        means, squares = torch.zeros(2, self.rows, device=device)
        parts = []
        for pieces in self._pieces(self.sums, self.owners, draws):
            in_slots = torch.zeros(2 * _PROJECTIONS, pieces.width, device=device)
            for rows, terms in pieces.chunks:
                in_slots.index_add_(0, row_slots[rows], terms)
                means[rows] += terms.sum(1) / count
                squares[rows] += torch.linalg.vector_norm(terms, dim=1).square() / count
            parts.append(in_slots.cpu())
        pairs = zip(slots, self.divisors, strict=True)
        divisors = np.stack([np.bincount(*pair, 2 * _PROJECTIONS) for pair in pairs], axis=1)
        cancelled = torch.from_numpy(divisors) @ self.totals[draws.indices].T
        # The floor keeps rounding errors from ruling out a large term that hardly varies.
        spread = (squares - means.square()).clamp(min=0.01 * squares)
        return _signed(torch.cat(parts, dim=1) - cancelled), spread.double().cpu().numpy()

    def chosen(self, quick: Likelihood, spread: Array, draws: _Draws) -> Tensor:
        integrand = self.sums.integrand
        share = (1 - _EVEN_SHARE) * spread / (spread.sum() or 1) + _EVEN_SHARE / max(self.rows, 1)
        chance = np.minimum(_CHOSEN_ROWS * share * (integrand.weights > 0), 1)
        # Systematic sampling: a row is taken each time the running sum passes a whole number.
        chosen = np.flatnonzero(np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0))
        if not len(chosen):
            return torch.zeros(0, len(draws.indices))
        rows = np.pad(chosen, (0, -len(chosen) % GRAIN), mode="edge")
        sums = quick.events.on(integrand.take(rows, np.ones(len(rows)), np.array([0, len(rows)])))
        parts = [
            torch.cat([terms for _, terms in pieces.chunks])[: len(chosen)].cpu()
            for pieces in self._pieces(sums, self.owners[rows], draws)
        ]
        totals = self.totals[draws.indices].T.float()[torch.from_numpy(self.owners[chosen])]
        divisors, scales = (
            torch.from_numpy(x[:, None]).float()
            for x in (np.concatenate(self.divisors)[self.places[chosen]], chance[chosen] ** -0.5)
        )
        return torch.cat(parts, dim=1).addcmul_(divisors, totals, value=-1).mul_(scales)

    def _pieces(self, sums: SampleSum, owners: Indices, draws: _Draws) -> Iterator["_Pieces"]:
        """The terms of `sums`, whose rows belong to the sets `owners`, for each batch of draws."""
        sets = torch.tensor(owners, device=sums.device)
        scales = (self.scales[draws.indices] / sums.unit).clamp(max=1e37).float().to(sums.device)

        def chunks(batch: Batch, own: Tensor) -> Iterator[tuple[slice, Tensor]]:
            for rows in sums.chunks(batch):
                yield rows, own.index_select(0, sets[rows]).mul_(sums.summands(batch, rows))

        widths = list(map(batch_size, draws.batches))
        for batch, own in zip(draws.batches, scales.split(widths), strict=True):
            yield _Pieces(len(own), chunks(batch, own.T.contiguous()))


class _Pieces(NamedTuple):
    """The terms at `width` draws, in chunks: some rows, and their terms as (rows, width)."""

    width: int
    chunks: Iterator[tuple[slice, Tensor]]


class _EmulatorTerms:
    """The terms of a p_det emulator. Its independent errors take the place of the injections."""

    rows = 0

    def __init__(self, selection: PDetSums, expected: Tensor) -> None:
        self.selection, self.expected = selection, expected.cpu()

    def survey(self, draws: _Draws) -> tuple[Tensor, Array]:
        terms = self._terms(self.selection, draws)
        in_slots = terms.new_zeros(2 * _PROJECTIONS, terms.shape[1])
        in_slots.index_add_(0, torch.from_numpy(_slots(len(terms), 0)), terms)
        return _signed(in_slots), np.zeros(0)

    def chosen(self, quick: Likelihood, spread: Array, draws: _Draws) -> Tensor:
        """All of the terms, since there are only about a hundred."""
        assert isinstance(quick.selection, PDetSums)
        return self._terms(quick.selection, draws).float()

    def _terms(self, selection: PDetSums, draws: _Draws) -> Tensor:
        """(errors, draws), whose squares add up to the emulator's part of the variance of ln L."""
        errors = torch.cat([selection.errors(batch) for batch in draws.batches]).cpu()
        return (errors * self.expected[draws.indices, None]).T


def _seed(samples: Samples) -> int:
    """A number that depends only on the samples, and not on their event's name or position."""
    return int(fingerprint(samples["mass_ratio"][:64], samples.prior[:64]), 16)


def _slots(count: int, seed: int) -> Indices:
    """A random slot for each of `count` terms. Every projection has a + slot and a − slot."""
    return np.random.default_rng(seed).integers(2 * _PROJECTIONS, size=count)


def _signed(in_slots: Tensor) -> Tensor:
    """The projections, from the sums in the slots. They keep sums of squares on average."""
    return in_slots[:_PROJECTIONS] - in_slots[_PROJECTIONS:]
