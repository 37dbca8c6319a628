import math
from dataclasses import replace

import numpy as np
import oracle
import pytest
import torch
from mocks import campaign, samples

from flowpop import Analysis, Event, InputError, PopulationModel
from flowpop.integrals.direct import Direct
from flowpop.integrals.integrand import Integrand, SampleSet
from flowpop.integrals.integrator import Integrals, integrate
from flowpop.likelihood import Likelihood
from flowpop.population.masses import PowerLawPeak
from flowpop.population.priors import as_hyper
from flowpop.population.reference import DRAWS, drawn_population
from flowpop.simulation.run import O3_LIKE

MODEL = PopulationModel()
DENSITY = MODEL.density(samples().coordinates, O3_LIKE).item()
O3_BBH = drawn_population(DRAWS["o3_bbh"])
REFERENCE = {"draw": "o3_bbh", "rate": 220.0}
SELECTIONS = ["exact", "grid", "separable"]


def with_summands(values):
    return samples(prior=DENSITY / np.array(values, dtype=float))


def sums(*sets):
    hyper = as_hyper(O3_LIKE)
    return integrate(Direct(Integrand.of(MODEL, sets, hyper), torch.device("cpu")), hyper)


def terms_of(events, selection, p_astro, rate):
    likelihood = Likelihood(None, None, MODEL, MODEL.prior(O3_LIKE), p_astro, 0 * p_astro)
    return likelihood.combine(events, selection, torch.tensor([rate], dtype=torch.float64))


def tiny(*events, selection="exact", **keywords):
    found = campaign(samples(np.linspace(8, 80, 200), prior=1e3))
    inference = {"selection": selection, "max_variance": math.inf, "smc": {"particles": 100}}
    keywords = {"priors": O3_LIKE | {"alpha": {"uniform": [2, 4]}}} | keywords
    return Analysis(events, found, inference=inference, device="cpu", **keywords)


def test_events_keep_all_their_samples():
    events = Event("a", with_summands([1, 3])), Event("b", with_summands([2, 2, 2, 2, 7]))
    integrals = sums(*map(SampleSet.of_event, events))
    assert integrals.log_value.sum().item() == pytest.approx(math.log(6))
    assert integrals.variance[0].tolist() == pytest.approx([10 / 16 - 1 / 2, 65 / 225 - 1 / 5])


def test_a_sample_weight_counts_as_copies():
    weighted = samples(prior=DENSITY / np.array([2.0, 7.0]), weight=[4.0, 1.0])
    assert sums(SampleSet.of_event(Event("a", weighted))).log_value.exp().item() == pytest.approx(3)


def test_the_selection_term_counts_the_missed_injections():
    integrals = sums(SampleSet.of_injections(campaign(with_summands([1, 2, 3]), 10)))
    assert integrals.log_value.exp().item() == pytest.approx(0.6)
    assert integrals.variance.item() * 0.6**2 == pytest.approx(0.104)
    nothing = torch.zeros(0, dtype=torch.float64)
    terms = terms_of(Integrals(nothing[None], nothing[None]), integrals, nothing, 5 / 0.6)
    assert terms.variance.item() == pytest.approx(7.2222, abs=1e-4)


def test_equation_5():
    values = torch.tensor([[2.0, 2.0, 2.0, 3.0]], dtype=torch.float64)
    p_astro = torch.tensor([1, 0.5, 0], dtype=torch.float64)
    events, selection = (Integrals(part.log(), 0 * part) for part in values.split(3, dim=1))
    terms = terms_of(events, selection, p_astro, 1)
    assert terms.log_likelihood.item() == pytest.approx(-1.9013877)
    assert terms.p_astro[0].tolist() == pytest.approx([1, 2 / 3, 0])


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [0.05, 1.0])
def test_the_exact_path_against_plain_numpy(analysis, threshold):
    exact = analysis.replace(ifar_threshold_yr=threshold).likelihood(exact=True)
    other = {"alpha": 1.5, "beta": -0.7, "lamb": -1.0, "mmin": 3.3, "lam": 0.2, "rate": 40.0}
    for values in (O3_LIKE, O3_LIKE | other):
        log_likelihood, vt, variance, p_astro = oracle.likelihood(
            analysis.events, analysis.injections, threshold, values, O3_BBH | REFERENCE
        )
        terms = exact.terms(values)
        assert terms.log_likelihood.item() == pytest.approx(log_likelihood, abs=2e-3)
        assert exact.vt(values).item() == pytest.approx(vt, rel=2e-5)
        assert exact.variance(values).item() == pytest.approx(variance, rel=1e-3)
        assert terms.p_astro[0].tolist() == pytest.approx(p_astro, abs=1e-5)


def test_the_likelihood_is_zero_past_the_variance_limit(analysis):
    variance = analysis.likelihood(exact=True).terms(O3_LIKE).limited_variance.item()
    for factor, is_kept in ((1.01, True), (0.99, False)):
        limited = analysis.replace(inference={"max_variance": factor * variance})
        assert limited.likelihood(exact=True).log_prob(O3_LIKE).isfinite().item() == is_kept


@pytest.mark.parametrize("selection", SELECTIONS)
def test_a_marginal_event_outside_the_population_counts_as_noise(selection):
    light = Event("light", samples([3.0, 3.5]), p_astro=0.3)
    alpha = torch.tensor([3.0], requires_grad=True)
    likelihood = tiny(light, reference=REFERENCE, selection=selection).likelihood()
    terms = likelihood.terms({"alpha": alpha})
    assert terms.event_log_likelihood.item() == pytest.approx(math.log(0.7))
    assert torch.autograd.grad(terms.log_likelihood, alpha)[0].isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("outside", [samples([3.0, 3.5]), samples(150.0), samples(redshift=2.0)])
def test_a_confident_event_outside_the_population_is_named(selection, outside):
    analysis = tiny(Event("fine", samples()), Event("GW_outside", outside), selection=selection)
    assert analysis.likelihood().log_prob({"alpha": 3}).item() == -math.inf
    with pytest.raises(InputError, match="no sample of GW_outside lies"):
        analysis.run()


def test_a_marginal_event_outside_the_reference_is_named():
    with pytest.raises(InputError, match="GW_heavy lies inside the reference"):
        tiny(Event("GW_heavy", samples(150.0), p_astro=0.5), reference=REFERENCE)


def test_samples_beyond_the_largest_redshift_weigh_nothing():
    rows = samples(redshift=[0.3, 1.95], prior=DENSITY)
    integrals = sums(SampleSet.of_event(Event("a", rows)), SampleSet.of_injections(campaign(rows)))
    assert integrals.log_value.exp()[0].tolist() == pytest.approx([1 / 2, 1 / 1000])


@pytest.mark.parametrize("selection", SELECTIONS)
def test_one_model_object_serves_two_data_sets(selection):
    model = PowerLawPeak()
    for mass in (12.0, 40.0):
        rows = samples(mass + np.arange(3.0))
        likelihood = tiny(Event("a", rows), mass=model, selection=selection).likelihood()
        expected = np.log(oracle.summands(rows, O3_LIKE).mean() * (2 * 0.998) ** 2)
        assert likelihood.terms(O3_LIKE).event_log_likelihood.item() == pytest.approx(
            expected, abs=2e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "other",
    [
        {"draw": "o3_bbh", "rate": 20.0},
        {"draw": "o3_bbh", "rate": 90.0, "alpha": 1.2, "beta": 2.0, "lamb": 3.0},
        {"components": [REFERENCE | {"rate": 50.0}, REFERENCE | {"alpha": 0.5, "rate": 3.0}]},
    ],
)
def test_another_reference_gives_the_same_posterior(analysis, other):
    def evidence(event, spec):
        parts = [O3_BBH | part for part in spec.get("components", [spec])]
        return sum(oracle.summands(event.samples, part).mean() for part in parts)

    def converted(event):
        signal = event.p_astro * evidence(event, other) / evidence(event, REFERENCE)
        return replace(event, p_astro=signal / (signal + (1 - event.p_astro)))

    second = analysis.replace(events=list(map(converted, analysis.events)), reference=other)
    hyper = analysis.prior.sample(20)
    first, second = (a.likelihood(exact=True).terms(hyper) for a in (analysis, second))
    assert (first.log_likelihood - second.log_likelihood).std() < 1e-4
    assert (first.p_astro - second.p_astro).abs().max() < 1e-4


def test_a_missing_hyper_parameter_is_named(analysis):
    with pytest.raises(InputError, match="'beta'"):
        analysis.likelihood(exact=True).log_prob({"alpha": 3, "lamb": 1, "rate": 10})
