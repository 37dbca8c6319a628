import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from mocks import SMALL
from scipy import stats

from flowpop import InputError, PDetEmulator, PopulationModel
from flowpop.analysis.loop import Position, locate
from flowpop.emulators.pdet_sums import PDetSums
from flowpop.emulators.pdet_training import PDetSettings, train_pdet
from flowpop.integrals.direct import Direct
from flowpop.integrals.integrator import Batch, integrate
from flowpop.population.coordinates import precessing_spin
from flowpop.population.priors import as_hyper
from flowpop.posterior import Posterior
from flowpop.simulation import detector, noise
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog
from flowpop.simulation.signals import FoundSignals
from flowpop.sums import neural_pdet
from flowpop.sums.choice import first_sums
from flowpop.sums.fit import Fit
from flowpop.sums.one_point import AtOnePoint

MODEL = PopulationModel()
SOURCE = {"mass_1_source": 30.0, "mass_ratio": 0.8, "redshift": 0.3}
SOURCE |= {"a_1": 0.2, "a_2": 0.2, "cos_tilt_1": 0.5, "cos_tilt_2": 0.5}


@pytest.fixture(scope="module")
def emulator(analysis, tmp_path_factory):
    path = tmp_path_factory.mktemp("pdet") / "pdet.safetensors"
    analysis.train_pdet().save(path)
    return PDetEmulator.load(path)


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [0.05, 0.3, 3.0])
def test_one_network_gives_the_true_answer_at_every_threshold(emulator, search, threshold):
    statistic = noise.statistic_at(threshold)
    sources = search.injections.samples.select(slice(3000)).coordinates
    true = detector.chance_above(statistic**0.5, detector.best_snr(sources, MODEL.cosmology))
    assert np.std(emulator(sources, threshold).numpy() - true) < 0.04
    volume = FoundSignals(MODEL, O3_LIKE, statistic).volume * search.injections.analysis_time_yr
    assert emulator.vt(MODEL, O3_LIKE, threshold).item() == pytest.approx(volume, rel=0.04)


def test_drawn_detections_are_those_of_the_search(emulator):
    drawn = emulator.draw_detected(MODEL, O3_LIKE, 1500, seed=1, ifar_threshold_yr=1.0)
    signals = FoundSignals(MODEL, O3_LIKE, noise.statistic_at(1.0))
    true, _ = signals.draw(5000, np.random.default_rng(0))
    for name, values in true.items():
        assert stats.ks_2samp(drawn[name], values).statistic < 0.06, name


def test_it_is_differentiable(emulator):
    redshift = torch.tensor([0.3, 0.6], requires_grad=True)
    slope = torch.autograd.grad(emulator(SOURCE | {"redshift": redshift}).sum(), redshift)[0]
    assert (slope < 0).all()


@pytest.mark.slow
def test_a_tensor_on_a_device_may_stand_beside_plain_numbers(stand_in):
    shipped, redshift = PDetEmulator.load("o3_pdet"), [0.3, 0.6]
    mixed = {"redshift": torch.tensor(redshift, device=stand_in), "a_1": torch.tensor(0.2)}
    chance = shipped(SOURCE | mixed)
    assert chance.device.type == stand_in.type
    np.testing.assert_allclose(chance.cpu(), shipped(SOURCE | {"redshift": redshift}), rtol=1e-4)


def test_it_never_rises_with_the_threshold(emulator):
    sources = MODEL.places(512)
    knots = emulator.card["thresholds_yr"]
    chances = torch.stack([emulator(sources, t) for t in np.geomspace(knots[0], knots[-1], 30)])
    assert (chances.diff(dim=0) <= 1e-12).all()


def test_it_ignores_chi_p_where_the_search_does(emulator):
    assert emulator.card["chi_p"] == "none"
    in_plane = SOURCE | {"a_1": [0.1, 0.9], "cos_tilt_1": 0.0}
    assert emulator(in_plane)[0] == emulator(in_plane)[1]


def test_it_follows_chi_p_where_the_search_does(search, device):
    def kept(sources):
        return np.exp(-0.7 * precessing_spin(sources))

    whole = search.injections
    rows = np.random.default_rng(0).random(len(whole.samples)) < kept(whole.samples.coordinates)
    thinned = replace(whole, samples=whole.samples.select(rows), ifar_yr=None)
    emulator = train_pdet(thinned, PDetSettings(steps=150, width=16), device=device)
    assert emulator.card["chi_p"] != "none"
    sources = {name: values[:2000] for name, values in whole.samples.coordinates.items()}
    low, high = (
        {**sources, "a_1": np.full(2000, a), "a_2": np.zeros(2000), "cos_tilt_1": np.zeros(2000)}
        for a in (0.2, 0.8)
    )
    ratio = emulator(high).sum() / emulator(low).sum()
    assert ratio.item() == pytest.approx(np.exp(-0.7 * 0.6), rel=0.07)


def test_the_campaigns_own_population_has_the_error_of_a_count(emulator, search):
    """Its VT is proportional to the number found, so no smoothing can beat the Poisson error."""
    ((model, values),) = SMALL.populations(SMALL.reference)
    hyper = as_hyper(values)
    for threshold in (0.05, 3.2):
        quadrature = emulator.quadrature(model, hyper, threshold, count=2**13)
        sums = PDetSums(Direct(quadrature.integrand, torch.device("cpu")), quadrature)
        found = len(search.injections.above(threshold).samples)
        assert integrate(sums, hyper).variance.item() == pytest.approx(1 / found, rel=0.15)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mass_1_source": 120.0}, "mass_1_source is outside"),
        ({"mass_ratio": 0.05}, "mass_2_source is outside"),
        ({"redshift": 2.0}, "redshift is outside"),
        ({"a_1": np.nan}, "a_1 is outside"),
    ],
)
def test_input_out_of_range_is_refused(emulator, change, message):
    with pytest.raises(InputError, match=message):
        emulator(SOURCE | change)


def test_other_thresholds_and_campaigns_are_refused(emulator, analysis):
    with pytest.raises(InputError, match="serves thresholds from"):
        emulator(SOURCE, 0.01)
    other = replace(analysis.injections, analysis_time_yr=0.29)
    with pytest.raises(InputError, match="other injections"):
        analysis.replace(injections=other, inference={"checkpoint": emulator.source}).likelihood()


@pytest.mark.slow
def test_the_quadrature_grows_with_the_number_of_signals(emulator, analysis):
    study = analysis.replace(inference={"checkpoint": emulator.source}).study
    rough, points = first_sums(study), study.prior.sample_cube(256).to(study.device)
    fit = Fit(study, rough.probes, points, rough.posterior.hyper(points), 3, True)

    def rows(signals):
        p_astro = study.exact.p_astro * signals / study.exact.p_astro.sum()
        way = replace(rough.way, study=replace(study, exact=replace(study.exact, p_astro=p_astro)))
        return len(way.fitted(fit).detected.integrand)

    assert rows(2) == rows(20)
    assert rows(emulator.quadrature_points / 40) == pytest.approx(4 * rows(20), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "is_good"), [(2**5, False), (2**15, True)])
def test_the_check_sees_the_quadratures_error_and_a_refinement_adds_points(
    emulator, analysis, monkeypatch, count, is_good
):
    monkeypatch.setattr(neural_pdet, "_POINTS_PER_SIGNAL", 1)
    rough = first_sums(analysis.replace(inference={"checkpoint": emulator.source}).study)
    own = replace(emulator, card=emulator.card | {"quadrature_points": count})
    rough = replace(rough, way=replace(rough.way, emulator=own))
    points, _ = locate(Position(rough), analysis.settings, None)
    sums = rough.fitted(points)
    check = sums.check(points)
    assert check.good == is_good
    growth = len(sums.refined(points, check).detected.integrand) / len(sums.detected.integrand)
    assert growth == pytest.approx(1 if is_good else 2, rel=0.05)


def test_a_judge_with_more_sets_has_the_samplers_variance(emulator):
    """Otherwise a limit that binds would cut them apart, and no refinement could mend that."""
    hyper = as_hyper(SMALL.populations(SMALL.reference)[0][1])
    quadrature = emulator.quadrature(MODEL, hyper, count=2**7, sets=8)
    own, judge = (
        PDetSums(Direct(integrand, torch.device("cpu")), quadrature)
        for integrand in (quadrature.for_sampler(), quadrature.integrand)
    )
    fast, true = integrate(own, hyper), integrate(judge, hyper)
    assert fast.log_value.item() != pytest.approx(true.log_value.item(), abs=1e-4)
    assert fast.variance.item() > 1.2 * own.errors(Batch(hyper)).square().sum().item()
    assert fast.variance.item() == pytest.approx(true.variance.item(), rel=1e-6)


@pytest.mark.slow
def test_a_run_that_agrees_with_the_injections_is_certified(emulator, analysis, result):
    study = analysis.replace(inference={"checkpoint": emulator.source})
    neural = study.run()
    assert neural.provenance["selection"] == "neural_pdet"
    assert neural.certificate.passed
    assert "differs from the injection sum by" in neural.certificate.verdict
    # The emulator's VT is not the sum's, so the two differ by a part of the Monte Carlo error.
    noise = result.monte_carlo_error.log_evidence
    assert neural.log_evidence == pytest.approx(result.log_evidence, abs=noise)
    # With no spins to smooth over, the two selections have about the same noise.
    errors = [one.summary()["monte_carlo_error"]["log_evidence"] for one in (neural, result)]
    assert errors[0] == pytest.approx(errors[1], rel=0.3)
    if study.exact.device.type == "cpu":
        points = study.prior.sample_cube(3)
        single = AtOnePoint(lambda own, x: [Posterior(own)(x)], study.choice().fast, points)
        assert single.program


@pytest.mark.slow
def test_a_run_whose_vt_is_a_few_percent_off_fails(emulator, analysis, tmp_path):
    card = emulator.card | {"analysis_time_yr": 1.04 * emulator.card["analysis_time_yr"]}
    replace(emulator, card=card).save(tmp_path / "off.safetensors")
    off = analysis.replace(inference={"checkpoint": str(tmp_path / "off.safetensors")})
    certificate = off.run().certificate
    assert certificate.ess_fraction > 0.9
    assert certificate.status == "failed"
    assert "differs from the injection sum by" in certificate.verdict


@pytest.mark.slow
def test_a_population_too_narrow_for_the_injections(emulator, analysis):
    narrow = O3_LIKE | {"lam": 1.0, "sigpp": 0.1, "beta": 7.0, "mpp": 30.0, "rate": 5.0}
    catalog = simulate_catalog(narrow, RunSettings(years=0.3, least_ifar_yr=10, samples=8000), 1)
    study = analysis.replace(
        events=catalog.events,
        reference=None,
        ifar_threshold_yr=10.0,
        priors=narrow | {"mpp": {"uniform": [25, 35]}, "rate": {"log_uniform": [1, 200]}},
    )
    neural = study.replace(inference={"checkpoint": emulator.source})

    peaks = np.linspace(26, 34, 6)
    statistic = noise.statistic_at(10)
    true = [0.3 * FoundSignals(MODEL, narrow | {"mpp": m}, statistic).volume for m in peaks]
    emulated, counted = (
        np.log(neural.likelihood(exact).vt({"mpp": peaks}).cpu().numpy() / true)
        for exact in (False, True)
    )
    assert np.linalg.norm(emulated) < np.linalg.norm(counted) / 3


def test_a_killed_correction_continues_to_the_same_weights(search, device, tmp_path):
    few = replace(
        search.injections, samples=search.injections.samples.select(slice(2000)), ifar_yr=None
    )
    heard = []

    def progress(stage, fraction):
        if stage == "Correcting p_det" and 0 < fraction < 1:
            heard.append(fraction)
            if len(heard) == 3:
                raise KeyboardInterrupt

    train = partial(train_pdet, few, PDetSettings(steps=8, width=4), device=device)
    with pytest.raises(KeyboardInterrupt):
        train(state_file=tmp_path / "state", progress=progress)
    resumed = train(state_file=tmp_path / "state", progress=progress).network.state_dict()
    assert heard[3] == heard[2]
    whole = train().network.state_dict()
    assert all(torch.equal(resumed[name], whole[name]) for name in whole)


def test_a_checkpoint_of_the_first_release_still_gives_vt_and_its_variance():
    stored = Path(__file__).parents[1] / "product/stored/format_1/pdet.safetensors"
    hyper = as_hyper(O3_LIKE)
    emulator = PDetEmulator.load(stored)
    quadrature = emulator.quadrature(MODEL, hyper, 1.0, count=2**13)
    sums = PDetSums(Direct(quadrature.integrand, torch.device("cpu")), quadrature)
    log_vt, variance = integrate(sums, hyper)
    true = FoundSignals(MODEL, O3_LIKE, noise.statistic_at(1.0)).volume
    assert log_vt.exp().item() == pytest.approx(true * emulator.card["analysis_time_yr"], rel=0.1)
    assert 0.002 < variance.sqrt().item() < 0.1


def test_the_shipped_emulator_gives_o3s_volume_with_no_injections(shared):
    points = json.loads((shared / "reference/likelihood.json").read_text())
    hyper = {name: [point["hyper"][name] for point in points] for name in points[0]["hyper"]}
    volumes = PDetEmulator.load("o3_pdet").vt(MODEL, hyper)
    np.testing.assert_allclose(volumes, [point["vt"] for point in points], rtol=0.025)


def test_points_that_gather_for_one_population_still_count_a_narrow_peak_of_spins_elsewhere():
    emulator = PDetEmulator.load("gwtc3_pdet")
    model = PopulationModel(spin="gwtc4_default")
    spins = {"mu_chi": 0.3, "sigma_chi": 0.3, "xi_spin": 1.0}
    aligned = as_hyper(O3_LIKE | spins | {"mu_spin": 1.0, "sigma_spin": 0.3})
    narrow = as_hyper(O3_LIKE | spins | {"mu_spin": np.linspace(-0.9, -0.5, 9), "sigma_spin": 0.03})
    quadrature = emulator.quadrature(model, aligned)
    found = integrate(
        PDetSums(Direct(quadrature.integrand, torch.device("cpu")), quadrature), narrow
    )
    ratios = found.log_value[:, 0].exp() / emulator.vt(model, narrow)
    assert ratios.min() > 0.2
