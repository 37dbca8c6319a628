"""Sums over a few samples that reproduce the sums over all of them.

Over the region that a sampler explores, summands are far from independent: samples that lie close
together rise and fall together. So a few hundred of an event's samples, with fitted weights, give
nearly the same sum as all of them, however many those are. The weights stay positive and close to
those of plain thinning, so far from that region the sum is noisy but still sensible.

The region is given by a *guide*: some hundreds of hyper-parameter points that cover it. Rows are
picked at random, the more likely the more they vary over the guide. Ridge regression then adjusts
their weights, so that they reproduce the full sums at the guide's points.
"""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.integrals.integrand import GRAIN, Indices, Integrand
from flowpop.integrals.integrator import Batch, SampleSum, batches
from flowpop.integrals.tables import Tables
from flowpop.integrals.tabulated import Tabulated
from flowpop.population.priors import Hyper, batch_size, select

# The points of the guide at which each row's importance is measured.
_IMPORTANCE_POINTS = 128
# The regression can make up for a summand that is linear in λ, so such a row counts only this much.
_SMOOTH_SHARE = 0.1
# This share of the rows is picked evenly, for the sake of places far from the guide.
_EVEN_SHARE = 0.15
# The ridge penalty, which holds the weights near those of plain thinning.
_RIDGE = 1e-3
# No point of the guide may weigh in the fit more than this many times the upper quartile.
_MOST_WEIGHT = 3
# The tables' error at a point of the guide is a rare one above this many times the upper quartile.
_RARE_ERROR = 12
# No weight is lowered by more than this factor, so that every sum stays positive.
_LEAST_MULTIPLE = 0.02
# Bands are fitted in groups of about this many (row, point) pairs, which stay in the CPU's cache.
_PAIRS_AT_ONCE = 2**20
# The points of the guide that are left out of the fit, to measure its error.
_HELD_OUT = 128
# The rows that a band gets at first. It gets up to twice as many if the error is too large.
_ROWS = 192
# Channels alone make each summand nearly linear in a few weights, so fewer rows stand for all.
_ROWS_OF_CHANNELS = 64
# A variance needs less accuracy than a sum, so Σw² is fitted at only this many points.
_POINTS_FOR_SQUARES = 512


def thinned(integrand: Integrand, count: int, importance: Array | None = None) -> Integrand:
    """About `count` rows of each set, picked from light to heavy: evenly, or by `importance`."""
    importance = (integrand.weights > 0).astype(float) if importance is None else importance
    count = -(-count // GRAIN) * GRAIN
    rows, chance, starts = pick_rows(importance, integrand.starts, count)
    return integrand.take(rows, chance, starts)


class Guide:
    """Some hundreds of points, in batches that keep their tables for every sum that is fitted.

    Args:
        points: They cover the region where the reduced sums must hold, in random order.
        most_points: The largest batch that the sums over every sample take.

    Attributes:
        held_out: The points that measure a fit's error.
        fitted: All of the others.
        pieces: The same, in batches of `most_points`.
        first: The few of them at which each row's importance is measured.
    """

    def __init__(self, points: Hyper, most_points: int) -> None:
        self.held_out = Batch(select(points, slice(_HELD_OUT)))
        self.fitted = Batch(select(points, slice(_HELD_OUT, None)))
        self.pieces = list(batches(self.fitted, most_points))
        self.first = Batch(select(self.fitted, slice(_IMPORTANCE_POINTS)))


class Reduction:
    """Reduces the sums of `full` to any size. It keeps each row's importance, and the full sums.

    Args:
        full: The sums over every sample.
        guide: Where the reduced sums must hold.
        bands: The number of bands of mass that each set is cut into. Each band is fitted
            on its own, which keeps the fits small for a set that needs many rows.
    """

    @torch.no_grad()
    def __init__(self, full: SampleSum, guide: Guide, bands: int = 1) -> None:
        self.full, self.integrand, self.guide = full, full.integrand, guide
        self.importance = _importance(full, guide.first)
        self.starts = _band_starts(self.importance, self.integrand.starts, bands)
        self.truth = torch.cat([full.sums(b, self.starts) for b in guide.pieces], 2)
        owners = np.searchsorted(self.integrand.starts, self.starts[:-1], side="right") - 1
        self.owners = torch.tensor(owners, device=full.device)
        self.totals = self.truth.new_zeros(2, self.integrand.set_count, self.truth.shape[2])
        self.totals.index_add_(1, self.owners, self.truth)

    @torch.no_grad()
    def reduced(self, count: int, tables: Tables) -> Tabulated:
        """Sums over `count` rows of each band, which read `tables`."""
        rows, chance, starts = pick_rows(self.importance, self.starts, count, pad_to=count)
        set_starts = starts[np.searchsorted(self.starts, self.integrand.starts)]
        plain = self.integrand.take(rows, chance, set_starts)
        sums, accurate, batch = Tabulated(plain, tables), self.full.on(plain), self.guide.fitted
        square_weights = torch.tensor(plain.square_weights, dtype=torch.float32, device=sums.device)
        square_weights = square_weights.view(-1, count, 1)
        pairs = _PAIRS_AT_ONCE if sums.device.type == "cpu" else sums.elements
        at_once = max(pairs // (count * batch_size(batch)), 2)
        multiples: tuple[list[Tensor], list[Tensor]] = [], []
        for first in range(0, len(self.owners), at_once):
            bands = slice(first, min(first + at_once, len(self.owners)))
            own = slice(bands.start * count, bands.stop * count)
            read = sums.summands(batch, own)
            true = torch.cat([accurate.summands(piece, own) for piece in self.guide.pieces], 1)
            values = _without_rare_errors(*(x.unflatten(0, (-1, count)) for x in (read, true)))
            squares = values[..., :_POINTS_FOR_SQUARES].square() * square_weights[bands]
            for fitted_so_far, summands, truth, totals in zip(
                multiples, (values, squares), self.truth, self.totals, strict=True
            ):
                # Errors count relative to the whole set's sum.
                scale = totals[self.owners[bands], : summands.shape[2]]
                scale = torch.where(scale > 1e-30, 1 / scale, 0)
                target = truth[bands, : summands.shape[2]] * scale
                shares = summands * scale[:, None].float()
                fitted_so_far.append(_fit_multiples(shares, target.float()))
        for_sums, for_squares = (torch.cat(x).flatten().double().cpu().numpy() for x in multiples)
        fitted = replace(
            plain,
            weights=plain.weights * for_sums,
            square_weights=plain.square_weights * for_squares / for_sums**2,
        )
        return Tabulated(fitted, tables)


def _without_rare_errors(read: Tensor, true: Tensor) -> Tensor:
    """The summands that are `read` from coarse tables, or the `true` ones where those are far off.

    Both are (bands, rows, points). The fit makes up for whatever error it sees in the tables. That
    helps with their usual error. But a rare one, as at a very narrow peak, would bend every set's
    weights in the same place, and the sampler would find a false peak of ln L there.
    """
    errors = ((read - true).abs().sum(1) / true.sum(1)).nan_to_num(0)
    return torch.where((errors > _RARE_ERROR * _upper_quartile(errors))[:, None], true, read)


def _upper_quartile(values: Tensor) -> Tensor:
    return values.sort(-1).values[..., [values.shape[-1] * 3 // 4]]


def _importance(full: SampleSum, batch: Batch) -> Array:
    """How much each row adds to the error of thinning, with a floor."""
    integrand = full.integrand
    totals = full.sums(batch)[0]
    inverse = torch.where(totals > full.least_sum, 1 / totals, 0).float()
    owners = torch.tensor(integrand.owners, device=full.device)
    # The fit follows changes that are linear in λ, so a row matters by the rest of its change.
    values = torch.column_stack(list(batch.values())).cpu()
    features = torch.cat([values[:, :1] ** 0, values - values.mean(0)], dim=1)
    basis = torch.linalg.qr(features[:, features.abs().amax(0) > 1e-12][:, : len(values) // 3]).Q
    basis = basis.to(full.device, torch.float32)
    shares = []
    for rows in full.chunks(batch):
        own = full.summands(batch, rows) * inverse[owners[rows]]
        linear = (1 - _SMOOTH_SHARE**2) * (own @ basis).square().sum(1)
        shares.append((own.square().sum(1) - linear).clamp(min=0).sqrt())
    typical = torch.cat(shares).double().cpu().numpy() if shares else np.zeros(0)
    mixed, sets = np.zeros(len(integrand)), integrand.owners
    for part, share in ((typical, 1 - _EVEN_SHARE), (np.sign(integrand.weights), _EVEN_SHARE)):
        sums = np.bincount(sets, part, integrand.set_count)
        mixed += share * part / np.where(sums > 0, sums, 1)[sets]
    return mixed


def _band_starts(importance: Array, starts: Indices, bands: int) -> Indices:
    """Cuts that divide each set into `bands` of equal importance."""
    cuts = [starts]
    for first, last in pairwise(starts) if bands > 1 else ():
        if last > first:
            cumulative = np.cumsum(importance[first:last])
            inner = np.searchsorted(cumulative, cumulative[-1] * np.arange(1, bands) / bands)
            cuts.append(first + inner // GRAIN * GRAIN)
    return np.unique(np.concatenate(cuts))


def pick_rows(
    importance: Array, starts: Indices, count: int, pad_to: int = GRAIN
) -> tuple[Indices, Array, Indices]:
    """Up to `count` rows of each band, by systematic sampling in proportion to `importance`.

    Returns the rows, the chance that each had, and where each band starts among them. Rows that
    only pad a band to a multiple of `pad_to` have an infinite chance, and so no weight.
    """
    rows, chances = [np.zeros(0, np.intp)], [np.zeros(0)]
    for first, last in pairwise(starts):
        own = importance[first:last]
        chance = (own > 0).astype(float)
        if chance.sum() > count:
            # Rows that are certain leave their excess to the others.
            certain = np.zeros(len(own), dtype=bool)
            for _ in range(8):
                chance = np.minimum(own * (count - certain.sum()) / own[~certain].sum(), 1)
                if (certain == (certain := chance >= 1)).all():
                    break
        picked = np.flatnonzero(np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0))[:count]
        padding = -len(picked) % pad_to if len(picked) or first == last else pad_to
        rows.append(
            first + np.pad(picked, (0, padding), mode="edge" if len(picked) else "constant")
        )
        chances.append(np.pad(chance[picked], (0, padding), constant_values=np.inf))
    return np.concatenate(rows), np.concatenate(chances), np.cumsum([len(own) for own in rows])


def _fit_multiples(shares: Tensor, truth: Tensor) -> Tensor:
    """Positive multiples, near 1, that make `shares` (..., rows, points) add up to `truth`."""
    # At a few points one sample may make up most of a sum. They must not take over the fit.
    sizes = shares.clamp(max=1e6).norm(dim=-2) + (truth - shares.sum(-2)).abs()
    usual = _MOST_WEIGHT * _upper_quartile(sizes)
    damping = torch.where(sizes > usual, usual / sizes, 1.0)
    shares, truth = shares.clamp(max=1e6) * damping[..., None, :], truth * damping
    gram = shares @ shares.mT
    projection = shares @ (truth - shares.sum(-2))[..., None]
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    ridge = _RIDGE * diagonal.mean(-1, keepdim=True) + 1e-30
    held = torch.zeros_like(diagonal)
    for _ in range(3):
        # A multiple that came out too low is held at its floor, and the others are fitted again.
        system = gram + torch.diag_embed(ridge + held)
        root = torch.linalg.cholesky_ex(system).L
        change = torch.cholesky_solve(projection + (held * (_LEAST_MULTIPLE - 1))[..., None], root)
        multiples = 1 + change[..., 0].nan_to_num(0, 0, 0)
        held = torch.where(multiples < _LEAST_MULTIPLE, 1e4 * ridge, held)
    # Raising the last few to their floor would leave every sum too high.
    multiples = multiples.clamp(min=_LEAST_MULTIPLE)
    fitted = (multiples * shares.sum(-1)).sum(-1, keepdim=True)
    return multiples * (truth.sum(-1, keepdim=True) / fitted).nan_to_num(1, 1, 1).clamp(0.5, 2)


@torch.no_grad()
def reduce_to_tolerance(
    full: SampleSum,
    tables: Tables,
    guide: Guide,
    sensitivity: Array,
    tolerance: float,
    bands: int = 1,
    refinement: int = 1,
) -> Tabulated:
    """Reduced sums with enough rows for an error in ln L of about `tolerance` nats.

    Even where every sample is kept, the fitted weights make up for most of the tables' error.

    Args:
        full: The sums over every sample.
        tables: What the reduced sums read.
        guide: Points near the posterior.
        sensitivity: How much ln L changes with the logarithm of each set's sum.
        tolerance: The rms error to aim for.
        bands: See `Reduction`.
        refinement: Multiplies the number of rows.
    """
    if not len(full.integrand):
        return Tabulated(full.integrand, tables)
    truth = full(guide.held_out).log_value
    weights = torch.tensor(sensitivity, device=full.device)
    model = full.integrand.model
    has_formulas = model.subpopulations.keys() - model.channels
    rows = refinement * (_ROWS if has_formulas else _ROWS_OF_CHANNELS)
    # More bands than this would have more rows than the full sums.
    bands = min(bands, math.ceil(len(full.integrand) / full.integrand.set_count / rows))
    reduction = Reduction(full, guide, bands)
    reduced = reduction.reduced(rows, tables)
    errors = (reduced(guide.held_out).log_value - truth).nan_to_num(0, 1, -1) @ weights
    # Nine errors in ten lie within 1.64 deviations, and this ignores the guide's far tail.
    excess = errors.abs().quantile(0.9).item() / 1.64 / tolerance
    if excess <= 1 or len(reduced.integrand) >= len(full.integrand):
        return reduced
    # The error falls about in proportion to the rows.
    return reduction.reduced(GRAIN * math.ceil(rows * min(excess, 2) / GRAIN), tables)
