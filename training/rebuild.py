"""Rebuild shipped checkpoints and their cards.

    python training/rebuild.py [NAME ...] [--device DEVICE] [--out FOLDER]

The data are downloaded, unless $FLOWPOP_DATA holds them. A killed job continues when repeated.
"""

import argparse
import os
import tempfile
from pathlib import Path

import flowpop
from flowpop.cli.common import reporting
from flowpop.data.datasets import fetch
from flowpop.emulators.library import train_into
from flowpop.files import write_text
from flowpop.sections import read_toml

RECIPES = read_toml(Path(__file__).with_name("checkpoints.toml"))

CARD = """# {name}

{purpose}

| | |
|---|---|
| Data | {campaign} |
| Credit | [The LIGO–Virgo–KAGRA collaboration](https://gwosc.org/acknowledgement/) |
| Injections | {found:,} found at IFAR > {threshold:g} yr, of {generated:,.0f}, in {years:.3f} yr |
| Support | Masses of {low:g} to {high:g} M☉, z ≤ {redshift:g} |
| Domain | {domain} |
| Error in ln VT | {prior:.4f} over the prior, {posterior:.4f} over `{data}`'s posterior |
| Rebuild | `python training/rebuild.py {name}` |

The errors are rms, against the exact Monte Carlo sum, at {draws} prior and {samples:,} posterior
draws of Power Law + Peak that training never saw. {caveat}
"""


def describe(emulator):
    if isinstance(emulator, flowpop.VTEmulator):
        box = ", ".join(
            f"`{name}` {low:g} to {high:g}" for name, (low, high) in emulator.box.items()
        )
        return {
            "purpose": "ln VT(λ) and its Monte Carlo variance, for Power Law + Peak with isotropic "
            "spins and a\npower law in 1 + z.",
            "domain": box,
            "caveat": "Any other model, campaign or range is refused.",
        }
    gains = emulator.card["chi_p_held_out_gains"]
    return {
        "purpose": "The probability p_det(θ) that a merger is found, averaged over sky, "
        "orientation and time.",
        "domain": ", ".join(f"`{name}`" for name in emulator.coordinates) + ", within the support",
        "caveat": "Much of the prior holds few injections,\nso there that sum is itself noisy.\n\n"
        f"Its dependence on χ_p is `{emulator.card['chi_p']}`. In the log likelihood of held-out "
        f"injections, a linear\nterm gains {gains['linear']:.0f} nats over none, and a varying one "
        f"{gains['varying']:.0f}.",
    }


def rebuild(name, out, device, progress):
    recipe, kind = RECIPES[name], name.rpartition("_")[2]
    with tempfile.TemporaryDirectory() as folder:
        if "FLOWPOP_DATA" in os.environ:
            configuration = Path(os.environ["FLOWPOP_DATA"]) / "reference" / recipe["local"]
        else:
            configuration = fetch(recipe["data"], Path(folder), progress=progress)
        analysis = flowpop.Analysis.from_toml(configuration, device, progress=progress)
    analysis = analysis.replace(inference=recipe["inference"])
    path = (out / f"{name}.safetensors").resolve()
    emulator = train_into(path, analysis.train_vt if kind == "vt" else analysis.train_pdet)
    errors = analysis.replace(inference={"checkpoint": str(path)}).validate().errors
    injections = analysis.injections
    card = CARD.format(
        name=name,
        campaign=recipe["campaign"],
        data=recipe["data"],
        found=len(injections.samples),
        threshold=injections.ifar_threshold_yr,
        generated=injections.total_generated,
        years=injections.analysis_time_yr,
        low=injections.mass_min,
        high=injections.mass_max,
        redshift=injections.redshift_max,
        draws=int(errors["draws"]["prior"]),
        samples=int(errors["draws"]["posterior"]),
        **errors["log_vt_rms"],
        **describe(emulator),
    )
    write_text(path.with_suffix(".md"), card)
    print(card)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument("--device")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "checkpoints")
    options = parser.parse_args()
    for name in set(options.names) - set(RECIPES):
        parser.error(f"there is no recipe for {name}")
    with reporting() as progress:
        for name in options.names or RECIPES:
            rebuild(name, options.out, options.device, progress)


if __name__ == "__main__":
    main()
