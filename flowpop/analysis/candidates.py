"""A result's table of events: what the inferred population makes of each candidate."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.data.samples import Event
from flowpop.integrals.integrator import Batch, SampleSum
from flowpop.population.priors import Hyper, select
from flowpop.results.statistics import equally_weighted
from flowpop.sums.base import Sums
from flowpop.validation.findings import effective_samples, share_outside
from flowpop.validation.judging import Judged
from flowpop.validation.unpooling import Unpooled

# The posterior draws behind the events' sub-populations, and behind a pooled candidate's p_astro.
_DRAWS = 512
# Of those, the draws behind a pooled candidate's sub-populations.
_POOLED_MEMBERSHIP_DRAWS = 64


def table_of_events(sums: Sums, judged: Judged) -> pd.DataFrame:
    """A row for each of the run's events, among which a pool counts as one."""
    terms, (rows, hyper) = judged.terms, some_draws(judged)
    means = (
        judged.weights @ x for x in (terms.p_astro, terms.event_variance, terms.sample_variance)
    )
    table = _table(sums, sums.study.events, *means)
    return _with_membership(table, sums.full.events, hyper, terms.p_astro[rows])


def with_pooled_candidates(
    table: pd.DataFrame, candidates: Sequence[Event], sums: Sums, judged: Judged
) -> pd.DataFrame:
    """`table` with a row for each of the `candidates`, in their order, and none for the pools."""
    pools, unpooled, hyper = sums.study.pools, Unpooled(sums), some_draws(judged)[1]
    assert pools
    totals = hyper["rate"].new_zeros(3, len(candidates))
    for terms in unpooled.terms(hyper):
        parts = terms.p_astro, terms.event_variance, terms.sample_variance
        totals += torch.stack([x.sum(0) for x in parts])
    every = _table(sums, candidates, *totals / len(hyper["rate"]))
    if len(sums.study.model.subpopulations) > 1:
        few = select(hyper, slice(None, None, _DRAWS // _POOLED_MEMBERSHIP_DRAWS))
        p_astro = torch.cat([terms.p_astro for terms in unpooled.terms(few)])
        every = _with_membership(every, unpooled.events, few, p_astro)
    is_pooled = pools.entries >= pools.single
    single = table[: pools.single].set_axis(np.flatnonzero(~is_pooled))
    return pd.concat([single, every[is_pooled]]).sort_index().assign(pooled=is_pooled)


def some_draws(judged: Judged) -> tuple[np.ndarray, Hyper]:
    """Some hundreds of equally weighted draws: their indices, and their parameters."""
    rows = equally_weighted(judged.weights.cpu().numpy(), _DRAWS)
    return rows, select(judged.fast.hyper, torch.as_tensor(rows, device=judged.weights.device))


def _table(sums: Sums, events: Sequence[Event], *means: Tensor) -> pd.DataFrame:
    """`means` are the posterior means of p_astro, `event_variance` and `sample_variance`."""
    p_astro, variance, sample_variance = (x.cpu().numpy() for x in means)
    injections, support = sums.study.injections, sums.study.model.covered

    def given(name: str) -> Array:
        return np.array([getattr(event, name) for event in events], dtype=float)

    columns = {
        "name": [event.name for event in events],
        "gps": given("gps"),
        "ifar_yr": given("ifar_yr"),
        "p_astro_reference": given("p_astro"),
        "p_astro_pipeline": given("p_astro_pipeline"),
        "p_astro": p_astro,
        "variance": variance,
        "effective_samples": effective_samples(events, sample_variance),
        "outside_support": [share_outside(event, injections, support) for event in events],
    }
    return pd.DataFrame(columns)


def _with_membership(
    table: pd.DataFrame, whole: SampleSum, hyper: Hyper, p_astro: Tensor
) -> pd.DataFrame:
    """`table` with each event's chance of belonging to each sub-population, if there are any."""
    names = list(whole.integrand.model.subpopulations)
    if len(names) < 2:
        return table
    batch = Batch(hyper)  # It keeps the model's tables, which all the parts read.
    parts = [whole.on(whole.integrand.only(n))(batch).log_value for n in range(len(names))]
    expected = (torch.stack(parts).softmax(0).nan_to_num(0) * p_astro).sum(1)
    shares = (expected / expected.sum(0).clamp(min=1e-300)).cpu().numpy()
    pairs = zip(names, shares, strict=True)
    return table.assign(**{f"{name}_probability": table["p_astro"] * x for name, x in pairs})
