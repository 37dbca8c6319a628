"""O3's events among tens of thousands of faint candidates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import tomli_w
from common import Figure
from whole_runs import PEER_CALLS

from flowpop.data.native import write_injections, write_posteriors
from flowpop.data.samples import Event
from flowpop.data.tables import write_table
from flowpop.population.reference import Reference
from flowpop.simulation import noise
from flowpop.simulation.posteriors import draw_posterior
from flowpop.simulation.run import O3_LIKE, RunSettings
from flowpop.simulation.signals import FoundSignals

_SAMPLES = 200


def faint_events(count, seed=1):
    """Simulated candidates whose p_astro under `O3_LIKE` is log-uniform from 10⁻⁴ to 0.03."""
    random = np.random.default_rng(seed)
    ((model, values),) = RunSettings().populations(Reference.from_spec(O3_LIKE))
    _, triggers = FoundSignals(model, values, noise.THRESHOLD).draw(count, random)
    for index, trigger in enumerate(pd.DataFrame(triggers).to_dict("records")):
        samples = draw_posterior(trigger, _SAMPLES, model.cosmology, 1.0, random)
        # A candidate with no sample inside the population cannot be a signal.
        is_inside = model.support.holds(samples.coordinates)
        is_inside &= samples["mass_2_source"] > values["mmin"] + 0.5
        is_possible = (is_inside & (samples["mass_1_source"] < values["mmax"])).any()
        yield Event(f"F{index:06d}", samples, p_astro=is_possible * 1e-4 * 300 ** random.random())


def written(bench, candidates):
    """The configuration of O3's events, and as many faint ones as make so many `candidates`."""
    path, o3 = bench.configuration("o3"), bench.analysis()
    events = [replace(event, p_astro=1.0) for event in o3.events]
    events += faint_events(candidates - len(events))
    table = pd.DataFrame([{"name": event.name, "p_astro": event.p_astro} for event in events])
    # A threshold that admits more signals also finds more injections, but O3's are cut at 1 yr. A
    # longer time stands for that. Without it the rate would rise until no candidate was faint.
    years = o3.injections.analysis_time_yr * table["p_astro"].sum() / len(o3.events)
    injections = replace(o3.injections, analysis_time_yr=years, gps_spans=(), gps=None)
    write_table(table, path.with_name("events.csv"))
    write_posteriors(path.with_name("posteriors.h5"), events)
    write_injections(path.with_name("injections.h5"), injections)
    tables = {
        "events": {"table": "events.csv", "posteriors": "posteriors.h5", "ifar_threshold_yr": 1},
        "injections": {"file": "injections.h5"},
        "reference": O3_LIKE,
    }
    path.write_text(tomli_w.dumps(tables))
    return path


def _run(bench, candidates):
    bench.empty_cache()
    run, label = bench.command("run", written(bench, candidates)), f"{candidates:,} candidates"
    result = run.result
    # The mock's candidates and O3's injections come from different searches, so only the cost and
    # the agreement with the exact likelihood mean anything.
    yield Figure(f"{label}: ESS fraction", result.certificate.ess_fraction, least=0.9)
    yield Figure(f"{label}: expected signals", result.events["p_astro"].sum())
    yield Figure(f"{label}: error, nat", result.certificate.error_nats)
    yield Figure(f"{label}: s", run.seconds)
    return run


def faint(bench):
    run = yield from _run(bench, 20_059)
    yield Figure("Times gwpopulation on O3", PEER_CALLS * bench.peer_seconds() / run.seconds, 25)
    yield Figure("Peak GB", run.gigabytes, most=4)
    return run


def faint_at_the_limit(bench):
    small = yield from faint(bench)
    large = yield from _run(bench, 100_000)
    yield Figure(
        "Five times as many: the time, as a multiple", large.seconds / small.seconds, most=5
    )
    yield Figure("Five times as many: the memory", large.gigabytes / small.gigabytes, most=5)
