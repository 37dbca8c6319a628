import math
from dataclasses import replace

import pytest
import torch
from samplers.sampler_targets import TARGETS, Known, correlated, log_normal, ndtr
from torch._subclasses.fake_tensor import FakeTensorMode

from flowpop.errors import InputError
from flowpop.samplers.base import Problem, ScaledArray, UndefinedLikelihood
from flowpop.samplers.centring import Centring, Visits
from flowpop.samplers.diagnostics import r_hat_and_effective_size
from flowpop.samplers.leapfrog import Phase
from flowpop.samplers.nuts import HIGHEST_R_HAT, NUTS, _Force
from flowpop.samplers.nuts_state import Geometry
from flowpop.samplers.trajectories import Trajectories, grow, plant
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
    chains = Trajectories(tree, start.new_zeros(6), 0.8, generator)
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
        visits, points = Visits(history, history[..., 0], history), history[0]
        geometry = Geometry.fit([ScaledArray(1, 3, 0, torch.exp)], visits)
        force = _Force(Problem(lambda cube: cube.log().sum(1), 4, points.device), geometry)
        tree = plant(Phase(points, points, points, points[:, 0]), points[:, 0], 5, None)
        chains = Trajectories(tree, points.new_zeros(20), 0.8, None)
        for _ in range(2):
            chains.advance(force)
        steepness = geometry.steepness(visits)
    assert chains.tree.tip.position.device == steepness.device == points.device
    assert chains.transitions().phase.position.shape == (20, 8, 4) and force.calls == 16


@pytest.mark.slow
def test_narrow_directions_off_the_axes_cost_few_steps(device):
    """Of 300 coordinates, the data fix 5 combinations to a hundredth of the prior's width."""
    generator = torch.Generator().manual_seed(0)
    narrow = torch.linalg.qr(torch.randn(300, 5, generator=generator).double()).Q.to(device)

    def log_likelihood(cube):
        return -0.5 * (torch.special.ndtri(cube) @ narrow / 0.01).square().sum(1)

    sampler = NUTS(chains=8, warmup=60, draws=300, max_draws=300)
    draws = sampler.sample(Problem(log_likelihood, 300, device))
    points = torch.special.ndtri(draws.points)
    assert (points @ narrow).std(0).tolist() == pytest.approx([0.01] * 5, rel=0.15)
    assert points.std().item() == pytest.approx((295 / 300) ** 0.5, rel=0.02)
    # Scales along the axes alone would need the full 255 steps for every transition.
    assert draws.calls < 40 * 8 * 360 and draws.r_hat.max() < 1.05


def test_centring_changes_a_density_by_its_jacobian(device):
    arrays = [ScaledArray(2, 3, 0, torch.exp), ScaledArray(5, 2, 1, torch.sqrt)]
    points, gradients = torch.randn(2, 9, 4, 7, generator=torch.Generator().manual_seed(0)).double()
    visits = Visits(*(x.to(device) for x in (points, points[..., 0], 3 * gradients)))
    centring, point = Centring.fit(arrays, visits), visits.points[0, 0]
    jacobian = torch.autograd.functional.jacobian(lambda x: centring(x)[0], point)
    assert abs(log_jacobian := centring(point)[1].item()) > 0.01
    assert jacobian.cpu().logdet().item() == pytest.approx(log_jacobian)
    torch.testing.assert_close(centring.inverse.carry(centring.carry(visits)), visits)


@pytest.mark.slow
def test_the_scale_of_an_array_that_data_fix_mixes_quickly(device):
    """Of 40 values with the spread σ, 20 are measured to ±0.05. σ is log-uniform from 0.1 to 10."""
    measured = torch.randn(20, generator=torch.Generator().manual_seed(0)).double()

    def scale(unit):
        return 0.1 * 100**unit

    def log_likelihood(cube):
        values = scale(cube[:, :1]) * torch.special.ndtri(cube[:, 1:21])
        return -0.5 * ((values - measured.to(cube)) / 0.05).square().sum(1)

    problem = Problem(log_likelihood, 41, device, arrays=[ScaledArray(1, 40, 0, scale)])
    draws = NUTS(draws=100, max_draws=100).sample(problem)
    unit = torch.linspace(0, 1, 4001, dtype=torch.float64)
    widths = (scale(unit[:, None]) ** 2 + 0.05**2).sqrt()
    known = torch.distributions.Normal(0, widths).log_prob(measured).sum(1).softmax(0).cumsum(0)
    levels = known[torch.searchsorted(unit, draws.points[:, 0].cpu().sort().values)]
    assert (size := draws.effective_sizes[0]) > 500
    assert (levels - torch.linspace(0, 1, len(levels))).abs().max() < 1.95 / size**0.5


def test_chains_go_on_to_another_likelihood_from_where_they_are(device):
    def peak(centre):
        return Problem(lambda cube: log_normal(cube, centre, 0.01).sum(1), 3, device)

    sampler, moved = NUTS(warmup=50, draws=60, max_draws=60), peak(0.53)
    chains = first = sampler.advance(peak(0.5))
    assert not chains.finished and chains.draws.points.mean().item() == pytest.approx(0.5, abs=5e-3)
    while not (chains := sampler.advance(moved, chains)).finished:
        pass
    draws = chains.draws
    assert draws.points.mean().item() == pytest.approx(0.53, abs=1e-3)
    assert draws.points.std().item() == pytest.approx(0.01, rel=0.1)
    torch.testing.assert_close(draws.log_likelihood, moved.log_likelihood(draws.points))
    assert draws.calls - first.draws.calls < 0.9 * sampler.sample(moved).calls


def test_chains_that_a_new_likelihood_rules_out_start_again(device):
    def half(sign):
        def log_likelihood(cube):
            is_outside = sign * (cube[:, 0] - 0.5) < 0
            return log_normal(cube, 0.5 + sign / 4, 0.03).sum(1).masked_fill(is_outside, -math.inf)

        return Problem(log_likelihood, 2, device)

    chains = BRIEF.advance(half(1), BRIEF.advance(half(-1)))
    assert chains.draws.points.mean().item() == pytest.approx(0.75, abs=0.03)


def test_chains_go_on_until_what_is_reported_has_converged(device):
    problem = correlated(2).problem(device, reported=lambda cube: cube.sum(1, keepdim=True))
    draws = NUTS(chains=8, warmup=50, draws=20).sample(problem)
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
