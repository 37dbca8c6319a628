import logging
import math
from dataclasses import replace

import pytest
import torch
from samplers.sampler_targets import (
    TARGETS,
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
from scipy.stats import chi2, multivariate_t
from torch._subclasses.fake_tensor import FakeTensorMode

from flowpop.samplers import estimates, populations
from flowpop.samplers.base import Problem
from flowpop.samplers.hamiltonian import Dynamics, SinhMap
from flowpop.samplers.mixture import DEGREES, Mixture, fit
from flowpop.samplers.moves import Moves
from flowpop.samplers.particles import Particles
from flowpop.samplers.probit import ProbitLikelihood, to_cube, to_probit
from flowpop.samplers.randomness import resample
from flowpop.samplers.smc import SMC
from flowpop.samplers.sorting import ranks
from flowpop.samplers.warp import Warp

STEPS = {
    "independent": lambda moves, particles: moves.independent(particles),
    "pcn": lambda moves, particles: moves.pcn(particles, 0.7),
    "redraw": lambda moves, particles: moves.redraw(particles),
    "hmc": lambda moves, particles: moves.hamiltonian(particles, 0.5),
    "guided": lambda moves, particles: replace(
        moves, imitation=moves.likelihood.imitated_by(lambda x: -4 * (x - 0.1).square().sum(1))
    ).guided(particles, 0.5),
}


def target_of(known, device):
    return ProbitLikelihood(known.problem(device))


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("moves", ["auto", "hmc"])
def test_thirty_dimensions(moves, device):
    known = correlated(30)
    assert_matches(SMC(particles=500, moves=moves).sample(known.problem(device)), known)


@pytest.mark.slow
def test_slow_chains_return_more_points_that_are_worth_what_is_stated(device):
    known = ridge(8)
    draws = SMC(particles=3000, moves="pcn").sample(known.problem(device))
    assert_matches(draws, known)
    assert len(draws.points) == 6000 and draws.effective_size >= 2400


def test_the_first_milestone_is_cheap_and_covers_the_posterior(device):
    chains = SMC(particles=500).advance(correlated(14, width=0.08).problem(device))
    points = chains.draws.points
    assert chains.draws.calls < 40_000 and not chains.finished
    assert (points.mean(0) - 0.5).abs().max() < 0.5 * 0.08
    assert (points.std(0) / 0.08).log().abs().max() < 0.4


@pytest.mark.parametrize("milestones", [1, 3])
@pytest.mark.parametrize("name", ["two_modes", "ridge"])
def test_chains_anneal_from_one_posterior_to_another(name, milestones, device, tmp_path):
    known, sampler = TARGETS[name], SMC(particles=2000)
    # This gives one of the two modes twenty times its weight, and tilts the ridge.
    tilted = replace(
        known, log_likelihood=lambda u: known.log_likelihood(u) + 3 * (u[:, 0] < 0.5) + 3
    )
    first, other = None, tilted.problem(device)
    for _ in range(milestones):
        first = sampler.advance(other, first)

    def finished(problem, chains=first):
        while not (chains := sampler.advance(problem, chains)).finished:
            pass
        return chains.draws

    problem = known.problem(device, state_dir=tmp_path)
    with pytest.raises(Killed):
        finished(replace(problem, log_likelihood=Counted(known.log_likelihood, limit=10_000)))
    draws = finished(problem)
    assert_matches(draws, known)
    assert_identical(finished(known.problem(device)), draws)


def test_chains_that_a_new_likelihood_rules_out_give_way_to_the_prior(device):
    sampler, known = SMC(particles=500), TARGETS["walled"]
    chains = sampler.advance(Known(4, lambda u: -1e3 * u[:, 2], 0, None).problem(device))
    while not (chains := sampler.advance(known.problem(device), chains)).finished:
        pass
    assert_matches(chains.draws, known)


def test_state_that_the_likelihood_does_not_reproduce_is_not_resumed(device, tmp_path):
    sampler, known = SMC(particles=200), correlated(2)
    sampler.sample(known.problem(device, state_dir=tmp_path))
    edited = replace(known, log_likelihood=lambda u: known.log_likelihood(u) + (u[:, 0] > 0.52))
    fresh = sampler.sample(edited.problem(device))
    assert_identical(sampler.sample(edited.problem(device, state_dir=tmp_path)), fresh)


def test_resuming_is_announced_and_cut_state_is_rebuilt(device, tmp_path, caplog):
    caplog.set_level(logging.INFO, "flowpop")
    sampler, problem = SMC(particles=200), correlated(2).problem(device, state_dir=tmp_path)
    whole = sampler.sample(problem)
    for path in tmp_path.iterdir():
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_step_keeps_the_posterior_under_a_poor_proposal(name, device):
    known = Known(2, lambda cube: log_normal(cube, 0.5, 0.1).sum(1), 0, None)
    generator = torch.Generator(device).manual_seed(0)
    noise = torch.randn(2, 10_000, 2, generator=generator, dtype=torch.float64, device=device)
    points = to_probit(0.5 + 0.1 * noise)
    others = 1.3 * points[:, :500] + 0.2 + points[:, :500, :1].square()
    target = target_of(known, device)
    moves = Moves.fitted(target, 1.0, others, 500, generator)
    flat = others.flatten(0, 1)
    dynamics = Dynamics.fitted(
        SinhMap.fit(flat), lambda _, x: (0, target.gradient(x.double()).float()), flat, 3
    )
    moves = replace(moves, dynamics=dynamics).with_parts([[0], [1]], others, 500)
    particles = start = Particles.of(points, target(points))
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
        target = target_of(TARGETS["walled"], points.device)
        force = lambda z: target.gradient(z.double()).float()  # noqa: E731
        dynamics = Dynamics(SinhMap(*points[0, :3]), force, matrices[0, 0].float(), 3)
        parts = [(torch.arange(4, device=points.device), mixture)]
        moves = Moves(target, 0.5, warp, mixture, whole, None, dynamics, parts)
        step = STEPS[name](moves, Particles.of(points, points[..., 0]))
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


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_chains_from_a_false_peak_fill_the_wide_posterior(seed, device):
    def with_peak(nats):
        def log_likelihood(cube):
            # On this scale the prior is a unit normal, so without the peak the posterior is normal.
            first, *others = torch.special.ndtri(cube).T
            peak = nats * torch.exp(-0.5 * ((first - 1) / 0.1) ** 2)
            return peak - 0.5 * ((first - 1) ** 2 + sum((x / 0.1) ** 2 for x in others))

        return Problem(log_likelihood, 4, device, seed=seed)

    sampler, wide = SMC(), with_peak(0)
    chains = sampler.advance(with_peak(100))
    while not (chains := sampler.advance(wide, chains)).finished:
        pass
    values = torch.special.ndtri(chains.draws.points[:, 0])
    assert chains.draws.converged
    assert (values.mean().item(), values.std().item()) == pytest.approx((0.5, 0.5**0.5), abs=0.05)


@pytest.mark.parametrize(("first", "last"), [(0.04, 0.24), (0.14, 0.14)])
def test_chains_are_on_their_way_while_a_branch_fills(first, last):
    generator, history = torch.Generator().manual_seed(0), []
    for share in torch.linspace(first, last, 24):
        points = torch.randn(4, 250, 3, generator=generator, dtype=torch.float64)
        points[..., 0] -= 8 * (torch.rand(4, 250, generator=generator) < share)
        history.append(Particles.of(points, points[..., 1]))
    assert populations.is_on_its_way(history) == (last > first)
