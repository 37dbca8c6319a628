"""How ln L changes when it is summed over only half of the samples, or half of the injections.

A half differs from the whole as much as the whole differs from the truth, in its scatter and in its
bias. So the halves show what Monte Carlo noise does to a posterior, with nothing linearised.

Each set of samples is dealt at random into parts, and every part is summed once. A half is then a
choice of half of each set's parts, so one pass over the samples gives many pairs of halves.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.devices import full_precision
from flowpop.emulators.pdet_sums import PDetSums
from flowpop.integrals.integrand import GRAIN, Indices
from flowpop.integrals.integrator import Batch, Integrator, SampleSum, batches, integrate
from flowpop.likelihood import Terms
from flowpop.population.priors import Hyper
from flowpop.sums.divisors import event_divisors, injection_divisors
from flowpop.sums.study import Study

# The number of ways to cut the data in two.
_CUTS = 32
# The parts of each event, and of the injections. Those are a single set, so they need more parts
# for their cuts to be nearly independent.
_EVENT_PARTS, _INJECTION_PARTS = 8, 64
# The rows are copied into their parts about this many at a time, to bound the memory.
_ROWS_AT_ONCE = 2**20
# A half with none of an event's sum gets this share of it, so that its ln L is finite.
_LEAST_RATIO = 1e-6


@torch.no_grad()
@full_precision()
def event_changes(study: Study, sums: SampleSum, hyper: Hyper, terms: Terms) -> Tensor:
    """ln L with half of each event's samples, less ln L with all of them, (draws, halves).

    Args:
        study: The analysis.
        sums: Sums over all of its events' samples.
        hyper: The draws.
        terms: The parts of ln L there.
    """
    changes = torch.stack([own.sum(1) for own in _changes(study, sums, hyper, terms.p_astro)], 1)
    if pools := study.pools:
        # Few samples also bias each candidate's E(λ) / E(λ0). That adds up over a pool's members,
        # and halving the pool's own rows does not show it.
        some, own = replace(study, events=pools.some), sums.on(pools.of_some.events.integrand)
        p_astro = pools.of_some.of_events(integrate(own, hyper), hyper["rate"]).p_astro
        bias = (
            sum(_changes(some, own, hyper, p_astro), torch.zeros_like(p_astro)) / changes.shape[1]
        )
        changes = changes + (bias @ bias.new_tensor(pools.multiples))[:, None]
    return changes.double()


def _changes(study: Study, sums: SampleSum, hyper: Hyper, p_astro: Tensor) -> Iterator[Tensor]:
    """For each half, the change of each event's term, (draws, events)."""
    p_astro = p_astro.float()
    random, divisors = np.random.default_rng(0), event_divisors(study)
    dealt = [random.permutation(len(own)) % _EVENT_PARTS for own in divisors]
    for ratio in _ratios(sums, hyper, dealt, divisors, _EVENT_PARTS):
        yield (1 - p_astro + p_astro * ratio).clamp(min=_LEAST_RATIO).log()


@torch.no_grad()
@full_precision()
def selection_changes(study: Study, selection: Integrator, hyper: Hyper, terms: Terms) -> Tensor:
    """The same for half of the injections, (draws, halves).

    A p_det emulator is not trained again on each half. To first order, that would move its VT
    by each of its independent errors, with a random sign.
    """
    if isinstance(selection, PDetSums):
        pieces = batches(hyper, selection.most_points)
        errors = torch.cat([selection.all_errors(batch) for batch in pieces])
        signs = np.random.default_rng(1).choice([-1.0, 1.0], (errors.shape[1], _CUTS))
        signs = np.stack([signs, -signs], axis=2).reshape(len(signs), -1)
        growth = errors @ torch.tensor(signs, device=errors.device)
    else:
        assert isinstance(selection, SampleSum)
        # How many were found is random too, so the parts are not made equally large.
        count = len(study.injections.samples)
        dealt = [np.random.default_rng(2).integers(_INJECTION_PARTS, size=count)]
        ratios = _ratios(selection, hyper, dealt, injection_divisors(study), _INJECTION_PARTS)
        growth = torch.cat(list(ratios), 1).double() - 1
    return -terms.expected[:, None] * growth


def _ratios(
    sums: SampleSum, hyper: Hyper, dealt: list[Indices], divisors: Sequence[Array], parts: int
) -> Iterator[Tensor]:
    """For each half, every set's estimate over that from the whole set, (draws, sets).

    For each set, `dealt` holds each sample's part, and `divisors` its share of what the set's sum
    is divided by. The rest of that, which is the missed injections, is shared evenly.
    """
    random, integrand = np.random.default_rng(parts), sums.integrand
    firsts = np.cumsum([0, *map(len, dealt)])
    row_parts = np.concatenate(dealt)[firsts[integrand.owners] + integrand.rows]
    pieces = list(batches(hyper, sums.most_points))  # They keep their tables for every group.
    groups = np.array_split(np.arange(parts), min(len(integrand) // _ROWS_AT_ONCE + 1, parts))
    in_parts = torch.cat([_part_sums(sums, pieces, row_parts, group) for group in groups], 2)
    shares = (in_parts / in_parts.sum(2, keepdim=True)).float()
    divided = np.stack([np.bincount(*pair, parts) for pair in zip(dealt, divisors, strict=True)])
    divided = divided + (1 - divided.sum(1, keepdims=True)).clip(min=0) / parts

    for _ in range(_CUTS):
        first = random.permuted(np.tile(np.arange(parts) % 2, (len(dealt), 1)), axis=1)
        for half in (first, 1 - first):
            kept, divisor = (torch.tensor(x).to(shares) for x in (half, (half * divided).sum(1)))
            # A set of one sample cannot be halved, and one with no sum has nothing to halve.
            yield ((shares * kept).sum(2) / divisor).nan_to_num(1, 1)


def _part_sums(sums: SampleSum, pieces: list[Batch], row_parts: Indices, group: Indices) -> Tensor:
    """Each set's sum over each of the consecutive parts in `group`, (draws, sets, parts)."""
    integrand = sums.integrand
    rows = np.flatnonzero((row_parts >= group[0]) & (row_parts <= group[-1]))
    places = integrand.owners[rows] * len(group) + row_parts[rows] - group[0]
    counts = np.bincount(places, minlength=integrand.set_count * len(group))
    # Each part is padded with weightless copies of the first row.
    padding = np.repeat(np.arange(len(counts)), -counts % GRAIN)
    order = np.argsort(np.concatenate([places, padding]), kind="stable")
    starts = np.cumsum([0, *(counts + -counts % GRAIN)])
    chance = np.where(order < len(rows), 1.0, np.inf)
    parted = integrand.take(np.pad(rows, (0, len(padding)))[order], chance, starts[:: len(group)])
    own = sums.on(parted)
    totals = torch.cat([own.sums(batch, starts)[0] for batch in pieces], 1)
    return totals.T.unflatten(1, (-1, len(group)))
