"""Analyses of real catalogues, against the results of an independent implementation."""

import json

import numpy as np
import pytest
import torch
from mocks import worst_shift
from scipy.optimize import minimize

from flowpop import Analysis
from flowpop.simulation.run import O3_LIKE


def load(shared, name, device, **inference):
    analysis = Analysis.from_toml(shared / "reference" / f"{name}.toml", device)
    return analysis.replace(inference=inference)


@pytest.mark.parametrize("suffix", ["", "_marginal"])
def test_the_exact_likelihood(shared, device, suffix):
    points = json.loads((shared / "reference/likelihood.json").read_text())
    hyper = {name: [point["hyper"][name] for point in points] for name in points[0]["hyper"]}
    exact = load(shared, f"o3{suffix}", device).likelihood(exact=True)
    terms = exact.terms(hyper)
    for key, values, tolerance in (
        ("vt", exact.vt(hyper), {"rtol": 2e-4}),
        (f"log_likelihood{suffix}", terms.log_likelihood, {"atol": 0.005, "rtol": 0}),
        (f"variance_events{suffix}", terms.event_variance.sum(1), {"rtol": 0.01}),
        ("variance_selection", terms.selection_variance, {"rtol": 0.01}),
    ):
        np.testing.assert_allclose(values.cpu(), [point[key] for point in points], **tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("selection", "emulator"),
    [
        ("auto", "o3_power_law_peak_vt"),
        ("grid", None),
        ("neural_pdet", "o3_pdet"),
    ],
)
def test_the_posterior(shared, device, selection, emulator):
    expected = json.loads((shared / "reference/posteriors.json").read_text())["o3"]
    # p_det lacks the noise of the reference's injections, which leaves less room for a sampler's.
    smc = {"particles": 9600} if selection == "neural_pdet" else {}
    result = load(shared, "o3", device, selection=selection, smc=smc).run()
    assert result.provenance["emulator"] == emulator
    assert result.certificate.passed
    assert result.certificate.ess_fraction >= 0.95
    assert result.effective_size >= 2000
    assert result.log_evidence == pytest.approx(expected["log_evidence"], abs=0.3)
    assert worst_shift(result.quantiles, expected["quantiles"]) <= 0.08
    errors = result.diagnostics["fast_log_vt"] - result.diagnostics["log_vt"]
    assert np.sqrt(np.mean(errors**2)) <= (0.006 if selection == "neural_pdet" else 0.002)
    assert selection != "grid" or result.certificate.error_nats <= 0.03


@pytest.mark.slow
def test_narrow_peaks_and_unequal_tapers_do_not_mislead_the_reduced_sums(shared, device):
    analysis = load(shared, "o3", device, smc={"particles": 800})
    result = analysis.replace(mass="broken_power_law_two_peaks").run()
    assert result.certificate.passed, result.certificate.verdict
    assert result.provenance["selection"] == "grid"


@pytest.mark.slow
def test_the_gradient_at_an_edge_follows_the_slope(shared, device):
    analysis = load(shared, "gwtc3", device, selection="grid")
    fast, exact = analysis.likelihood(), analysis.likelihood(exact=True)
    edge = torch.tensor([74.0, 80.0, 86.0], dtype=torch.float64, requires_grad=True)
    gradient = torch.autograd.grad(fast.log_prob(O3_LIKE | {"mmax": edge}).sum(), edge)[0]
    above, below = (exact.log_prob(O3_LIKE | {"mmax": edge.detach() + x}).cpu() for x in (3, -3))
    torch.testing.assert_close(gradient, (above - below) / 6, atol=0.015, rtol=0.1)

    def cost(point):
        edge = torch.tensor(point, requires_grad=True)
        value = -fast.log_prob(O3_LIKE | {"mmax": edge})
        return value.item(), torch.autograd.grad(value, edge)[0].numpy()

    found = minimize(cost, [70.0], jac=True, method="L-BFGS-B", bounds=[(50, 100)])
    scan = exact.log_prob(O3_LIKE | {"mmax": np.linspace(60, 100, 41)})
    assert -found.fun > scan.max().item() - 0.15


@pytest.mark.slow
def test_the_unit_of_a_mass_function_does_not_change_the_posterior(shared, device):
    def law(mass_1_source, alpha={"uniform": [0, 8]}):  # noqa: B006
        return (mass_1_source * 2e11) ** -alpha

    analysis = load(shared, "o3", device, smc={"particles": 1000})
    priors = {name: O3_LIKE[name] for name in ("beta", "mmin", "delta_m", "lamb")}
    scaled = analysis.replace(mass=law, priors=priors).run()
    plain = {"lam": 0, "mpp": 35, "sigpp": 4, "mmax": 100, "alpha": {"uniform": [0, 8]}}
    built_in = analysis.replace(priors=priors | plain, inference={"selection": "grid"}).run()
    assert scaled.certificate.passed
    assert worst_shift(scaled.quantiles, built_in.quantiles) < 0.1
