"""Triggers as searches write them give the p_astro of clean ones."""

import numpy as np
import pandas as pd
import pytest
from pastro import defects

from flowpop.data.triggers import Triggers
from flowpop.errors import InputError
from flowpop.pastro import QUICK, Campaign, FlowModel, FlowSettings, KdeModel

TINY = FlowSettings(members=2, steps=10, batch=32, width=4)


def campaign_of(foreground, background, *_):
    return Campaign.of(Triggers(foreground), Triggers(background))


def score(model, candidates):
    """The rms error of the marginal candidates, and the share within two stated errors."""
    result = model.predict(candidates[candidates["truth"].between(0.05, 0.95)])
    error = result["p_astro"] - result["truth"]
    return np.sqrt((error**2).mean()), (error.abs() < 2 * result["p_astro_error"]).mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["faded", "all_at_once"])
def test_a_defect_leaves_p_astro_right(shared_tables, name, device):
    tables = defects.DEFECTS[name](*shared_tables)
    campaign, candidates = campaign_of(*tables), tables[2]
    # Quick flows are rougher than the default ones, which benchmarks/flows.py holds to 0.03.
    settings, limit = (FlowSettings(), 0.03) if name == "all_at_once" else (QUICK, 0.035)
    rms, covered = score(
        FlowModel.train(campaign, settings, device=device, rates=False), candidates
    )
    assert rms < limit
    assert covered > 0.85
    clean = shared_tables[2][shared_tables[2]["name"].isin(candidates["name"])]
    kde_rms = score(KdeModel(campaign), candidates)[0]
    assert kde_rms < 1.1 * score(KdeModel(campaign_of(*shared_tables)), clean)[0]


def test_a_cut_above_a_fade_is_found(shared_tables):
    # The heavy templates keep their fade below 60, and lose their triggers from there to 66.
    campaign = campaign_of(*defects.two_cuts(*defects.faded(*shared_tables)))
    is_heavy = np.concatenate([rows.templates[:, 0] for rows in campaign.classes]) > 21
    assert campaign.cuts[is_heavy].min() > 66
    ranking = campaign.ranking
    assert ranking.knots[ranking.emphasis == 1][0] == pytest.approx(60, abs=0.5)


def test_all_defects_at_once_on_another_search(mock_tables, device):
    tables = defects.all_at_once(*mock_tables)
    model = FlowModel.train(campaign_of(*tables), QUICK, device=device, rates=False)
    rms, covered = score(model, tables[2])
    assert rms < 0.05
    assert covered > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        defects.rescaled,
        lambda *tables: [t.assign(statistic=t["statistic"] ** 3 - 1e9) for t in tables],
        lambda *tables: [t.assign(statistic=-1 / (t["statistic"] + 500)) for t in tables],
    ],
)
def test_any_rising_function_of_the_statistic_gives_the_same(mock_tables, change, device):
    *triggers, candidates = defects.stray(*defects.trailing(*mock_tables))
    tables = *(table[::5] for table in triggers), candidates[::30]
    changed = change(*tables)
    for fit in KdeModel, lambda c: FlowModel.train(c, TINY, device=device, rates=False):
        first, second = (
            fit(campaign_of(*t)).predict(t[2]).drop(columns="statistic") for t in (tables, changed)
        )
        pd.testing.assert_frame_equal(first, second, check_exact=True)


def with_rows(table, rows, statistic):
    return pd.concat([table, table[:rows].assign(statistic=statistic)])


def above(table, cut):
    return table[table["statistic"] > cut]


@pytest.mark.parametrize(
    ("spoil", "cut"),
    [
        (lambda f, b: (f, b), 60),
        (lambda f, b: defects.vetoed(f, b, None), 60),
        (lambda f, b: defects.stray(f, b, None), 60),
        (lambda f, b: defects.trailing(f, b, None), 60),
        (lambda f, b: defects.vetoed(*defects.trailing(f, b, None)), 60),
        (lambda f, b: (with_rows(f, 3000, -1.0), with_rows(b, 9000, -1.0)), 60),
        (lambda f, b: (with_rows(f, 50, -99.0), b), 60),
        (lambda f, b: (f, with_rows(b, 5000, -99.0)), 60),
        (lambda f, b: (with_rows(f, 50, -np.inf), with_rows(b, 50, -np.inf)), 60),
        (lambda f, b: (above(f, 62), b), 62),
        (lambda f, b: (f, above(b, 62)), 62),
        (lambda f, b: defects.stray(above(f, 62), b, None), 62),
        (lambda f, b: defects.vetoed(f, above(b, 62), None), 62),
        (lambda f, b: defects.two_cuts(f, b), 60),
        (lambda f, b: defects.overflowed(f, b, None), 60),
        (lambda f, b: [t.round({"statistic": 0}) for t in (f, b)], 60),
    ],
)
def test_the_fit_starts_above_vetoes_and_at_the_higher_cut(mock_tables, spoil, cut):
    foreground, background, *_ = spoil(*mock_tables[:2])
    campaign = campaign_of(foreground, background)
    coverage = campaign.coverage
    assert coverage.threshold - coverage.slack <= cut <= coverage.threshold < cut + 0.05
    quieter = [
        (table["statistic"] < coverage.threshold).sum() for table in (foreground, background)
    ]
    assert coverage.left_out == tuple(quieter)
    assert coverage.fitted == tuple(map(len, campaign.classes))


def test_a_higher_cut_on_very_noisy_templates_is_no_veto(mock_tables):
    foreground, background, _ = mock_tables
    glitchy = background[:15_000].assign(chirp_mass=300.0, statistic=background["statistic"] + 3)
    assert campaign_of(foreground, pd.concat([background, glitchy])).coverage.threshold < 60.05


def test_one_foreground_file_with_a_higher_cut_sets_the_threshold(mock_tables):
    foreground, background, _ = mock_tables
    sets = [Triggers(foreground[::2]), Triggers(above(foreground[1::2], 61))]
    assert Campaign.of(sets, Triggers(background)).coverage.threshold == pytest.approx(61, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("signals", "noise"), [(0.3, 3.0), (0.01, 3.0), (0.05, 0.6)])
def test_a_fade_of_any_shape_leaves_p_astro_right(mock_tables, signals, noise, device):
    rng, tables = np.random.default_rng(0), []
    for table, share in zip(mock_tables, (signals, noise), strict=False):
        rows = table.iloc[rng.integers(len(table), size=round(share * len(table)))]
        tables.append(
            pd.concat([table, rows.assign(statistic=60 - rng.exponential(10, len(rows)))])
        )
    model = FlowModel.train(campaign_of(*tables), QUICK, device=device, rates=False)
    assert score(model, mock_tables[2])[0] < 0.03
    # The background's templates repeat, but the injections do not fall on them.
    assert model.bank is None


@pytest.mark.parametrize("cut", [60.5, 61, 62])
def test_noisy_templates_that_start_higher_up_make_no_fade(mock_tables, cut):
    tables = (t[t["chirp_mass"].between(20, 60) | (t["statistic"] > cut)] for t in mock_tables)
    campaign = campaign_of(*tables)
    assert campaign.coverage.threshold < 60.05
    assert (campaign.ranking.emphasis == 1).all()


def test_a_vetoed_candidate_is_refused(mock_tables):
    model = KdeModel(campaign_of(*defects.vetoed(*mock_tables)))
    with pytest.raises(InputError, match=r"C0 has statistic -100000, below .* vetoed"):
        model.predict(mock_tables[2][:1].assign(statistic=-1e5))


def test_stray_templates_leave_the_bank_as_it_is(mock_tables):
    foreground, background, _ = mock_tables
    strays = background[:2].assign(chirp_mass=[0, 1e9], statistic=70)
    clean, spoilt = (
        campaign_of(foreground, table).coverage.space
        for table in (background, pd.concat([background, strays]))
    )
    for name in "logarithmic", "low", "high", "scale":
        assert getattr(spoilt, name) == pytest.approx(getattr(clean, name), rel=0.01)


def test_the_excess_ignores_a_higher_cut_on_some_templates(mock_tables):
    foreground, background, _ = mock_tables
    euclidean = 60 * (1 + np.random.default_rng(0).pareto(1.5, len(foreground)))
    tables = defects.two_cuts(foreground.assign(statistic=euclidean), background)
    statistic = np.array([67, 70, 80, 200])
    excess = campaign_of(*tables).ranking.excess(statistic)
    assert excess == pytest.approx(statistic / 60 - 1, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["flow", "kde"])
def test_a_candidate_past_its_background_is_flagged(mock_tables, method, device):
    foreground, background, candidates = mock_tables
    light, loudest = background["chirp_mass"] < 10, background["statistic"].max()
    loudest_light = background["statistic"][light].max()
    assert 1.2 * loudest_light < loudest / 1.3
    # One stray row hides nothing.
    stray = background[:1].assign(chirp_mass=200.0, mass_2=100.0, statistic=1e9)
    campaign = campaign_of(foreground, pd.concat([background, stray]))
    if method == "kde":
        model = KdeModel(campaign)
    else:
        model = FlowModel.train(campaign, TINY, device=device, rates=False)
    probes = pd.DataFrame(
        [(200, 100, 3 * loudest), (6, 5, 1.2 * loudest_light), (200, 100, 70), (6, 5, 62)],
        columns=["chirp_mass", "mass_2", "statistic"],
    )
    result = model.predict(probes)
    assert result["past_background"].tolist() == [True, True, False, False]
    assert result["p_astro_error"][0] > 0.05
    assert result["p_astro_error"][1] > 0.005
    assert model.predict(candidates[candidates["truth"] < 0.5])["past_background"].mean() < 0.02
