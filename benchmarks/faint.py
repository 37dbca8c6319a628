"""O3's events among tens of thousands of faint candidates."""

import numpy as np
import pandas as pd
import tomli_w
from common import Figure, certified
from whole_runs import PEER_CALLS

from flowpop.cosmology import Cosmology
from flowpop.data.native import write_posteriors
from flowpop.data.samples import Event
from flowpop.data.tables import write_table
from flowpop.sections import read_toml
from flowpop.simulation import noise
from flowpop.simulation.posteriors import draw_posterior
from flowpop.simulation.run import RunSettings

_SAMPLES = 200


def faint_events(count, seed=1):
    """The simulated search's noise triggers, with p_astro log-uniform from 10⁻⁴ to 0.03."""
    random, cosmology = np.random.default_rng(seed), Cosmology()
    triggers = pd.DataFrame(noise.draw_noise(count / 100, random))
    triggers = triggers.sample(count, random_state=random).to_dict("records")
    for index, trigger in enumerate(triggers):
        samples = draw_posterior(trigger, _SAMPLES, cosmology, 1.0, random)
        yield Event(f"F{index:06d}", samples, p_astro=1e-4 * 300 ** random.random())


def written(bench, candidates):
    """The configuration of O3's events, and as many faint ones as make so many `candidates`."""
    path = bench.configuration("o3", reference=RunSettings().reference.to_spec())
    events, tables = bench.analysis().events, read_toml(path)
    events = [*events, *faint_events(candidates - len(events))]
    # O3's injections are cut at 1 yr, so the list counts as cut there too.
    table = pd.DataFrame([{"name": e.name, "p_astro": e.p_astro or 1.0} for e in events])
    write_table(table, path.with_name("events.csv"))
    write_posteriors(path.with_name("posteriors.h5"), events)
    tables["events"] = {
        "table": "events.csv",
        "posteriors": "posteriors.h5",
        "ifar_threshold_yr": 1,
    }
    path.write_text(tomli_w.dumps(tables))
    return path


def _run(bench, candidates):
    bench.empty_cache()
    run, label = bench.command("run", written(bench, candidates)), f"{candidates:,} candidates"
    result = run.result
    yield certified(label, result)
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
