"""The leave-one-out score, the ranked table and the predictive check."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from flowpop.results import cross_validation, misfit
from flowpop.results.comparison import ranking_table, render_comparison
from flowpop.results.cross_validation import leave_one_out_score


def normal_run(result, data, seed=0):
    """The exact posterior of a rate and of a unit normal's mean, with priors 1/rate and flat."""
    random, count = np.random.default_rng(seed), 4000
    mean, rate = (
        random.normal(data.mean(), len(data) ** -0.5, count),
        random.gamma(len(data), size=count),
    )
    each = np.log(rate)[:, None] + stats.norm.logpdf(data, mean[:, None])
    return replace(
        result,
        draws={"mean": mean, "rate": rate},
        weights=np.full(count, 1 / count),
        effective_size=count,
        events=pd.DataFrame({"name": [f"E{n}" for n in range(len(data))]}),
        diagnostics={"event_log_likelihood": each, "log_likelihood": each.sum(1) - rate},
    )


def test_the_score_is_that_of_a_closed_form_and_an_outlier_is_run_again(result):
    data = np.append(np.random.default_rng(1).normal(size=19), 9.0)
    known = np.log(19) + stats.norm.logpdf(data, (data.sum() - data) / 19, np.sqrt(20 / 19))

    def rerun(index):
        other = normal_run(result, np.delete(data, index), seed=1)
        return other, np.log(other.draws["rate"]) + stats.norm.logpdf(
            data[index], other.draws["mean"]
        )

    whole = normal_run(result, data)
    plain, found = leave_one_out_score(whole), leave_one_out_score(whole, rerun)
    assert list(plain.events[plain.doubtful]) == ["E19"]
    assert not found.doubtful.any()
    assert abs((found.terms - known) / found.errors).max() < 3
    assert found.errors[:-1].max() < 0.02
    assert found.expected == pytest.approx(20, abs=0.3)


@pytest.mark.slow
def test_reweighting_and_a_real_run_agree_on_a_marginal_event(analysis, result, monkeypatch):
    index = abs(result.events["p_astro"] - 0.6).argmin()
    plain = leave_one_out_score(result)
    monkeypatch.setattr(cross_validation, "without_event", lambda _, n: (None, 0, n != index))
    rerun = analysis.leave_one_out(result)
    gap, error = plain.terms - rerun.terms, np.hypot(plain.errors, rerun.errors)
    assert 0 < abs(gap[index]) < 3 * error[index] < 0.05
    assert not np.delete(gap, index).any()


def test_one_table_ranks_results_and_says_what_it_cannot_compare(result):
    def changed(gain, **changes):
        values = result.diagnostics
        diagnostics = values | {
            "log_likelihood": values["log_likelihood"] + gain,
            "event_log_likelihood": values["event_log_likelihood"] + gain / len(result.events),
        }
        evidence = result.log_evidence + gain
        return replace(result, log_evidence=evidence, diagnostics=diagnostics, **changes)

    runs = {
        "failed": changed(9, certificate=replace(result.certificate, status="failed")),
        "<worse>": changed(-3),
        "elsewhere": changed(20, provenance=result.provenance | {"data_key": "other"}),
        "best": result,
    }
    table, remarks = ranking_table(runs)
    assert table["Posterior"].tolist() == ["best", "<worse>", "failed", "elsewhere"]
    assert [cell.split()[0] for cell in table["ln B"]] == ["0", "-3.00", "none", "none"]
    assert table["Best ln L"].tolist() == ["0", "-3.0", "+9.0", ""]
    assert [cell[:4] for cell in table["LOO"][1:]] == ["-3.0", "+9.0", ""]
    assert set(table["Params"]) == {"4"}
    assert table["Verdict"][2] == "failed"
    assert "elsewhere has no Bayes factor: the events" in " ".join(remarks)
    assert "<worse>" not in render_comparison(
        {"<worse>": changed(-3, curves={}), "b": changed(0, curves={})}
    )


def blurred_p_value(random, offset):
    """The check of a normal with a fitted mean, for events whose errors are as wide as it is.

    The true population has two peaks, `offset` to each side.
    """
    data = random.normal(offset * random.choice([-1, 1], 100), np.sqrt(2))
    means = random.normal(data.mean(), np.sqrt(2 / len(data)), 80)[:, None]
    grid = np.linspace(-7, 7, 200)
    population = np.exp(-((grid - means) ** 2) / 2)
    population /= population.sum(1, keepdims=True)
    heights = misfit.waves(grid, misfit.cell_edges(grid, population.mean(0)))
    likelihoods = np.exp(-((grid[:, None] - data) ** 2) / 2)
    observed = [population * wave @ likelihoods / (population @ likelihoods) for wave in heights.T]
    real, noise = np.ones((len(means), len(data))), np.zeros((misfit.WAVES, misfit.WAVES))
    return misfit.p_value(np.stack(observed, -1), population @ heights, noise, real)


def test_the_check_seldom_fails_the_right_model_of_blurred_events_and_fails_a_wrong_one():
    random = np.random.default_rng(0)
    right = [blurred_p_value(random, 0) for _ in range(200)]
    # It errs a little towards passing. Reweighted samples would give nothing far from 0.5.
    assert 0.01 <= np.mean(np.less(right, 0.05)) <= 0.07
    assert 0.25 < np.mean(np.less(right, 0.5)) < 0.55
    assert np.median([blurred_p_value(random, 1.3) for _ in range(10)]) < 0.05
    assert misfit.among(3, 0.1) == pytest.approx(1 - 0.9**3)
