"""`flowpop train vt` and `flowpop train pdet`."""

import typer

from flowpop.cli.common import Configuration, Device, OutFile, Overwrite, Seed, console, reporting

app = typer.Typer(
    help="Train an emulator. A killed job continues when it is started again.", no_args_is_help=True
)


@app.command()
def vt(
    configuration: Configuration,
    out: OutFile,
    seed: Seed = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Train VT(λ) for this model, prior box and campaign."""
    from flowpop.analysis.analysis import Analysis
    from flowpop.emulators.library import train_into
    from flowpop.files import require_writable

    with reporting() as progress:
        require_writable(out, overwrite=overwrite)
        emulator = train_into(
            out, Analysis.from_toml(configuration, device, seed=seed, progress=progress).train_vt
        )
    errors = emulator.card["rms_error"]
    console().print(
        f"Saved {out}. Its rms error in ln VT on unseen points is {errors['prior']:.4f} over the "
        f"prior and {errors['posterior']:.4f} over the posterior.",
        soft_wrap=True,
    )


@app.command()
def pdet(
    configuration: Configuration,
    out: OutFile,
    seed: Seed = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Train p_det(θ) for this campaign. Only the injections are read."""
    from flowpop.analysis.loading import train_configured_pdet
    from flowpop.emulators.library import train_into
    from flowpop.files import require_writable

    with reporting() as progress:
        require_writable(out, overwrite=overwrite)
        emulator = train_into(
            out, lambda state: train_configured_pdet(configuration, seed, device, state, progress)
        )
    ratios, thresholds = emulator.card["predicted_over_found"], emulator.card["thresholds_yr"]
    console().print(
        f"Saved {out}. It serves thresholds from {thresholds[0]:g} to {thresholds[-1]:g} yr, and "
        f"predicts {sum(ratios) / len(ratios):.4f} times the injections found.",
        soft_wrap=True,
    )
