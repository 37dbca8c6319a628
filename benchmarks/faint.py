"""O3's events among tens of thousands of faint candidates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import tomli_w
from common import Figure
from scipy.spatial import KDTree
from whole_runs import PEER_CALLS

from flowpop.data.native import write_injections, write_posteriors
from flowpop.data.samples import MASS_REDSHIFT, SPINS, Event, Samples
from flowpop.data.tables import write_table
from flowpop.integrals.integrator import Batch
from flowpop.population.priors import as_hyper
from flowpop.simulation.run import O3_LIKE

_SAMPLES, _NEIGHBOURS = 200, 400
_VALUES = {name: x for name, x in O3_LIKE.items() if not isinstance(x, str)}


def faint_events(o3, count, seed=1):
    """Candidates whose p_astro under `O3_LIKE` is log-uniform from 10⁻⁴ to 0.03.

    They must be like the sources that O3 finds. Otherwise the population moves to where they are
    all signals, and none is faint. So the data of each say only that it lies near a found source,
    and its samples are some of the found injections there.
    """
    random, found = np.random.default_rng(seed), o3.injections.samples
    rows, batch = o3.exact.selection.integrand, Batch(as_hyper(_VALUES, o3.exact.device))
    chances = np.bincount(rows.rows, o3.exact.selection.all_summands(batch)[:, 0].cpu(), len(found))
    places = np.log([found[name] for name in MASS_REDSHIFT]).T
    places /= places.std(0)
    tree, columns = KDTree(places), found.columns()
    for index, centre in enumerate(random.choice(len(found), count, p=chances / chances.sum())):
        near = tree.query(places[centre], _NEIGHBOURS)[1]
        # The centre is kept, so that some sample lies inside the reference population.
        near = np.r_[centre, random.choice(near[1:], _SAMPLES - 1, replace=False)]
        own = {name: columns[name][near] for name in (*MASS_REDSHIFT, *SPINS, "prior")}
        # Candidates that shared their samples exactly would be refused as one, listed twice.
        own["mass_1_source"] = own["mass_1_source"] * random.uniform(1, 1.001, _SAMPLES)
        yield Event(
            f"F{index:06d}", Samples.from_columns(own), p_astro=1e-4 * 300 ** random.random()
        )


def written(bench, candidates):
    """The configuration of O3's events, and as many faint ones as make so many `candidates`."""
    path, o3 = bench.configuration("o3"), bench.analysis()
    events = [replace(event, p_astro=1.0) for event in o3.events]
    events += faint_events(o3, candidates - len(events))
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
    # The candidates are not a real search's, so only the cost and the agreement with the exact
    # likelihood mean anything.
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
