import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import mocks
import pytest
import stand_in_device
import torch

import flowpop
from flowpop.devices import resolve_device
from flowpop.errors import InputError
from flowpop.samplers.multinest import MultiNest
from flowpop.simulation.run import O3_LIKE, simulate_catalog, simulate_search


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests run: cpu, cuda or standin")


def pytest_configure(config):
    if config.getoption("--device") == stand_in_device.NAME:
        stand_in_device.register()
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Workers already fill the cores; so must the commands that they start.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    # Files with slow tests go first, so that no worker is left with one at the end.
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)
    if config.getoption("--device") != stand_in_device.NAME:
        for item in items:
            if "stand_in" in item.fixturenames:
                item.fixturenames, item.runtest = [], partial(_run_on_stand_in, item)


def _run_on_stand_in(item):
    command = [sys.executable, "-m", "pytest", "-q", "--device", stand_in_device.NAME, item.nodeid]
    ran = subprocess.run(command, cwd=item.config.rootpath, capture_output=True, text=True)
    if ran.returncode:
        pytest.fail(ran.stdout + ran.stderr, pytrace=False)
    if "1 passed" not in ran.stdout:
        pytest.skip(ran.stdout)


@pytest.fixture(scope="session")
def stand_in(device):
    """The stand-in for a GPU. In a test that asks for it, `device` and all fixtures use it too.

    torch cannot forget a device, so such a test gets a process of its own, at a few seconds' cost.
    """
    assert device.type == stand_in_device.NAME
    return device


@pytest.fixture(scope="session")
def device(request, tmp_path_factory):
    chosen = resolve_device(request.config.getoption("--device"))
    with pytest.MonkeyPatch.context() as patch:
        if chosen.type == stand_in_device.NAME:
            # The commands that the tests start need the device too.
            for item in stand_in_device.environment(tmp_path_factory.mktemp("device")).items():
                patch.setenv(*item)
        yield chosen


@pytest.fixture(scope="session")
def shared():
    """The folder that holds data/ and reference/."""
    folder = os.environ.get("FLOWPOP_DATA")
    if not folder:
        pytest.skip("needs real data: set FLOWPOP_DATA to the folder with data/ and reference/")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOWPOP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def search():
    return simulate_search(mocks.SMALL, seed=3)


@pytest.fixture(scope="session")
def catalog():
    return simulate_catalog(O3_LIKE, mocks.SMALL, seed=3)


@pytest.fixture(scope="session")
def analysis(search, catalog, device):
    """A small simulated run with marginal events and four free parameters."""
    return flowpop.Analysis(
        mocks.with_true_p_astro(catalog),
        search.injections,
        priors=mocks.PRIORS,
        reference=mocks.SMALL.reference,
        inference={"smc": {"particles": 600}, "vt": mocks.SMALL_VT, "pdet": {"steps": 500}},
        device=device,
    )


@pytest.fixture(scope="session")
def result(analysis):
    return analysis.run()


@pytest.fixture(scope="session")
def simulated_folder(tmp_path_factory, catalog):
    """That run as files. `quick.toml` takes p_astro from a table, `analysis.toml` from triggers."""
    folder = tmp_path_factory.mktemp("run")
    mocks.write_small_run(folder, catalog)
    return folder


@pytest.fixture(scope="session")
def multinest_library():
    try:
        MultiNest().require()
    except InputError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))
