"""Commands that a scheduler or a task farm starts, each with a job of its own."""

import json
import os
import subprocess
import sys

import pytest
import torch
from mocks import command

from flowpop.devices import resolve_device

LEFT_OVER = {
    **dict.fromkeys(["PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"], "1"),
    **dict.fromkeys(["RANK", "LOCAL_RANK", "SLURM_LOCALID", "TORCHELASTIC_RUN_ID"], "1"),
    **dict.fromkeys(["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS", "WORLD_SIZE"], "4"),
}


@pytest.fixture
def second_task(monkeypatch):
    for item in LEFT_OVER.items():
        monkeypatch.setenv(*item)


@pytest.mark.slow
def test_a_task_that_joined_no_group_writes(second_task, simulated_folder, tmp_path):
    quick, out = simulated_folder / "quick.toml", tmp_path / "out"
    assert command("run", quick, "--out", out, "--device", "cpu").exit_code == 0
    assert json.loads((out / "summary.json").read_text())["certificate"]["passed"]
    assert command("train", "vt", quick, "--out", out / "vt", "--device", "cpu").exit_code == 0
    assert {path.name for path in out.iterdir()} >= {"result.h5", "report.html", "vt"}


def test_such_a_task_takes_the_gpu_that_it_was_given(second_task, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert resolve_device("cuda") == torch.device("cuda", 0)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec"])
def test_launched_processes_with_different_jobs_each_do_their_own(
    launcher, simulated_folder, tmp_path, request
):
    path = simulated_folder / f"{launcher}.toml"
    text = (simulated_folder / "quick.toml").read_text()
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launch += ["--no-python"]
    if launcher == "mpiexec":
        request.getfixturevalue("multinest_library")
        launch = ["mpiexec", "-n", "2"]
        text += '[inference]\nsampler = "multinest"\nmultinest = { live_points = 200 }\n'
    path.write_text(text)
    task = (
        'n=$RANK$PMI_RANK$OMPI_COMM_WORLD_RANK; "$0" -m flowpop run "$1" --seed $n --out "$2/$n" '
        "--device cpu"
    )
    local = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "UCX_TLS": "self,sm"}
    launch += ["sh", "-c", task, sys.executable, path, tmp_path]
    subprocess.run(launch, env=os.environ | local, check=True, timeout=400)
    first, second = (json.loads((tmp_path / n / "summary.json").read_text()) for n in "01")
    assert first["quantiles"] != second["quantiles"]
