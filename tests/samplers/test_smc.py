import logging
import math
from dataclasses import replace

import pytest
import torch
from samplers.sampler_targets import (
    TARGETS,
    Known,
    assert_identical,
    assert_matches,
    correlated,
    log_normal,
    ndtr,
    ridge,
)
from scipy.stats import chi2, multivariate_t
from torch._subclasses.fake_tensor import FakeTensorMode

from flowpop.samplers import estimates
from flowpop.samplers.mixture import DEGREES, Mixture, fit
from flowpop.samplers.moves import Moves, Particles
from flowpop.samplers.probit import ProbitLikelihood, evaluate, to_cube, to_probit
from flowpop.samplers.randomness import resample
from flowpop.samplers.smc import SMC
from flowpop.samplers.sorting import ranks
from flowpop.samplers.warp import Warp

STEPS = {
    "independent": lambda moves, particles: moves.independent(particles),
    "pcn": lambda moves, particles: moves.pcn(particles, 0.7),
    "hmc": lambda moves, particles: moves.hmc(particles, 1.0),
}


def target_of(known, device):
    return ProbitLikelihood(lambda *a: evaluate(known.problem(device), *a), known.dimension, device)


def test_reported_errors_match_the_scatter_between_seeds(device):
    known, seeds = ridge(), 20
    runs = [SMC(particles=500).sample(known.problem(device, seed=seed)) for seed in range(seeds)]
    evidence = [(run.log_evidence - known.log_evidence) / run.log_evidence_error for run in runs]
    means = [
        (known.uniforms(run.points.cpu()).mean(0) - 0.5) * math.sqrt(12 * run.effective_size)
        for run in runs
    ]
    spreads = [
        ((known.uniforms(run.points.cpu()) - 0.5).square().mean(0) - 1 / 12)
        * math.sqrt(180 * run.effective_size)
        for run in runs
    ]
    for scores in (torch.tensor(evidence), torch.cat(means), torch.cat(spreads)):
        low, high = chi2(len(scores)).ppf([0.0005, 0.9995])
        assert low < scores.square().sum() < high
        assert abs(scores.mean()) < 3.5 / math.sqrt(len(scores))


@pytest.mark.parametrize("moves", ["auto", "hmc"])
def test_thirty_dimensions(moves, device):
    known = correlated(30)
    assert_matches(SMC(particles=500, moves=moves).sample(known.problem(device)), known)


def test_slow_chains_return_more_points_that_are_worth_what_is_stated(device):
    known = ridge(8)
    draws = SMC(particles=3000, moves="pcn").sample(known.problem(device))
    assert_matches(draws, known)
    assert len(draws.points) == 6000 and draws.effective_size >= 2400


def test_pilot_is_cheap_and_finds_the_region(device, tmp_path):
    known, pilot = correlated(14, width=0.08), SMC(particles=500, pilot=True)
    draws = pilot.sample(known.problem(device, state_dir=tmp_path))
    assert draws.calls < 40_000 and len(draws.points) == 500 and "pilot" in draws.trouble
    assert (draws.points.mean(0) - 0.5).abs().max() < 0.5 * 0.08
    assert (draws.points.std(0) / 0.08).log().abs().max() < 0.4
    assert_identical(pilot.sample(known.problem(device, state_dir=tmp_path)), draws)


@pytest.mark.parametrize("name", ["two_modes", "ridge"])
def test_a_second_half_samples_its_own_likelihood(name, device, tmp_path):
    known, sampler = TARGETS[name], SMC(particles=2000)
    # This gives one of the two modes twice its weight, and tilts the ridge.
    tilted = replace(
        known, log_likelihood=lambda u: known.log_likelihood(u) + 0.7 * (u[:, 0] < 0.5) + 3
    )
    first = sampler.sample(tilted.problem(device), stop_if=lambda points: True)
    assert not first.converged
    problem = known.problem(device, state_dir=tmp_path)
    draws = sampler.second_half(problem, first)
    assert_matches(draws, known)
    assert len(first.points) < draws.effective_size and draws.calls > first.calls
    assert_identical(sampler.second_half(problem, first), draws)


def test_a_glimpse_does_not_wait_for_the_populations_to_agree(device, monkeypatch):
    monkeypatch.setattr("flowpop.samplers.populations.disagreement", lambda *_: "They differ.")
    known, sampler = correlated(3, width=0.08), SMC(particles=500)
    draws = sampler.glimpse(known.problem(device))
    assert len(draws.points) == 500 and not draws.converged
    assert (draws.points.std(0) / 0.08).log().abs().max() < 0.2
    assert draws.calls < sampler.sample(known.problem(device)).calls / 5


def test_a_run_that_is_not_stopped_half_way_is_an_ordinary_one(device):
    sampler, problem, asked = SMC(particles=1000), correlated(3).problem(device), []
    assert_identical(sampler.sample(problem, stop_if=asked.append), sampler.sample(problem))
    assert [points.shape for points in asked] == [(500, 3)]


def test_resuming_is_announced_and_cut_state_is_rebuilt(device, tmp_path, caplog):
    caplog.set_level(logging.INFO, "flowpop")
    sampler, problem = SMC(particles=200), correlated(2).problem(device, state_dir=tmp_path)
    whole = sampler.sample(problem)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:5000])
    assert_identical(sampler.sample(problem), whole)
    assert "Resuming" not in caplog.text
    assert_identical(sampler.sample(problem), whole)
    assert "Resuming" in caplog.text


def test_progress_names_the_temperature_and_the_calls(device):
    stages = []
    problem = correlated(2).problem(device, progress=lambda stage, _: stages.append(stage))
    draws = SMC(particles=200).sample(problem)
    assert set(stages) == {"Sampling"} and "β = 0.0" in stages[0].detail
    assert stages[-1].detail == f"temperature β = 1, {draws.calls:,} calls"


def test_ranks_count_the_lower_values(device):
    values = torch.randint(30, (3, 100), generator=torch.Generator().manual_seed(0)).double()
    expected = (values[:, None] < values[..., None]).sum(-1)
    assert torch.equal(ranks(values.to(device)).cpu(), expected)


def test_very_narrow_posterior_behind_a_steep_penalty(device):
    def log_likelihood(cube):
        return log_normal(cube, 0.3, 1e-4).sum(1) - 1e12 * (cube[:, 0] - 0.35).clamp(min=0)

    known = Known(5, log_likelihood, 0.0, lambda cube: ndtr((cube - 0.3) / 1e-4))
    assert_matches(SMC(particles=500).sample(known.problem(device)), known)


@pytest.mark.parametrize("seed", range(3))
def test_support_that_few_prior_draws_find(seed, device):
    side = 0.1

    def log_likelihood(cube):
        inside = ((cube - 0.4) / side - 0.5).abs().amax(1) < 0.5
        return torch.where(inside, 0 * cube[:, 0], -math.inf)

    known = Known(4, log_likelihood, 4 * math.log(side), lambda cube: (cube - 0.4) / side)
    assert_matches(SMC(particles=500).sample(known.problem(device, seed=seed)), known)


def test_hmc_survives_undefined_gradients(device):
    known = TARGETS["walled"]

    def log_likelihood(cube):
        return known.log_likelihood(cube) + torch.where(
            cube[:, 2] < 2, 0, (0.9 - cube[:, 2]).sqrt()
        )

    problem = Known(4, log_likelihood, 0, None).problem(device)
    assert_matches(SMC(particles=500, moves="hmc").sample(problem), known)


@pytest.mark.parametrize("name", STEPS)
def test_step_keeps_the_posterior_under_a_poor_proposal(name, device):
    known = Known(2, lambda cube: log_normal(cube, 0.5, 0.1).sum(1), 0, None)
    generator = torch.Generator(device).manual_seed(0)
    noise = torch.randn(2, 10_000, 2, generator=generator, dtype=torch.float64, device=device)
    points = to_probit(0.5 + 0.1 * noise)
    others = 1.3 * points[:, :500] + 0.2 + points[:, :500, :1].square()
    target = target_of(known, device)
    moves = Moves.fitted(target, 1.0, others, 500, generator)
    particles = start = Particles(points, target(points))
    for _ in range(30):
        particles = STEPS[name](moves, particles).particles
    scores = (to_cube(particles.points) - 0.5) / 0.1
    assert estimates.correlations(start, particles).max() < 0.5
    assert abs(scores.mean()) < 4 / math.sqrt(scores.numel())
    assert abs(scores.var() - 1) < 4 * math.sqrt(2 / scores.numel())


@pytest.mark.parametrize("name", STEPS)
def test_step_stays_on_the_device(name):
    """Fake tensors have no values to read back, and refuse to mix with another device's."""
    with FakeTensorMode():
        points = torch.empty(2, 50, 4, dtype=torch.float64, device="meta")
        mean, matrices = points[:, :3], points.new_empty(2, 3, 4, 4)
        mixture = Mixture(mean[..., 0], mean, matrices, matrices)
        whole = Mixture(*(part[:, :1] for part in mixture))
        warp = Warp(*points.new_empty(2, 2, 4, 9))
        moves = Moves(target_of(TARGETS["walled"], points.device), 0.5, warp, mixture, whole, None)
        step = STEPS[name](moves, Particles(points, points[..., 0]))
    assert step.particles.points.device == points.device
    assert step.particles.points.shape == points.shape


def test_mixture_density_agrees_with_scipy():
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(1, 400, 3, generator=generator, dtype=torch.float64).cumsum(-1).tanh()
    mixture = fit(points, 400, generator)
    parts = zip(mixture.log_weight[0], mixture.mean[0], mixture.factor[0], strict=True)
    expected = sum(
        math.exp(weight) * multivariate_t(mean, factor @ factor.T, DEGREES).pdf(points[0])
        for weight, mean, factor in parts
    )
    assert mixture.mean.shape[1] > 1
    assert mixture.log_density(points)[0].exp().numpy() == pytest.approx(expected)


def test_resampling_is_within_one_copy_of_each_weight():
    generator = torch.Generator().manual_seed(0)
    for _ in range(20):
        log_weight = 3 * torch.randn(30, generator=generator, dtype=torch.float64)
        log_weight[::4] = log_weight[-1] = -math.inf
        copies = resample(log_weight, 100, generator).bincount(minlength=30)
        assert (copies - 100 * log_weight.softmax(0)).abs().max() < 1
