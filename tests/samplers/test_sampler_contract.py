"""What holds for every sampler."""

import math
from dataclasses import replace

import pytest
import torch
from samplers.sampler_targets import (
    TARGETS,
    Counted,
    Killed,
    assert_identical,
    assert_matches,
    correlated,
)

from flowpop.samplers.base import NoSupport, Problem, UndefinedLikelihood
from flowpop.samplers.multinest import MultiNest
from flowpop.samplers.smc import SMC


def for_each(**samplers):
    return pytest.mark.parametrize("sampler", samplers.values(), ids=samplers, indirect=True)


full = for_each(
    auto=SMC(), pcn=SMC(moves="pcn", particles=501), hmc=SMC(moves="hmc"),
    multinest=MultiNest(live_points=500),
)  # fmt: skip
quick = for_each(smc=SMC(particles=200), multinest=MultiNest(live_points=60))
SMALL = correlated(2)


@pytest.mark.slow
@full
@pytest.mark.parametrize("name", TARGETS)
def test_known_posterior_and_evidence(sampler, name, device):
    known = TARGETS[name]
    counted = Counted(known.log_likelihood)
    draws = sampler.sample(Problem(counted, known.dimension, device, seed=3))

    assert_matches(draws, known)
    assert draws.log_evidence_error < (0.03 if isinstance(sampler, SMC) else 0.2)
    assert len(draws.points) >= getattr(sampler, "particles", 2000)
    assert 0.75 * len(draws.points) < draws.effective_size <= len(draws.points)
    assert draws.points.dtype == torch.float64 and draws.points.device == device
    assert draws.calls == counted.points
    torch.testing.assert_close(draws.log_likelihood, known.log_likelihood(draws.points))

    volume = (-draws.trail_log_density).exp()
    assert abs(volume.mean() - 1) < 4 * volume.std() / math.sqrt(len(volume)) < 0.5


@quick
def test_trail_finds_the_evidence_that_a_wall_hid(sampler, device):
    def halved(cube):
        return torch.where(cube[:, 0] > 0.5, SMALL.log_likelihood(cube), -math.inf)

    draws = sampler.sample(Problem(halved, 2, device))
    log_weight = SMALL.log_likelihood(draws.trail) - draws.trail_log_density - SMALL.log_evidence
    hidden = log_weight.exp() * (draws.trail[:, 0] <= 0.5)
    assert abs(hidden.mean() - 0.5) < 4 * hidden.std() / math.sqrt(len(hidden))
    assert hidden.mean() > 0.1


@quick
def test_flat_likelihood_gives_the_prior(sampler, device):
    draws = sampler.sample(Problem(lambda cube: 0 * cube[:, 0] + 7, 1, device))
    assert draws.log_evidence == pytest.approx(7, abs=4 * draws.log_evidence_error + 1e-9)
    assert abs(draws.points.mean() - 0.5) < 4 / math.sqrt(12 * draws.effective_size)


@quick
def test_likelihood_gets_the_problems_dtype(sampler, device):
    def single_precision(cube):
        assert cube.dtype == torch.float32
        return SMALL.log_likelihood(cube)

    assert_matches(sampler.sample(Problem(single_precision, 2, device, dtype=torch.float32)), SMALL)


@quick
def test_seed_decides_the_result(sampler, device):
    first, again, other = (sampler.sample(SMALL.problem(device, seed=seed)) for seed in (1, 1, 2))
    assert_identical(first, again)
    assert first.log_evidence != other.log_evidence


@quick
def test_killed_run_resumes_to_the_same_draws(sampler, device, tmp_path):
    whole = sampler.sample(SMALL.problem(device))
    folder = tmp_path / ("long " * 40) / ("päth " * 40)
    problem = SMALL.problem(device, key="a", state_dir=folder)
    for fraction in (0.05, 0.4, 0.4):
        with pytest.raises(Killed):
            sampler.sample(
                replace(
                    problem,
                    log_likelihood=Counted(SMALL.log_likelihood, limit=fraction * whole.calls),
                )
            )
    rest = Counted(SMALL.log_likelihood)
    assert_identical(sampler.sample(replace(problem, log_likelihood=rest)), whole)
    assert rest.points < 0.7 * whole.calls
    assert_identical(sampler.sample(problem), whole)


@quick
@pytest.mark.parametrize("change", ["key", "seed", "settings"])
def test_old_state_is_not_resumed(sampler, change, device, tmp_path):
    problem = SMALL.problem(device, key="a", state_dir=tmp_path)
    sampler.sample(problem)
    if change == "settings":
        update = {"moves": "hmc"} if isinstance(sampler, SMC) else {"tolerance": 0.5}
        sampler = sampler.model_copy(update=update)
    else:
        problem = replace(problem, **{change: {"key": "b", "seed": 1}[change]})
    counted = Counted(SMALL.log_likelihood)
    assert sampler.sample(replace(problem, log_likelihood=counted)).calls == counted.points


@quick
def test_no_support(sampler, device):
    with pytest.raises(NoSupport, match="50,000"):
        sampler.sample(Problem(lambda cube: cube[:, 0] - math.inf, 2, device))


@quick
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_undefined_value_near_the_peak_is_an_error(sampler, value, device):
    def holed(cube):
        log_likelihood = SMALL.log_likelihood(cube)
        return torch.where(log_likelihood > -0.02, value, log_likelihood)

    with pytest.raises(UndefinedLikelihood, match=r"at \(0\.(49|50)"):
        sampler.sample(Problem(holed, 2, device))


@for_each(smc=SMC(max_steps=3), multinest=MultiNest(live_points=200, max_calls=5000))
def test_run_cut_short_is_not_converged(sampler, device):
    draws = sampler.sample(correlated(5).problem(device))
    assert not draws.converged and "max_" in draws.trouble
    assert draws.points.isfinite().all() and math.isfinite(draws.log_evidence)


@quick
def test_progress_rises_to_one_and_nothing_is_printed(sampler, device, capfd):
    fractions = []
    sampler.sample(SMALL.problem(device, progress=lambda _, done: fractions.append(done)))
    assert fractions == sorted(fractions) and fractions[0] >= 0 and fractions[-1] == 1
    assert capfd.readouterr() == ("", "")
