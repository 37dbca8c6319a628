"""Finding a model from its name, from `file.py:name`, or from a Python object."""

import inspect
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flowpop.errors import InputError, suggestion
from flowpop.population import masses, redshifts, spins
from flowpop.population.component import Component
from flowpop.population.functions import from_function

BUILT_IN: Mapping[str, Mapping[str, Callable[..., Component]]] = {
    "mass": {
        "power_law_peak": masses.PowerLawPeak,
        "broken_power_law_two_peaks": masses.BrokenPowerLawTwoPeaks,
        "power_law_peak_imbh": masses.PowerLawPeakIMBH,
        "power_law_peak_evolving_beta": masses.EvolvingPairing,
        "spline": masses.SplineMass,
        "log_uniform_pair": masses.LogUniformPair,
    },
    "spin": {
        "isotropic": spins.Isotropic,
        "gwtc3_default": spins.DefaultGWTC3,
        "gwtc4_default": spins.DefaultGWTC4,
    },
    "redshift": {
        "power_law": redshifts.PowerLawRedshift,
        "madau_dickinson": redshifts.MadauDickinson,
    },
}
DEFAULTS = {"mass": "power_law_peak", "spin": "isotropic", "redshift": "power_law"}


def find_component(role: str, spec: Any, folder: Path = Path()) -> Component:
    """`spec` is a name, `{name = ..., option = ...}`, a component, its class, or a function."""
    options = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    found = options.pop("name", None)
    if isinstance(found, str):
        found = _load(found, folder) if ".py:" in found else _built_in(role, found)
    if inspect.isclass(found) and issubclass(found, Component):
        known = inspect.signature(found).parameters
        for option in set(options) - set(known):
            hint = suggestion(option, known) if known else "It takes none."
            raise InputError(f"The {role} model has no option '{option}'. {hint}")
        try:
            return found(**options)
        except TypeError as error:
            raise InputError(f"The {role} model cannot be built: {error}") from None
    if options or not (isinstance(found, Component) or callable(found)):
        raise InputError(f"{spec!r} is not a {role} model. {suggestion('', BUILT_IN[role])}")
    return found if isinstance(found, Component) else from_function(role, found)


def _built_in(role: str, name: str) -> Any:
    if name.lower() not in BUILT_IN[role]:
        raise InputError(f"There is no {role} model '{name}'. {suggestion(name, BUILT_IN[role])}")
    return BUILT_IN[role][name.lower()]


def _load(spec: str, folder: Path) -> Any:
    file, name = spec.rsplit(":", 1)
    try:
        members = runpy.run_path(str(folder / file))
    except Exception as error:
        raise InputError(f"{folder / file} cannot be loaded: {error!r}") from error
    if name not in members:
        callables = [key for key, member in members.items() if callable(member)]
        raise InputError(f"{folder / file} has no '{name}'. {suggestion(name, callables)}")
    return members[name]
