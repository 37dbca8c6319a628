"""Sums over a few rows must not lead the chains to peaks that only those rows have."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from flowpop.analysis import loop
from flowpop.integrals.integrator import Batch
from flowpop.population.priors import select
from flowpop.posterior import Posterior
from flowpop.sums import fit
from flowpop.sums.choice import first_sums
from flowpop.sums.guarded import GuardedPeaks
from flowpop.sums.problem import problem_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def first(analysis):
    """Sums that were fitted to a peak of some width, and points at which it is very narrow."""
    priors = analysis.priors | {"sigpp": {"uniform": [0, 10]}}
    own = analysis.replace(priors=priors, inference={"selection": "grid"}, device="cpu")
    sums = own.choice()
    points = loop.locate(loop.Position(sums), own.settings, None)[0]
    column = own.prior.sampled.index("sigpp")
    points = points[points[:, column] > 0.2]
    narrow = points[:256].clone()
    narrow[:, column] = torch.linspace(0.02, 0.1, len(narrow))
    return sums, points, narrow


@pytest.fixture(scope="module", params=["first fit", "refined"])
def guarded(first, request):
    """The same as if there were too many rows to keep them all, before or after a refinement."""
    sums, points, narrow = first
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "_FEW_ROWS", 0)
        if request.param == "refined":
            return sums.refined(points, sums.check(points)), points, narrow
        return first_sums(sums.study).fitted(points), points, narrow


@torch.no_grad()
def test_a_small_data_set_keeps_every_row_once_its_reduced_sums_have_failed(first):
    sums, _, narrow = first
    finer = sums.refined(narrow, sums.check(narrow))
    assert len(finer.fast.events.integrand) == len(sums.exact.events.integrand)
    hyper = sums.posterior.hyper(narrow)
    true = sums.exact.terms(hyper).log_likelihood
    before, after = ((x.fast.terms(hyper).log_likelihood - true).abs().max() for x in (sums, finer))
    assert after < before / 3


@torch.no_grad()
def test_sums_of_many_rows_are_guarded_but_usual_points_do_not_need_it(guarded):
    sums, points, _ = guarded
    *_, is_near = sums.fast.near(sums.posterior.hyper(points[:512]))
    assert is_near.double().mean() > 0.99


@torch.no_grad()
def test_a_peak_on_one_row_is_guarded_though_the_reported_variance_hides_it(guarded):
    sums, points, _ = guarded
    rows = sums.fast.events.integrand
    weights, squares = rows.weights.copy(), rows.square_weights.copy()
    hyper = sums.posterior.hyper(points[:64])
    heaviest = sums.fast.events.all_summands(Batch(hyper)).sum(1)
    # In each of ten events, one row stands for so many that it makes the whole sum.
    for first, last in pairwise(rows.starts[:11]):
        row = first + heaviest[first:last].argmax().item()
        weights[row], squares[row] = 1e4 * weights[row], 1e-8 * squares[row]
    events = sums.fast.events.on(replace(rows, weights=weights, square_weights=squares))
    own = events.on(events.integrand.on_its_own())
    peaked = replace(sums.fast, events=events, own=own)
    reduced, true = peaked.combine(*peaked.near(hyper)[:2], hyper["rate"]), sums.exact.terms(hyper)
    assert (reduced.log_likelihood - true.log_likelihood).min() > 10
    assert reduced.variance.median() < true.variance.median()
    assert (peaked.terms(hyper).log_likelihood - true.log_likelihood).abs().max() < 0.05


@torch.no_grad()
def test_worse_sums_are_trusted_less_far_and_their_noisy_points_get_every_sample(guarded):
    sums, points, narrow = guarded
    thinned = first_sums(sums.study).full
    worse = GuardedPeaks.of(thinned, sums.far, select(sums.guide, slice(512)))
    assert worse.most_own_variance < sums.fast.most_own_variance / 2

    hyper = sums.posterior.hyper(torch.cat([points[:256], narrow]))
    true, is_noisy = sums.exact.terms(hyper).log_likelihood, ~worse.near(hyper)[2]
    before, after = (x.terms(hyper).log_likelihood - true for x in (thinned, worse))
    assert 0 < is_noisy.double().mean() < 0.6
    assert after[is_noisy].abs().max() < 0.05
    assert before[is_noisy].abs().max() > 0.2


@torch.no_grad()
def test_single_points_are_guarded_as_batches_are(guarded):
    sums, points, narrow = guarded
    some = torch.cat([points[:8], narrow[::16]])
    sums = replace(sums, fast=replace(sums.fast, most_own_variance=0.2))
    assert 0.2 < sums.fast.near(sums.posterior.hyper(some))[2].double().mean() < 0.8
    single = problem_of(sums).single()
    found = torch.cat([single(point[None]).reshape(1) for point in some])
    torch.testing.assert_close(found, sums.posterior(some), rtol=0, atol=0.01)


def test_the_rough_pass_gains_nothing_on_average_from_a_high_variance(analysis):
    rough = first_sums(analysis.study)
    variance = rough.limit * torch.tensor([0.1, 0.5, 0.75, 1.0]).double()
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(100))
    # The mean of L under normal noise in ln L, less the penalty.
    gains = (weights @ (nodes[:, None] * variance.sqrt()).exp()).log()
    gains -= rough.posterior.penalty(variance)
    assert rough.posterior.penalty(variance)[:2].tolist() == [0, 0]
    assert gains[2:].tolist() == pytest.approx([gains[1].item()] * 2)


@pytest.mark.parametrize("limit", [1, 20, 150, 1000])
def test_no_noise_past_the_limit_is_worth_its_penalty(analysis, limit):
    posterior = Posterior(replace(analysis.exact, max_variance=limit))
    variance = limit * torch.logspace(0.01, 4, 50).double()
    # A sampler finds peaks of noise that are several standard deviations high.
    assert (posterior.penalty(variance) > 6 * (variance.sqrt() - limit**0.5)).all()
