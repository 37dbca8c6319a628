"""The variance limit that a run chooses, its test for noise, and its advice."""

import json
import math
from dataclasses import replace
from types import SimpleNamespace

import mocks
import numpy as np
import pytest
import torch
from errors import fresh

import flowpop
from flowpop.errors import InputError
from flowpop.likelihood import Terms
from flowpop.results.comparison import log_bayes_factor, ranking_table
from flowpop.results.tables import parameter_table
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog, simulate_search
from flowpop.validation import survey
from flowpop.validation.remedy import find_remedy
from flowpop.validation.survey import Survey


def made_up(analysis, variance, hyper=None):
    """Equally weighted draws under a limit of 16, at which the selection has this `variance`."""
    count = len(variance)
    nothing, one_signal = torch.zeros(count, 1).double(), torch.ones(count, 1).double()
    terms = Terms(nothing, nothing, one_signal, one_signal[:, 0], nothing[:, 0], nothing, variance)
    sums = SimpleNamespace(study=analysis.study, limit=16.0, selection="grid")
    sums.full = SimpleNamespace(events=None, selection=None)
    return Survey(sums, hyper or analysis.prior.sample(count), terms, one_signal[:, 0] / count)


def with_changes(monkeypatch, changes):
    """Let halves of the injections change ln L by `changes(hyper)`, and those of events not."""
    monkeypatch.setattr(survey, "selection_changes", lambda _, __, hyper, ___: changes(hyper))
    monkeypatch.setattr(survey, "event_changes", lambda _, __, hyper, ___: 0 * changes(hyper))


def test_the_limit_and_the_advice_for_a_known_spread_of_variances(analysis, monkeypatch):
    """The variance is uniform from 0 to 2.5, so a limit L removes 1 − L / 2.5."""
    with_changes(monkeypatch, lambda hyper: torch.zeros(len(hyper["rate"]), 2).double())
    strict = analysis.replace(inference={"max_variance": 1})
    draws = made_up(strict, torch.linspace(0, 2.5, 1000).double())
    assert draws.removed(1) == pytest.approx(0.6, abs=0.002)
    assert draws.free_limit == 3
    remedy = find_remedy(draws, draws, draws.medians(1)[0])
    assert (remedy.max_variance, remedy.more_injections, remedy.more_samples) == (3, 3, None)
    assert not remedy.is_lower_bound


def test_a_posterior_that_reaches_the_ceiling_is_advised_no_limit(analysis, monkeypatch):
    with_changes(monkeypatch, lambda hyper: torch.zeros(len(hyper["rate"]), 2).double())
    draws = made_up(analysis, torch.linspace(0, 16, 1000).double())
    remedy = find_remedy(draws, draws, {})
    assert remedy.max_variance is None and remedy.is_lower_bound


def test_draws_under_a_lowered_limit_do_not_pass_for_those_under_the_ceiling(analysis, monkeypatch):
    with_changes(monkeypatch, lambda hyper: torch.zeros(len(hyper["rate"]), 2).double())
    wide, own = (made_up(analysis, torch.linspace(0, 2.5, 1000).double()) for _ in range(2))
    own.sums.limit = 3.0
    remedy = find_remedy(own, wide, {})
    assert remedy.searched_up_to == 16 and not remedy.is_lower_bound


def test_the_noise_of_a_known_tilt(analysis, monkeypatch):
    """Multiplying a unit normal by exp(±t x) moves it by t, and costs t² / 2 nats."""
    normal = torch.special.ndtri((torch.arange(512).double() + 0.5) / 512)
    with_changes(monkeypatch, lambda hyper: hyper["alpha"][:, None] * torch.tensor([0.4, -0.4]))
    hyper = analysis.prior.sample(512) | {"alpha": normal}
    draws = made_up(analysis, torch.zeros(512).double(), hyper)
    noise = draws.noise(1)
    assert noise.shifts["alpha"] == pytest.approx(0.4, rel=0.05)
    assert noise.bits == pytest.approx(0.08 / math.log(2), rel=0.03)
    assert draws.noise(1, injections=4).shifts["alpha"] == pytest.approx(0.2, rel=0.03)


def test_halves_of_the_data_agree_with_the_first_order_errors(result):
    """Where the noise is small, two quite different calculations must give the same shifts."""
    widths = {n: np.cov(result.draws[n], aweights=result.weights) ** 0.5 for n in result.sampled}
    worst = max(result.monte_carlo_error.medians[n] / width for n, width in widths.items())
    assert result.certificate.worst_median_shift == pytest.approx(worst, rel=0.3)


@pytest.fixture(scope="module")
def with_injections(analysis, catalog):
    def simulated(injections, seed, **settings):
        sizes = {"injections": round(injections), "background_triggers": 1000}
        events, found = fresh(catalog, RunSettings(**dict(mocks.SMALL) | sizes), seed)
        inference = {"smc": {"particles": 600}, "selection": "grid"} | settings
        return analysis.replace(events=events, injections=found, inference=inference)

    return simulated


@pytest.mark.slow
def test_following_the_advice_clears_a_stated_limit(with_injections, tmp_path):
    with_injections(3000, 1, max_variance=0.3).run().save(tmp_path)
    certificate = flowpop.Result.load(tmp_path).certificate
    remedy = certificate.remedy
    assert certificate.status == "noise_limited"
    # The injections make most of the noise, and there are no spins for p_det to smooth.
    assert (remedy.more_samples, remedy.neural_pdet) == (None, False)
    assert f"{remedy.more_injections:g} times the injections" in certificate.verdict
    more = with_injections(3000 * remedy.more_injections, 2, max_variance=0.3)
    assert more.run().certificate.passed

    chosen = with_injections(3000, 1).run()
    assert chosen.certificate.passed
    assert chosen.certificate.max_variance == remedy.max_variance
    assert remedy.log_evidence_error == pytest.approx(chosen.monte_carlo_error.log_evidence, 0.3)
    for name, median in remedy.medians.items():
        low, middle, high = chosen.quantiles[name]
        assert median == pytest.approx(middle, abs=0.1 * (high - low))


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["auto", 400, math.inf])
def test_noise_that_decides_the_answer_denies_the_certificate_under_any_limit(analysis, limit):
    few = [replace(e, samples=e.samples.select(np.arange(10))) for e in analysis.events]
    few = [event for event in few if event.p_astro > 0.5]
    priors = {name: O3_LIKE[name] for name in ("mmin", "delta_m", "mmax")}
    settings = {"max_variance": limit, "smc": {"particles": 300}}
    certificate = analysis.replace(events=few, priors=priors, inference=settings).run().certificate
    assert certificate.status == "noise_limited"
    assert certificate.remedy.max_variance is None
    assert "No limit will do" in certificate.verdict


@pytest.mark.slow
def test_a_high_limit_does_not_certify_many_events_with_few_injections(device):
    settings = RunSettings(
        sensitivity=2.5, years=1, samples=100, injections=50_000, least_ifar_yr=10
    )
    certificate = (
        flowpop.Analysis(
            simulate_catalog(O3_LIKE, settings, seed=1).events,
            simulate_search(settings, seed=1).injections,
            inference={"max_variance": 400, "selection": "grid", "smc": {"particles": 300}},
            device=device,
        )
        .run()
        .certificate
    )
    assert certificate.status == "noise_limited"
    assert certificate.remedy.max_variance is None
    assert certificate.remedy.more_of_both > 1


def test_a_rate_cannot_escape_the_limit(analysis):
    terms = analysis.exact.terms(O3_LIKE | {"rate": [16.0, 8.0]})
    variance = terms.limited_selection_variance / terms.p_astro.sum(1).square()
    assert variance[0].item() == pytest.approx(variance[1].item())
    assert terms.selection_variance[0].item() == pytest.approx(
        4 * terms.selection_variance[1].item()
    )


@pytest.mark.slow
def test_a_referee_is_told_the_limit_the_evaluator_and_the_noise(analysis, tmp_path):
    raised = analysis.replace(inference={"max_variance": 3})
    result = raised.run()
    result.save(tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    certificate = summary["certificate"]
    assert (certificate["max_variance"], certificate["limit_is_stated"]) == (3, True)
    bits = f"{certificate['information_lost_bits']:.2f} bit"
    for words in ("stated variance limit of 3", f"evaluator is {summary['selection']}", bits):
        assert words in certificate["verdict"]
        assert words in (tmp_path / "report.html").read_text()
    # Nearly every draw has a variance below 1.
    low, median, high = result.quantiles["alpha"]
    assert summary["medians_at_limit_1"]["alpha"] == pytest.approx(median, abs=0.02 * (high - low))
    assert "Limit 1" in parameter_table(result)

    variance = np.where(result.draws["alpha"] > median, 2.0, 0.5)
    halved = replace(result, diagnostics=result.diagnostics | {"limited_variance": variance})
    quartile = np.quantile(result.draws["alpha"], 0.25)
    assert halved.medians_at_limit_1["alpha"] == pytest.approx(quartile, abs=0.02 * (high - low))
    none = replace(result, diagnostics=result.diagnostics | {"limited_variance": variance + 1})
    assert not none.medians_at_limit_1 and "Limit 1" not in parameter_table(none)


@pytest.mark.slow
def test_users_get_the_ceiling_and_then_the_limit_that_the_run_chose(analysis):
    own = analysis.replace()
    assert own.likelihood().max_variance == own.likelihood(exact=True).max_variance == 8
    limit = own.run().certificate.max_variance
    assert own.likelihood().max_variance == own.likelihood(exact=True).max_variance == limit == 1


@pytest.mark.slow
def test_a_bayes_factor_needs_limits_that_cannot_have_made_it(analysis, result):
    limit = float(np.median(result.limited_variance))
    cut, other = (
        analysis.replace(inference={"max_variance": limit, "seed": seed}).run() for seed in (1, 2)
    )
    # Each run measures this on its first few hundred draws, with a scatter of 0.05.
    removed = np.mean([run.certificate.removed_fraction for run in (cut, other)])
    assert removed == pytest.approx(0.5, abs=0.1)
    with pytest.raises(InputError, match="a variance limit shapes an evidence"):
        log_bayes_factor(cut, result)
    factor, error = log_bayes_factor(cut, other)
    assert abs(factor) < 4 * error
    assert "holds only under the variance limit" in " ".join(
        ranking_table({"a": cut, "b": other})[1]
    )


@pytest.mark.parametrize("limit", [0, -1, "none", math.nan])
def test_a_bad_limit_is_named(analysis, limit):
    with pytest.raises(InputError, match='max_variance: it must be "auto" or a number above 0'):
        analysis.replace(inference={"max_variance": limit})


@pytest.fixture(scope="module")
def spinning(analysis):
    """A narrow χ_eff, in which few of the injections fall."""
    priors = mocks.PRIORS | {"mu_chi_eff": {"uniform": [-0.1, 0.1]}, "sigma_chi_eff": 0.05}
    whole = analysis.injections
    rows, total = slice(None, None, 4), whole.total_generated / 4
    few = replace(
        whole,
        samples=whole.samples.select(rows),
        ifar_yr=whole.ifar_yr[rows],
        total_generated=total,
    )
    return analysis.replace(injections=few, spin="gaussian_chi_eff", priors=priors)


@pytest.mark.slow
def test_p_det_is_taken_only_where_the_injections_are_noisy(spinning, result):
    assert spinning.choice().selection == "neural_pdet"
    assert result.provenance["selection"] == "grid"


@pytest.mark.slow
def test_an_emulator_that_the_injections_refute_gives_way_to_them(spinning, monkeypatch):
    honest = flowpop.PDetEmulator._chance
    monkeypatch.setattr(flowpop.PDetEmulator, "_chance", lambda *given: 0.6 * honest(*given))
    assert spinning.replace().run().provenance["selection"] == "grid"
    asked = spinning.replace(inference={"selection": "neural_pdet"}).run()
    assert asked.certificate.status == "failed"
