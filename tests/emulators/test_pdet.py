import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from flowpop import InputError, PDetEmulator, PopulationModel
from flowpop.simulation import detector, noise
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog
from flowpop.simulation.signals import FoundSignals

MODEL = PopulationModel()
SOURCE = {"mass_1_source": 30.0, "mass_ratio": 0.8, "redshift": 0.3}
SOURCE |= {"a_1": 0.2, "a_2": 0.2, "cos_tilt_1": 0.5, "cos_tilt_2": 0.5}


@pytest.fixture(scope="module")
def emulator(analysis, tmp_path_factory):
    path = tmp_path_factory.mktemp("pdet") / "pdet.safetensors"
    analysis.train_pdet().save(path)
    return PDetEmulator.load(path)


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


def test_it_is_differentiable_and_follows_its_input_to_a_device(emulator):
    redshift = torch.tensor([0.3, 0.6], requires_grad=True)
    slope = torch.autograd.grad(emulator(SOURCE | {"redshift": redshift}).sum(), redshift)[0]
    assert (slope < 0).all()
    on_meta = {name: torch.full((3,), value, device="meta") for name, value in SOURCE.items()}
    assert emulator.members(on_meta, 1.0).device.type == "meta"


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
    other = replace(analysis.injections, analysis_time_yr=0.31)
    with pytest.raises(InputError, match="other injections"):
        analysis.replace(injections=other, inference={"checkpoint": emulator.source}).likelihood()


def test_a_run_is_certified_where_the_injections_can_judge(emulator, analysis, result):
    neural = analysis.replace(inference={"checkpoint": emulator.source}).run()
    assert neural.provenance["selection"] == "neural_pdet"
    assert neural.certificate.passed
    assert neural.log_evidence == pytest.approx(result.log_evidence, abs=0.1)


def test_a_population_too_narrow_for_the_injections(emulator, analysis):
    narrow = O3_LIKE | {"lam": 1.0, "sigpp": 0.1, "beta": 7.0, "mpp": 30.0, "rate": 5.0}
    catalog = simulate_catalog(narrow, RunSettings(years=0.3, least_ifar_yr=10, samples=8000), 1)
    study = analysis.replace(
        events=catalog.events,
        reference=None,
        ifar_threshold_yr=10.0,
        priors=narrow | {"mpp": {"uniform": [25, 35]}, "rate": {"log_uniform": [1, 200]}},
    )
    summed = study.run().certificate
    assert summed.status == "noise_limited"
    assert "neural_pdet" in summed.verdict

    neural = study.replace(inference={"checkpoint": emulator.source})
    certificate = neural.run().certificate
    assert certificate.passed
    assert "differs from the injection sum by" in certificate.verdict

    peaks = np.linspace(26, 34, 6)
    statistic = noise.statistic_at(10)
    true = [0.3 * FoundSignals(MODEL, narrow | {"mpp": m}, statistic).volume for m in peaks]
    emulated, counted = (
        np.log(neural.likelihood(exact).vt({"mpp": peaks}).cpu().numpy() / true)
        for exact in (False, True)
    )
    assert np.linalg.norm(emulated) < np.linalg.norm(counted) / 3


def test_the_shipped_emulator_gives_o3s_volume_with_no_injections(shared):
    points = json.loads((shared / "reference/likelihood.json").read_text())
    hyper = {name: [point["hyper"][name] for point in points] for name in points[0]["hyper"]}
    volumes = PDetEmulator.load("o3_pdet").vt(MODEL, hyper)
    np.testing.assert_allclose(volumes, [point["vt"] for point in points], rtol=0.025)
