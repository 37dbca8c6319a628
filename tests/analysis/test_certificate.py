"""The certificate against fast likelihoods with known faults."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from flowpop.integrals.base import Integrals
from flowpop.integrals.grid import Grid
from flowpop.samplers.base import Problem
from flowpop.samplers.smc import SMC
from flowpop.validation.reweighting import judge


def judged(analysis, fault, sampler=None):
    """A run whose fast ln L is too high by `fault(hyper)`."""
    study, honest = analysis.study, analysis.likelihood().integrals
    certain = torch.eye(len(study.events) + 1, device=study.device)[study.p_astro.argmax()]

    def integrals(hyper):
        log_value, variance = honest(hyper)
        return Integrals(log_value + fault(hyper)[:, None] * certain, variance)

    target = study.on_cube(study.likelihood(integrals))
    draws = (sampler or SMC(particles=2000)).sample(Problem(target, target.dimension, study.device))
    return judge(target, draws, study.exact, study.names)


def test_a_small_error_is_reweighted_away(analysis):
    honest = judged(analysis, lambda hyper: 0 * hyper["alpha"])
    alpha = honest.fast.hyper["alpha"]
    mean, spread = alpha.mean().item(), alpha.std().item()
    tilted = judged(analysis, lambda hyper: 2 + 0.25 * (hyper["alpha"] - mean) / spread)
    alpha = tilted.fast.hyper["alpha"]
    assert tilted.certificate.passed
    assert tilted.certificate.error_nats == pytest.approx(0.25, abs=0.03)
    assert tilted.certificate.ess_fraction == pytest.approx(np.exp(-(0.25**2)), abs=0.02)
    assert (alpha.mean() - mean) / spread > 0.15
    assert abs(tilted.weights @ alpha - mean) / spread < 0.09
    assert tilted.log_evidence == pytest.approx(honest.log_evidence, abs=0.06)


def test_a_large_error_fails(analysis):
    certificate = judged(analysis, lambda hyper: torch.sin(5 * hyper["beta"])).certificate
    assert certificate.status == "failed"
    assert "too far from the exact one" in certificate.verdict


@pytest.mark.parametrize("share", [0.5, 0.15])
def test_an_emptied_region_fails_though_the_weights_are_even(analysis, result, share):
    edge = np.quantile(result.draws["beta"], 1 - share)
    certificate = judged(analysis, lambda hyper: -50.0 * (hyper["beta"] > edge)).certificate
    assert certificate.ess_fraction > 0.99
    assert certificate.status == "failed"
    assert "rules out a region" in certificate.verdict


def test_a_grid_that_is_far_astray_gives_way_to_the_separable_sums(analysis, monkeypatch):
    honest = Grid.__call__

    def spoilt(grid, hyper):
        log_value, variance = honest(grid, hyper)
        certain = torch.eye(log_value.shape[1]).to(log_value)[analysis.study.p_astro.argmax()]
        return Integrals(log_value + 8 * hyper["beta"][:, None] * certain, variance)

    monkeypatch.setattr(Grid, "__call__", spoilt)
    result = analysis.replace(inference={"selection": "grid", "refinements": 1}).run()
    assert result.certificate.passed
    assert result.provenance["selection"] == "separable"


def test_a_sampler_that_stopped_early_fails(analysis):
    certificate = judged(analysis, lambda hyper: 0 * hyper["alpha"], SMC(max_steps=1)).certificate
    assert certificate.status == "failed"
    assert "did not converge" in certificate.verdict


def test_a_limit_that_shapes_the_answer_is_applied_exactly_and_reported(analysis, result):
    limit = float(np.median(result.diagnostics["variance"]))
    limited = analysis.replace(inference={"max_variance": limit}).run()
    assert limited.certificate.status == "noise_limited"
    assert "would help" in limited.certificate.verdict
    assert limited.diagnostics["variance"][limited.weights > 0].max() <= limit
    assert limited.log_evidence == pytest.approx(result.log_evidence + np.log(0.5), abs=0.2)


def test_an_under_sampled_marginal_event_is_named(analysis):
    events = list(analysis.events)
    index = int(np.argmin([abs(event.p_astro - 0.7) for event in events]))
    events[index] = replace(events[index], samples=events[index].samples.select(slice(3)))
    (note,) = analysis.replace(events=events).run().certificate.notes
    assert events[index].name in note
