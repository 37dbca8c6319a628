"""Two local processes."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from samplers.sampler_targets import TARGETS, assert_identical, assert_matches

from flowpop.samplers.base import Draws

SCRIPT = Path(__file__).with_name("sampler_rank.py")


def launch(command, name, folder):
    local = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "UCX_TLS": "self,sm"}
    subprocess.run(
        [*command, SCRIPT, name, folder], env=os.environ | local, check=True, timeout=600
    )
    seen = [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]
    first, second = (Draws(**each["draws"]) for each in seen)
    assert_identical(first, second)
    assert_matches(first, TARGETS["walled"])
    return first, seen


@pytest.mark.slow
def test_torchrun_shares_the_particles(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    draws, seen = launch([sys.executable, "-m", "torch.distributed.run", *options], "smc", tmp_path)
    for each in seen:
        assert each["points"] == pytest.approx(draws.calls / 2, rel=0.001)
        # Each of three saved states is checked at its draws.
        assert each["points_resumed"] < each["points"] / 5
        assert each["error"].startswith("UndefinedLikelihood: The log-likelihood is NaN")


@pytest.mark.slow
def test_mpi_shares_multinest(multinest_library, tmp_path):
    # The launcher has to be that of the MPI which the library was built with.
    libraries = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    folders = [*(str(Path(folder).parent / "bin") for folder in libraries), os.environ["PATH"]]
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join(folders))
    if not mpiexec and os.environ.get("CI") != "true":
        pytest.skip("needs mpiexec")
    draws, seen = launch([mpiexec, "-n", "2", sys.executable], "multinest", tmp_path)
    for each in seen:
        assert 0.2 * draws.calls < each["singles"] < 0.6 * draws.calls
        assert each["singles_resumed"] == 0
    assert "another rank" in seen[0]["error"] and "NaN" in seen[1]["error"]
