"""A result's central population, as the truth of a simulated run."""

from collections.abc import Mapping
from typing import Any

from flowpop.errors import InputError
from flowpop.population.assembly.shares import MAIN
from flowpop.population.reference import MODEL_KEYS
from flowpop.results.questions import ModelPosterior

_LIGHTEST = 1.0


def central_population(
    result: ModelPosterior, models: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The models of `result` and each parameter's posterior median, as a [reference] table.

    Args:
        result: A finished analysis.
        models: Its [model] table, which is needed for a user's code and for a `synthesis`.
    """
    model = result.model
    if model.has_arrays:
        raise InputError("A binned model, or any with an array parameter, cannot be simulated.")
    if models is None and (model.channels or not model.is_built_in):
        raise InputError(
            "To simulate this result's model, give its file: --analysis analysis.toml."
        )
    if model.support.mass_min < _LIGHTEST:
        raise InputError(f"This result has masses below {_LIGHTEST:g} M☉, where simulations end.")
    medians = {name: result.quantiles[name][1] for name in result.sampled}
    return {**(models or _table(model.to_spec())), **result.provenance["priors"], **medians}


def _table(description: Mapping[str, Any]) -> dict[str, Any]:
    """The [model] table that builds the model of which `to_spec` gave this `description`."""
    specs = {
        name: {role: spec if len(spec) > 1 else spec["name"] for role, spec in roles.items()}
        for name, roles in description["components"].items()
    }
    for name, own in description.get("subpopulations", {}).items():
        specs[name] |= {"copula": own["copula"]} if "copula" in own else {}
    trends = {name: {"hold": False} | spec for name, spec in description.get("trends", {}).items()}
    table = {key: description.get(key) for key in MODEL_KEYS}
    table |= specs.pop(MAIN) | {"trends": trends, "subpopulations": specs}
    return {key: value for key, value in table.items() if value}
