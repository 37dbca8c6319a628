"""Posteriors with a mode that chains rarely enter."""

import logging
import math

import pytest
import torch
from samplers.sampler_targets import Known, assert_matches, log_normal, ndtr
from sampling import CASES, check_bump

import flowpop
from flowpop.samplers import populations
from flowpop.samplers.base import Problem
from flowpop.samplers.particles import Particles
from flowpop.samplers.populations import Evidence
from flowpop.samplers.smc import SMC


def needle(dimension, narrow, centre, width, share):
    """A broad Gaussian, and a `share` of the mass in one that is narrow on the first few axes."""
    mean, deviation = torch.full((2, dimension), 0.5), torch.full((2, dimension), 0.12)
    mean[1, :narrow], deviation[1, :narrow] = centre, width
    shares = torch.tensor([1 - share, share])

    def log_likelihood(u):
        x = (u[:, None] - mean.to(u)) / deviation.to(u)
        parts = log_normal(x, 0, 1).sum(-1) + (shares.log() - deviation.log().sum(1)).to(u)
        return parts.logsumexp(1)

    def uniforms(u):
        return (shares[:, None] * ndtr((u[:, None] - mean) / deviation)).sum(1)

    return Known(dimension, log_likelihood, 0.0, uniforms)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "known",
    [needle(3, 1, 0.01, 2e-4, 0.6), needle(6, 2, 0.3, 3e-3, 0.3)],
    ids=["slab at a face", "needle within the broad mode"],
)
def test_narrow_mode_gets_its_share(known, seed, device):
    assert_matches(SMC().sample(known.problem(device, seed=seed)), known)


@pytest.mark.slow
def test_narrow_bump_in_the_o3_masses(shared, device):
    analysis = flowpop.Analysis.from_toml(shared / "reference/o3.toml", device=device)
    problem = analysis.replace(**CASES["bump"][1]).problem()
    draws = SMC().sample(problem)
    assert draws.trouble is None
    assert check_bump(problem, [draws])


class TwoFaced:
    """Gives the second half of every batch, and so the second population, another likelihood."""

    def __init__(self, centre=0.5, nats=0.0, until=math.inf):
        self.centre, self.nats, self.until = centre, nats, until

    def __call__(self, cube):
        values, half = log_normal(cube, 0.5, 0.05).sum(1), len(cube) // 2
        if len(cube) <= self.until:
            values[half:] = log_normal(cube[half:], self.centre, 0.05).sum(1) + self.nats
        return values


@pytest.fixture
def whole_batches(monkeypatch):
    monkeypatch.setattr("flowpop.samplers.probit._BATCH", 10**6)


def test_lasting_disagreement_is_trouble_and_enters_the_error(whole_batches, device):
    draws = SMC(particles=200).sample(Problem(TwoFaced(nats=-1.0), 1, device))
    assert "independent populations gave ln Z" in draws.trouble and not draws.converged
    assert draws.log_evidence_error == pytest.approx(0.5, abs=0.02)


def test_disagreement_is_met_with_more_chains(whole_batches, device, caplog):
    caplog.set_level(logging.INFO, "flowpop")
    draws = SMC(particles=200).sample(Problem(TwoFaced(centre=0.6, until=500), 1, device))
    assert caplog.text.count("standard deviations apart. Sampling again") == 1
    assert draws.trouble is None
    assert abs(draws.points.mean() - 0.5) < 4 * 0.05 / math.sqrt(draws.effective_size)


def test_evidence_that_a_later_attempt_loses_is_trouble(whole_batches, device):
    draws = SMC(particles=200).sample(Problem(TwoFaced(nats=1.0, until=500), 1, device))
    assert "but later ones only" in draws.trouble


@pytest.mark.parametrize(
    ("shift", "stretch", "apart"), [(0, 1, False), (0.5, 1, True), (0, 1.6, True)]
)
def test_populations_are_compared_in_centre_and_spread(shift, stretch, apart):
    values = torch.randn(4, 250, 11, generator=torch.Generator().manual_seed(0)).double()
    values[2:, :, 3] = shift + stretch * values[2:, :, 3]
    draws = [Particles.of(values[..., :-1], values[..., -1])]
    assert bool(populations.disagreement(draws, [Evidence(1.0, 0.1), Evidence(1.2, 0.1)])) == apart
