import calibration
import numpy as np
import pandas as pd
import pytest
import tomli_w
from made_up import CHI_EFF, POWER_LAW, made_up
from mocks import SMALL, command
from scipy.stats import kstest

from flowpop import Analysis, PopulationModel
from flowpop.pastro import QUICK, Campaign, FlowModel
from flowpop.population.priors import as_hyper
from flowpop.population.summaries import rates
from flowpop.population.summaries.drawing import draw_sources
from flowpop.sections import read_toml
from flowpop.simulation import detector, noise
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog, simulate_search
from flowpop.simulation.signals import FoundSignals
from flowpop.simulation.sizes import enough

MODEL = PopulationModel()


@pytest.fixture(scope="module")
def long_run():
    return simulate_catalog(O3_LIKE, RunSettings(years=6, samples=200, least_ifar_yr=0.01), seed=1)


def test_found_signals_are_those_that_brute_force_finds():
    values, random = O3_LIKE | {"alpha": 0.0, "lamb": -3.0}, np.random.default_rng(0)
    sources = draw_sources(MODEL, values, 300_000, seed=1)
    best = detector.best_snr(sources, MODEL.cosmology)
    found = best * random.beta(2, 4, len(best)) + random.normal(size=len(best)) > 8
    volume = found.mean() * rates.volume(MODEL, values).item()
    assert FoundSignals(MODEL, values, 64).volume == pytest.approx(volume, 3 / found.sum() ** 0.5)


@pytest.mark.parametrize("threshold", [0.05, 1.0])
def test_the_injections_measure_the_true_volume(analysis, threshold):
    exact = analysis.replace(ifar_threshold_yr=threshold).likelihood(exact=True)
    true = FoundSignals(MODEL, O3_LIKE, noise.statistic_at(threshold)).volume * SMALL.years
    terms = exact.terms(O3_LIKE)
    error = terms.selection_variance.sqrt() / terms.expected
    assert exact.vt(O3_LIKE).item() == pytest.approx(true, rel=3 * error.item())


@pytest.mark.slow
def test_false_alarms_come_at_their_stated_rate(long_run):
    ifar = long_run.table["ifar_yr"][~long_run.truth["is_signal"]]
    for threshold in (0.01, 0.05, 0.2):
        assert abs((ifar > threshold).sum() - 6 / threshold) < 3.5 * (6 / threshold) ** 0.5


@pytest.mark.slow
def test_true_p_astro_is_the_share_of_signals():
    settings = RunSettings(years=3, samples=300, least_ifar_yr=0.01)
    truth = simulate_catalog({"draw": "o3_bbh", "rate": 220.0}, settings, seed=2).truth
    for _, rows in truth.groupby(pd.cut(truth["p_astro"], [0, 0.2, 0.5, 0.8, 1]), observed=True):
        spread = np.sqrt((rows["p_astro"] * (1 - rows["p_astro"])).sum())
        assert abs(rows["is_signal"].sum() - rows["p_astro"].sum()) < 3.5 * spread


def true_levels(catalog, model):
    """For each signal and coordinate, the share of its reweighted posterior below the truth."""
    levels = []
    for event, row in zip(catalog.events, catalog.truth.to_dict("records"), strict=True):
        if row["is_signal"]:
            rows = event.samples
            weights = model.density(rows.coordinates, O3_LIKE)[:, 0].numpy() / rows.prior
            below = [rows[name] < row[f"true_{name}"] for name in rows.coordinates]
            levels.append(np.array(below) @ weights / weights.sum())
    return levels


def test_reweighted_posteriors_hold_the_true_parameters(long_run):
    levels = true_levels(long_run, MODEL)
    assert len(levels) > 400
    assert kstest(levels, "uniform").pvalue.min() > 1e-3


@pytest.mark.slow
def test_the_chain_from_triggers_to_posterior_is_calibrated(search, device):
    flows = FlowModel.train(Campaign.of(search.foreground, search.background), QUICK, device=device)
    analyses = {"marginal": (SMALL.least_ifar_yr, True)}
    runs = [calibration.analyse(search, flows, seed, SMALL, analyses)[0] for seed in range(12)]
    assert sum(run["noise"] for run in runs) > 40
    assert calibration.p_values(pd.DataFrame(runs))["combined"] > 0.01


def test_a_nearby_volume_grows_as_the_cube_of_the_sensitivity():
    light = O3_LIKE | {"alpha": 12.0, "lam": 0.0, "lamb": 0.0}
    near, far = (FoundSignals(MODEL, light, 30**2, factor).volume for factor in (0.1, 0.2))
    assert far / near == pytest.approx(8, rel=0.03)


@pytest.mark.slow
def test_a_forecast_is_as_calibrated_as_a_run_like_o3():
    settings = RunSettings(years=0.3, injections=10_000, samples=300, sensitivity=2.5)
    catalog = simulate_catalog(O3_LIKE, settings, seed=4)
    model = PopulationModel(support=settings.support)
    assert catalog.truth["true_redshift"].max() > 1.9
    assert kstest(true_levels(catalog, model), "uniform").pvalue.min() > 1e-3
    rows = (found := simulate_search(settings, seed=4).injections).samples
    density = model.density(rows.coordinates, O3_LIKE)[:, 0].numpy() / rows.prior
    expected = O3_LIKE["rate"] * settings.years * density.sum() / found.total_generated
    error = expected * np.linalg.norm(density) / density.sum()
    assert catalog.truth["is_signal"].sum() == pytest.approx(
        expected, abs=3 * np.hypot(error, expected**0.5)
    )


def test_a_population_with_trends_and_parts_can_be_simulated_and_analysed(tmp_path):
    (tmp_path / "truth.toml").write_text(
        'spin = "gaussian_chi_eff"\nmu_chi_eff = 0.1\nsigma_chi_eff = 0.1\n'
        "mu_chi_eff_slope = -0.4\n"
        "heavy_fraction = 0.05\nheavy_mmin = 20\nheavy_mpp = 60\nmpp_slope = 5\n"
        'trends.mu_chi_eff = { with = "mass_ratio", pivot = 0.7 }\n'
        'trends.mpp = { with = "redshift" }\n'
        'subpopulations.heavy = { mass = "power_law_peak" }\n'
    )
    sizes = "--injections", 5000, "--samples", 50, "--years", 0.3, "--sensitivity", 1.2
    out = tmp_path / "run"
    ran = command("simulate", "--out", out, *sizes, "--population", tmp_path / "truth.toml")
    assert ran.exit_code == 0, ran.stderr
    tables = read_toml(out / "analysis.toml")
    assert tables["priors"].keys() == {"mu_chi_eff_slope", "mpp_slope", "heavy_mmin", "heavy_mpp"}
    del tables["triggers"]
    tables["events"]["all_candidates_real"] = True
    (out / "quick.toml").write_text(tomli_w.dumps(tables))
    analysis = Analysis.from_toml(out / "quick.toml")
    truth = analysis.origin["truth"]
    assert truth["heavy_rate_z0p2"] == pytest.approx(0.05 * 16 * 1.2**3)
    assert analysis.prior.log_density(as_hyper(truth)).isfinite()


def test_a_result_is_simulated_at_its_medians(result, tmp_path):
    values = POWER_LAW | CHI_EFF | {"mu_chi_eff_slope": (-0.5, 0)}
    trends = {"mu_chi_eff": {"with": "mass_ratio", "pivot": 0.7}}
    spinning = made_up(result, values, spin="gaussian_chi_eff", trends=trends)
    spinning._write(tmp_path / "result.h5")
    sizes = ("--years", 0.02, "--injections", 1000, "--samples", 10)
    assert (
        command("simulate", "--population", tmp_path, "--out", tmp_path / "sim", *sizes).exit_code
        == 0
    )
    tables = read_toml(tmp_path / "sim/analysis.toml")
    assert tables["model"]["trends"]["mu_chi_eff"]["pivot"] == 0.7
    assert tables["truth"]["mu_chi_eff_slope"] == spinning.quantiles["mu_chi_eff_slope"][1]
    assert tables["truth"]["mpp"] == POWER_LAW["mpp"]


@pytest.mark.slow
def test_a_narrow_population_gets_enough_injections():
    population = O3_LIKE | {"spin": "gaussian_chi_eff", "mu_chi_eff": 0.0, "sigma_chi_eff": 0.01}
    given = RunSettings(years=1.0, samples=50, least_ifar_yr=1, background_triggers=1000)
    settings = enough(given, population, seed=1)
    assert settings.samples == 50
    assert settings.injections > given.injections
    events = simulate_catalog(population, settings, 1).events
    injections = simulate_search(settings, 1).injections
    analysis = Analysis(events, injections, spin="gaussian_chi_eff", device="cpu")
    assert 0.25 < analysis.exact.terms(population).limited_selection_variance.item() < 0.75
