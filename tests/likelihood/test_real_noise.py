"""Answers on the compact files, where Monte Carlo noise matters."""

import numpy as np
import pytest

import flowpop
from flowpop.errors import InputError
from flowpop.results.comparison import log_bayes_factor

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gwtc3(shared, device):
    return flowpop.Analysis.from_toml(shared / "reference/gwtc3.toml", device)


def signals(result):
    """The number of signals that the posterior expects."""
    vt = np.exp(result.diagnostics["log_vt"])
    return result.weights @ (result.draws["rate"] * vt)


def test_the_width_of_chi_eff_is_the_published_one(gwtc3):
    result = gwtc3.replace(spin="gaussian_chi_eff").run()
    assert result.certificate.passed, result.certificate.verdict
    assert result.provenance["emulator"] == "gwtc3_pdet"
    assert result.quantiles["sigma_chi_eff"][1] == pytest.approx(0.087, abs=0.005)
    assert result.medians_at_limit_1["sigma_chi_eff"] > result.quantiles["sigma_chi_eff"][1]


def test_default_spins_are_certified_at_the_rate_of_lvk(gwtc3):
    result = gwtc3.replace(spin="gwtc3_default", inference={"smc": {"particles": 1200}}).run()
    assert result.certificate.passed, result.certificate.verdict
    assert 0.21 < result.quantiles["mu_chi"][1] < 0.265
    assert signals(result) == pytest.approx(69, abs=1)
    assert result.quantiles["rate_z0p2"][1] == pytest.approx(28.3, abs=1)


def test_no_rate_escapes_the_limit_of_lvk(gwtc3):
    settings = {"max_variance": 1, "selection": "grid", "smc": {"particles": 1000}}
    result = gwtc3.replace(spin="gwtc3_default", inference=settings).run()
    assert result.certificate.status == "noise_limited"
    assert signals(result) == pytest.approx(69, abs=1.5)


def test_what_lies_past_the_limit_is_measured(shared, device):
    """A narrow peak has a long, thin tail of variances, so few draws are near any limit."""
    analysis = flowpop.Analysis.from_toml(shared / "reference/o3.toml", device)
    analysis = analysis.replace(priors={"sigpp": {"log_uniform": [0.05, 3]}})
    strict, loose = (
        analysis.replace(inference={"max_variance": limit, "smc": {"particles": 600}}).run()
        for limit in (1, 30)
    )
    assert strict.certificate.status == "noise_limited"
    kept = np.exp(strict.log_evidence - loose.log_evidence)
    assert strict.certificate.removed_fraction == pytest.approx(1 - kept, abs=0.12)
    with pytest.raises(InputError, match="a variance limit shapes an evidence"):
        log_bayes_factor(strict, loose)


def test_p_det_serves_chi_p_with_all_of_the_samples(shared, device, tmp_path):
    data = shared / "data"
    (tmp_path / "large.toml").write_text(
        (shared / "reference/gwtc3.toml")
        .read_text()
        .replace("../data", str(data))
        .replace("gwtc3_posteriors", "gwtc3_posteriors_large")
    )
    settings = {"selection": "neural_pdet", "smc": {"particles": 500}}
    analysis = flowpop.Analysis.from_toml(tmp_path / "large.toml", device)
    result = analysis.replace(spin="gaussian_chi_eff_chi_p", inference=settings).run()
    assert result.certificate.status in ("certified", "noise_limited")
    assert 0.06 < result.quantiles["mu_chi_p"][1] < 0.28
    assert result.monte_carlo_error.log_evidence > 0
