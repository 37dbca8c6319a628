"""What follows from a result: its predictions, its leave-one-out score and its predictive check."""

from importlib.util import find_spec

import numpy as np
from common import Figure
from peers import popstock_background
from reports import timed

import flowpop
from flowpop.integrals.integrator import integrate
from flowpop.population.priors import as_hyper
from flowpop.results.cross_validation import leave_one_out_score
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog, simulate_search

QUICK = {"selection": "grid", "smc": {"particles": 500}}


def background(bench):
    """GWTC-3 with Madau and Dickinson's rate. popstock is compared only if it is installed."""
    result = bench.analysis("gwtc3", model={"redshift": "madau_dickinson"}).run()
    answer, seconds = timed(result.background, 25.0)
    yield Figure("Ω_GW at 25 Hz, median, 10⁻¹⁰", 1e10 * answer.quantiles[1])
    yield Figure("Its share that is extrapolated", answer.extrapolated)
    yield Figure("Its time, s", seconds, most=5)
    for index in (0, 1, 2) if find_spec("popstock") else ():
        point = {n: x.item() for n, x in result.hyper(answer.rows[[index]]).items()}
        excess = answer.draws[index] / popstock_background(point, 25.0) - 1
        yield Figure(f"Draw {index}: over popstock's, %", 100 * excess, -5, 5)


def detections(bench):
    """GWTC-3's own injections, and the p_det of the same campaign."""
    analysis = bench.analysis("gwtc3", model={"spin": "gwtc3_default"})
    result = analysis.run()
    for name, campaign in (("injections", analysis.injections), ("p_det", "gwtc3_pdet")):
        answer, seconds = timed(result.detections, campaign)
        excess = answer.draws.mean() / result.events["p_astro"].sum() - 1
        yield Figure(f"Its own {name}: expected over the signals, %", 100 * excess, -3, 3)
        yield Figure("Its time, s", seconds, most=5)


def leave_one_out(bench):
    """GWTC-3's five hardest events and five others, against runs of another seed without each."""
    analysis = bench.analysis("gwtc3")
    result, sums = analysis.run(), analysis.exact.events
    plain, found = leave_one_out_score(result), analysis.leave_one_out(result)
    order = np.argsort(-plain.errors)
    for index in (*order[:5], *order[5 :: len(order) // 5][:5]):
        events = [event for n, event in enumerate(analysis.data.events) if n != index]
        rerun = analysis.replace(events=events, inference={"seed": 2}).run()
        hyper = as_hyper(rerun.hyper(rerun.posterior.index.to_numpy()), sums.device)
        own = integrate(sums.on(sums.integrand.of_sets(np.array([index]))), hyper)
        values = (own.log_value[:, 0].exp() * hyper["rate"]).cpu().numpy()
        term, name = np.log(values.mean()), analysis.names[index]
        error = np.hypot(
            values.std() / values.mean() / rerun.effective_size**0.5, found.errors[index]
        )
        if plain.doubtful[index]:
            yield Figure(
                f"{name}, marked doubtful: reweighted less rerun, nats", plain.terms[index] - term
            )
        yield Figure(f"{name}: its term less the rerun's, nats", found.terms[index] - term)
        yield Figure("That, in standard errors", (found.terms[index] - term) / error, -3, 3)


def predictive_check(bench, runs=20):
    """Simulated catalogues with a strong peak, fitted with it and without."""
    settings = RunSettings(injections=40_000, samples=500, least_ifar_yr=1)
    injections, truth = simulate_search(settings, seed=1).injections, O3_LIKE | {"lam": 0.05}
    models = {"The right model": {}, "No peak": {"lam": 0, "mpp": 34, "sigpp": 4}}
    lowest = {name: [] for name in models}
    for seed in range(runs):
        catalog = simulate_catalog(truth, settings, seed)
        signals = [
            e for e, real in zip(catalog.events, catalog.truth["is_signal"], strict=True) if real
        ]
        for name, priors in models.items():
            analysis = flowpop.Analysis(
                signals, injections, priors=priors, inference=QUICK, device=bench.device
            )
            lowest[name].append(min(analysis.run().p_values.values()))
    right, wrong = (np.mean(np.less(lowest[name], 0.05)) for name in models)
    yield Figure(f"The right model: share of {runs} runs with any p < 0.05", right, most=0.1)
    yield Figure(f"No peak: share of {runs} runs with any p < 0.05", wrong, least=0.5)
