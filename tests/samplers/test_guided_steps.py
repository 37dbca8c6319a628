"""The SMC's steps on a network that imitates the likelihood."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from samplers.sampler_targets import (
    Counted,
    Killed,
    Known,
    assert_identical,
    assert_matches,
    correlated,
    log_normal,
    ndtr,
    ridge,
)

from flowpop.learning import fit
from flowpop.learning.mlp import MLP, input_gradient
from flowpop.samplers import blocks, estimates, smc, surrogate
from flowpop.samplers.hamiltonian import Dynamics, SinhMap
from flowpop.samplers.moves import Moves
from flowpop.samplers.particles import Particles
from flowpop.samplers.probit import ProbitLikelihood, to_cube, to_probit
from flowpop.samplers.smc import SMC
from flowpop.samplers.smc_state import Task
from flowpop.samplers.surrogate import Surrogate


@pytest.fixture
def short_training(monkeypatch):
    monkeypatch.setattr(surrogate, "_SCHEDULE", fit.Schedule(steps=60, learning_rate=0.02))


@pytest.fixture
def always_slow(monkeypatch, short_training):
    monkeypatch.setattr(smc, "_TRIAL_STEPS", 3)
    monkeypatch.setattr(smc, "_SLOW_GAIN", math.inf)


def long_tailed(dimension=3):
    """A narrow peak, with a sixth of the mass in a tail that is ten times wider."""
    parts = [(5 / 6, 0.01), (1 / 6, 0.1)]

    def log_likelihood(u):
        first = [math.log(share) + log_normal(u[:, 0], 0.5, width) for share, width in parts]
        return torch.logaddexp(*first) + log_normal(u[:, 1:], 0.5, 0.05).sum(1)

    def uniforms(u):
        first = sum(share * ndtr((u[:, :1] - 0.5) / width) for share, width in parts)
        return torch.cat([first, ndtr((u[:, 1:] - 0.5) / 0.05)], 1)

    return Known(dimension, log_likelihood, 0.0, uniforms)


@pytest.mark.slow
def test_five_curved_ridges_take_far_fewer_calls(device):
    known = ridge(10)
    draws = SMC(particles=1500).sample(known.problem(device))
    assert_matches(draws, known)
    assert draws.effective_size >= 1200
    unguided = Counted(known.log_likelihood, limit=2 * draws.calls)
    with pytest.raises(Killed):
        SMC(particles=1500, moves="pcn").sample(
            replace(known, log_likelihood=unguided).problem(device)
        )


def test_quick_chains_need_no_network(device):
    problem = correlated(5).problem(device)
    assert_identical(*(SMC(particles=1000, moves=m).sample(problem) for m in ("auto", "pcn")))


def test_only_long_tails_get_more_draws(always_slow, device):
    for known, count, worth in ((correlated(3, width=0.08), 2, 0.8), (long_tailed(), 4, 2.4)):
        draws = SMC(particles=1000).sample(known.problem(device))
        assert_matches(draws, known)
        assert len(draws.points) == 1000 * count and draws.effective_size >= 1000 * worth


def test_redrawing_one_part_fills_a_branch_that_whole_draws_hardly_reach(device):
    """Half of the posterior is in a narrow branch of one coordinate. Twelve others are awkward."""

    def log_likelihood(u):
        branches = log_normal(u[:, 0], 0.2, 0.01), log_normal(u[:, 0], 0.7, 0.05)
        return torch.logaddexp(*branches) + (2 * (20 * math.pi * u[:, 1:]).cos()).sum(1)

    likelihood = ProbitLikelihood(Known(13, log_likelihood, 0, None).problem(device))
    random = np.random.default_rng(0)
    cube = (
        random.integers(1, 10, (2, 2000, 13)) + random.vonmises(0, 2, (2, 2000, 13)) / math.tau
    ) / 10
    is_narrow = random.random((2, 2000)) < 0.1
    cube[..., 0] = random.normal(np.where(is_narrow, 0.2, 0.7), np.where(is_narrow, 0.01, 0.05))
    points = to_probit(torch.tensor(cube, device=device))
    moves = Moves.fitted(likelihood, 1.0, points.flip(0), 2000, torch.Generator(device))
    moves = moves.with_parts([[0], range(1, 13)], points.flip(0), 2000)
    shares = []
    for move in (moves.independent, moves.redraw):
        particles = Particles.of(points, likelihood(points))
        for _ in range(60):
            particles = move(particles).particles
        shares.append((to_cube(particles.points[..., 0]) < 0.4).double().mean().item())
    assert shares[0] < 0.2 and shares[1] == pytest.approx(0.5, abs=0.03)


def test_a_slow_run_with_parts_matches_the_known_answer(always_slow, device, monkeypatch):
    redrawn, known, redraw = [], correlated(4), Moves.redraw

    def move(moves, particles, length):
        redrawn.append(True)
        return redraw(moves, particles)

    monkeypatch.setattr(Moves, "redraw", move)
    problem = replace(known.problem(device), parts=[[0, 2], [1, 3]])
    assert_matches(SMC(particles=1000).sample(problem), known)
    assert redrawn


@pytest.mark.parametrize(("correlation", "laps"), [(0.05, 1), (0.25, 2), (0.4, 3), (0.99, 4)])
def test_a_walk_gets_the_laps_that_make_it_forget_its_start(correlation, laps):
    """Each case is the correlation that two laps have left."""
    start, noise = torch.randn(2, 4, 5000, 3, generator=torch.Generator().manual_seed(0)).double()
    end = correlation * start + math.sqrt(1 - correlation**2) * noise
    start, end = (Particles.of(points, points[..., 0]) for points in (start, end))
    assert blocks._laps(2, start, end) == laps


def test_tail_cost_is_that_of_the_closed_form():
    shares = (torch.arange(100_000, dtype=torch.float64)[:, None] + 0.5) / 100_000
    assert estimates.tail_cost(torch.special.ndtri(shares)) == pytest.approx(1, abs=0.01)
    # An exponential's density is 0.05 at its 95% quantile, and its interval is ln 19 wide.
    expected = (0.1031 * 3.290 / (0.05 * math.log(19))) ** 2
    assert estimates.tail_cost(-shares.log()) == pytest.approx(expected, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("beta", [1.0, 0.5])
def test_a_wrong_network_leaves_the_posterior_as_it_is(beta, short_training, device, monkeypatch):
    # Under torchrun only the first process trains, so it must not wait for the others.
    monkeypatch.delattr(fit, "join_ranks")
    problem = Known(2, lambda cube: log_normal(cube, 0.5, 0.07).sum(1), 0, None).problem(device)
    likelihood = ProbitLikelihood(problem)
    generator, width = torch.Generator(device).manual_seed(0), 0.07 / math.sqrt(beta)
    noise = torch.randn(2, 5000, 2, generator=generator, dtype=torch.float64, device=device)
    points = to_probit(0.5 + width * noise)
    # It learns a peak in another place, and its coordinates suit a distribution with long tails.
    others = (points * (1 + 0.3 * noise.abs())).flatten(0, 1)
    near = Particles.of(others[None], likelihood(others[None] - 0.1))
    wrong = Surrogate.trained(near.single(), near, None, generator, lambda: None)
    moves = Moves.fitted(likelihood, beta, points, 500, generator)
    moves = replace(
        moves.with_parts([[0], [1]], points, 500),
        dynamics=Dynamics.fitted(wrong.sinh, wrong.gradient(beta), others, 8),
        imitation=likelihood.imitated_by(wrong.value),
        laps=2,
    )
    particles = start = Particles.of(points, likelihood(points))
    for _ in range(12):
        particles = moves.guided(particles, 0.18).particles
    assert likelihood.calls == len(others) * (2 + 12)
    scores = (to_cube(particles.points) - 0.5) / width
    assert estimates.correlations(start, particles).max() < 0.3
    assert abs(scores.mean()) < 4 / math.sqrt(scores.numel())
    assert abs(scores.var() - 1) < 4 * math.sqrt(2 / scores.numel())


def test_gradients_agree_with_autograd():
    generator = torch.Generator().manual_seed(0)
    network = MLP([6, 8, 8, 8, 1])
    layers = tuple(layer[0].detach() for layer in network.layers)
    inputs = torch.randn(20, 6, generator=generator, requires_grad=True)
    (expected,) = torch.autograd.grad(network(inputs).sum(), inputs)
    assert torch.allclose(input_gradient(layers, inputs.detach()), expected, atol=1e-6)

    sinh = SinhMap(*(0.2 + torch.rand(3, 3, generator=generator)))
    z = torch.randn(20, 3, generator=generator, requires_grad=True)
    points = sinh.centre + sinh.scale * (sinh.bend * z).sinh() / sinh.bend
    assert torch.allclose(sinh.inward(points), z, atol=1e-5)
    output = network(torch.cat([z, points.tanh()], 1))
    assert torch.allclose(Surrogate(*sinh, *layers).value(points), output[0, :, 0], atol=1e-4)
    density = output.sum() - 0.5 * points.square().sum() + (sinh.bend * z).cosh().log().sum()
    (expected,) = torch.autograd.grad(density, z)
    dynamics = Dynamics.fitted(
        sinh, Surrogate(*sinh, *layers).gradient(1), points.detach().double(), 1
    )
    assert torch.allclose(dynamics.force(z.detach()), expected, atol=1e-4)


def test_slow_chains_stop_for_a_check_whenever_their_steps_have_tripled(
    always_slow, device, monkeypatch
):
    mixed = SMC._mixed
    monkeypatch.setattr(SMC, "_mixed", lambda own, x: mixed(own, x) if x.steps > 120 else x)
    problem, sampler = long_tailed().problem(device), SMC(particles=1000)
    chains, stops = None, []
    while not (chains := sampler.advance(problem, chains)).finished:
        stops.append(chains.state)
    agreed, *later = (state for state in stops if state.task == Task.MIX)
    assert later and all(state.steps >= state.train_at for state in later)
    assert later[0].steps > agreed.steps and chains.state.steps < 3.5 * later[-1].steps
    assert_identical(chains.draws, sampler.sample(problem))


def test_a_killed_run_resumes_with_its_network(always_slow, device, tmp_path):
    known, sampler = correlated(3, width=0.08), SMC(particles=200)
    whole = sampler.sample(known.problem(device))
    problem = known.problem(device, state_dir=tmp_path)
    for share in (0.3, 0.4):
        dying = Counted(known.log_likelihood, limit=share * whole.calls)
        with pytest.raises(Killed):
            sampler.sample(replace(problem, log_likelihood=dying))
    rest = Counted(known.log_likelihood)
    assert_identical(sampler.sample(replace(problem, log_likelihood=rest)), whole)
    assert rest.points < 0.6 * whole.calls


@pytest.mark.slow
def test_guided_steps_on_the_stand_in_for_a_gpu(always_slow, stand_in, monkeypatch):
    monkeypatch.setattr(blocks, "GUIDED", blocks.GUIDED._replace(leapfrogs=3))
    known, sampler = correlated(2, width=0.15), SMC(particles=100)
    chains = sampler.advance(correlated(2, width=0.05).problem(stand_in))
    while not (chains := sampler.advance(known.problem(stand_in), chains)).finished:
        pass
    draws = chains.draws
    assert draws.converged and draws.points.device == stand_in and len(draws.points) == 200
