"""Monte Carlo errors against the scatter that they predict, their cost, and the advice on noise.

The scatter is measured by reweighting one set of posterior draws to other data: to bootstrap copies
of GWTC-3, and to fresh samples and injections of a simulated run.
"""

import time
from dataclasses import replace

import numpy as np
import torch
from common import Figure

import flowpop
from flowpop.analysis.exact import reference_integrals
from flowpop.analysis.inference import infer
from flowpop.analysis.uncertainty import errors_of
from flowpop.integrals.integrand import Integrand, SampleSet
from flowpop.population.priors import select
from flowpop.results.statistics import quantiles
from flowpop.simulation.posteriors import draw_posterior
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog, simulate_search


class Run:
    """A run's draws, its stated errors, and what those cost as a share of the rest of the run."""

    def __init__(self, analysis):
        start, self.analysis = time.process_time(), analysis
        self.judged, self.choice = infer(analysis, analysis.choice(), None)
        hyper, middle = self.judged.fast.hyper, time.process_time()
        self.values = {name: hyper[name].cpu().numpy() for name in analysis.prior.sampled}
        self.error = errors_of(analysis, self.choice, self.judged, self.values)
        self.cost = (time.process_time() - middle) / (middle - start)

    def likelihood_of(self, events, injections):
        """The run's likelihood, with other samples and injections."""
        analysis, full, example = self.analysis, self.choice.full, self.analysis.prior.sample(1)
        sets = [SampleSet.of_event(e, injections) for e in events]
        found = [SampleSet.of_injections(injections)]
        reference = analysis.reference_population, injections, analysis.folder
        return replace(
            full,
            events=full.events.on(Integrand.of(analysis.model, sets, example)),
            selection=full.selection.on(Integrand.of(analysis.model, found, example)),
            log_reference=reference_integrals(events, *reference).to(full.device),
        )

    @torch.no_grad()
    def under(self, other, draws):
        """The change of ln Z, and then the medians, under the `other` likelihood."""
        judged, hyper = self.judged, select(self.judged.fast.hyper, slice(draws))
        change = other.terms(hyper).log_likelihood - judged.terms.log_likelihood[:draws]
        before = judged.weights[:draws] / judged.weights[:draws].sum()
        log_weights = (before.log() + change).nan_to_num(-1e9)
        weights = log_weights.softmax(0).cpu().numpy()
        medians = [quantiles(own[:draws], weights, 0.5) for own in self.values.values()]
        return [log_weights.logsumexp(0).item(), *medians]


def bootstrap(analysis, seed):
    """The analysis's events and injections, with each row counted a Poisson number of times."""
    random, (events, injections, _) = np.random.default_rng(seed), analysis.data

    def resampled(owner):
        weight = owner.samples.weight * random.poisson(1.0, len(owner.samples))
        return replace(owner, samples=replace(owner.samples, weight=weight))

    return [resampled(event) for event in events], resampled(injections)


def fresh(catalog, settings, seed):
    """The same simulated candidates and p_astro, with new posterior samples and new injections."""
    random, events = np.random.default_rng([seed, 2]), []
    rows = catalog.table.merge(catalog.truth, on="name").to_dict("records")
    for event, row in zip(catalog.events, rows, strict=True):
        cosmology = event.samples.cosmology
        samples = draw_posterior(row, settings.samples, cosmology, settings.sensitivity, random)
        events.append(replace(event, samples=samples, p_astro=row["p_astro"]))
    return events, simulate_search(settings, seed).injections


def stated_over_scatter(first, second, copies, draws):
    """For ln Z, the Bayes factor over `second` and each median: the error over the scatter."""
    own, other = np.zeros((0, len(first.values) + 1)), []
    for data in copies:
        likelihood = first.likelihood_of(*data)
        own = np.vstack([own, first.under(likelihood, draws)])
        # Runs that differ only in their priors can share the sums.
        if second.analysis.model.describe() != first.analysis.model.describe():
            likelihood = second.likelihood_of(*data)
        other.append(second.under(likelihood, draws)[0])
    stated = {"ln Z": first.error.log_evidence, **first.error.medians}
    ratios = dict(zip(stated, np.array([*stated.values()]) / own.std(0, ddof=1), strict=True))
    scatter = np.std(own[:, 0] - other, ddof=1)
    return ratios | {"ln Bayes factor": first.error.of_bayes_factor(second.error) / scatter}


def _figures(label, first, second, copies, draws=3000):
    for name, ratio in stated_over_scatter(first, second, copies, draws).items():
        yield Figure(f"{label}: error over scatter, {name}", ratio, 0.7, 1.3)
    yield Figure(f"{label}: error of ln Z", first.error.log_evidence)
    yield Figure(f"{label}: error of ln Bayes factor", first.error.of_bayes_factor(second.error))
    yield Figure(f"{label}: cost, as a share of the run", first.cost, most=0.1)


def _simulated(bench, settings, seed=0, **keywords):
    catalog = simulate_catalog(O3_LIKE, settings, 5)
    data = fresh(catalog, settings, seed)
    return catalog, flowpop.Analysis(
        *data, reference=settings.reference, device=bench.device, **keywords
    )


def errors(bench, copies=150):
    """With 150 copies, the scatter itself is known to 6%."""
    analysis = bench.analysis("gwtc3")
    runs = Run(analysis), Run(analysis.replace(redshift="madau_dickinson"))
    yield from _figures("GWTC-3", *runs, (bootstrap(analysis, seed) for seed in range(copies)))

    settings = RunSettings(years=0.5, injections=20_000, samples=500, least_ifar_yr=0.05)
    settings = settings.model_copy(update={"background_triggers": 1000})
    catalog, analysis = _simulated(bench, settings, inference={"max_variance": 4.0})
    runs = Run(analysis), Run(analysis.replace(redshift="madau_dickinson"))
    others = (fresh(catalog, settings, seed) for seed in range(1, copies + 1))
    yield from _figures("Simulated, with marginal events", *runs, others)


def errors_at_scale(bench):
    _, analysis = _simulated(bench, RunSettings(injections=1_000_000, samples=20_000))
    rows = sum(len(own.samples) for own in (*analysis.data.events, analysis.data.injections))
    yield Figure(f"{rows:,} samples: cost, as a share of the run", Run(analysis).cost, most=0.1)


def advice(bench):
    """Each piece of advice on a noise-limited run is followed, and must clear the limit."""

    def cleared(label, analysis):
        share = analysis.run().certificate.noisy_fraction
        return Figure(f"{label}: share of the posterior near the limit", share, most=0.15)

    spinning = bench.analysis("gwtc3", model={"spin": "gwtc3_default"})
    limit = spinning.run().certificate.remedy.max_variance
    raised = spinning.replace(inference={"max_variance": limit})
    yield cleared(f"GWTC-3 with Default spins, max_variance = {limit:g}", raised)

    for samples, injections in ((1000, 3000), (100, 60_000)):
        settings = RunSettings(years=0.5, injections=injections, samples=samples, least_ifar_yr=1)
        remedy = _simulated(bench, settings)[1].run().certificate.remedy
        for name, (more_samples, more_injections) in {
            "both": (remedy.more_of_both, remedy.more_of_both),
            "injections": (1, remedy.more_injections),
            "samples": (remedy.more_samples, 1),
        }.items():
            if more_samples and more_injections:
                sizes = {
                    "samples": samples * more_samples,
                    "injections": injections * more_injections,
                }
                larger = settings.model_copy(update={key: round(x) for key, x in sizes.items()})
                label = f"{samples} samples and {injections} injections, then more of {name}"
                yield cleared(label, _simulated(bench, larger, seed=1)[1])
