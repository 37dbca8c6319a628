import math
from dataclasses import replace

import pytest
import torch
from samplers.sampler_targets import TARGETS, Known, correlated, log_normal, ndtr
from torch._subclasses.fake_tensor import FakeTensorMode

from flowpop.errors import InputError
from flowpop.samplers.base import Problem, UndefinedLikelihood
from flowpop.samplers.diagnostics import r_hat_and_effective_size
from flowpop.samplers.leapfrog import Phase
from flowpop.samplers.metric import Metric
from flowpop.samplers.nuts import HIGHEST_R_HAT, NUTS, _Force
from flowpop.samplers.trajectories import Chains, grow, plant
from flowpop.simulation.run import O3_LIKE

BRIEF = NUTS(chains=2, warmup=50, draws=30, max_draws=30)
WIDTHS = torch.logspace(-4, -1.3, 200, dtype=torch.float64)
UNEVEN = Known(
    200,
    lambda u: -0.5 * ((u - 0.4) / WIDTHS.to(u)).square().sum(1),
    None,
    lambda u: ndtr((u - 0.4) / WIDTHS),
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("known", "chains", "count"),
    [(UNEVEN, 8, 200), (correlated(12), 8, 200), (TARGETS["walled"], 128, 60)],
    ids=["uneven", "correlated", "walled"],
)
def test_known_posterior(known, chains, count, device):
    draws = NUTS(chains=chains, warmup=60, draws=count, max_draws=count).sample(
        known.problem(device)
    )
    # Trajectories end at a wall, so the chains beside one need more draws than a test can afford.
    assert draws.trouble is None or known is TARGETS["walled"]
    assert draws.effective_size > 100 and draws.divergences == 0 and math.isnan(draws.log_evidence)
    assert draws.chains.shape == (count, chains, known.dimension)
    torch.testing.assert_close(draws.log_likelihood, known.log_likelihood(draws.points))
    columns = known.uniforms(draws.points.cpu()).sort(0).values
    expected = (torch.arange(len(columns))[:, None] + 0.5) / len(columns)
    assert (columns - expected).abs().max() < 2.23 / math.sqrt(draws.effective_size)


def planted(position, step, force, max_depth=6):
    generator = torch.Generator(position.device).manual_seed(0)
    value, gradient = force(position)
    return plant(Phase(position, position, gradient, value), step, max_depth, generator), generator


@pytest.mark.parametrize("step", [0.4, 1.0])
def test_transitions_keep_a_skewed_distribution_with_a_wall(step, device):
    """exp(x) is exponential and below 3. The steps are so long that only exact rules keep that."""

    def force(x):
        return (x - x.exp()).masked_fill(x.exp() > 3, -math.inf).sum(1), 1 - x.exp()

    count, mass = 30_000, 1 - math.exp(-3)
    shares = torch.rand(count, 2, generator=torch.Generator().manual_seed(1)).double().to(device)
    start = (-(-mass * shares).log1p()).log()
    tree, generator = planted(start, start.new_full((count,), step), force, max_depth=4)
    chains = Chains(tree, start.new_zeros(6), 0.8, generator)
    while chains.drop_finished():
        chains.advance(force)
    end = chains.transitions().phase.position[-1]
    shares = (-(-end.exp()).expm1() / mass).flatten().cpu().sort().values
    assert (shares - torch.linspace(0, 1, len(shares))).abs().max() < 1.95 / len(shares) ** 0.5
    assert torch.corrcoef(torch.stack([start[:, 0], end[:, 0]]))[0, 1].abs() < 0.2


def test_no_step_length_misses_the_u_turn(device):
    """In a unit normal, each leaf turns a particle by 2 arcsin(step / 2). A U-turn is π."""

    def force(x):
        return -0.5 * x.square().sum(1), -x

    steps = torch.linspace(0.11, 0.9, 200, dtype=torch.float64, device=device)
    start = torch.randn(200, 400, generator=torch.Generator().manual_seed(1)).to(steps)
    tree, generator = planted(start, steps, force)
    leaves = torch.zeros_like(steps)
    for _ in range(63):
        tree, outcome = grow(tree, force, generator)
        leaves = torch.where(outcome.ended & (leaves == 0), tree.leaves, leaves)
    half_turns = leaves * 2 * (steps / 2).asin() / math.pi
    assert half_turns.min() > 0.9 and half_turns.max() < 2.2


def test_leapfrog_and_metric_stay_on_the_device():
    """Fake tensors have no values to read back, and refuse to mix with another device's."""
    with FakeTensorMode():
        history = torch.empty(9, 8, 4, dtype=torch.float64, device="meta")
        metric, points = Metric.fit(history, history), history[0]
        force = _Force(Problem(lambda cube: cube.log().sum(1), 4, points.device), metric)
        tree = plant(Phase(points, points, points, points[:, 0]), points[:, 0], 5, None)
        chains = Chains(tree, points.new_zeros(20), 0.8, None)
        for _ in range(2):
            chains.advance(force)
        steepness = metric.steepness(history)
    assert chains.tree.tip.position.device == steepness.device == points.device
    assert chains.transitions().phase.position.shape == (20, 8, 4) and force.calls == 16


@pytest.mark.slow
def test_narrow_directions_off_the_axes_cost_few_steps(device):
    """Of 300 coordinates, the data fix 5 combinations to a hundredth of the prior's width."""
    generator = torch.Generator().manual_seed(0)
    narrow = torch.linalg.qr(torch.randn(300, 5, generator=generator).double()).Q.to(device)

    def log_likelihood(cube):
        return -0.5 * (torch.special.ndtri(cube) @ narrow / 0.01).square().sum(1)

    draws = NUTS(warmup=60, draws=300, max_draws=300).sample(Problem(log_likelihood, 300, device))
    points = torch.special.ndtri(draws.points)
    assert (points @ narrow).std(0).tolist() == pytest.approx([0.01] * 5, rel=0.15)
    assert points.std().item() == pytest.approx((295 / 300) ** 0.5, rel=0.02)
    # Scales along the axes alone would need the full 255 steps for every transition.
    assert draws.calls < 40 * 8 * 360 and draws.r_hat.max() < 1.05


def test_chains_go_on_until_what_is_reported_has_converged(device):
    problem = correlated(2).problem(device, reported=lambda cube: cube.sum(1, keepdim=True))
    draws = NUTS(warmup=50, draws=20).sample(problem)
    torch.testing.assert_close(draws.reported, draws.chains.sum(2, keepdim=True))
    r_hat, size = r_hat_and_effective_size(draws.reported)
    assert r_hat < 1.01 and size >= 1000 and draws.trouble is None
    r_hat, size = r_hat_and_effective_size(draws.reported[:-50])
    assert r_hat >= 1.01 or size < 1000


def test_chains_in_different_modes_are_trouble(device):
    draws = NUTS(chains=16, warmup=50, draws=20, max_draws=20).sample(
        TARGETS["two_modes"].problem(device)
    )
    assert 0 < (draws.chains[-1, :, 0] < 0.5).sum() < 16
    assert draws.r_hat.min() > HIGHEST_R_HAT and "R-hat" in draws.trouble


def test_cliff_shows_as_divergences(device):
    def log_likelihood(cube):
        return log_normal(cube, 0.5, 0.1).sum(1) - 1e5 * (cube[:, 0] > 0.65)

    draws = NUTS(warmup=50, draws=50, max_draws=50).sample(Problem(log_likelihood, 2, device))
    assert draws.divergences > 4 and "acceptance" in draws.trouble


def test_killed_run_resumes_to_the_same_draws(device, tmp_path):
    def die(stage, done):
        if done > limit:
            raise KeyboardInterrupt

    problem, seen = correlated(2).problem(device, state_dir=tmp_path), []
    whole = BRIEF.sample(replace(problem, state_dir=None))
    for limit in (0.2, 0.6):  # noqa: B007
        with pytest.raises(KeyboardInterrupt):
            BRIEF.sample(replace(problem, progress=die))
    resumed = BRIEF.sample(replace(problem, progress=lambda _, done: seen.append(done)))
    assert seen[0] == 50 / 80 and resumed.calls == whole.calls
    assert torch.equal(resumed.points, whole.points)


def test_likelihood_without_a_gradient_is_an_error(device):
    with pytest.raises(InputError, match="no gradient"):
        BRIEF.sample(Problem(lambda cube: cube.detach().sum(1), 2, device))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("call", [10, 200], ids=["climbing", "in_a_trajectory"])
def test_one_undefined_value_is_an_error(value, call, device):
    places = []

    def flawed(cube):
        places.append(cube[-1].tolist())
        values = log_normal(cube, 0.5, 0.01).sum(1)
        return torch.cat([values[:-1], values[-1:] + (value if len(places) == call else 0)])

    with pytest.raises(UndefinedLikelihood) as error:
        BRIEF.sample(Problem(flawed, 2, device))
    assert str(error.value) == str(UndefinedLikelihood.at(places[call - 1]))


def test_diagnostics_of_autoregressive_chains():
    """With correlation r from one draw to the next, n draws are worth n (1 − r) / (1 + r)."""
    r = torch.tensor([0.0, 0.8, -0.3, 0.0, 0.0])
    chains = torch.randn(4000, 8, 5, generator=torch.Generator().manual_seed(0)).double()
    for draw in range(1, len(chains)):
        chains[draw] = r * chains[draw - 1] + (1 - r**2).sqrt() * chains[draw]
    chains[:, 0, 3] += 2
    chains[:, 0, 4] *= 5
    r_hat, sizes = r_hat_and_effective_size(chains)
    assert sizes[:3].tolist() == pytest.approx((32_000 * (1 - r) / (1 + r))[:3].tolist(), rel=0.12)
    assert r_hat[:3].max() < 1.01 and r_hat[3:].min() > 1.05


def test_nuts_is_given_the_mean_slope_across_a_hard_edge(analysis):
    """The plain derivative in `mmax` misses the jumps at the samples, which make the change."""
    priors = O3_LIKE | {"mmax": {"uniform": [40, 90]}}
    settings = {"sampler": "nuts", "selection": "exact", "max_variance": math.inf}
    density = analysis.replace(priors=priors, inference=settings).problem().log_likelihood
    points = torch.linspace(0.5, 0.9, 41, dtype=torch.float64, device=analysis.exact.device)
    values = density(points.requires_grad_()[:, None])
    (slopes,) = torch.autograd.grad(values.sum(), points)
    change = (values[-1] - values[0]).item()
    assert abs(change) > 1
    assert torch.trapezoid(slopes, dx=0.01).item() == pytest.approx(change, rel=0.25)


def test_state_that_the_likelihood_does_not_reproduce_is_not_resumed(device, tmp_path):
    sampler, known = NUTS(chains=2, warmup=50, draws=20, max_draws=20), correlated(2)
    sampler.sample(known.problem(device, state_dir=tmp_path))
    edited = replace(known, log_likelihood=lambda u: known.log_likelihood(u) + 20 * u[:, 0])
    fresh = sampler.sample(edited.problem(device))
    resumed = sampler.sample(edited.problem(device, state_dir=tmp_path))
    assert torch.equal(resumed.points, fresh.points)
