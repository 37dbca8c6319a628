"""Richer models and the p_det emulator, against answers that are known independently."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import Figure, certified
from flowpop.emulators.pdet_selection import quadrature_sets
from scipy import stats

import flowpop
from flowpop.data.hyperposteriors import read_hyperposterior
from flowpop.population.coordinates import effective_spin
from flowpop.population.priors import as_hyper
from flowpop.population.rates import volume
from flowpop.results.curves import rate_curves
from flowpop.results.statistics import quantiles
from flowpop.simulation import noise
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog, simulate_search
from flowpop.simulation.signals import FoundSignals


def spins(bench):
    """GWTC-3 with Default spins, against LVK's own posterior."""
    model = {"spin": "gwtc3_default"}
    bench.empty_cache()
    run = bench.command(
        "run", bench.configuration("gwtc3", model=model, inference={"max_variance": 4})
    )
    yield certified("Default spins", run.result)
    yield Figure("Default spins, training included: s", run.seconds)
    yield Figure("Default spins: peak GB", run.gigabytes)
    yield Figure("Default spins: error, nat", run.result.certificate.error_nats)
    yield Figure("Default spins: share near the limit", run.result.certificate.noisy_fraction)
    for limit, status in ((1, "noise_limited"), (6, "certified")):
        configuration = bench.configuration("gwtc3", model=model, inference={"max_variance": limit})
        other, name = bench.command("run", configuration), f"Default spins at a limit of {limit}"
        yield Figure(f"{name}: {status}", other.result.certificate.status == status, least=1)
        yield Figure(f"{name}: share near the limit", other.result.certificate.noisy_fraction)
        yield Figure(f"{name}, emulator cached: s", other.seconds)
    analysis = bench.analysis("gwtc3", model=model, inference={"selection": "separable"})
    medians = _bootstrapped_medians(analysis, run.result.posterior[:1500], "mu_chi")
    yield Figure("Default spins: median mu_chi", run.result.quantiles["mu_chi"][1])
    yield Figure("Default spins: its Monte Carlo scatter", np.std(medians, ddof=1))
    if "FLOWPOP_DATA" in os.environ:
        lvk = read_hyperposterior(
            Path(os.environ["FLOWPOP_DATA"]) / "data/gwtc3_lvk_hyperposterior.h5"
        )
        for name in run.result.sampled:
            level = np.mean(lvk[name] < run.result.quantiles[name][1])
            yield Figure(f"Default spins: median {name}, as a level of LVK's", level, 0.25, 0.75)


def _bootstrapped_medians(analysis, posterior, name, repeats=12):
    """Had the samples and injections been drawn again: Bayesian bootstrap, by reweighting."""
    random = np.random.default_rng(0)

    def redrawn(data):
        weight = data.samples.weight * random.exponential(size=len(data.samples))
        return replace(data, samples=replace(data.samples, weight=weight))

    hyper = {key: column.to_numpy() for key, column in posterior.items()}
    base, medians = analysis.likelihood().terms(hyper).log_likelihood, []
    for _ in range(repeats):
        other = analysis.replace(
            events=list(map(redrawn, analysis.events)), injections=redrawn(analysis.injections)
        )
        weights = (other.likelihood().terms(hyper).log_likelihood - base).softmax(0)
        medians.append(quantiles(hyper[name], weights.cpu().numpy())[1])
    return medians


def spline(bench):
    """A spline of 32 parameters, fitted to a run whose truth is Power Law + Peak."""
    settings = RunSettings(years=3, injections=1_000_000, samples=3000, least_ifar_yr=1)
    catalog = simulate_catalog(O3_LIKE, settings, seed=1)
    result = flowpop.Analysis(
        [
            replace(e, p_astro=p)
            for e, p in zip(catalog.events, catalog.truth["p_astro"], strict=True)
        ],
        simulate_search(settings, seed=1).injections,
        mass="spline",
        reference=settings.reference,
        device=bench.device,
    ).run()
    yield certified("Spline", result)
    yield Figure("Spline: parameters", len(result.sampled), least=30)
    yield Figure("Spline: events", len(result.events))
    yield Figure("Spline: s", result.provenance["seconds"])
    true = rate_curves(flowpop.PopulationModel(), O3_LIKE)["mass_1_rate"][0]
    low, high = np.quantile(result.curves["mass_1_rate"], [0.05, 0.95], axis=0)
    inside = ((low < true) & (true < high))[(result.curves["mass_1"] > 6) & (true > 0.002)]
    yield Figure("Spline: share of the true dR/dm1 inside its 90% band", inside.mean(), least=0.8)
    for name, value in (O3_LIKE | {"rate_z0p2": O3_LIKE["rate"] * 1.2 ** O3_LIKE["lamb"]}).items():
        if name in ("beta", "lamb", "rate_z0p2"):
            level = result.weights @ (result.draws[name] < value)
            yield Figure(f"Spline: true {name}, as a level of the posterior", level, 0.005, 0.995)


def pdet(bench):
    yield from _held_out(bench)
    yield from _narrow(bench)


def _held_out(bench):
    """Trained on four fifths of O3's injections, and judged by counts of the rest."""
    analysis = bench.analysis()
    whole = analysis.injections
    unseen = np.random.default_rng(0).random(len(whole.samples)) < 0.2
    seen = replace(
        whole, samples=whole.samples.select(~unseen), total_generated=0.8 * whole.total_generated
    )
    emulator = analysis.replace(injections=seen).train_pdet()
    ((model, values),) = RunSettings().populations(RunSettings().reference)
    sets = quadrature_sets(emulator, model, as_hyper(values), refinement=4)
    points = {
        name: np.concatenate([one.samples[name] for one in sets]) for name in emulator.coordinates
    }
    counts = np.concatenate([one.samples.weight / one.samples.prior / one.draws for one in sets])
    counts *= model.density(points, values)[:, 0].numpy() / volume(model, values).item() / len(sets)
    counts *= 0.2 * whole.total_generated
    found = whole.samples.select(unseen).coordinates
    points, found = ({**rows, "chi_eff": effective_spin(rows)} for rows in (points, found))
    for name in ("mass_1_source", "mass_ratio", "redshift", "chi_eff"):
        edges = np.linspace(found[name].min(), found[name].max(), 21)
        expected = np.histogram(points[name], edges, weights=counts)[0]
        pulls = ((np.histogram(found[name], edges)[0] - expected) / expected**0.5)[expected > 10]
        chance = stats.chi2(len(pulls)).sf(pulls @ pulls)
        yield Figure(f"p_det, held-out counts in {name}: χ² a bin", np.mean(pulls**2))
        yield Figure(f"p_det, held-out counts in {name}: p", chance, least=0.01)


def _narrow(bench):
    settings = RunSettings(injections=170_000, least_ifar_yr=1, samples=10_000)
    narrow = O3_LIKE | {"lam": 1.0, "sigpp": 0.1, "beta": 7.0, "mpp": 30.0, "rate": 2.5}
    analysis = flowpop.Analysis(
        simulate_catalog(narrow, settings, seed=1).events,
        simulate_search(settings, seed=1).injections,
        priors=narrow | {"mpp": {"uniform": [20, 40]}, "rate": {"log_uniform": [0.1, 200]}},
        inference={"selection": "neural_pdet"},
        device=bench.device,
    )
    peaks, model = np.linspace(21, 39, 16), analysis.model
    found = (FoundSignals(model, narrow | {"mpp": peak}, noise.statistic_at(1)) for peak in peaks)
    true = [settings.years * signals.volume for signals in found]
    emulated, summed = (
        np.mean(np.log(analysis.likelihood(exact).vt({"mpp": peaks}).cpu().numpy() / true) ** 2)
        ** 0.5
        for exact in (False, True)
    )
    yield Figure("Narrow population: error of p_det's ln VT, rms", emulated)
    yield Figure("Narrow population: error of the injections' ln VT, rms", summed)
    yield Figure("Narrow population: times closer", summed / emulated, least=3)
    # So narrow a peak also leaves the events few samples, and `noise_limited` comes first.
    unchecked = "too few injections" in analysis.run().certificate.verdict
    yield Figure("Narrow population: the verdict calls the selection unchecked", unchecked, least=1)
