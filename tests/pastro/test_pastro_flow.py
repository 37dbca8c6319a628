import numpy as np
import pandas as pd
import pytest
import torch
from pastro.closed_form_campaigns import bank, integrals

from flowpop.data.triggers import Triggers
from flowpop.errors import InputError
from flowpop.pastro import QUICK, Campaign, FlowModel, FlowSettings, KdeModel
from flowpop.pastro.odds import GRID, OddsFlows

TINY = FlowSettings(members=2, steps=10, batch=32, width=4)
MODEST = FlowSettings(steps=400, batch=384)


@pytest.fixture(scope="module")
def model(campaign, device):
    return FlowModel.train(campaign, MODEST, device=device)


def assert_accurate(model, campaign, candidates, truth):
    marginal = (truth > 0.05) & (truth < 0.95)
    candidates, truth = candidates[marginal], truth[marginal]
    result = model.predict(candidates)
    error = result["p_astro"] - truth
    kde_error = KdeModel(campaign).predict(candidates)["p_astro"] - truth
    rms, kde_rms = np.sqrt((error**2).mean()), np.sqrt((kde_error**2).mean())
    assert rms < min(0.03, kde_rms / 2)
    assert kde_rms < 0.09
    assert abs(error.mean()) < 0.01
    assert (error.abs() < 2 * result["p_astro_error"]).mean() > 0.85
    assert result["p_astro_error"].median() < 2 * rms


@pytest.mark.slow
def test_flow_recovers_closed_form_p_astro(model, campaign, search):
    assert_accurate(model, campaign, *search.candidates(3000))


@pytest.mark.slow
def test_default_flow_on_the_shared_triggers(shared_tables, device):
    *tables, candidates = shared_tables
    campaign = Campaign.of(*map(Triggers, tables))
    model = FlowModel.train(campaign, device=device, rates=False)
    assert_accurate(model, campaign, candidates, candidates["truth"].to_numpy())
    with pytest.raises(InputError, match="train_rates"):
        model.rate_densities(candidates)


def test_densities_integrate_to_the_expected_counts(model):
    assert integrals(model, 2**15) == pytest.approx([60, 400], rel=0.01)


def test_densities_are_the_true_ones(model, search):
    table, points = search.draw(search.foreground, 500, np.random.default_rng(3))
    truth = search.rate(search.foreground, points, table["statistic"].to_numpy())
    truth *= 2 / (np.log(60) ** 2 * table["mass_1"] * table["mass_2"])
    assert np.median(np.abs(model.rate_densities(table)[0] / truth - 1)) < 0.2


@pytest.mark.parametrize("seed", range(3))
def test_the_spline_starts_as_the_identity_and_always_rises(seed, device):
    rng, flows = np.random.default_rng(seed), OddsFlows(2, members=2, width=8).double()
    grid = np.r_[0, np.geomspace(1e-3, 500, GRID - 1)]
    flows.set_scales(rng.normal(size=(100, 2)), grid, 0.03)
    flows.requires_grad_(False).to(device)
    assert flows._tables()[0, 0].cpu().numpy() == pytest.approx(grid, rel=0.01)
    flows.curves.copy_(torch.tensor(rng.normal(size=flows.curves.shape)))
    assert (flows._tables()[0].diff() > 0).all()


def test_fitted_curves_follow_the_histograms(model, campaign):
    for curves in model.densities, KdeModel(campaign).densities:
        for name, count in (("foreground", 60), ("background", 400)):
            counted, fitted = (
                np.cumsum(curves[f"{name}_{kind}"] * np.diff(curves["edges"]))
                for kind in ("histogram", "fit")
            )
            assert counted[-1] == pytest.approx(count, rel=0.02)
            assert fitted == pytest.approx(counted, abs=0.02 * count)


def test_loud_candidates_rise_to_one_for_any_template(model):
    rng = np.random.default_rng(0)
    templates = np.concatenate([10 ** rng.uniform(-1, 4, (60, 2)), [[0, -5], [1e300, 1]]])
    table = pd.DataFrame(templates, columns=["mass_1", "mass_2"])
    loud = [*np.geomspace(model.loudest, 1e4, 30), 1e300]
    results = [model.predict(table.assign(statistic=statistic)) for statistic in loud]
    curves = np.array([result["p_astro"] for result in results])
    assert (np.diff(curves, axis=0) >= 0).all()
    assert (curves[-2:] > 1 - 1e-9).all()
    assert np.isfinite([result["p_astro_error"] for result in results]).all()
    below = model.predict(table.assign(statistic=model.loudest - 1e-6))["p_astro"]
    assert curves[1:].min() < 1
    # p_astro depends on a statistic's rank, so it moves in small steps from trigger to trigger.
    assert curves[0] == pytest.approx(below, abs=0.01)


def test_templates_outside_the_triggers_are_flagged(model, search):
    # The last two lie within each column's range, but across the bank's diagonal edge.
    table = pd.DataFrame({"mass_1": [30, 500, 3, 10, 20], "mass_2": [20, 20, 3, 100, 28]})
    flags = model.predict(table.assign(statistic=50))["outside_training"]
    assert flags.tolist() == [False, True, True, True, True]
    assert model.predict(search.candidates()[0])["outside_training"].mean() < 0.002


def test_a_candidate_below_the_threshold_is_named(model):
    table = pd.DataFrame({"name": ["A", "B"], "mass_1": 30, "mass_2": 20, "statistic": [36, 35.9]})
    assert 0 < model.predict(table[:1])["p_astro"][0] < 1
    with pytest.raises(InputError, match=r"B has statistic 35.9, below .* threshold of 36"):
        model.predict(table)


def test_saved_model_gives_the_same_answers(model, search, tmp_path, device):
    model.save(tmp_path / "model.safetensors")
    loaded, table = FlowModel.load(tmp_path / "model.safetensors", device), search.candidates(50)[0]
    pd.testing.assert_frame_equal(loaded.predict(table), model.predict(table), check_exact=True)
    np.testing.assert_array_equal(loaded.rate_densities(table), model.rate_densities(table))
    assert loaded.coverage.describe() == model.coverage.describe()
    np.testing.assert_equal(loaded.densities, model.densities)
    assert loaded.predict(table[:0]).empty


def test_discrete_bank_with_a_constant_column(device):
    search = bank()
    sets = (Triggers(table.assign(chi_p=0.0)) for table in search.triggers())
    model = FlowModel.train(Campaign.of(*sets), QUICK, device=device, rates=False)
    candidates, truth = search.candidates()
    result = model.predict(candidates.assign(chi_p=0.0))
    assert result["p_astro"].sum() == pytest.approx(truth.sum(), rel=0.02)
    # A fit that is smooth from template to template gets no better than 0.039.
    assert (
        np.sqrt(((result["p_astro"] - truth)[(truth > 0.05) & (truth < 0.95)] ** 2).mean()) < 0.036
    )
    assert not result["outside_training"].any()
    assert model.predict(candidates[:5].assign(chi_p=0.3))["outside_training"].all()


@pytest.mark.slow
def test_the_flows_train_and_predict_on_another_device(small_tables, search, tmp_path, stand_in):
    campaign, table = Campaign.of(*map(Triggers, small_tables)), search.candidates(20)[0]
    FlowModel.train(campaign, TINY, device=stand_in).save(tmp_path / "model.safetensors")
    there, here = (FlowModel.load(tmp_path / "model.safetensors", d) for d in (stand_in, "cpu"))
    assert there.odds.grid.device.type == stand_in.type
    pd.testing.assert_frame_equal(there.predict(table), here.predict(table))
    np.testing.assert_allclose(there.rate_densities(table), here.rate_densities(table))


def test_scaling_the_rate_scales_the_odds(small_tables, search, device):
    foreground, background = small_tables
    odds = []
    for factor in (1, 8):
        signals = Triggers(foreground.assign(weight=factor * foreground["weight"]))
        model = FlowModel.train(
            Campaign.of(signals, Triggers(background)), TINY, device=device, rates=False
        )
        p_astro = model.predict(search.candidates(50)[0].assign(statistic=40))["p_astro"]
        odds.append((p_astro / (1 - p_astro)).to_numpy())
    assert odds[1] == pytest.approx(8 * odds[0], rel=1e-6)


def test_training_is_seeded_and_resumes(small_tables, search, tmp_path, device):
    campaign, table = Campaign.of(*map(Triggers, small_tables)), search.candidates(20)[0]

    def p_astro(**options):
        return FlowModel.train(campaign, TINY, device=device, **options).predict(table)["p_astro"]

    def interrupt(stage, done):
        if done > 0.5:
            raise RuntimeError("killed")

    before = torch.get_rng_state()
    with pytest.raises(RuntimeError, match="killed"):
        p_astro(state_folder=tmp_path, progress=interrupt)
    seen = []
    resumed = p_astro(state_folder=tmp_path, progress=lambda stage, done: seen.append(done))
    assert seen[0] > 0.5
    assert resumed.equals(p_astro())
    assert not resumed.equals(p_astro(seed=1))
    assert torch.equal(before, torch.get_rng_state())
