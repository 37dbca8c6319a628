"""The fast integrators against the exact sums: values, gradients and the evidence."""

import math

import numpy as np
import pytest
import torch
from example_models import MODELS

from flowpop.integrals.fitting import TableFitter
from flowpop.integrals.integrator import Batch, SampleSum, integrate
from flowpop.integrals.reduction import thinned
from flowpop.integrals.tabulated import Tabulated
from flowpop.population.priors import as_hyper
from flowpop.samplers.smc import SMC

# A sum that lies this far below its largest value in the batch, in ln, rules its point out.
NEGLIGIBLE_NATS = 30
# These default priors reach features that are narrower than the mock's few samples can resolve.
_WIDE, _TILTS, _TAPER = ({"uniform": ends} for ends in ([0.05, 1], [0.1, 4], [1, 10]))
_CENTRED = {"uniform": [-0.3, 0.3]}
RESOLVABLE = {
    "skew_normal_chi_eff": {"sigma_chi_eff": _WIDE},
    "skew_normal_chi_eff_chi_p": {
        "sigma_chi_eff": _WIDE,
        "sigma_chi_p": _WIDE,
        "mu_chi_eff": _CENTRED,
    },
    "minimum_tilt": {"sigma_chi": _WIDE, "sigma_spin": _TILTS, "t_min": {"uniform": [-1, 0]}},
    "two_populations": {"heavy_sigma_spin": _TILTS},
    "spline_redshift": {"delta_m": _TAPER},
    "spline_pairing": {"delta_m": _TAPER},
}


@pytest.fixture(scope="module", params=MODELS)
def variation(request, analysis):
    priors = RESOLVABLE.get(request.param, {})
    return analysis.replace(**MODELS[request.param], priors=priors, ifar_threshold_yr=10)


@pytest.fixture(scope="module")
def pairs(variation, device):
    """The tabulated and the direct sums, of the events and of the injections."""
    direct = variation.exact.events, variation.exact.selection
    probes = [(thinned(one.integrand, 512), np.ones(one.integrand.set_count)) for one in direct]
    fitter = TableFitter(probes, variation.prior.sample(48, seed=1), device)
    tables = fitter.tables(0.004, 4097, sum(len(one.integrand) for one in direct))
    return [(Tabulated(one.integrand, tables), one) for one in direct]


def test_the_tables_follow_the_exact_sums_over_the_prior(variation, pairs, device):
    hyper = as_hyper(variation.prior.sample(48, seed=2), device)
    for sums in pairs:
        fast, exact = (integrate(one, hyper) for one in sums)
        assert not fast.log_value.isnan().any()
        assert not fast.variance.isnan().any()
        # These sums rest on 50 effective samples or more.
        resolved = exact.variance < 0.02
        errors = (fast.log_value - exact.log_value)[resolved].abs()
        assert resolved.double().mean() > 0.3
        assert errors.median() < 2e-3
        assert errors.quantile(0.98) < 0.03
        assert errors.max() < 0.1
        assert (fast.variance / exact.variance - 1)[resolved].abs().nanmedian() < 0.03
        # The noisier sums may be off by no more than their own Monte Carlo error.
        best = exact.log_value.amax(0)
        negligible = ~(exact.log_value > best - NEGLIGIBLE_NATS)
        noise_units = (fast.log_value - exact.log_value).abs() / exact.variance.sqrt()
        assert (noise_units[~resolved & ~negligible] < 1).all()
        # Single precision cannot follow the rest, but it must not make them count.
        assert (fast.log_value <= best - NEGLIGIBLE_NATS + 1)[negligible].all()
        assert fast.log_value[exact.log_value.isneginf()].isneginf().all()


def test_the_kernel_and_its_torch_twin_agree(variation, pairs, device):
    batch, (sums, _) = Batch(as_hyper(variation.prior.sample(70, seed=3), device)), pairs[0]
    torch.testing.assert_close(sums.sums(batch), SampleSum.sums(sums, batch), rtol=2e-4, atol=1e-16)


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
    """Fitted weights could take VT to nothing at steep slopes, which a sampler would love."""
    wide = analysis.replace(priors={}, inference={"selection": "grid"})
    target, prior = wide.problem().log_likelihood, wide.prior
    inner = prior.sample_cube(20_000, seed=5)
    cube = torch.cat([inner, inner.round().clamp(1e-6, 1 - 1e-6)]).to(device)
    cube[::4, prior.sampled.index("lamb")] = 0.9 + 0.1 * cube[::4, 0]
    with torch.no_grad():
        fast = target.evaluate(cube)
        assert not fast.log_density.isnan().any()
        best = fast.log_density.argsort(descending=True)[:64]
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
