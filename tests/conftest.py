import os
from pathlib import Path

import mocks
import pytest
import torch

import flowpop
from flowpop.devices import resolve_device
from flowpop.errors import InputError
from flowpop.samplers.multinest import MultiNest
from flowpop.simulation.run import O3_LIKE, simulate_catalog, simulate_search


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the torch device that the tests run on")


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Workers already fill the cores; so must the commands that they start.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def device(request):
    return resolve_device(request.config.getoption("--device"))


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
