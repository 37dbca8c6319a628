"""The commands `flowpop simulate` and `flowpop demo`, which work on a simulated observing run."""

from pathlib import Path
from typing import Annotated, Any

import typer

from flowpop.cli.common import Device, OutFolder, Overwrite, Seed, console, reporting, writing
from flowpop.cli.infer import exit_unless_certified, run_and_show
from flowpop.cli.review import ModelFile, load_result
from flowpop.errors import InputError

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
        typer.Option(help="The true population: a result, or a TOML file. Default: like O3's."),
    ] = None,
    analysis: ModelFile = None,
    years: Annotated[float, typer.Option(help="The observing time, in years.")] = 0.91,
    injections: Annotated[
        int | None, typer.Option(help="About how many are found. Default: enough.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(help="Posterior samples per candidate. Default: enough.")
    ] = None,
    mass_min: Annotated[
        float | None,
        typer.Option(
            help="The lowest injected mass: 1 for neutron stars. Default: 2, or a result's."
        ),
    ] = None,
    mass_max: Annotated[
        float | None, typer.Option(help="The highest injected mass. Default: 100, or a result's.")
    ] = None,
    sensitivity: Annotated[
        float, typer.Option(help="The detectors' range, as a multiple of that in O3.")
    ] = 1.0,
    seed: Seed = 1,
    overwrite: Overwrite = False,
) -> None:
    """Simulate an observing run, and write its data, its analysis.toml and the true values."""
    from flowpop.simulation.folder import RUN_FILES, write_run_files
    from flowpop.simulation.run import RunSettings
    from flowpop.simulation.sizes import enough

    with reporting() as progress:
        values, masses = _truth(population, analysis)
        given = {"years": years, "injections": injections, "samples": samples}
        given |= {"sensitivity": sensitivity, "mass_min": mass_min, "mass_max": mass_max}
        sizes = masses | {name: size for name, size in given.items() if size is not None}
        settings, job = RunSettings.parse(sizes, "simulate"), ("simulate", population, sizes, seed)
        with writing(out, RUN_FILES, job, overwrite) as outputs:
            settings = enough(settings, values, seed or 0)
            write_run_files(outputs.staged(), settings, values, seed or 0, None, progress)
            outputs.commit()
    console().print(
        f"{settings.injections:,} injections, and {settings.samples:,} samples of each event."
    )
    console().print(
        f"Ready. Next: flowpop run {out / 'analysis.toml'} --out {out / 'result'}", soft_wrap=True
    )


def _truth(
    path: Path | None, configuration: Path | None
) -> tuple[dict[str, Any], dict[str, float]]:
    """The population that `path` gives, and the range of masses that a result needs."""
    from flowpop.simulation.folder import anchored, read_population
    from flowpop.simulation.run import O3_LIKE, RunSettings

    if path is None or not (path.is_dir() or path.suffix in (".h5", ".hdf5")):
        if configuration:
            raise InputError("--analysis goes with a --population that is a result.")
        return read_population(path) if path else O3_LIKE, {}

    from flowpop.population.reference import MODEL_KEYS
    from flowpop.results.central import central_population
    from flowpop.sections import read_toml

    result, models = load_result(path, configuration), None
    if configuration:
        table = anchored(read_toml(configuration).get("model", {}), configuration.parent)
        models = {key: table[key] for key in MODEL_KEYS if key in table}
    reach, usual = result.model.reach, RunSettings()
    masses = {"mass_min": min(reach.mass_min, usual.mass_min)}
    return central_population(result, models), masses | {
        "mass_max": max(reach.mass_max, usual.mass_max)
    }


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
