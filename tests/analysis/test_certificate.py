"""The certificate against fast likelihoods with known faults."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from flowpop.analysis import loop
from flowpop.integrals.integrator import Integrals
from flowpop.samplers import annealing
from flowpop.samplers.base import Draws
from flowpop.samplers.smc import SMC
from flowpop.sums import fit
from flowpop.validation.judging import certify


class Faulty:
    """An integrator in which one set's logarithm is too high by `fault(hyper)`."""

    def __init__(self, honest, fault, index=0):
        self.honest, self.fault, self.index = honest, fault, index

    def __getattr__(self, name):
        return getattr(self.honest, name)

    def __call__(self, batch):
        log_value, variance = self.honest(batch)
        chosen = torch.eye(log_value.shape[1]).to(log_value)[self.index]
        return Integrals(log_value + self.fault(batch)[:, None] * chosen, variance)


def surest(analysis):
    return int(analysis.exact.p_astro.argmax())


def spoilt(analysis, fault):
    """Sums whose fast ln L is too high by `fault(hyper)`."""
    honest = analysis.choice().with_limit(analysis.study.ceiling)
    events = Faulty(honest.fast.events, fault, surest(analysis))
    return replace(honest, fast=replace(honest.fast, events=events))


def judged(analysis, fault, sampler=None):
    sums = spoilt(analysis, fault)
    return certify(sums, (sampler or SMC(particles=2000)).sample(loop.problem(sums)))


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.5, 0.15])
def test_an_emptied_region_fails_though_the_weights_are_even(analysis, result, share):
    edge = np.quantile(result.draws["beta"], 1 - share)
    certificate = judged(analysis, lambda hyper: -50.0 * (hyper["beta"] > edge)).certificate
    assert certificate.ess_fraction > 0.99
    assert certificate.status == "failed"
    assert "rules out a region" in certificate.verdict


def test_a_tail_that_is_too_low_but_holds_little_is_left_to_the_weights(analysis, result):
    """A 200th of the posterior is 3 nats too low, and a point of the trail happens to be there."""
    edge = np.quantile(result.draws["beta"], 0.995)
    sums = spoilt(analysis, lambda hyper: -3.0 * (hyper["beta"] > edge))
    draws = SMC(particles=2000).sample(loop.problem(sums))
    place = analysis.prior.sampled.index("beta")
    point = draws.points[draws.points[:, place].topk(40).indices].mean(0)
    while sums.posterior.hyper(point[None])["beta"] <= edge:
        point[place] += 0.002
    # The trail's own density there is far below the posterior's.
    unlucky = replace(
        draws,
        trail=torch.cat([draws.trail, point[None]]),
        trail_log_density=torch.cat([draws.trail_log_density, point.new_zeros(1)]),
    )
    plain, found = (certify(sums, own).certificate.emptied_fraction for own in (draws, unlucky))
    assert found == pytest.approx(max(plain, np.exp(3) / draws.effective_size), abs=0.005)
    assert found < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "status"), [(0.0, "certified"), (50.0, "failed")])
def test_draws_with_no_evidence_and_no_trail_are_judged_too(analysis, result, depth, status):
    class Chain:
        def sample(self, problem):
            draws = SMC(particles=800).sample(problem)
            return Draws.without_evidence(draws.points, draws.log_likelihood, 800, draws.calls)

    edge = np.median(result.draws["beta"])
    found = judged(analysis, lambda hyper: -depth * (hyper["beta"] > edge), Chain())
    assert found.certificate.status == status
    assert "evidence" not in found.certificate.verdict
    assert np.isnan(found.log_evidence)


@pytest.mark.slow
def test_reduced_sums_that_stay_wrong_give_way_to_the_sums_over_every_sample(analysis, monkeypatch):
    honest = fit.reduce_to_tolerance

    def wrong(full, *arguments):
        sums = honest(full, *arguments)
        is_events = full.integrand.set_count > 1
        return Faulty(sums, lambda h: 8 * h["beta"], surest(analysis)) if is_events else sums

    monkeypatch.setattr(fit, "reduce_to_tolerance", wrong)
    monkeypatch.setattr(fit, "_FEW_ROWS", 0)  # Or the first refinement would keep every row.
    fresh = analysis.replace(inference={"selection": "grid"})
    failed = fresh.likelihood()
    result = fresh.run()
    assert result.certificate.passed
    assert result.provenance["selection"] == "separable"
    assert result.certificate.error_nats > 0
    # From then on users get the refined sums too.
    point, true = result.hyper(slice(20)), result.diagnostics["log_likelihood"][:20]
    assert np.ptp(failed.terms(point).log_likelihood.cpu().numpy() - true) > 1
    assert fresh.likelihood().log_prob(point).cpu().numpy() == pytest.approx(true, abs=0.02)
    columns = np.column_stack([result.draws[name][:20] for name in result.sampled])
    assert fresh.target().log_likelihood(columns) == pytest.approx(true, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tilt", "hole"])
def test_the_particles_go_on_from_wrong_sums_to_the_right_posterior(
    analysis, result, kind, monkeypatch
):
    edge = np.median(result.draws["beta"])
    faults = {"tilt": lambda h: 5 * h["alpha"], "hole": lambda h: -50.0 * (h["beta"] > edge)}
    # The sums' error ranges from 0.015 to 0.033 nat over the seeds.
    analysis = analysis.replace(inference={"seed": 2})
    start = loop.Position(spoilt(analysis, faults[kind]))
    starts, honest = [], annealing.from_prior
    monkeypatch.setattr(annealing, "from_prior", lambda *a: starts.append(a) or honest(*a))
    end, found = loop.finish(start, analysis.settings, None)
    assert end.sums.level == 1
    # New particles start from the prior only if the old ones were kept out of a region.
    assert len(starts) == {"tilt": 1, "hole": 2}[kind]
    assert found.certificate.passed and found.certificate.error_nats < 0.03
    assert found.log_evidence == pytest.approx(result.log_evidence, abs=0.1)
    for name in ("alpha", "beta"):
        low, middle, high = result.quantiles[name]
        assert found.fast.hyper[name].median().item() == pytest.approx(
            middle, abs=(high - low) / 12
        )


def test_the_particles_follow_a_change_of_the_variance_limit(analysis, result):
    sums, smc = analysis.choice().with_limit(analysis.study.ceiling), analysis.settings.smc
    tight = sums.with_limit(float(np.quantile(result.limited_variance, 0.3)))
    chains = smc.advance(loop.problem(tight))
    _, found = loop.finish(loop.Position(sums, chains), analysis.settings, None)
    assert found.certificate.passed
    assert (found.terms.limited_variance <= tight.limit).double().mean() == pytest.approx(
        0.3, abs=0.08
    )
    assert found.log_evidence == pytest.approx(result.log_evidence, abs=0.1)


def test_a_sampler_that_stopped_early_fails(analysis):
    certificate = judged(analysis, lambda hyper: 0 * hyper["alpha"], SMC(max_steps=1)).certificate
    assert certificate.status == "failed"
    assert "did not converge" in certificate.verdict


@pytest.mark.slow
def test_a_limit_that_shapes_the_answer_is_applied_exactly_and_reported(analysis, result):
    limit = float(np.median(result.limited_variance))
    limited = analysis.replace(inference={"max_variance": limit}).run()
    assert limited.certificate.status == "noise_limited"
    assert limited.certificate.remedy.max_variance > limit
    assert limited.limited_variance[limited.weights > 0].max() <= limit
    assert limited.log_evidence == pytest.approx(result.log_evidence + np.log(0.5), abs=0.2)


@pytest.mark.slow
def test_tables_that_differ_from_double_precision_are_not_trusted(analysis):
    honest = analysis.choice().with_limit(analysis.study.ceiling)
    draws = SMC(particles=1000).sample(loop.problem(honest))
    sound = certify(honest, draws)
    assert 32 <= sound.certificate.double_precision_evaluations < 1000
    assert 0 < sound.certificate.single_precision_error_nats < 0.01
    events = Faulty(honest.full.events, lambda hyper: hyper["beta"], surest(analysis))
    caught = certify(replace(honest, full=replace(honest.full, events=events)), draws)
    assert caught.certificate.double_precision_evaluations == 1000
    assert caught.log_evidence == pytest.approx(sound.log_evidence, abs=0.01)
