"""The stand-in for a GPU, the precision of matrix products, and free memory."""

import psutil
import pytest
import torch

from flowpop import InputError
from flowpop.devices import free_memory, full_precision, resolve_device
from flowpop.learning.fit import Schedule, fit
from flowpop.learning.mlp import MLP


class Killed(Exception):
    pass


def fit_parabola(device, state_file=None, stop=2.0):
    network = MLP([1, 16, 1]).to(device)

    def misfit(inputs):
        return (network(4 * inputs - 2) - inputs.square()).square().mean()

    def progress(stage, fraction):
        if fraction > stop:
            raise Killed

    grid = torch.linspace(0, 1, 50, device=device)[:, None]
    fit(
        network,
        lambda generator: misfit(torch.rand(64, 1, generator=generator, device=device)),
        Schedule(120, 5e-2, check_every=30),
        seed=1,
        validation_loss=lambda: misfit(grid).item(),
        state_file=state_file,
        progress=progress,
    )
    assert misfit(grid).item() < 1e-3
    return torch.cat([weights.flatten() for weights in network.parameters()])


@pytest.mark.slow
def test_the_stand_in_keeps_a_gpus_rules_and_a_training_resumes_on_it(stand_in, tmp_path):
    values = torch.tensor([1.0, 2.0], device=stand_in)
    assert (values * torch.tensor(2.0)).cpu().tolist() == [2.0, 4.0]
    with pytest.raises(RuntimeError, match="two devices"):
        values + torch.ones(2)
    with pytest.raises(RuntimeError, match="two devices"):
        torch.rand(2, device=stand_in, generator=torch.Generator())
    with pytest.raises(TypeError, match="numpy"):
        values.numpy()
    layer = torch.nn.Linear(2, 1).to(stand_in).double()
    assert layer(values.double()).cpu().dtype == torch.float64

    with pytest.raises(Killed):
        fit_parabola(stand_in, tmp_path / "state", stop=0.6)
    weights = fit_parabola(stand_in, tmp_path / "state")
    assert weights.device == stand_in
    assert torch.equal(weights, fit_parabola(stand_in))


def precisions():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision


@pytest.fixture
def default_precision_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        backend.fp32_precision = "none"


@pytest.mark.parametrize(
    "lower",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_tf32_is_off_in_training_and_the_callers_again_after(default_precision_afterwards, lower):
    lower()
    chosen, seen, network = precisions(), set(), MLP([1, 1])

    def loss(generator):
        seen.add(precisions())
        return network(torch.ones(1, 1)).sum()

    fit(network, loss, Schedule(2), seed=1)
    assert seen == {("ieee", "ieee")}
    assert precisions() == chosen
    with pytest.raises(Killed), full_precision():
        raise Killed
    assert precisions() == chosen
    assert chosen[0] == "tf32"


def test_free_memory_counts_what_torch_keeps_for_reuse(monkeypatch):
    assert 0 < free_memory(torch.device("cpu")) < psutil.virtual_memory().total
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100, 8000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 50)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 30)
    assert free_memory(torch.device("cuda", 0)) == 120


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta", "mps"])
def test_a_device_that_cannot_be_used_is_refused(name):
    with pytest.raises(InputError, match=name):
        resolve_device(name)
