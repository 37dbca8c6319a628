"""Finding a model from its name, from `file.py:name`, or from a Python object."""

import inspect
import runpy
import sysconfig
import threading
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from flowpop.errors import InputError, suggestion
from flowpop.population import effective_spins, fullpop, masses, redshifts, spins, splines
from flowpop.population.assembly.functions import WithPairing, from_function
from flowpop.population.binned import NAME, Binned
from flowpop.population.component import Component
from flowpop.population.coordinates import AXES, MASSES, OWN_AXES, roles_of
from flowpop.population.normalisation.pairing import PairedMass
from flowpop.population.synthesis.channel import Channel
from flowpop.population.synthesis.emulator import KIND

BUILT_IN: Mapping[str, Mapping[str, Callable[..., Component]]] = {
    "mass": {
        "power_law_peak": masses.PowerLawPeak,
        "broken_power_law_two_peaks": masses.BrokenPowerLawTwoPeaks,
        "power_law_peak_imbh": masses.PowerLawPeakIMBH,
        "power_law_peak_evolving_beta": masses.EvolvingPairing,
        "extended_broken_power_law_two_peaks": masses.ExtendedTwoPeaks,
        "fullpop": fullpop.FullPop,
        "spline": masses.SplineMass,
        "log_uniform_pair": masses.LogUniformPair,
    },
    "spin": {
        "isotropic": spins.Isotropic,
        "gwtc3_default": spins.DefaultGWTC3,
        "gwtc4_default": spins.DefaultGWTC4,
        "gaussian_chi_eff": effective_spins.GaussianChiEff,
        "gaussian_chi_eff_chi_p": effective_spins.GaussianChiEffChiP,
        "skew_normal_chi_eff": effective_spins.SkewNormalChiEff,
        "skew_normal_chi_eff_chi_p": effective_spins.SkewNormalChiEffChiP,
        "fullpop": fullpop.FullPopSpins,
        "spline": splines.SplineSpin,
    },
    "redshift": {
        "power_law": redshifts.PowerLawRedshift,
        "madau_dickinson": redshifts.MadauDickinson,
        "delay_time": redshifts.DelayTime,
        "spline": splines.SplineRedshift,
    },
}
"""The built-in models of each role ("mass", "spin" or "redshift"), by name."""

DEFAULTS = {"mass": "power_law_peak", "spin": "isotropic", "redshift": "power_law"}
"""The name of the model that each role has unless another is chosen."""


def find_component(role: str, spec: Any, folder: Path = Path()) -> Component:
    """Build the model that `spec` describes.

    Args:
        role: "mass", "spin" or "redshift".
        spec: A built-in model's name, `"file.py:name"`, a function, a `Component` or a subclass of
            it. To pass options, use a table that has one of those under "name".
        folder: The folder to which the path of a `file.py` is relative.

    Raises:
        InputError: If there is no such model, or it does not take the options.
    """
    options = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    found = options.pop("name", None)
    if role == "mass" and str(found).lower() == "spline" and "axis" in options:
        return find_component(role, _mass_spline(**options), folder)
    if role == "mass" and "pairing" in options:
        pairing = options.pop("pairing")
        return _paired(find_component(role, {"name": found, **options}, folder), pairing, folder)
    if isinstance(found, str):
        found = _load(found, folder) if ".py:" in found else _built_in(role, found)
    if inspect.isclass(found) and issubclass(found, Component):
        return _with_options(role, found, options)
    if options or not (isinstance(found, Component) or callable(found)):
        raise InputError(f"{spec!r} is not a {role} model. {suggestion('', BUILT_IN[role])}")
    return found if isinstance(found, Component) else from_function(role, found)


def _with_options(role: str, build: Callable[..., Component], options: dict[str, Any]) -> Component:
    known = inspect.signature(build).parameters
    for option in set(options) - set(known):
        hint = suggestion(option, known) if known else "It takes none."
        raise InputError(f"The {role} model has no option '{option}'. {hint}")
    try:
        return build(**options)
    except TypeError as error:
        raise InputError(f"The {role} model cannot be built: {describe_error(error)}") from None


def _mass_spline(axis: Any, **options: Any) -> dict[str, Any]:
    """The table for a spline along `axis`. One in q or m2 is the pairing of a model of m1."""
    axes = list(axis) if isinstance(axis, list | tuple) else [axis]
    others = [one for one in axes if one != MASSES[0]]
    if not axes or len(others) > 1 or any(one not in MASSES for one in others):
        raise InputError(
            f"The axis of a spline under mass is mass_1_source, mass_ratio or mass_2_source, or a "
            f"list of the first and one other, not {axis!r}."
        )
    if MASSES[0] not in axes:
        return {"name": DEFAULTS["mass"], "pairing": {"name": "spline", "axis": axes[0], **options}}
    pairing = {"pairing": {"name": "spline", "axis": others[0]}} if others else {}
    return {"name": "spline", **options, **pairing}


def find_components(specs: Mapping[str, Any], folder: Path) -> dict[str, tuple[Component, str]]:
    """The model in each role that `specs` fills, and the role that it was given for.

    The two roles differ where a model's `coordinates` span several.
    """
    given = {role: (find_component(role, spec, folder), role) for role, spec in specs.items()}
    found = dict(given)
    for component, owner in given.values():
        roles = roles_of(component.coordinates)
        if roles and (owner not in roles or set(component.coordinates) - set(AXES)):
            raise InputError(
                f"The coordinates of the {owner} model {component.name} must be among "
                f"{', '.join(AXES)}, and include one of {', '.join(OWN_AXES[owner])}."
            )
        for role in (role for role in roles if role != owner):
            if specs.get(role, DEFAULTS[role]) != DEFAULTS[role] or found.get(role) != given.get(
                role
            ):
                raise InputError(
                    f"The {owner} model {component.name} already describes the {role}, so leave "
                    f"the {role} model out."
                )
            found[role] = component, owner
    return found


def is_built_in(component: Component) -> bool:
    """Whether `component` is one of flowpop's own models, with no code of the user's."""
    return built_in_spec(component) is not None


def built_in_spec(component: Component) -> dict[str, Any] | None:
    """The table that builds `component` in a configuration; None if it holds the user's code."""
    if isinstance(component, splines.SplinePairing):
        paired = built_in_spec(component.model)
        return paired and paired | {"pairing": {"name": "spline", **component.to_options()}}
    names = {kind: name for models in BUILT_IN.values() for name, kind in models.items()}
    name = (names | {Binned: NAME, Channel: KIND}).get(type(component))
    return {"name": name, **component.to_options()} if name else None


def describe_error(error: Exception) -> str:
    """Describe an `error` raised by a user's model, with the file and the line of their code."""
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    paths = sysconfig.get_paths()
    libraries = (str(Path(__file__).parents[1]), paths["stdlib"], paths["purelib"], "<frozen")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def _paired(model: Component, pairing: Any, folder: Path) -> Component:
    if (
        not isinstance(model, PairedMass)
        or model.trends
        or isinstance(model, masses.ExtendedTwoPeaks)
    ):
        raise InputError(f"The mass model {model.name} has a pairing of its own.")
    options = dict(pairing) if isinstance(pairing, Mapping) else {"name": pairing}
    if options.pop("name", None) == "spline":
        return _with_options("pairing", partial(splines.SplinePairing, model), options)
    function = _load(pairing, folder) if isinstance(pairing, str) and ".py:" in pairing else pairing
    if not callable(function):
        raise InputError(
            f"pairing must be 'spline', a function or 'file.py:name', not {pairing!r}."
        )
    return WithPairing(model, function)


def _built_in(role: str, name: str) -> Any:
    if name.lower() not in BUILT_IN[role]:
        hint = suggestion(name, [*BUILT_IN[role], NAME])
        raise InputError(f"There is no {role} model '{name}'. {hint}")
    return BUILT_IN[role][name.lower()]


# runpy swaps `sys.argv[0]` while it runs a file, so threads must take turns.
_running_a_file = threading.RLock()


def _load(spec: str, folder: Path) -> Any:
    file, name = spec.rsplit(":", 1)
    try:
        with _running_a_file:
            members = runpy.run_path(str(folder / file))
    except Exception as error:
        raise InputError(f"{folder / file} cannot be loaded: {describe_error(error)}") from error
    if name not in members:
        callables = [key for key, member in members.items() if callable(member)]
        raise InputError(f"{folder / file} has no '{name}'. {suggestion(name, callables)}")
    return members[name]
