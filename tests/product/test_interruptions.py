"""Stopped commands, damaged state, and limits. benchmarks/interruptions.py stops every stage."""

import io
import json
import logging
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from interruptions import Moment, attempt, contents
from mocks import command
from rich.console import Console

from flowpop import InputError, VTEmulator
from flowpop.cli.meters import log_lines
from flowpop.emulators import library
from flowpop.emulators.vt_training import VTSettings
from flowpop.learning.storage import load_state, save_tensors
from flowpop.outputs import claim
from flowpop.progress import Stage

NAMES = ("first.txt", "second.txt", "deeper/third.txt")


def write(folder, text, job="job", overwrite=False):
    with claim(folder, NAMES, job=job, overwrite=overwrite) as outputs:
        for name in NAMES:
            outputs.staged(name).write_text(text)
        outputs.commit()


def texts(folder):
    return [(folder / name).read_text() for name in NAMES if (folder / name).exists()]


def states_left_by_kills(folder, work, monkeypatch):
    """Copies of `folder` as it stands before each step in which `work` moves or removes a file."""
    copies = []

    def after_copying(step):
        def copy_first(*arguments, **options):
            copies.append(shutil.copytree(folder, folder.with_name(f"killed_{len(copies)}")))
            return step(*arguments, **options)

        return copy_first

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, after_copying(getattr(os, name)))
        work()
    return copies


@pytest.mark.parametrize("overwrite", [False, True])
def test_outputs_change_together_wherever_a_kill_falls(tmp_path, monkeypatch, overwrite):
    out = tmp_path / "out"
    if overwrite:
        write(out, "old")
    killed = states_left_by_kills(out, lambda: write(out, "new", overwrite=overwrite), monkeypatch)
    assert {len(texts(folder)) for folder in killed} == {0, 1, 2, 3}
    # The last step removes the lock, after the job has finished.
    for folder in killed[:-1]:
        assert len(set(texts(folder))) <= 1
        write(folder, "new", overwrite=overwrite)
        assert contents(folder).keys() == {*NAMES, "deeper"}
        assert texts(folder) == ["new"] * 3


def test_a_killed_job_may_replace_only_its_own_files(tmp_path):
    with (
        pytest.raises(KeyboardInterrupt),
        claim(tmp_path, NAMES, job="job", overwrite=False) as outputs,
    ):
        outputs.staged(NAMES[0]).write_text("killed")
        outputs.commit()
        raise KeyboardInterrupt
    with pytest.raises(InputError, match="exists"):
        write(tmp_path, "new", job="another job")
    (tmp_path / NAMES[0]).write_text("the user's")
    with pytest.raises(InputError, match="exists"):
        write(tmp_path, "new")
    assert texts(tmp_path) == ["the user's"]


def test_two_commands_cannot_write_to_one_folder(tmp_path):
    with (
        claim(tmp_path, NAMES, job="job", overwrite=True),
        pytest.raises(InputError, match="Another flowpop command"),
    ):
        write(tmp_path, "new", overwrite=True)


@pytest.mark.slow
def test_sigterm_in_a_training_gives_143_and_the_same_result_later(simulated_folder, tmp_path):
    def arguments(out):
        return "train", "pdet", simulated_folder / "quick.toml", "--out", out / "p.safetensors"

    stopped = attempt(arguments(tmp_path / "a"), tmp_path, stop_at=Moment("Correcting p_det"))
    assert stopped.status == 143
    assert "Traceback" not in stopped.text
    repeated = command(*arguments(tmp_path / "a"))
    assert repeated.exit_code == 0
    assert "Resuming" in repeated.stderr
    command(*arguments(tmp_path / "b"))
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.slow
def test_ctrl_c_in_the_report_gives_130_and_keeps_the_old_files(simulated_folder, tmp_path):
    out, names = tmp_path / "out", {"result.h5", "summary.json", "report.html"}
    out.mkdir()
    for name in names:
        (out / name).write_text("old")
    arguments = "run", simulated_folder / "quick.toml", "--out", out, "--overwrite"
    moment = Moment("Writing the report", delay=0.1)
    assert attempt(arguments, tmp_path, stop_at=moment, number=signal.SIGINT).status == 130
    assert {(out / name).read_bytes() for name in names} == {b"old"}
    assert "Resuming" in command(*arguments).stderr
    assert {path.name for path in out.iterdir()} == names
    assert json.loads((out / "summary.json").read_text())["certificate"]["passed"]


_SWALLOWING = """
import ctypes, os, signal, time
from flowpop.cli.signals import stoppable

def interrupted():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(5)

def caught():
    try:
        interrupted()
    except BaseException:
        raise SystemExit(0)

with stoppable():
    {}()
"""


@pytest.mark.parametrize("call", ["caught", "ctypes.CFUNCTYPE(None)(interrupted)"])
def test_no_library_can_turn_a_signal_into_success(call):
    assert subprocess.run([sys.executable, "-c", _SWALLOWING.format(call)]).returncode == 143


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "a changed byte": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_state_is_dropped_and_good_state_is_announced(tmp_path, caplog, damage):
    caplog.set_level(logging.INFO, "flowpop")
    path = tmp_path / "state"
    save_tensors(path, "test", {"values": torch.arange(100.0)}, {"key": "key"})
    assert load_state(path, "test", "key")[0]["values"][99] == 99
    assert "Resuming" in caplog.text
    path.write_bytes(damage(path.read_bytes()))
    assert load_state(path, "test", "key") == ({}, {})
    assert "starts again" in caplog.text


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_emulator_is_passed_over_in_the_cache_but_refused_by_name(tmp_path, damage):
    training = library.Training("vt", tmp_path.name, VTSettings(), 1)
    path = training.path()
    VTEmulator.load("o3_power_law_peak_vt").save(path)

    def only_this(emulator):
        if emulator.source != str(path):
            raise InputError("another")

    search = VTEmulator, training, only_this
    assert library.find(*search, None, tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    assert library.find(*search, None, tmp_path) is None
    with pytest.raises(InputError, match=path.name):
        library.find(*search, str(path), tmp_path)
    path.unlink()


def assert_one_message(ran, name):
    assert ran.exit_code == 2
    assert len(ran.stderr.splitlines()) == 1
    assert name in ran.stderr


@pytest.mark.parametrize(
    "text",
    [
        "a = " + "[" * 100_000,
        "a = " + "{b = " * 5000 + "1" + "}" * 5000,
        "[priors]\nbeta = " + "[" * 200 + "]" * 200,
        "[" + "a." * 100_000 + "a]",
        "a = " + "9" * 100_000,
    ],
    ids=["lists", "tables", "parsed lists", "dotted key", "long number"],
)
def test_absurd_toml_gets_one_message(tmp_path, text):
    (tmp_path / "deep.toml").write_text(text)
    assert_one_message(command("run", tmp_path / "deep.toml", "--out", tmp_path), "deep.toml")


@pytest.mark.parametrize(
    ("place", "allocate", "name"),
    [
        ("flowpop.data.reading.hdf5.Columns.__getitem__", bytearray, "injections.h5"),
        ("flowpop.learning.mlp.MLP.__init__", bytearray, "quick.toml"),
        ("flowpop.learning.mlp.MLP.__init__", torch.empty, "quick.toml"),
    ],
)
def test_lack_of_memory_names_the_file(
    simulated_folder, tmp_path, monkeypatch, place, allocate, name
):
    monkeypatch.setattr(place, lambda *_, **__: allocate(2**55))
    ran = command("train", "pdet", simulated_folder / "quick.toml", "--out", tmp_path / "p")
    assert_one_message(ran, name)
    assert "memory" in ran.stderr


@pytest.mark.parametrize("kept", [0, 4, 2000, -100])
def test_compare_names_a_truncated_file(request, tmp_path, kept):
    whole = request.config.rootpath / "tests/product/stored/format_1/result.h5"
    (tmp_path / "cut.h5").write_bytes(whole.read_bytes()[:kept])
    assert_one_message(command("compare", whole, tmp_path / "cut.h5"), "cut.h5")


def test_a_log_gets_few_lines_with_the_detail_and_the_time_left():
    log, second = io.StringIO(), 0
    with log_lines(Console(file=log), clock=lambda: second) as progress:
        # A resumed hour-long stage: its pace is that of the half that is done now.
        for second in range(3601):
            progress(Stage("Sampling", f"{second} calls"), 0.5 + second / 7200)
        progress("Sampling", 0.0)
    lines = log.getvalue().splitlines()
    assert lines[0] == "Sampling ... 0 calls"
    assert lines[1] == "Sampling: 50%, 5 calls, about 60 min left"
    assert lines[-1] == "Sampling ..."
    assert 15 < len(lines) < 40
