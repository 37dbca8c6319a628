"""Each sample's and each injection's first-order term u_j(λ) in ln L. See `propagation.py`."""

from collections.abc import Iterator, Mapping, Sequence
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

# A variance from this many random projections is good to 4%.
_PROJECTIONS = 1024
# About this many rows of each kind stand for all of them in `project`.
_CHOSEN_ROWS = 4096
# This share of them is chosen evenly, for the sake of draws that the survey did not see.
_EVEN_SHARE = 0.2


class Survey(NamedTuple):
    """What one pass over every sample gives.

    Attributes:
        means: ⟨u_j⟩ from each half of the draws, (2, samples).
        sketch: Its random projections, (2, projections).
        spreads: For the events and for the selection, each row's variance over the draws.
    """

    means: Array
    sketch: Array
    spreads: list[Array]


class _Draws(NamedTuple):
    """Some draws' indices, and their parameters in batches whose tables all sums share."""

    indices: Tensor
    batches: list[Batch]


class Influences:
    """The terms u_j of the events' samples and of the selection, at some draws.

    Args:
        likelihood: One that sums over every sample.
        quick: Any sum of the same model. Its kind, with coarser tables, is used by `project`.
        hyper: The draws.
        terms: The parts of `likelihood` there.
        events: Each event's samples.
        injections: The found injections.
        reference_shares: For each marginal event, by its index, each sample's share of E(λ0).

    Attributes:
        rows: The number of samples and injections inside the population's support.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        quick: SampleSum,
        hyper: Hyper,
        terms: Terms,
        events: Sequence[Samples],
        injections: Samples,
        reference_shares: Mapping[int, Array],
    ) -> None:
        assert isinstance(likelihood.events, SampleSum)
        self._hyper, self._quick = hyper, quick
        log_rate = hyper["rate"].log()[:, None]
        log_odds = likelihood.p_astro.log() - likelihood.log_reference
        # An event's sum is divided by another over the same samples, whose noise cancels its own:
        # by E(λ0) for a marginal event, and otherwise by the sum of the weights.
        divisors = [reference_shares.get(n, _weight_shares(own)) for n, own in enumerate(events)]
        slopes = log_rate + log_odds - terms.event_log_likelihood
        self._kinds: list[_Sums | _Emulated] = [
            _Sums(likelihood.events, events, slopes, terms.p_astro, divisors)
        ]
        selection = likelihood.selection
        if isinstance(selection, SampleSum):
            # Each of the many injections that were not found has a share of the draw too.
            shares = [np.full(len(injections), 1 / selection.integrand.draws[0])]
            expected = terms.expected[:, None]
            self._kinds.append(_Sums(selection, [injections], log_rate, expected, shares))
        else:
            assert isinstance(selection, PDetSums)
            self._kinds.append(_Emulated(selection, terms.expected))
        self.rows = sum(kind.rows for kind in self._kinds)

    def _draws(self, indices: Tensor) -> _Draws:
        hyper = select(self._hyper, indices.to(self._quick.device))
        return _Draws(indices, list(batches(hyper, self._quick.most_points)))

    def survey(self, draws: Tensor, halves: Tensor) -> Survey:
        """The means of all terms over these `draws`, under two sets of weights (draws, 2)."""
        chosen = self._draws(draws)
        parts = [kind.survey(chosen, halves) for kind in self._kinds]
        return Survey(
            np.concatenate([part.means for part in parts], axis=1),
            np.sum([part.sketch for part in parts], axis=0),
            [spread for part in parts for spread in part.spreads],
        )

    def project(self, survey: Survey, draws: Tensor, weights: Tensor) -> Array:
        """Sums of u_j over `draws` under `weights` (2, draws, quantities), as (2, j, quantities).

        Only some j are chosen, and they are scaled to keep the sum of squares over j.
        """
        chosen, flat = self._draws(draws), weights.movedim(0, 1).flatten(1)
        pairs = zip(self._kinds, survey.spreads, strict=True)
        sums = np.concatenate([kind.project(self._quick, own, chosen, flat) for kind, own in pairs])
        return sums.reshape(len(sums), 2, -1).swapaxes(0, 1)


class _Sums:
    """The terms of one sum over samples, up to their sign.

    Args:
        sums: The integrator.
        sets: The samples of each of its sets.
        log_slopes: ln |d ln L / d(a set's sum)|, (draws, sets).
        totals: What a set's terms add up to, (draws, sets).
        divisors: For each set, each sample's share of what its sum is divided by.
    """

    def __init__(
        self,
        sums: SampleSum,
        sets: Sequence[Samples],
        log_slopes: Tensor,
        totals: Tensor,
        divisors: Sequence[Array],
    ) -> None:
        self.sums, self.sets, self.totals = sums, sets, totals.cpu()
        self.divisors, integrand = np.concatenate(divisors), sums.integrand
        log_scale = torch.tensor(integrand.log_scale, device=sums.device)
        self.scales = (log_slopes + log_scale).exp().nan_to_num(0, 0).cpu()
        self.firsts = np.cumsum([0, *map(len, sets)])
        self.owners, self.rows = integrand.owners, len(integrand)
        # Where each row of the integrand lies among the samples of all sets.
        self.places = self.firsts[self.owners] + integrand.rows

    def _terms(
        self, sums: SampleSum, owners: Indices, draws: _Draws
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Pieces (rows, draws) of the terms, each after its rows and its place among `draws`."""
        sets, done = torch.tensor(owners, device=sums.device), 0
        scales = (self.scales[draws.indices] / sums.unit).clamp(max=1e37).float().to(sums.device)
        for batch in draws.batches:
            columns = slice(done, done := done + batch_size(batch))
            own = scales[columns].T.contiguous()
            for rows in sums.chunks(batch):
                summands = sums.summands(batch, rows)
                yield rows, columns, own.index_select(0, sets[rows]).mul_(summands)

    def survey(self, draws: _Draws, halves: Tensor) -> Survey:
        weights = halves.to(self.sums.device, torch.float32)
        means, squares = weights.new_zeros(self.rows, 2), weights.new_zeros(self.rows)
        for rows, columns, terms in self._terms(self.sums, self.owners, draws):
            means[rows] += terms @ weights[columns]
            squares[rows] += torch.linalg.vector_norm(terms, dim=1).square() / len(halves)
        spread = (squares - means.mean(1).square()).clamp(min=0.01 * squares)
        totals = (halves.T @ self.totals[draws.indices]).numpy()
        centred = -np.repeat(totals, np.diff(self.firsts), axis=1) * self.divisors
        for own, half in zip(centred, means.T.cpu().numpy(), strict=True):
            own += np.bincount(self.places, half, len(own))
        slots = np.concatenate([_slots(len(own), _seed(own)) for own in self.sets])
        return Survey(centred, _sketch(centred, slots), [spread.double().cpu().numpy()])

    def project(self, quick: SampleSum, spread: Array, draws: _Draws, weights: Tensor) -> Array:
        integrand = self.sums.integrand
        share = (1 - _EVEN_SHARE) * spread / (spread.sum() or 1) + _EVEN_SHARE / max(self.rows, 1)
        chance = np.minimum(_CHOSEN_ROWS * share * (integrand.weights > 0), 1)
        chosen = np.flatnonzero(np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0))
        if not len(chosen):
            return weights[:0].numpy()
        rows = np.pad(chosen, (0, -len(chosen) % GRAIN), mode="edge")
        sums = quick.on(integrand.take(rows, np.ones(len(rows)), np.array([0, len(rows)])))
        single = weights.to(sums.device, torch.float32)
        totals = single.new_zeros(len(rows), weights.shape[1])
        for own, columns, terms in self._terms(sums, self.owners[rows], draws):
            totals[own] += terms @ single[columns]
        of_sets = (self.totals[draws.indices].T @ weights).numpy()[self.owners[chosen]]
        cancelled = self.divisors[self.places[chosen], None] * of_sets
        return (totals[: len(chosen)].cpu().numpy() - cancelled) / np.sqrt(chance[chosen, None])


class _Emulated:
    """The terms of a p_det emulator: its independent errors take the place of the injections."""

    rows = 0

    def __init__(self, selection: PDetSums, expected: Tensor) -> None:
        self.selection, self.expected = selection, expected.cpu()

    def _terms(self, selection: PDetSums, draws: _Draws) -> Tensor:
        """(errors, draws), whose squares add up to the emulator's variance of ln L."""
        errors = torch.cat([selection.errors(batch) for batch in draws.batches]).cpu()
        return (errors * self.expected[draws.indices, None]).T

    def survey(self, draws: _Draws, halves: Tensor) -> Survey:
        means = (self._terms(self.selection, draws) @ halves).T.numpy()
        return Survey(means, _sketch(means, _slots(means.shape[1], 0)), [np.zeros(0)])

    def project(self, quick: SampleSum, spread: Array, draws: _Draws, weights: Tensor) -> Array:
        return (self._terms(self.selection, draws) @ weights).numpy()


def _weight_shares(samples: Samples) -> Array:
    """Each sample's share of the weights. A lone one cannot show its scatter: none cancels."""
    return samples.weight / samples.weight.sum() * np.isfinite(samples.independent_draws)


def _seed(samples: Samples) -> int:
    """A number that the samples decide, whatever their event's name or place in the list."""
    return int(fingerprint(samples["mass_ratio"][:64], samples.prior[:64]), 16)


def _slots(count: int, seed: int) -> Indices:
    """For each of `count` terms, a random projection and a sign, as one number."""
    return np.random.default_rng(seed).integers(2 * _PROJECTIONS, size=count)


def _sketch(halves: Array, slots: Indices) -> Array:
    """Terms added into projections with random signs, which keeps sums of squares on average."""
    sums = np.stack([np.bincount(slots, half, 2 * _PROJECTIONS) for half in halves], dtype=float)
    return sums[:, :_PROJECTIONS] - sums[:, _PROJECTIONS:]
