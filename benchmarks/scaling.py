"""How cost grows with the samples, the injections and the events of a simulated run."""

from dataclasses import replace

import numpy as np
import tomli_w
from common import RESULTS, Figure, certified, posterior
from matplotlib.figure import Figure as Plot

import flowpop
from flowpop.data.native import write_injections, write_posteriors
from flowpop.data.tables import write_table
from flowpop.simulation.run import O3_LIKE, RunSettings, simulate_catalog, simulate_search

# Of the simulator's injections, this share is found at IFAR > 1 yr, where a year has 54 events.
_FOUND = 0.485
_EVENTS_A_YEAR = 54


def _simulate(events, samples, injections):
    settings = RunSettings(
        years=events / _EVENTS_A_YEAR,
        samples=samples,
        injections=round(injections / _FOUND),
        least_ifar_yr=1,
    )
    return simulate_catalog(O3_LIKE, settings, seed=1), simulate_search(settings, seed=1).injections


def _analysis(bench, catalog, injections):
    signals = [
        e for e, real in zip(catalog.events, catalog.truth["is_signal"], strict=True) if real
    ]
    inference = {"selection": "grid", "max_variance": np.inf}
    return flowpop.Analysis(signals, injections, inference=inference, device=bench.device)


def _times(bench, analyses):
    """Seconds a point, (analysis, grid or exact). The sizes take turns: machines drift in speed."""
    cases = [(analysis, posterior(analysis)) for analysis in analyses]
    grid = [[bench.per_point(a.likelihood(), h, budget=0) for a, h in cases] for _ in range(30)]
    exact = [bench.per_point(a.likelihood(exact=True), hyper, 64) for a, hyper in cases]
    return np.transpose([np.median(grid, 0), exact])


def scaling(bench):
    whole = _analysis(bench, *_simulate(60, 10_000, 1_000_000))

    def thinned(samples, injections):
        found = whole.injections.samples.select(slice(injections))
        share = len(found) / len(whole.injections.samples)
        generated = share * whole.injections.total_generated
        return whole.replace(
            events=[replace(e, samples=e.samples.select(slice(samples))) for e in whole.events],
            injections=replace(
                whole.injections, samples=found, ifar_yr=None, total_generated=generated
            ),
        )

    catalogues = [_analysis(bench, *_simulate(n, 1000, 100_000)) for n in (60, 200, 600)]
    series = {
        "samples an event": {n: thinned(n, 100_000) for n in (1000, 3000, 10_000)},
        "found injections": {n: thinned(1000, n) for n in (100_000, 300_000, 1_000_000)},
        "events": {len(analysis.events): analysis for analysis in catalogues},
    }
    plot = Plot(figsize=(10, 3.3), layout="constrained")
    for panel, (name, sizes) in zip(plot.subplots(1, 3, sharey=True), series.items(), strict=True):
        times = 1e6 * _times(bench, sizes.values())
        panel.loglog(list(sizes), times, "o-", label=["grid", "exact"])
        panel.set(xlabel=name)
        panel.set_xticks(list(sizes), [f"{size:,}" for size in sizes])
        panel.tick_params(which="minor", labelbottom=False)
        factor = max(sizes) / min(sizes)
        label = f"{factor:.3g} times the {name}: grid's time a point, as a multiple"
        # A tenth is allowed for the clock's noise.
        yield Figure(label, times[-1, 0] / times[0, 0], most=factor if name == "events" else 1.1)
        work = [sizes[size].likelihood().integrals.sums.multiply_adds for size in sorted(sizes)]
        yield Figure(f"{factor:.3g} times the {name}: its multiply-adds", work[-1] / work[0])
    plot.axes[0].set_ylabel("µs a point")
    plot.axes[0].legend(frameon=False)
    plot.savefig(RESULTS / "scaling.png", dpi=100)


def large(bench):
    catalog, injections = _simulate(1000, 5000, 5_000_000)
    folder = bench.scratch / "large"
    write_table(catalog.table.assign(p_astro=catalog.truth["p_astro"]), folder / "events.csv")
    write_posteriors(folder / "posteriors.h5", catalog.events)
    write_injections(folder / "injections.h5", injections)
    tables = {
        "events": {"table": "events.csv", "posteriors": "posteriors.h5"},
        "injections": {"file": "injections.h5"},
        "reference": RunSettings().reference.to_spec(),
        "inference": {"max_variance": 4.0},
    }
    (folder / "analysis.toml").write_text(tomli_w.dumps(tables))
    yield Figure("Large run: events", len(catalog.events))
    yield Figure("Large run: found injections", len(injections.samples))
    del catalog, injections
    run = bench.command("run", folder / "analysis.toml")
    result = run.result
    yield certified("Large run", result)
    yield Figure("Large run: s", run.seconds)
    yield Figure("Large run: peak GB", run.gigabytes, most=8)
    yield Figure("Large run: error, nat", result.certificate.error_nats)
    yield Figure("Large run: median var(ln L)", np.median(result.diagnostics["variance"]))
    inside = [
        low < O3_LIKE[n] < high for n, (low, _, high) in result.quantiles.items() if n in O3_LIKE
    ]
    yield Figure(
        f"Large run: of {len(inside)} true values, inside their 90% intervals", sum(inside)
    )
