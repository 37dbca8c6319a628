r"""Pooling faint candidates, so that a run's cost follows the signals and not the candidates.

Up to a constant, a candidate adds $\ln(1 + x_i)$ to ln L, with $x_i$ its odds of being a signal.
If those are small, many candidates together add nearly $K \ln(1 + \sum c_i x_i / K)$. That is a
single sum over all of their samples, for which a few thousand can stand.

Let $p_i$ be a candidate's p_astro under the posterior, and $K = (\sum p_i)^2 / \sum p_i^2$. With
$c_i = (1 - p_i) / (1 - \sum p_i / K)$, the pool has the right slope in every $x_i$ there, and the
right curvature if they all change alike.

So a run treats a pool like one event. The certificate then restores every candidate's own term.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.data.samples import Event, Samples
from flowpop.files import fingerprint
from flowpop.integrals.integrand import Indices, Integrand, sort_key
from flowpop.integrals.integrator import Batch, SampleSum
from flowpop.integrals.reduction import pick_rows
from flowpop.likelihood import Likelihood
from flowpop.population.priors import Hyper, batch_size
from flowpop.sums.base import Sums
from flowpop.sums.study import Pools, Study

# Pooling starts when more than this many candidates are more likely noise than signals.
_MOST_UNPOOLED = 256
# A candidate is pooled if its odds are below this. A pool holds about one expected signal.
_FAINT_ODDS = 0.1
# The rows that stand for a pool: while the posterior is being located, and after that.
_FIRST_ROWS, _ROWS = 256, 4096
# This share of them is picked evenly within each candidate, for the sake of the posterior's tails.
_EVEN_SHARE = 0.2
# The posterior draws at which each candidate's odds are measured.
_DRAWS = 32
# The number of `Pools.some`.
_COMPARED = 512


def needs_pools(exact: Likelihood) -> bool:
    """Whether there are so many faint candidates that they should be pooled."""
    return int((exact.p_astro < 0.5).sum()) > _MOST_UNPOOLED


@torch.no_grad()
def pooled(study: Study, first: Sums | None = None, points: Tensor | None = None) -> Study:
    """`study`, with pools in place of the candidates that are faint.

    Args:
        study: An analysis with no pools.
        first: Sums that have located its posterior. Without them, the pools are rough ones, of the
            candidates that are faint under the reference population.
        points: Shuffled points of that posterior, on the unit cube.
    """
    whole, rows = study.exact, study.exact.events.integrand
    p_astro, owners = whole.p_astro.cpu().numpy(), rows.owners
    with np.errstate(divide="ignore"):
        odds = p_astro / (1 - p_astro)
    # Times its row's weight, the population's density and the rate, this is a row's part of x.
    factors = np.where(p_astro < 1, odds, 0) * np.exp(rows.log_scale - _array(whole.log_reference))
    importance = _shares(np.sign(rows.weights), owners)
    if first and points is not None:
        draws = first.posterior.hyper(points[:_DRAWS])
        parts = factors[owners] * _mean_summands(first.full.events.on(rows), draws)
        odds = np.where(p_astro < 1, np.bincount(owners, parts, len(odds)), np.inf)
        importance = _EVEN_SHARE * importance + (1 - _EVEN_SHARE) * _shares(parts, owners)
    single, faint = np.flatnonzero(odds >= _FAINT_ODDS), np.flatnonzero(odds < _FAINT_ODDS)
    if not odds[faint].any() or not np.diff(rows.starts)[faint].any():
        return study

    # Candidates of like mass rise and fall together, which keeps K right as the population changes.
    log_mass = np.bincount(owners, importance * np.log(rows.sources["mass_1_source"]), len(odds))
    faint = faint[np.argsort(log_mass[faint], kind="stable")]
    total = np.cumsum(odds[faint])
    pool = np.searchsorted(np.linspace(0, total[-1], int(total[-1]) + 2)[1:-1], total)

    def summed(values: Array) -> np.ndarray:
        return np.bincount(pool, values[faint])

    chances = 1 - 1 / (1 + odds)
    counts = summed(chances) ** 2 / summed(chances**2)
    factors[faint] *= (1 - chances[faint]) / (1 - summed(chances) / counts)[pool]
    importance *= np.where(odds < _FAINT_ODDS, odds, 0)[owners]
    most = _ROWS if first else _FIRST_ROWS
    sets = _merged(rows, single, faint, pool, importance, factors, most)
    draws_behind = summed(odds) ** 2 / summed(odds**2 / rows.draws).clip(min=1e-300)
    sets = replace(sets, draws=np.r_[rows.draws[single], draws_behind])

    # With these, `Likelihood.combine` gives Σ ln(1 − p) + K ln(1 + Σcx / K).
    each = -np.expm1(summed(np.log1p(-np.where(p_astro < 1, p_astro, 0))) / counts)
    log_reference = np.log(counts * each / (1 - each))
    exact = replace(
        whole,
        events=whole.events.on(sets),
        p_astro=whole.p_astro.new_tensor(np.r_[p_astro[single], counts * each]),
        log_reference=whole.p_astro.new_tensor(
            np.r_[_array(whole.log_reference)[single], log_reference]
        ),
        counts=whole.p_astro.new_tensor(np.r_[np.ones(len(single)), counts]),
    )
    entries = np.empty(len(odds), dtype=np.intp)
    entries[single], entries[faint] = np.arange(len(single)), len(single) + pool
    some, chance, _ = pick_rows(odds[faint], np.array([0, len(faint)]), _COMPARED, pad_to=1)
    some = faint[some]
    stand_ins = [_stand_in(sets, len(single) + n, n + 1) for n in range(len(counts))]
    return replace(
        study,
        events=[*(study.events[index] for index in single), *stand_ins],
        exact=exact,
        key=fingerprint(study.key, entries, sets.rows),
        pools=Pools(
            study,
            entries,
            len(single),
            [study.events[n] for n in some],
            _only(whole, some),
            1 / chance,
        ),
    )


def pooled_again(sums: Sums, points: Tensor) -> Study:
    """The study of `sums`, with any pools made anew for a posterior that is now at `points`."""
    pools = sums.study.pools
    return pooled(pools.unpooled, sums, points) if pools else sums.study


def _array(tensor: Tensor) -> Array:
    return tensor.cpu().numpy()


def _shares(values: Array, owners: Indices) -> Array:
    """Each of the rows' `values` over the total of its set."""
    return values / np.bincount(owners, values).clip(min=1e-300)[owners]


def _mean_summands(sums: SampleSum, draws: Hyper) -> Array:
    """Each row's summand times the rate, averaged over the `draws`."""
    batch, rates = Batch(draws), draws["rate"] / batch_size(draws) / sums.unit
    parts = [sums.summands(batch, rows).double() @ rates for rows in sums.chunks(batch)]
    return _array(torch.cat(parts).nan_to_num(0, 0))


def _only(whole: Likelihood, sets: Indices) -> Likelihood:
    """The likelihood of only these of its events."""
    own, index = whole.events.integrand.of_sets(sets), torch.as_tensor(sets, device=whole.device)
    p_astro, log_reference = whole.p_astro[index], whole.log_reference[index]
    return replace(whole, events=whole.events.on(own), p_astro=p_astro, log_reference=log_reference)


def _merged(
    rows: Integrand,
    single: Indices,
    faint: Indices,
    pool: Indices,
    importance: Array,
    factors: Array,
    most: int,
) -> Integrand:
    """The `single` sets whole, and then for each pool up to `most` rows whose sum is its Σcx.

    Args:
        rows: Every candidate's samples.
        single: The candidates that keep their own sets.
        faint: The others.
        pool: The pool of each of those, in rising order.
        importance: How likely each row should be to stay.
        factors: What each candidate's sum counts for in its pool.
        most: The rows of a pool.
    """
    sizes, offered = np.diff(rows.starts), rows.rows_of(faint)
    cuts = np.r_[0, np.bincount(pool, sizes[faint]).cumsum()].astype(np.intp)
    picked, chance, starts = pick_rows(importance[offered], cuts, most)
    picked, pools = offered[picked], np.repeat(np.arange(len(cuts) - 1), np.diff(starts))
    order = np.lexsort([sort_key({n: x[picked] for n, x in rows.sources.items()}), pools])
    picked, chance, kept = picked[order], chance[order], rows.rows_of(single)
    sets = rows.take(
        np.r_[kept, picked],
        np.r_[np.ones(len(kept)), chance],
        np.r_[0, sizes[single].cumsum(), len(kept) + starts[1:]],
    )
    weights = sets.weights[len(kept) :] * factors[np.searchsorted(rows.starts, picked, "right") - 1]
    with np.errstate(divide="ignore"):
        log_scale = np.log(np.bincount(pools, weights, len(cuts) - 1))
    return replace(
        sets,
        weights=np.r_[sets.weights[: len(kept)], _shares(weights, pools)],
        rows=np.r_[sets.rows[: len(kept)], np.arange(len(picked)) - starts[pools]],
        log_scale=np.r_[rows.log_scale[single], log_scale],
    )


def _stand_in(sets: Integrand, index: int, number: int) -> Event:
    """The pool that is the set `index`, as an event. Its rows' weights stay in `sets`."""
    rows = slice(*sets.starts[index : index + 2])
    ones = np.ones(rows.stop - rows.start)
    sources = {name: values[rows] for name, values in sets.sources.items()}
    return Event(f"pool {number} of faint candidates", Samples(sources, ones, ones))
