"""Posteriors that are filled in from triggers, against the simulator's exact ones."""

from dataclasses import replace

import calibration
import numpy as np
import pandas as pd
import tomli_w
from common import Figure

import flowpop
from flowpop.data.native import write_posteriors
from flowpop.pastro import Campaign, FlowModel
from flowpop.pastro.filling import Filling
from flowpop.pastro.settings import FillSettings
from flowpop.pastro.sources import ReferenceRate
from flowpop.progress import silent
from flowpop.sections import read_toml
from flowpop.simulation.folder import write_run
from flowpop.simulation.run import RunSettings, simulate_search

_THRESHOLD_YR, _RUNS = 0.03, 40


def withheld(bench, seed):
    """Two analyses of a simulated run: with every posterior, and with none below 1 yr."""
    folder = bench.scratch / f"withheld_{seed}"
    extra = {"events": {"ifar_threshold_yr": _THRESHOLD_YR}}
    write_run(folder, RunSettings(), seed=seed, extra=extra, overwrite=True)
    whole = flowpop.Analysis.from_toml(folder / "analysis.toml", bench.device)
    write_posteriors(folder / "loud.h5", [event for event in whole.events if event.ifar_yr > 1])
    tables = read_toml(folder / "analysis.toml")
    tables["events"]["posteriors"] = "loud.h5"
    tables["triggers"]["fill_posteriors"] = True
    (folder / "filled.toml").write_text(tomli_w.dumps(tables))
    return whole, flowpop.Analysis.from_toml(folder / "filled.toml", bench.device)


def filled_run(bench, seeds=(1, 2, 3)):
    for seed in seeds:
        label = f"Run {seed}"
        whole, filled = (analysis.run() for analysis in withheld(bench, seed))
        is_alike = filled.certificate.status == whole.certificate.status
        yield Figure(f"{label}: {filled.certificate.status}, as with every sample", is_alike, 1)
        yield Figure(f"{label}: candidates", len(filled.events))
        yield Figure(f"{label}: of which filled", filled.events["filled"].sum())
        true = pd.DataFrame(whole.quantiles)
        widths = true.iloc[2] - true.iloc[0]
        shifts = (pd.DataFrame(filled.quantiles) - true).abs().max() / widths
        name = f"{label}: largest shift of a quantile ({shifts.idxmax()}), in 90% widths"
        yield Figure(name, shifts.max(), most=0.12)
        stated = pd.Series(filled.provenance["fill_error"]["medians"]) / widths
        yield Figure(f"{label}: largest stated error of the flow, in 90% widths", stated.max())


def filled_calibration(bench):
    settings = calibration.SETTINGS
    search = simulate_search(settings, seed=0)
    campaign = Campaign.of(search.foreground, search.background)
    flows = FlowModel.train(campaign, device=bench.device, rates=False)
    population, fill = ReferenceRate.of(settings.reference), FillSettings()

    def with_filled(events, table, seed):
        faint = np.flatnonzero(table["ifar_yr"] < 1)
        filling = Filling.of(
            *(table.iloc[faint], "events", [search.foreground], flows.coverage, population, fill),
            seed=0,
            device=bench.device,
            progress=silent,
        )
        drawn = filling.samples(np.array([events[n].p_astro for n in faint]), fill.samples, seed)
        samples = dict(zip(faint, drawn, strict=True))
        return [replace(one, samples=samples.get(n, one.samples)) for n, one in enumerate(events)]

    analyses = {"filled": (_THRESHOLD_YR, True)}
    runs = pd.DataFrame(
        row
        for seed in range(1, _RUNS + 1)
        for row in calibration.analyse(search, flows, seed, settings, analyses, with_filled)
    )
    yield Figure(f"{_RUNS} runs: mean number of candidates", runs["candidates"].mean())
    for name, value in calibration.p_values(runs).items():
        least = 0.01 if name == "combined" else 0
        yield Figure(f"{_RUNS} runs: p-value of the calibration, {name}", value, least)
