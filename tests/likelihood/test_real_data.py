"""Against an independent implementation's results, and against gwpopulation."""

import json

import numpy as np
import pytest
from mocks import worst_shift
from peers import gwpopulation_likelihood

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
    result = load(shared, "o3", device, selection=selection).run()
    assert result.provenance["emulator"] == emulator
    assert result.certificate.passed
    assert result.certificate.ess_fraction >= 0.95
    assert result.effective_size >= 2000
    assert result.log_evidence == pytest.approx(expected["log_evidence"], abs=0.3)
    assert worst_shift(result.quantiles, expected["quantiles"]) <= 0.08
    errors = result.diagnostics["fast_log_vt"] - result.diagnostics["log_vt"]
    assert np.sqrt(np.mean(errors**2)) <= (0.006 if selection == "neural_pdet" else 0.002)
    assert selection != "grid" or result.certificate.error_nats <= 0.03


def test_narrow_peaks_and_unequal_tapers_do_not_lead_the_grid_astray(shared, device):
    analysis = load(shared, "o3", device, smc={"particles": 1500})
    result = analysis.replace(mass="broken_power_law_two_peaks").run()
    assert result.certificate.passed, result.certificate.verdict
    assert result.provenance["selection"] == "grid"


@pytest.mark.parametrize(
    ("models", "values"),
    [
        ({}, {}),
        ({"redshift": "madau_dickinson"}, {"gamma": 2.7, "kappa": 5.6, "z_peak": 0.9}),
        (
            {"spin": "gwtc3_default"},
            {"mu_chi": 0.3, "sigma_chi": 0.03, "xi_spin": 0.6, "sigma_spin": 1.2},
        ),
    ],
)
def test_differences_in_log_likelihood_are_gwpopulations(shared, models, values):
    pytest.importorskip("gwpopulation")
    analysis = load(shared, "o3", "cpu").replace(**models)
    peer = gwpopulation_likelihood(analysis, "numpy")
    random = np.random.default_rng(0)
    hyper = {name: v * random.uniform(0.85, 1.14, 8) for name, v in (O3_LIKE | values).items()}
    terms = analysis.likelihood(exact=True).terms(hyper)
    ours = terms.event_log_likelihood.sum(1) - len(analysis.events) * terms.expected.log()
    theirs = [peer({name: v[index] for name, v in hyper.items()}) for index in range(8)]
    assert ours.std() > 0.5
    assert np.std(ours.numpy() - theirs) < 0.03
