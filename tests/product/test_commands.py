import json
import os
import shutil
import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pandas as pd
import pytest
from mocks import FREE, command, worst_shift

from flowpop import Result

FLOWPOP = [sys.executable, "-m", "flowpop"]


def sampler_error(found):
    noise = found["monte_carlo_error"]["log_evidence"]
    return (found["log_evidence_error"] ** 2 - noise**2) ** 0.5


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def variant(folder, name, old="", new="", extra=""):
    text = (folder / "quick.toml").read_text()
    assert old in text
    (folder / name).write_text(text.replace(old, new) + extra)
    return folder / name


@pytest.fixture
def folder(simulated_folder, tmp_path):
    return shutil.copytree(simulated_folder, tmp_path / "run")


@pytest.fixture(scope="module")
def finished(simulated_folder, device, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    ran = command("run", simulated_folder / "quick.toml", "--out", out, "--device", device)
    assert ran.exit_code == 0
    assert "Certified." in ran.stdout
    return out


@pytest.mark.slow
def test_run_writes_the_documented_files_and_keeps_them(finished, simulated_folder):
    assert {p.name for p in finished.iterdir()} == {"result.h5", "summary.json", "report.html"}
    found = summary(finished)
    assert set(found["quantiles"]) == {*FREE, "rate_z0p2"}
    assert found["certificate"]["passed"] is True
    assert found["certificate"].keys() >= {"status", "error_nats", "ess_fraction"}
    assert 0 < sampler_error(found) < 0.2
    assert found["monte_carlo_error"]["medians"].keys() == found["quantiles"].keys()
    assert len(Result.load(finished).provenance["inputs"]) == 3
    again = command("run", simulated_folder / "quick.toml", "--out", finished, "--seed", 9)
    assert again.exit_code == 2
    assert "--overwrite" in again.stderr
    assert summary(finished) == found


@pytest.mark.slow
def test_a_run_from_triggers_agrees_with_the_true_p_astro(simulated_folder, finished, tmp_path):
    assert command("run", simulated_folder / "analysis.toml", "--out", tmp_path).exit_code == 0
    assert worst_shift(summary(tmp_path)["quantiles"], summary(finished)["quantiles"]) < 0.2
    assert "Foreground and background" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_p_astro_carry_their_reference_into_a_run(folder):
    triggers = "--foreground", folder / "foreground.h5", "--background", folder / "background.h5"
    tables = "--candidates", folder / "events.csv", "--out", folder / "assessed.csv"
    assert command("pastro", *triggers, *tables, "--method", "kde", "--overwrite").exit_code == 0
    refused = command("validate", variant(folder, "other.toml", "rate = 220.0", "rate = 20.0"))
    assert refused.exit_code == 2
    assert "is not the population behind these p_astro" in refused.stderr
    unstated = variant(folder, "bare.toml", '[reference]\ndraw = "o3_bbh"\nrate = 220.0')
    accepted = command("validate", unstated)
    assert accepted.exit_code == 0
    assert "Errors of grid" in accepted.stdout


@pytest.mark.slow
def test_an_uncertified_result_is_saved_and_marked(folder):
    strict = variant(folder, "strict.toml", extra="[inference]\nmax_variance = 0.1\n")
    assert command("run", strict, "--out", folder / "out").exit_code == 3
    assert summary(folder / "out")["certificate"]["status"] == "noise_limited"
    assert "Not certified" in (folder / "out/report.html").read_text()


@pytest.mark.slow
def test_sweep_compare_influence_and_export(simulated_folder, finished, tmp_path):
    configuration = simulated_folder / "quick.toml"
    assert command("sweep", configuration, "--out", tmp_path, "--thresholds", "1,.2").exit_code == 0
    assert summary(tmp_path / "ifar_0.2")["quantiles"] == summary(finished)["quantiles"]
    counts = pd.read_csv(tmp_path / "sweep.csv").groupby("ifar_threshold_yr")["events"].first()
    ifar = pd.read_csv(simulated_folder / "events.csv")["ifar_yr"]
    assert counts.to_dict() == {0.2: (ifar > 0.2).sum(), 1.0: (ifar > 1).sum()}

    results = finished, tmp_path / "ifar_0.2", tmp_path / "ifar_1/result.h5"
    assert command("compare", *results, "--out", tmp_path / "both.html").exit_code == 0
    page = (tmp_path / "both.html").read_text()
    assert "+0.00 ±" in page
    assert "has no Bayes factor: the events" in page

    out = "--out", tmp_path / "influence.csv"
    assert command("influence", configuration, results[2], *out, "--no-rerun").exit_code == 0
    assert len(pd.read_csv(out[1])) == counts[1.0]
    assert command("export", finished, "--out", tmp_path / "draws.csv").exit_code == 0
    assert set(pd.read_csv(tmp_path / "draws.csv")) >= set(FREE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[injections]", "[injection]", "Did you mean 'injections'"),
        ("ifar_threshold_yr", "ifar_treshold_yr", "Did you mean 'ifar_threshold_yr'"),
        ('"power_law_peak"', '"powerlaw_peak"', "Did you mean 'power_law_peak'"),
        ("mpp =", "mp =", "Did you mean 'mpp'"),
        ("mmax = 87.0", "mmax = { uniform = [50, 500] }", "past the injections' support"),
        ("ifar_threshold_yr = 0.2", "ifar_threshold_yr = 1e12", "1e+12 yr"),
        ("ifar_threshold_yr = 0.2", "ifar_threshold_yr = 0,2", "not valid TOML"),
        ("posteriors.h5", "absent.h5", "absent.h5"),
        ('"power_law_peak"', '"absent.py:mass"', "absent.py cannot be loaded"),
        ("[inference.smc]", '[inference]\nselection = "neural"\n[inference.smc]', "neural_vt"),
        ("[inference.smc]", '[inference]\ncheckpoint = "o3_pdet"\n[inference.smc]', "other inj"),
    ],
)
def test_a_bad_configuration_gets_one_message(folder, old, new, message):
    ran = command("run", variant(folder, "bad.toml", old, new), "--out", folder / "out")
    assert ran.exit_code == 2
    assert message in ran.stderr
    assert len(ran.stderr.splitlines()) == 1
    assert not (folder / "out").exists()


@pytest.mark.parametrize(
    ("column", "value"),
    [("redshift", np.nan), ("mass_1_source", -3), ("mass_ratio", 1.2), ("prior", 0)],
)
def test_a_bad_sample_is_named_by_file_event_and_column(folder, column, value):
    name = pd.read_csv(folder / "events.csv").nlargest(1, "ifar_yr")["name"].item()
    with h5py.File(folder / "posteriors.h5", "a") as file:
        file[name][column][5] = value
    ran = command("run", folder / "quick.toml", "--out", folder / "out")
    assert ran.exit_code == 2
    assert all(word in ran.stderr for word in ("posteriors.h5", name, column))


@pytest.mark.parametrize("name", ["posteriors.h5", "injections.h5", "background.h5"])
def test_a_truncated_file_is_named_before_any_training(folder, name):
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    ran = command("run", folder / "analysis.toml", "--out", folder / "out")
    assert ran.exit_code == 2
    assert name in ran.stderr
    assert "Training" not in ran.stderr


def test_simulate_takes_any_population(tmp_path):
    (tmp_path / "mine.py").write_text("def flat(mass_1_source):\n    return mass_1_source**0\n")
    (tmp_path / "truth.toml").write_text('mass = "mine.py:flat"\nrate = 1.0\nmmin = 20\n')
    sizes = "--injections", 1000, "--samples", 20, "--population", tmp_path / "truth.toml"
    assert command("simulate", "--out", tmp_path / "run", *sizes).exit_code == 0
    signals = pd.read_csv(tmp_path / "run/truth.csv").query("is_signal")
    assert len(signals) > 10
    assert (signals["true_mass_1_source"] * signals["true_mass_ratio"]).min() > 20
    assert command("simulate", "--out", tmp_path / "run", *sizes).exit_code == 2


def test_help_imports_no_heavy_library():
    code = "import sys, flowpop.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "typer" in loaded
    assert not {"torch", "numpy", "pandas", "matplotlib", "lightning"} & set(loaded)


@pytest.mark.slow
def test_a_killed_command_continues_to_the_same_result(
    simulated_folder, finished, device, tmp_path
):
    arguments = ["run", simulated_folder / "quick.toml", "--out", tmp_path, "--device", str(device)]
    with subprocess.Popen([*FLOWPOP, *arguments], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(tmp_path.glob(".state/grid_0_*/smc_*")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert command(*arguments).exit_code == 0
    assert summary(tmp_path) == summary(finished)


@pytest.mark.slow
def test_a_run_under_torchrun(simulated_folder, finished, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    run = ["run", simulated_folder / "quick.toml", "--out", tmp_path, "--device", "cpu"]
    printed = subprocess.check_output([*launch, "-m", "flowpop", *run], text=True, timeout=300)
    assert printed.count("Certified.") == 1
    assert worst_shift(summary(tmp_path)["quantiles"], summary(finished)["quantiles"]) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_under_multinest(multinest_library, folder, finished, ranks):
    extra = '[inference]\nsampler = "multinest"\nmultinest = { live_points = 200 }\n'
    run = [*FLOWPOP, "run", variant(folder, "nested.toml", extra=extra), "--out", folder / "out"]
    launch = []
    if ranks > 1:
        pytest.importorskip("mpi4py")
        launch = ["mpiexec", "-n", str(ranks)]
    ran = subprocess.run([*launch, *run], capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0, ran.stderr
    assert "Single points are slower" not in ran.stderr
    nested, tempered = summary(folder / "out"), summary(finished)
    assert nested["log_evidence"] == pytest.approx(
        tempered["log_evidence"], abs=4 * sampler_error(nested)
    )
    assert worst_shift(nested["quantiles"], tempered["quantiles"]) < 0.2
