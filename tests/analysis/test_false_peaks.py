"""Sums over a few rows must not lead the chains to peaks that only those rows have."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from flowpop.analysis import loop
from flowpop.likelihood import Likelihood
from flowpop.population.priors import select
from flowpop.posterior import Posterior
from flowpop.sums import fit
from flowpop.sums.base import scatter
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
def test_noisy_points_get_the_sums_over_every_sample_and_usual_ones_do_not(guarded):
    sums, points, narrow = guarded
    hyper, fast = sums.posterior.hyper(narrow), sums.fast
    true, integrals = sums.exact.terms(hyper).log_likelihood, Likelihood.integrals(fast, hyper)
    reduced = fast.combine(*integrals, hyper["rate"]).log_likelihood
    sampled = sums.posterior.evaluate(narrow).terms.log_likelihood
    is_noisy = ~fast.is_near(*integrals)
    assert (sampled - true)[is_noisy].abs().max() < 0.05
    assert (reduced - true)[is_noisy].abs().max() > 0.2

    usual = select(sums.posterior.hyper(points), slice(512))
    assert fast.is_near(*Likelihood.integrals(fast, usual)).double().mean() > 0.99


@torch.no_grad()
def test_worse_reduced_sums_are_trusted_only_at_a_lower_variance(guarded):
    sums, points, narrow = guarded
    rough = first_sums(sums.study).full
    worse = GuardedPeaks.of(rough, sums.far, select(sums.guide, slice(512)))
    assert worse.most_noise < sums.fast.most_noise / 2

    hyper = sums.posterior.hyper(torch.cat([points[:256], narrow]))
    true = sums.exact.terms(hyper).log_likelihood
    before, after = (scatter(x.terms(hyper).log_likelihood - true) for x in (rough, worse))
    assert after < 0.2 < before


@torch.no_grad()
def test_single_points_are_guarded_as_batches_are(guarded):
    sums, points, narrow = guarded
    some, single = torch.cat([points[:8], narrow[::16]]), problem_of(sums).single()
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
