"""Monte Carlo errors against the scatter of a bootstrap, and the way out of `noise_limited`."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import mocks
import numpy as np
import pytest
import torch
from errors import Run, bootstrap, changes_under, fresh, stated_over_scatter

import flowpop
from flowpop.integrals.reduction import thinned
from flowpop.likelihood import Terms
from flowpop.results.comparison import evidence_remarks, log_bayes_factor
from flowpop.results.tables import parameter_table, verdict
from flowpop.simulation.run import RunSettings
from flowpop.validation.errors import MonteCarloError
from flowpop.validation.remedy import find_remedy
from flowpop.validation.reweighting import Weighted


def test_stated_errors_match_the_scatter_of_a_bootstrap(analysis):
    """With 120 copies the scatter is known to 7%. benchmarks/errors.py takes more."""
    # With fewer draws, a median's error and its scatter are each uncertain by over 10%.
    analysis = analysis.replace(inference={"smc": {"particles": 1500}})
    # The other model lists the events in another order, which must not matter.
    other = analysis.replace(events=analysis.events[::-1], priors={**mocks.PRIORS, "mpp": 30.0})
    first, second = Run(analysis), Run(other)
    copies = (bootstrap(analysis, seed) for seed in range(120))
    ratios = stated_over_scatter(first, second, changes_under((first, second), copies, 1500))
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1.0), abs=0.3)
    assert first.error.of_bayes_factor(second.error) < first.error.log_evidence / 2


def test_two_runs_of_one_model_have_next_to_no_error_in_their_bayes_factor(analysis, result):
    """The true value is 0, so this is the least error that can be told from the draws' noise."""
    error = result.monte_carlo_error
    again = Run(analysis.replace(inference={"seed": 7})).error
    assert again.of_bayes_factor(error) < 0.04 * error.log_evidence


def test_a_result_stores_and_shows_its_errors(result, tmp_path):
    result.save(tmp_path)
    stored, summary = flowpop.Result.load(tmp_path), (tmp_path / "summary.json").read_text()
    error = json.loads(summary)["monte_carlo_error"]
    assert error["medians"].keys() == result.quantiles.keys()
    assert 0.9 * result.log_evidence_error < error["log_evidence"] < result.log_evidence_error
    np.testing.assert_array_equal(stored.monte_carlo_error.sketch, result.monte_carlo_error.sketch)
    shown = parameter_table(stored).set_index("Parameter")["MC error"]
    assert float(shown["alpha"]) == pytest.approx(error["medians"]["alpha"], rel=0.05)
    assert "MC error" in (tmp_path / "report.html").read_text()
    # The samples' noise cancels between two copies of a result, and the samplers' is left.
    sampler = np.sqrt(result.log_evidence_error**2 - error["log_evidence"] ** 2)
    assert log_bayes_factor(stored, result) == pytest.approx((0, np.sqrt(2) * sampler))


def test_a_result_without_them_says_so(result):
    stored = Path(__file__).parents[1] / "product" / "stored" / "format_1"
    old = flowpop.Result.load(next(stored.rglob("result.h5")))
    assert old.summary()["monte_carlo_error"] is None
    assert "without Monte Carlo errors" in " ".join(verdict(old).lines)
    lacking = replace(result, monte_carlo_error=None)
    assert "without Monte Carlo errors" in evidence_remarks({"new": result, "old": lacking})[0]


def test_advice_for_a_known_spread_of_variances(analysis):
    """The selection's variance is uniform from 0 to 1.5, and the events add none.

    Under a limit L below 1.5, a fifth of the posterior is near the limit. Above, the share is
    1 − 0.8 L / 1.5, which first falls below 7.5% at L = 1.73. So a factor of 2 is needed.
    """
    count = 1000
    variance = torch.linspace(0, 1.5, count, dtype=torch.float64)
    terms = Terms(*[torch.zeros(count, 1)] * 4, variance, None, None)
    errors = MonteCarloError(1.0, dict.fromkeys(analysis.prior.sampled, 0.1), None)

    def remedy(likelihood):
        draws = SimpleNamespace(hyper=analysis.prior.sample(count)), likelihood, terms
        own = Weighted(*draws, torch.ones(count, dtype=torch.float64) / count)
        wider = replace(own, likelihood=replace(likelihood, max_variance=16.0))
        return find_remedy(own, wider, lambda _: errors, may_use_pdet=True)

    found = remedy(analysis.exact)
    assert (found.max_variance, found.more_injections, found.more_samples) == (2, 2, None)
    assert found.neural_pdet
    # A p_det emulator cannot be trained on so few injections, so it is not advised.
    sums = analysis.exact.selection
    few = replace(analysis.exact, selection=sums.on(thinned(sums.integrand, 256)))
    assert not remedy(few).neural_pdet


def test_following_the_advice_clears_the_limit(analysis, catalog, tmp_path):
    def simulated(injections, seed, **settings):
        sizes = {"injections": round(injections), "background_triggers": 1000}
        events, found = fresh(catalog, RunSettings(**dict(mocks.SMALL) | sizes), seed)
        inference = {"smc": {"particles": 400}, "max_variance": 0.3} | settings
        return analysis.replace(events=events, injections=found, inference=inference)

    simulated(3000, 1).run().save(tmp_path)
    limited = flowpop.Result.load(tmp_path)
    certificate, remedy = limited.certificate, limited.certificate.remedy
    assert certificate.status == "noise_limited"
    # The injections make most of the noise, and there are no spins for p_det to smooth.
    assert (remedy.more_samples, remedy.neural_pdet) == (None, False)
    assert f"{remedy.more_injections:g} times the injections" in certificate.verdict
    assert simulated(3000 * remedy.more_injections, 2).run().certificate.passed

    raised = simulated(3000, 1, max_variance=remedy.max_variance).run()
    assert raised.certificate.passed
    assert remedy.log_evidence_error == pytest.approx(raised.monte_carlo_error.log_evidence, 0.15)
    for name, median in remedy.medians.items():
        low, middle, high = raised.quantiles[name]
        assert median == pytest.approx(middle, abs=0.1 * (high - low))
