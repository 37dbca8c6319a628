"""`flowpop simulate` and `flowpop demo`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from flowpop.cli.common import Device, OutFolder, Overwrite, Seed, console, reporting, writing
from flowpop.cli.infer import exit_unless_certified, run_and_show

# Every step at a small size, with the mass model's edges fixed at their true values.
_QUICK: dict[str, dict[str, Any]] = {
    "triggers": {"flow": {"members": 4, "steps": 300, "batch": 384, "width": 16}},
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
        Path | None, typer.Option(help="A TOML file of true values. Default: like O3's.")
    ] = None,
    years: Annotated[float, typer.Option(help="Observing time.")] = 0.91,
    injections: Annotated[int, typer.Option(help="About how many are found.")] = 100_000,
    samples: Annotated[int, typer.Option(help="Posterior samples per candidate.")] = 2000,
    mass_max: Annotated[float, typer.Option(help="The heaviest injection.")] = 100.0,
    sensitivity: Annotated[float, typer.Option(help="The range, as a multiple of O3's.")] = 1.0,
    seed: Seed = 1,
    overwrite: Overwrite = False,
) -> None:
    """Write a mock observing run, with its analysis.toml and true values."""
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
        bool, typer.Option("--quick", help="Fewer parameters, smaller networks.")
    ] = False,
    seed: Seed = 1,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """The whole chain on a simulated run: flow p_astro, neural VT, sampling, certificate."""
    from flowpop.devices import resolve_device
    from flowpop.results.result import FILES
    from flowpop.simulation.folder import RUN_FILES, write_run_files
    from flowpop.simulation.run import O3_LIKE, RunSettings

    settings = RunSettings(injections=40_000, samples=1000) if quick else RunSettings()
    extra = _QUICK if quick else {"inference": {"selection": "neural_vt"}}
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
