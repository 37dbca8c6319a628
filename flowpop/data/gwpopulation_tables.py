"""Reading gwpopulation's tables of posterior samples or found injections.

In these, `mass_1` is in the source frame, and `prior` is a density in whichever columns are
present.
"""

from collections.abc import Mapping
from typing import Any

from flowpop.data.columns import numbers
from flowpop.data.containers import Table
from flowpop.data.frames import LVK
from flowpop.data.samples import SPINS
from flowpop.errors import InputError


def is_gwpopulation_table(table: Table) -> bool:
    """Whether `table` has a `prior`, and a primary mass under one of gwpopulation's names."""
    has_mass = table.has_any("mass_1", "mass_1_detector") and "mass_1_source" not in table
    return has_mass and "prior" in table


def in_flowpop_columns(columns: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Convert gwpopulation's `columns` to those that `Samples.from_columns` takes.

    `prior` is multiplied by the Jacobian of the change. Errors call the table `source`.
    """
    spins = [name for name in ("chi_eff", "chi_p", "chi_1", "chi_2") if name in columns]
    if spins and not any(name in columns for name in SPINS):
        raise InputError(
            f"{source}: in gwpopulation's tables, 'prior' includes the density of {spins[0]}. "
            "Export a_1, a_2, cos_tilt_1 and cos_tilt_2 instead, or divide that density out and "
            "name the primary mass 'mass_1_source'."
        )
    prior = numbers(columns, "prior", source)
    suffix = "" if "mass_1" in columns else "_detector"
    if not suffix and "redshift" not in columns and "luminosity_distance" in columns:
        raise InputError(
            f"{source} has 'mass_1', 'luminosity_distance' and 'prior' but no 'redshift', so the "
            "frame of its masses is not clear. Name a detector-frame mass 'mass_1_detector'."
        )
    mass = numbers(columns, f"mass_1{suffix}", source)
    try:
        if "mass_ratio" in columns or f"mass_2{suffix}" not in columns:
            ratio = numbers(columns, "mass_ratio", source)
        else:
            ratio, prior = numbers(columns, f"mass_2{suffix}", source) / mass, prior * mass
        if suffix:
            redshift = LVK.redshift(numbers(columns, "luminosity_distance", source))
            mass = mass / (1 + redshift)
            prior = prior * (1 + redshift) * LVK.distance_derivative(redshift)
        else:
            redshift = numbers(columns, "redshift", source)
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{source}: the columns differ in length.") from None
    # Other columns keep their names, so that a misspelt one is noticed, but need not be read.
    others = {name: columns[name] if _is_taken(name) else None for name in columns}
    taken = {"mass_1_source": mass, "mass_ratio": ratio, "redshift": redshift, "prior": prior}
    return others | taken


def _is_taken(name: str) -> bool:
    return name in (*SPINS, "weight", "weights", "spin_1z", "spin_2z")
