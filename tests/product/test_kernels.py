"""The compiled kernels under threads, forks and a cache that cannot be trusted."""

import errno
import multiprocessing
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

from flowpop.integrals import threads
from flowpop.integrals.kernel import _log2, compiled
from flowpop.integrals.tables import ZERO


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_batch_gives_the_same_in_a_fork_and_in_threads(analysis, device, two_threads):
    if device.type != "cpu":
        pytest.skip("a GPU cannot be used after a fork")
    likelihood, hyper = analysis.likelihood(), analysis.exact.prior.sample(200)

    def evaluate(_=None):
        # So large a sum is shared among torch's own threads, which a forked process lacks.
        assert torch.ones(2**20).sum() == 2**20
        return likelihood.log_prob(hyper).numpy()

    expected, fork = evaluate(), multiprocessing.get_context("fork")
    assert np.isfinite(expected).sum() > 10
    answers = fork.Queue()
    worker = fork.Process(target=lambda: answers.put(evaluate()), daemon=True)
    worker.start()
    np.testing.assert_allclose(answers.get(timeout=60), expected, atol=1e-3)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(evaluate, range(8)):
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("has_openmp", [True, False])
def test_each_job_is_done_once_and_errors_reach_the_caller(two_threads, monkeypatch, has_openmp):
    if not has_openmp:
        monkeypatch.setattr(threads, "_ON_EACH_THREAD", None)
    for jobs in (0, 1, 2, 7):
        done = []
        threads.on_threads(lambda first, last, own: own.extend(range(first, last)), jobs, done)
        assert sorted(done) == list(range(jobs))

    def interrupted(first, last):
        if first:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.on_threads(interrupted, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="known only of Linux")
def test_the_kernels_can_use_torchs_threads():
    assert threads._ON_EACH_THREAD


@pytest.fixture
def new_job(tmp_path, monkeypatch):
    """A function that calls a kernel as a new process would, and says if it had to compile it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    source = tmp_path / "source.py"

    def call(value=2.0, factor=3):
        text = f"def scale(x):\n    return {factor} * x\n"
        if not source.exists() or source.read_text() != text:
            source.write_text(text)
        kernel = compiled(runpy.run_path(str(source), run_name="__main__")["scale"])
        assert kernel(value) == factor * value
        return bool(kernel.stats.cache_misses)

    return call


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda old: old[:-99], lambda old: old[:900] + bytes(200) + old[1100:]],
    ids=["empty", "cut", "changed"],
)
def test_a_damaged_kernel_is_compiled_again(new_job, tmp_path, damage):
    assert new_job() and not new_job()
    for path in tmp_path.glob("cache/*/*"):
        path.write_bytes(damage(path.read_bytes()))
    assert new_job() and not new_job()


def test_kernels_for_other_types_or_from_older_source_are_not_mistaken(new_job):
    assert new_job(2.5) and new_job(2)
    assert not new_job(2.5) and not new_job(2)
    assert new_job(2.5, factor=40)


@pytest.mark.parametrize("cause", [errno.EDQUOT, errno.EROFS])
def test_a_kernel_that_cannot_be_kept_still_runs(new_job, tmp_path, monkeypatch, cause):
    def refuse(*_):
        raise OSError(cause, "refused")

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert new_job() and new_job()
    assert not list(tmp_path.glob("cache/*/*"))


def test_the_kernels_logarithm_is_accurate_and_takes_bad_values_for_zero():
    logs = numba.njit(lambda values: np.array([_log2(one) for one in values]))
    usable = np.exp2(np.random.default_rng(0).uniform(-125, 127, 5000)).astype(np.float32)
    np.testing.assert_allclose(logs(usable), np.log2(usable.astype(float)), rtol=2e-7, atol=5e-6)
    assert (logs(np.array([0, -0.0, 1e-42, -1, np.inf, np.nan], np.float32)) == ZERO).all()
