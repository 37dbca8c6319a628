"""O3's events among tens of thousands of faint candidates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import tomli_w
from common import Figure
from scipy.spatial import KDTree
from whole_runs import PEER_CALLS

from flowpop import PDetEmulator
from flowpop.data.native import write_injections, write_posteriors
from flowpop.data.samples import MASS_REDSHIFT, Event
from flowpop.data.tables import write_table
from flowpop.emulators.quadrature import Proposal
from flowpop.simulation.run import O3_LIKE

_SAMPLES, _TRIALS, _DRAWN, _MOST_IN_CELL = 200, [2**19] * 3, 2**23, 20_000
_VALUES = {name: x for name, x in O3_LIKE.items() if not isinstance(x, str)}


def _cells(node):
    """The rows in each leaf of a `KDTree`."""
    if isinstance(node, KDTree.leafnode):
        return [node.idx]
    return _cells(node.less) + _cells(node.greater)


def _weights(model, sources):
    return model.density(sources.coordinates, _VALUES)[:, 0].numpy() / sources.prior


def _found_sources(model, random):
    """Millions of sources that O3 would find, as `Samples` whose prior is that of their draw.

    All candidates share them, so their noise adds up like that of injections. To keep it low, they
    are drawn where the population is.
    """
    emulator = PDetEmulator.load("o3_pdet")
    proposal = Proposal.of(emulator.card, model.covered)
    for count in (*_TRIALS, _DRAWN):
        drawn = proposal.place(random.random((7, count)))
        found = drawn.select(random.random(count) < emulator(drawn.coordinates).numpy())
        proposal = proposal.adapted(found, _weights(model, found))
    return found


def faint_events(o3, count, seed=1):
    """Candidates whose p_astro under `O3_LIKE` is log-uniform from 10⁻⁴ to 0.03.

    Together they hold hundreds of signals, so they must be true draws of what O3 finds of that
    population. Any bias, or any sample that thousands share, would move the posterior to where they
    are no longer faint. So a great many found sources are cut into cells, and a candidate's data
    say only in which cell its source lies.
    """
    random = np.random.default_rng(seed)
    found = _found_sources(o3.model, random)
    chances = _weights(o3.model, found)
    places = np.log([found[name] for name in MASS_REDSHIFT]).T
    cells = _cells(KDTree(places / places.std(0), _MOST_IN_CELL).tree)
    cell_of = np.empty(len(found), int)
    for index, cell in enumerate(cells):
        cell_of[cell] = index
    for index, source in enumerate(random.choice(len(found), count, p=chances / chances.sum())):
        # The source is kept, so that some sample lies inside the reference population.
        own = found.select(np.r_[source, random.choice(cells[cell_of[source]], _SAMPLES - 1)])
        # Real candidates share no samples. A dozen with the same one would make a sharp peak of L.
        own["mass_1_source"][1:] *= random.lognormal(0, 0.01, _SAMPLES - 1)
        yield Event(f"F{index:06d}", own, p_astro=1e-4 * 300 ** random.random())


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
    run = bench.command("run", written(bench, candidates))
    result, label = run.result, f"{candidates:,} candidates"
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
