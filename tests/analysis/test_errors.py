"""Monte Carlo errors against the scatter of a bootstrap."""

import json
from dataclasses import replace
from pathlib import Path

import mocks
import numpy as np
import pytest
from errors import Run, bootstrap, changes_under, stated_over_scatter

import flowpop
from flowpop.results.comparison import log_bayes_factor, ranking_table
from flowpop.results.tables import parameter_table, verdict


@pytest.mark.slow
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
    error = np.sqrt(2) * np.hypot(sampler, result.certificate.removed_fraction)
    assert log_bayes_factor(stored, result) == pytest.approx((0, error))


def test_a_result_without_them_says_so(result):
    stored = Path(__file__).parents[1] / "product" / "stored" / "format_1"
    old = flowpop.Result.load(next(stored.rglob("result.h5")))
    assert old.summary()["monte_carlo_error"] is None
    assert "without Monte Carlo errors" in " ".join(verdict(old).lines)
    lacking = replace(result, monte_carlo_error=None)
    assert "without Monte Carlo errors" in " ".join(
        ranking_table({"new": result, "old": lacking})[1]
    )
