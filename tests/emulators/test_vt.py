from dataclasses import replace

import pytest
import torch

from flowpop import InputError, VTEmulator
from flowpop.emulators.library import Training, shipped
from flowpop.emulators.vt import VTIntegrator
from flowpop.population.priors import as_hyper
from flowpop.simulation.run import O3_LIKE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoint(analysis, tmp_path_factory):
    path = tmp_path_factory.mktemp("vt") / "vt.safetensors"
    analysis.train_vt().save(path)
    return path


def using(analysis, checkpoint, **inference):
    return analysis.replace(inference={"checkpoint": str(checkpoint), **inference})


def spoiled(checkpoint, folder, spoil):
    emulator = VTEmulator.load(checkpoint)
    with torch.no_grad():
        spoil(emulator.network)
    emulator.save(folder / "spoiled.safetensors")
    return folder / "spoiled.safetensors"


def test_it_predicts_vt_and_its_variance_at_unseen_points(analysis, checkpoint, result):
    fast, exact = using(analysis, checkpoint).likelihood(), analysis.likelihood(exact=True)
    near = {name: result.draws[name][:100] for name in result.sampled}
    wide = analysis.prior.sample(100, seed=99)
    stated = VTEmulator.load(checkpoint).card["rms_error"]
    for region, hyper, limit in (("posterior", near, 0.01), ("prior", wide, 0.05)):
        error = (fast.vt(hyper) / exact.vt(hyper)).log().square().mean().sqrt().item()
        assert error < limit
        # A few corners make up most of an rms, so two sets of points agree only roughly.
        assert error / 2 < stated[region] < limit
    ratio = fast.terms(near).selection_variance / exact.terms(near).selection_variance
    assert ratio.log().abs().median() < 0.1


def test_the_certificate_catches_a_spoiled_emulator(analysis, checkpoint, result, tmp_path):
    path = spoiled(checkpoint, tmp_path, lambda network: network.mlp.layers[0][0, 1].mul_(-3))
    caught = using(analysis, path, refinements=0).run().certificate
    assert caught.status == "failed"
    assert caught.ess_fraction < 0.9
    mended = using(analysis, path).run()
    assert mended.certificate.passed
    assert mended.log_evidence == pytest.approx(result.log_evidence, abs=0.1)


def test_the_certificate_catches_a_variance_that_cuts_too_much(analysis, checkpoint, tmp_path):
    path = spoiled(checkpoint, tmp_path, lambda network: network.centre[1].add_(4))
    assert using(analysis, path, refinements=0).run().certificate.status == "failed"


def test_a_checkpoint_is_refused_for_anything_but_its_own_use(analysis, checkpoint):
    def power_law_peak(mass_1_source, alpha=1.0, mmax=1.0, lam=0.1, mpp=1.0, sigpp=1.0):
        return mass_1_source**-alpha

    for changes, message in (
        ({"injections": replace(analysis.injections, total_generated=1e9)}, "other injections"),
        ({"ifar_threshold_yr": 1.0}, "trained at a threshold of 0.05 yr"),
        ({"mass": "power_law_peak_evolving_beta"}, "model with mass = power_law_peak"),
        ({"mass": power_law_peak}, "same name that gives other densities"),
        ({"redshift_max": 1.5}, "redshift_max = 1.9"),
        ({"priors": analysis.priors | {"beta": {"uniform": [-6, 7]}}}, "leaves that box"),
        ({"priors": analysis.priors | {"mpp": 40}}, "mpp in .34, 34."),
    ):
        with pytest.raises(InputError, match=message):
            using(analysis, checkpoint).replace(**changes).likelihood()
    with pytest.raises(InputError, match="alpha is outside"):
        using(analysis, checkpoint).likelihood().log_prob(O3_LIKE | {"alpha": 12.5})


def test_a_trained_emulator_is_found_again(analysis, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWPOP_CACHE", str(tmp_path))
    assert analysis.replace().choice().selection == "grid"
    trained = analysis.replace(inference={"selection": "neural_vt"})
    expected = trained.likelihood().vt(O3_LIKE)
    narrower = analysis.replace(priors=analysis.priors | {"beta": {"uniform": [0, 3]}})
    assert narrower.choice().emulator.source.startswith(str(tmp_path))
    assert narrower.likelihood().vt(O3_LIKE) == expected
    assert analysis.replace(ifar_threshold_yr=1.0).choice().selection == "grid"


def test_the_cache_changes_a_seeds_draws_only_through_an_emulator_that_the_result_names(
    analysis, result, tmp_path, monkeypatch
):
    monkeypatch.setenv("FLOWPOP_CACHE", str(tmp_path))
    trained, cached = (analysis.replace(inference={"selection": "neural_vt"}).run() for _ in "12")
    assert cached.quantiles == trained.quantiles
    assert cached.provenance["emulator"].startswith(str(tmp_path))
    assert analysis.replace(inference={"selection": "grid"}).run().quantiles == result.quantiles


def test_auto_passes_over_a_rough_emulator(analysis, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWPOP_CACHE", str(tmp_path))
    emulator = VTEmulator.load(checkpoint)
    settings = analysis.settings
    path = Training("vt", analysis.data.injections.fingerprint(), settings.vt, settings.seed).path()
    for error, expected in ((1e-3, "neural_vt"), (0.1, "grid")):
        emulator.card["rms_error"]["posterior"] = error
        emulator.save(path)
        assert analysis.replace().choice().selection == expected
    assert analysis.replace(inference={"selection": "neural_vt"}).choice().emulator.source == str(
        path
    )


def test_it_serves_a_trend_a_subpopulation_and_a_users_function(analysis):
    def bump(mass_1_source, centre={"uniform": [25, 45]}):  # noqa: B006
        return torch.exp(-0.5 * ((mass_1_source - centre) / 5) ** 2)

    shape = {"heavy_beta": 1.0, "heavy_mmin": 5.0, "heavy_delta_m": 4.0}
    free = {"alpha_slope": {"uniform": [-1, 1]}, "heavy_fraction": {"uniform": [0, 0.2]}}
    rich = analysis.replace(
        trends={"alpha": {"with": "redshift", "pivot": 0.3}},
        subpopulations={"heavy": {"mass": bump}},
        priors=analysis.priors | shape | free | {"beta": 1.0},
        inference={"selection": "neural_vt", "refinements": 0},
    )
    result = rich.run()
    assert result.provenance["selection"] == "neural_vt"
    assert result.certificate.status != "failed"
    errors = result.diagnostics["fast_log_vt"] - result.diagnostics["log_vt"]
    assert (errors**2).mean() ** 0.5 < 0.01


def test_killed_labelling_continues_to_the_same_weights(analysis, checkpoint, tmp_path):
    heard = []

    def progress(stage, fraction):
        if stage == "Summing VT over the prior":
            heard.append(fraction)
            if len(heard) == 2:
                raise KeyboardInterrupt

    watched = analysis.replace(progress=progress)
    with pytest.raises(KeyboardInterrupt):
        watched.train_vt(tmp_path / "state")
    resumed = watched.train_vt(tmp_path / "state").network.state_dict()
    assert heard[2] == heard[1] > 0
    whole = VTEmulator.load(checkpoint).network.state_dict()
    assert all(torch.equal(resumed[name], whole[name]) for name in whole)


def test_a_damaged_or_unknown_checkpoint_is_named(checkpoint, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(checkpoint.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"cut\.safetensors cannot be read"):
        VTEmulator.load(tmp_path / "cut.safetensors")
    with pytest.raises(InputError, match="Did you mean 'o3_power_law_peak_vt'"):
        VTEmulator.load("o3_powerlaw_peak_vt")
    with pytest.raises(InputError, match="'pdet' checkpoint, but 'vt' is needed"):
        VTEmulator.load("o3_pdet")


def test_shipped_checkpoints_are_small_and_have_cards():
    assert set(shipped()) == {
        "o3_pdet",
        "gwtc3_pdet",
        "o3_power_law_peak_vt",
        "gwtc3_power_law_peak_vt",
    }
    assert sum(path.stat().st_size for path in shipped().values()) < 5e6
    assert all("Error in ln VT" in p.with_suffix(".md").read_text() for p in shipped().values())


def test_it_stays_on_the_device():
    evaluate = VTIntegrator(VTEmulator.load("o3_power_law_peak_vt"), torch.device("meta"))
    assert evaluate(as_hyper(O3_LIKE, "meta")).log_value.device.type == "meta"
