import math

import pytest
import torch
from example_models import MODELS

from flowpop.cube import CubeLikelihood
from flowpop.integrals.base import Integrand
from flowpop.integrals.exact import Exact
from flowpop.integrals.fastest import fastest
from flowpop.integrals.placement import Guide
from flowpop.likelihood import Likelihood
from flowpop.population.model import as_hyper
from flowpop.samplers.smc import SMC

PER_SAMPLE = {"gwtc3_default", "gwtc4_default", "power_law_peak_evolving_beta"}
PER_SAMPLE |= {"falling_pair", "near_equal", "aligned"}


@pytest.fixture(scope="module", params=MODELS)
def study(request, analysis):
    study = analysis.replace(**MODELS[request.param], priors={}, ifar_threshold_yr=10).study
    assert study.factorises == (request.param not in PER_SAMPLE)
    return study


def evaluators(study, device):
    integrand = Integrand(study.model, [*study.event_sets, study.injection_set])
    guide = Guide.of((study.prior.sample(960, seed=1), 1.0))
    return fastest(integrand, device, guide), Exact(integrand, device)


def test_the_fast_evaluator_follows_the_exact_one_over_the_prior(study, device):
    hyper = as_hyper(study.prior.sample(48, seed=2), device)
    fast, exact = (evaluate(hyper) for evaluate in evaluators(study, device))
    assert not fast.log_value.isnan().any()
    assert not fast.variance.isnan().any()
    # A sum that rests on a handful of samples is noise in either evaluator.
    resolved = exact.variance < 0.02
    errors = (fast.log_value - exact.log_value)[resolved].abs()
    assert resolved[:, -1].double().mean() > 0.5
    assert errors.median() < 2e-3
    assert errors.quantile(0.98) < 0.03
    assert (fast.variance / exact.variance - 1)[resolved].abs().nanmedian() < 0.03


def test_a_step_never_leaves_the_device(study):
    """Meta tensors hold no values, so reading one or mixing it with the host's raises."""
    meta = torch.device("meta")
    for evaluator in evaluators(study, meta):
        p_astro = study.p_astro.to(meta)
        target = CubeLikelihood(Likelihood(evaluator, study.prior, p_astro, 0 * p_astro), 20)
        points = study.prior.sample_cube(4).to(meta).requires_grad_()
        values = target(points)
        assert values.device == torch.autograd.grad(values.sum(), points)[0].device == meta


@pytest.mark.parametrize("selection", ["exact", "grid", "separable"])
def test_gradients_match_finite_differences(analysis, selection):
    smooth = {"alpha": 3.2, "beta": 1.0, "lamb": 2.0, "rate": 20.0, "mmin": 4.5, "mpp": 33.0}
    smooth |= {"delta_m": 4.0, "lam": 0.04, "sigpp": 4.5}
    wide = analysis.replace(priors={"mmax": 90}, inference={"selection": selection})
    point = torch.tensor(list(smooth.values()), dtype=torch.float64, requires_grad=True)
    value = wide.likelihood().log_prob(dict(zip(smooth, point, strict=True)))
    steps = 1e-4 * torch.eye(len(smooth))
    up, down = (
        wide.likelihood(exact=True).log_prob(dict(zip(smooth, shifted.T, strict=True))).cpu()
        for shifted in (point.detach() + steps, point.detach() - steps)
    )
    expected = (up - down) / 2e-4
    torch.testing.assert_close(torch.autograd.grad(value, point)[0], expected, rtol=0.02, atol=0.03)


def test_the_grid_invents_no_likelihood_anywhere_in_the_prior(analysis, device):
    """Signed weights could cancel VT to nothing at steep slopes, which a sampler would love."""
    wide = analysis.replace(priors={}, inference={"selection": "grid"})
    target, prior = wide.problem().log_likelihood, wide.study.prior
    inner = prior.sample_cube(20_000, seed=5)
    cube = torch.cat([inner, inner.round().clamp(1e-6, 1 - 1e-6)]).to(device)
    cube[::4, prior.sampled.index("lamb")] = 0.9 + 0.1 * cube[::4, 0]
    with torch.no_grad():
        fast = target.evaluate(cube)
        assert not fast.log_target.isnan().any()
        best = fast.log_target.argsort(descending=True)[:64]
        exact = wide.likelihood(exact=True).terms({n: v[best] for n, v in fast.hyper.items()})
    assert (fast.terms.log_likelihood[best] - exact.log_likelihood).max() < 0.3


def test_the_evidence_is_the_integral_over_the_stated_prior(analysis, device):
    """The sampler's change of variable for the rate must leave no trace."""
    only_rate = analysis.replace(priors=analysis.priors | {"alpha": 3.5, "beta": 1, "lamb": 3})
    log_rate = (torch.arange(400, dtype=torch.float64) + 0.5) / 400 * math.log(200)
    values = only_rate.likelihood(exact=True).log_prob({"rate": log_rate.exp()}).cpu()
    problem = only_rate.problem()
    draws = SMC(particles=1000).sample(problem)
    assert draws.log_evidence == pytest.approx(values.logsumexp(0).item() - math.log(400), abs=0.05)
    mean = problem.log_likelihood.hyper(draws.points)["rate"].log().mean().item()
    assert mean == pytest.approx((values.softmax(0) @ log_rate).item(), abs=0.03)
