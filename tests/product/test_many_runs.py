"""Runs that share a machine and a cache, and the settings that a cached network must have."""

import errno
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mocks
import numpy as np
import pytest
import tomli_w
import torch

from flowpop import Analysis
from flowpop.devices import full_precision
from flowpop.learning.flows import BoxFlow
from flowpop.sections import read_toml
from flowpop.simulation.folder import write_run
from flowpop.simulation.run import O3_LIKE, RunSettings

pytestmark = pytest.mark.slow

TINY = {
    "smc": {"particles": 200},
    "refinements": 0,
    "vt": {"points": 512, "steps": 100, "width": 16, "depth": 2},
    "pdet": {"steps": 24, "width": 8},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three analyses, each of which trains one kind of network."""
    folder = tmp_path_factory.mktemp("many")
    sizes = RunSettings(years=0.15, injections=3000, background_triggers=3000, samples=200)
    extra = {
        "priors": mocks.PRIORS | {name: O3_LIKE[name] for name in ("beta", "lamb")},
        "triggers": {"flow": {"members": 2, "steps": 20}},
        "inference": TINY | {"selection": "grid"},
    }
    write_run(folder, sizes, seed=3, extra=extra)
    tables = read_toml((folder / "analysis.toml").rename(folder / "flows.toml"))
    del tables["triggers"], tables["truth"]
    tables["events"]["ifar_threshold_yr"] = 1.0
    for kind in ("vt", "pdet"):
        tables["inference"]["selection"] = f"neural_{kind}"
        (folder / f"{kind}.toml").write_text(tomli_w.dumps(tables))
    return folder


def many_runs(how, folder):
    command = [sys.executable, Path(__file__).with_name("many_runs.py"), how, folder]
    # Rounding depends on the number of threads. A pool's processes take one unasked.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    if how == "fork":
        del environment["OMP_NUM_THREADS"]
    subprocess.run(command, env=environment, check=True, timeout=400)
    return list(np.load(folder / f"{how}.npz").values())


@pytest.fixture(scope="module")
def serial(folder):
    return many_runs("serial", folder)


@pytest.mark.parametrize("how", ["fork", "threads"])
def test_eight_runs_on_one_empty_cache_give_their_serial_results(folder, serial, how):
    for found, expected in zip(many_runs(how, folder), serial, strict=True):
        np.testing.assert_array_equal(found, expected)
    kept = [path.suffix for path in folder.glob(f"cache of {how}/*/*")]
    assert kept == 4 * [".safetensors"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWPOP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def trains(path, progress=None, **inference):
    """Whether preparing this analysis trains a network."""
    stages = []
    analysis = Analysis.from_toml(path, "cpu", progress=progress or (lambda s, _: stages.append(s)))
    analysis.replace(inference=inference).likelihood()
    return any("Training" in stage for stage in stages)


@pytest.mark.parametrize("kind", ["vt", "pdet"])
def test_a_cached_network_serves_only_the_settings_that_it_was_trained_with(folder, cache, kind):
    path = folder / f"{kind}.toml"
    assert trains(path)
    assert trains(path, **{kind: TINY[kind] | {"steps": 10}})
    assert not trains(path)


@pytest.mark.parametrize("name", ["vt", "flows"])
def test_a_damaged_full_or_unwritable_cache_stops_no_run(folder, cache, monkeypatch, name):
    path = folder / f"{name}.toml"

    def draws():
        return Analysis.from_toml(path, "cpu").run().draws["alpha"]

    expected = draws()
    (kept,) = cache.glob("*/*")
    kept.write_bytes(b"")

    def full(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(Path, "write_bytes", full)
    np.testing.assert_array_equal(draws(), expected)
    # Not even root can make a folder inside a file.
    monkeypatch.setenv("FLOWPOP_CACHE", str(kept))
    np.testing.assert_array_equal(draws(), expected)


def test_a_killed_training_in_the_cache_resumes(folder, cache, caplog):
    def kill(stage, fraction):
        if "Training" in stage and fraction > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trains(folder / "pdet.toml", kill)
    caplog.set_level("INFO", "flowpop")
    assert trains(folder / "pdet.toml")
    assert "Resuming" in caplog.text


def test_a_flow_takes_its_weights_from_its_seed_alone():
    def weights(seed):
        return torch.nn.utils.parameters_to_vector(BoxFlow(3, seed).parameters())

    before, seeds = torch.get_rng_state(), [1, 2] * 8
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(weights, seeds))
    assert all(torch.equal(own, weights(seed)) for own, seed in zip(found, seeds, strict=True))
    assert not torch.equal(found[0], found[1])
    assert torch.equal(torch.get_rng_state(), before)


def test_full_precision_lasts_until_the_last_thread_is_done():
    entered, first_has_left = threading.Event(), threading.Event()

    def second():
        with full_precision():
            entered.set()
            first_has_left.wait(10)
            return torch.get_float32_matmul_precision()

    torch.set_float32_matmul_precision("medium")
    try:
        with ThreadPoolExecutor(1) as pool:
            with full_precision():
                seen = pool.submit(second)
                entered.wait(10)
            first_has_left.set()
        assert (seen.result(), torch.get_float32_matmul_precision()) == ("highest", "medium")
    finally:
        torch.set_float32_matmul_precision("highest")
