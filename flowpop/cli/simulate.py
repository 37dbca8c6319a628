"""The commands `flowpop simulate` and `flowpop demo`, which work on a simulated observing run."""

from pathlib import Path
from typing import Annotated, Any

import typer

from flowpop.cli.common import Device, OutFolder, Overwrite, Seed, console, reporting, writing
from flowpop.cli.infer import exit_unless_certified, run_and_show

# The settings of `demo --quick`: every step at a small size, and most of the mass model's
# parameters fixed at their true values.
_QUICK: dict[str, dict[str, Any]] = {
    "priors": {"mmin": 5.0, "delta_m": 4.5, "mmax": 87.0, "mpp": 34.0, "sigpp": 4.0},
    "inference": {
        "selection": "neural_vt",
        "smc": {"particles": 500},
        "vt": {"points": 4000, "steps": 600, "width": 32, "depth": 3},
    },
}


def simulate(
    out: OutFolder,
    population: Annotated[
        Path | None,
        typer.Option(help="A TOML file with the true population. Default: one like that of O3."),
    ] = None,
    years: Annotated[float, typer.Option(help="The observing time, in years.")] = 0.91,
    injections: Annotated[
        int, typer.Option(help="The approximate number of found injections.")
    ] = 100_000,
    samples: Annotated[int, typer.Option(help="Posterior samples per candidate.")] = 2000,
    mass_max: Annotated[float, typer.Option(help="The highest injected mass, in M☉.")] = 100.0,
    sensitivity: Annotated[
        float, typer.Option(help="The detectors' range, as a multiple of that in O3.")
    ] = 1.0,
    seed: Seed = 1,
    overwrite: Overwrite = False,
) -> None:
    """Simulate an observing run, and write its data, its analysis.toml and the true values."""
    from flowpop.simulation.folder import RUN_FILES, read_population, write_run_files
    from flowpop.simulation.run import O3_LIKE, RunSettings

    with reporting() as progress:
        sizes = {"years": years, "injections": injections, "samples": samples, "mass_max": mass_max}
        sizes["sensitivity"] = sensitivity
        values = read_population(population) if population else O3_LIKE
        settings, job = RunSettings.parse(sizes, "simulate"), ("simulate", population, sizes, seed)
        with writing(out, RUN_FILES, job, overwrite) as outputs:
            write_run_files(outputs.staged(), settings, values, seed or 0, None, progress)
            outputs.commit()
    console().print(
        f"Ready. Next: flowpop run {out / 'analysis.toml'} --out {out / 'result'}", soft_wrap=True
    )


def demo(
    out: OutFolder,
    quick: Annotated[
        bool, typer.Option("--quick", help="Use fewer parameters and smaller networks.")
    ] = False,
    seed: Seed = 1,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Simulate an observing run and analyse it, from triggers to a report. Needs no download."""
    from flowpop.devices import resolve_device
    from flowpop.pastro import QUICK
    from flowpop.results.result import FILES
    from flowpop.simulation.folder import RUN_FILES, write_run_files
    from flowpop.simulation.run import O3_LIKE, RunSettings

    settings = RunSettings(injections=40_000, samples=1000) if quick else RunSettings()
    extra: dict[str, dict[str, Any]] = {"inference": {"selection": "neural_vt"}}
    if quick:
        extra = {"triggers": {"flow": QUICK.model_dump()}, **_QUICK}
    with reporting() as progress:
        resolve_device(device)
        with writing(out, (*FILES, *RUN_FILES), ("demo", quick, seed), overwrite) as outputs:
            if all(map(outputs.has_written, RUN_FILES)):
                console(stderr=True).print(f"Resuming from the simulation in {out}", soft_wrap=True)
            else:
                write_run_files(outputs.staged(), settings, O3_LIKE, seed or 0, extra, progress)
                outputs.commit()
            configuration = outputs.folder / "analysis.toml"
            result = run_and_show(configuration, out, outputs, seed, device, progress)
    exit_unless_certified(result)
