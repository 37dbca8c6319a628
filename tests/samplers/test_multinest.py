import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samplers.sampler_targets import assert_identical, correlated

from flowpop.errors import InputError
from flowpop.samplers.base import Problem
from flowpop.samplers.multinest import MultiNest

QUICK = MultiNest(live_points=60)
SMALL = correlated(2)
needs_library = pytest.mark.usefixtures("multinest_library")


@needs_library
def test_single_is_built_once_and_takes_every_point(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    built, singly, batches = [], [], []

    def single():
        built.append(os.getpid())
        return lambda cube: singly.append(cube.shape) or SMALL.log_likelihood(cube)

    def batched(cube):
        batches.append(len(cube))
        return SMALL.log_likelihood(cube)

    draws = QUICK.sample(Problem(batched, 2, device, single=single))
    assert built == [os.getpid()] and set(singly) == {(1, 2)} and min(batches) > 1
    assert draws.calls == len(singly) + sum(batches)
    assert not list(tmp_path.iterdir())


@needs_library
@pytest.mark.parametrize("damage", [lambda old: old[:5003], lambda old: old[:5003] + bytes(999)])
def test_torn_journal_resumes(damage, device, tmp_path):
    problem = SMALL.problem(device, key="a", state_dir=tmp_path)
    whole = QUICK.sample(problem)
    (journal,) = tmp_path.iterdir()
    complete = journal.read_bytes()
    journal.write_bytes(damage(complete[:4992] + bytes(11)))
    assert_identical(QUICK.sample(problem), whole)
    assert journal.read_bytes() == complete


@needs_library
def test_ctrl_c_interrupts(device):
    calls, handler = [], signal.getsignal(signal.SIGINT)

    def single(cube):
        calls.append(None)
        if len(calls) == 100:
            signal.raise_signal(signal.SIGINT)
        return SMALL.log_likelihood(cube)

    with pytest.raises(KeyboardInterrupt):
        QUICK.sample(SMALL.problem(device, single=lambda: single))
    assert len(calls) == 100 and signal.getsignal(signal.SIGINT) == handler


@pytest.mark.slow
@needs_library
def test_values_with_three_digit_exponents(device):
    def log_likelihood(cube):
        return torch.where(cube[:, 0] < 0.3, -1e200, SMALL.log_likelihood(cube))

    draws = MultiNest(live_points=1000).sample(Problem(log_likelihood, 2, device))
    assert (
        abs(draws.log_evidence - SMALL.log_evidence) < 4 * draws.log_evidence_error < -math.log(0.7)
    )


@needs_library
def test_too_few_live_points(device):
    with pytest.raises(InputError, match="at least 100"):
        QUICK.sample(correlated(20).problem(device))


@pytest.mark.slow
def test_missing_library_says_how_to_install(tmp_path):
    # An empty file comes first on the path, so this holds wherever the real library is.
    (tmp_path / "libmultinest.so").touch()
    script = """
from flowpop.errors import InputError
from flowpop.samplers.multinest import MultiNest
try:
    MultiNest().require()
except InputError as error:
    print(error)
"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout.count("\n") == 1 and not done.stderr
    assert "libmultinest.so" in done.stdout and "conda install" in done.stdout


def sampled(seed):
    return QUICK.sample(Problem(SMALL.log_likelihood, 2, torch.device("cpu"), seed))


@needs_library
def test_an_mpi_launch_without_mpi4py_works_alone(monkeypatch, caplog):
    expected = sampled(1)
    caplog.set_level("INFO", "flowpop")
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert_identical(sampled(1), expected)
    assert "works alone" in caplog.text


@needs_library
def test_threads_take_turns():
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(sampled, (1, 2)))
    for seed, draws in enumerate(together, 1):
        assert_identical(draws, sampled(seed))


def test_torchrun_launch_is_refused(monkeypatch):
    for name in ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(name, "2")
    with pytest.raises(InputError, match="mpiexec"):
        MultiNest().require()
