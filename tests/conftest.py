import os
from pathlib import Path

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the torch device that the tests run on")


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Workers already fill the cores; so must the commands that they start.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def device(request):
    from flowpop.devices import resolve_device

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
