import subprocess
import sys

import pytest
import torch
from mocks import command

from flowpop import PDetEmulator, VTEmulator
from flowpop.learning.fit import Schedule, fit
from flowpop.learning.mlp import MLP


class Killed(Exception):
    pass


def train(device, state_file=None, stop=2.0, slope=3.0):
    """The weights of a fit to a sine, and the number of steps that this call took."""
    network, steps = MLP([1, 16, 1]).to(device), []

    def loss(generator):
        steps.append(1)
        inputs = torch.rand(64, 1, generator=generator, device=device)
        return (network(inputs) - torch.sin(slope * inputs)).square().mean()

    def progress(stage, fraction):
        if fraction > stop:
            raise Killed

    schedule = Schedule(100, check_every=20)
    fit(
        network,
        loss,
        schedule,
        seed=1,
        state_file=state_file,
        data_key=f"{slope}",
        progress=progress,
    )
    return torch.cat([weights.flatten() for weights in network.parameters()]), len(steps)


def test_a_killed_training_continues_to_the_same_weights(device, tmp_path):
    with pytest.raises(Killed):
        train(device, tmp_path / "state", stop=0.5)
    weights, steps = train(device, tmp_path / "state")
    assert steps == 60
    assert torch.equal(weights, train(device)[0])


def test_other_data_start_afresh(device, tmp_path):
    with pytest.raises(Killed):
        train(device, tmp_path / "state", stop=0.5)
    weights, steps = train(device, tmp_path / "state", slope=2.0)
    assert steps == 100
    assert torch.equal(weights, train(device, slope=2.0)[0])


@pytest.mark.slow
def test_the_commands_save_checkpoints_and_keep_finished_ones(simulated_folder, device, tmp_path):
    for kind, emulator in (("vt", VTEmulator), ("pdet", PDetEmulator)):
        path = tmp_path / kind / "trained.safetensors"
        arguments = "train", kind, simulated_folder / "quick.toml", "--out", path
        assert command(*arguments, "--device", device).exit_code == 0
        assert emulator.load(path).card["injections"]
        assert list(path.parent.iterdir()) == [path]
        assert command(*arguments).exit_code == 2


_RANK = """
import atexit, pathlib, sys, torch
from flowpop.devices import join_ranks
from flowpop.learning.fit import Schedule, fit
from flowpop.learning.mlp import MLP

@atexit.register  # The first to be registered is the last to run.
def list_threads():
    names = (path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm"))
    pathlib.Path(f"{sys.argv[1]}/threads_{rank}.txt").write_text("".join(names))

rank, _ = join_ranks()
network = MLP([1, 1])
loss = lambda generator: (network(torch.zeros(1, 1)) - rank).square().sum()
fit(network, loss, Schedule(400, 2e-2), seed=1)
open(f"{sys.argv[1]}/{rank}.txt", "w").write(str(network(torch.zeros(1, 1)).item()))
"""


@pytest.mark.slow
def test_two_processes_share_their_gradients(tmp_path):
    """One rank pulls the output to 0 and the other to 1."""
    (tmp_path / "rank.py").write_text(_RANK)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launch, tmp_path / "rank.py", tmp_path], check=True, timeout=200)
    first, second = (float((tmp_path / f"{rank}.txt").read_text()) for rank in (0, 1))
    assert first == second == pytest.approx(0.5, abs=0.01)
    # A thread of the group that outlives Python can abort the process.
    assert all("gloo" not in (tmp_path / f"threads_{rank}.txt").read_text() for rank in (0, 1))
