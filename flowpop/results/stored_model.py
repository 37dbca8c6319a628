"""Rebuilding a stored result's model from its description, without running anybody's code."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from flowpop.cosmology import Array, Cosmology
from flowpop.errors import InputError
from flowpop.population.binned import NAME, SHARED_NAME
from flowpop.population.coordinates import Support
from flowpop.population.expansion.frame import Frame
from flowpop.population.model import PopulationModel
from flowpop.population.registry import BUILT_IN, DEFAULTS
from flowpop.population.synthesis.emulator import KIND
from flowpop.results.identity import is_model_of

if TYPE_CHECKING:
    from flowpop.results.questions import ModelPosterior

_SPLINE = re.compile(r"spline\((\d{1,3}), (\d+\.?\d*)\)")


def setting(description: Mapping[str, Any]) -> dict[str, Any]:
    """The `support`, `cosmology` and `frame` of a described model, for `PopulationModel`."""
    cosmology = Cosmology(description["hubble_constant"], description["matter_density"])
    free = description.get("free_cosmology")
    return {
        "support": Support(*(description[key] for key in ("mass_min", "mass_max", "redshift_max"))),
        "cosmology": cosmology,
        "frame": Frame.from_spec(free, cosmology) if free else None,
    }


def rebuilt(
    description: Mapping[str, Any], weights: Mapping[str, Array] | None = None
) -> PopulationModel | None:
    """The model that `PopulationModel.to_spec` described; None unless all of it is built in.

    `weights` are what its `network_weights` gave.
    """
    specs = dict(description.get("components") or _from_display_names(description))
    if not all(_is_built_in(*pair) for roles in specs.values() for pair in roles.items()):
        return None
    for name, table in {"main": description, **description.get("subpopulations", {})}.items():
        specs[name] = {**specs[name], "copula": table.get("copula")}
    main = specs.pop("main")
    # A stored trend says so if it is held. Those of flowpop 0.2 never were.
    trends = {name: {"hold": False} | spec for name, spec in description.get("trends", {}).items()}
    model = PopulationModel(**main, trends=trends, subpopulations=specs, **setting(description))
    model.load_network_weights(weights or {})
    return model


def own_built_in(result: "ModelPosterior") -> PopulationModel | None:
    """The model of `result`, if the built-in models of those names really give its density."""
    with suppress(InputError):
        if (model := rebuilt(result.model_description, result.networks)) and is_model_of(
            result, model
        ):
            return model
    return None


def _is_built_in(role: str, spec: Any) -> bool:
    """Whether `spec` names no file of code, which building it would run."""
    known = [*BUILT_IN.get(role, ()), NAME, KIND]
    if not isinstance(spec, Mapping) or spec.get("name") not in known:
        return False
    pairing = spec.get("pairing", {"name": "spline"})
    return isinstance(pairing, Mapping) and pairing.get("name") == "spline"


def _from_display_names(description: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The components of a description that has only their names, as flowpop 0.2 stored them."""

    def spec(name: str) -> dict[str, Any]:
        if match := _SPLINE.fullmatch(name):
            return {"name": "spline", "coefficients": int(match[1]), "start": float(match[2])}
        if name.startswith(f"{NAME}("):
            bins = {axis: int(count) for axis, count in re.findall(r"(\w+): (\d+)", name)}
            return {"name": NAME, "axes": list(bins), "bins": list(bins.values())}
        return {"name": name}

    tables = {"main": description, **description.get("subpopulations", {})}
    return {
        name: {r: spec(str(table[r])) for r in DEFAULTS if table.get(r, SHARED_NAME) != SHARED_NAME}
        for name, table in tables.items()
    }
