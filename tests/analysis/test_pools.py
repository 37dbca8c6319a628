"""A run that pools its faint candidates gives the posterior of Eq. 5 with a term for each."""

import numpy as np
import pytest
import torch

import flowpop
from flowpop.analysis import loop
from flowpop.results import tables
from flowpop.results.cross_validation import leave_one_out_score
from flowpop.simulation.posteriors import draw_posterior
from flowpop.sums.halves import event_changes

pytestmark = pytest.mark.slow

FAINT = 1100


@pytest.fixture(scope="module")
def crowded(analysis, search):
    random, events = np.random.default_rng(0), list(analysis.events)
    for index, trigger in enumerate(search.foreground.table[:FAINT].to_dict("records")):
        samples = draw_posterior(trigger, 40, analysis.cosmology, 1.0, random)
        is_possible = index and analysis.model.support.holds(samples.coordinates).any()
        p_astro = 1e-4 * 100 ** random.random() if is_possible else 0.0
        events.insert(index // 2, flowpop.Event(f"F{index}", samples, 0.0501, p_astro=p_astro))
    return analysis.replace(
        events=events, inference={"selection": "grid", "smc": {"particles": 400}}
    )


@pytest.fixture(scope="module")
def pooled(crowded):
    return crowded.run()


def test_the_sampler_sees_few_terms_which_add_up_to_those_of_all(crowded, pooled):
    hyper = pooled.hyper(slice(32))
    whole, few = (one.terms(hyper) for one in (crowded.likelihood(exact=True), crowded.study.exact))
    assert whole.p_astro.shape[1] == len(crowded.events) > 10 * few.p_astro.shape[1]
    errors = few.log_likelihood - whole.log_likelihood
    assert errors.abs().max() < 0.15
    assert errors.std() < 0.02
    assert torch.allclose(few.p_astro.sum(1), whole.p_astro.sum(1), rtol=0.01)
    assert torch.allclose(few.variance, whole.variance, rtol=0.1)


def test_refined_sums_have_pools_with_the_right_slopes_where_the_particles_are(
    crowded, monkeypatch
):
    monkeypatch.setattr("flowpop.sums.pools._ROWS", 40 * FAINT)
    sums, prior = crowded.choice(), crowded.prior
    centre = loop.locate(loop.Position(sums), crowded.settings, None)[0].mean(0)
    centre[prior.sampled.index("rate")] += 0.3
    steps = torch.randn(512, prior.dimension, generator=torch.Generator().manual_seed(0))
    points = centre + 1e-4 * steps.to(centre)
    refined, hyper = sums.refined(points, sums.check(points)), prior.transform(points[:32])
    whole = crowded.exact.terms(hyper).log_likelihood
    before, after = (
        (one.study.exact.terms(hyper).log_likelihood - whole).std() / whole.std()
        for one in (sums, refined)
    )
    assert after < 1e-5 < before


def test_the_certificate_restores_every_candidate(crowded, pooled, monkeypatch):
    assert pooled.certificate.passed, pooled.certificate.verdict
    # With so few rows a pool is far off, and only the certificate can put that right.
    monkeypatch.setattr("flowpop.sums.pools._ROWS", 32)
    rough = crowded.replace(inference={"refinements": 0})
    result = rough.run()
    hyper, stored = result.hyper(slice(32)), result.diagnostics["log_likelihood"][:32]
    exact, few = (
        one.terms(hyper).log_likelihood.cpu().numpy() for one in (rough.exact, rough.study.exact)
    )
    assert np.abs(stored - exact).max() < 0.01 < np.abs(few - exact).max() / 3


def test_halves_show_the_bias_that_few_samples_give_a_pool(crowded, pooled):
    hyper, found = pooled.hyper(slice(16)), []
    for study in crowded.study, crowded.unpooled_study():
        changes = event_changes(study, study.exact.events, hyper, study.exact.terms(hyper))
        found.append(changes.mean().item())
    assert found[0] == pytest.approx(found[1], rel=0.3)


def test_the_result_has_every_candidate_and_stays_readable(crowded, pooled, tmp_path):
    pooled.save(tmp_path)
    assert "base64" in (tmp_path / "report.html").read_text()
    result = flowpop.Result.load(tmp_path)
    events, rows = result.events, result.posterior.index.to_numpy()
    assert list(events["name"]) == crowded.names
    exact = crowded.exact.terms(result.hyper(rows)).p_astro.mean(0).cpu().numpy()
    assert events["p_astro"].to_numpy() == pytest.approx(exact, rel=0.25, abs=1e-4)
    assert events["pooled"].sum() > 0.95 * FAINT
    assert events["p_astro"][events["pooled"]].max() < 0.15
    assert len(tables.event_table(result)) == 1000

    last = result.single_events.iloc[-1]
    masses = result.event_samples(last["name"])["mass_1_source"]
    assert masses.median() == pytest.approx(last["mass_1_source_reweighted"], rel=0.05)
    with pytest.raises(flowpop.InputError, match="F0 is so faint that it was pooled"):
        result.event_samples("F0")
    assert set(crowded.influence(result, rerun=False)["name"]) == set(result.single_events["name"])


def test_the_leave_one_out_score_counts_the_pooled_candidates(pooled):
    score = leave_one_out_score(pooled)
    assert list(score.events) == list(pooled.single_events["name"])
    # Leaving events out costs about a nat for each of the four parameters, over the mean ln L.
    kept = pooled.weights > 0
    mean = pooled.weights[kept] @ pooled.diagnostics["log_likelihood"][kept]
    assert 0.5 < mean - score.score < 6
