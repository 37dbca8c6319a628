"""The population λ0 under which p_astro was computed: one component, or a sum (Eq. 15)."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flowpop.cosmology import Cosmology
from flowpop.data.draws import DRAWS, PRIMARY_SLOPE, Draw
from flowpop.errors import InputError, suggestion
from flowpop.population.binned import is_binned
from flowpop.population.coordinates import Support
from flowpop.population.model import PopulationModel
from flowpop.population.priors import as_hyper, is_number
from flowpop.population.registry import DEFAULTS

MODEL_KEYS = (*DEFAULTS, "trends", "subpopulations")
"""The keys that say what a model is."""

_SUPPORT_KEYS = ("mass_min", "mass_max", "redshift_max")


def drawn_population(draw: Draw) -> dict[str, Any]:
    """One of LVK's injection draws as a component of a reference, with everything but its rate."""
    support = dict(
        zip(_SUPPORT_KEYS, (draw.secondary_min, draw.mass_max, draw.redshift_max), strict=True)
    )
    shared = {**DEFAULTS, **support, "lamb": 0.0 if draw.time_dilation else 1.0}
    shared |= {"mmin": draw.secondary_min, "mmax": draw.mass_max}
    if draw.flat_in_log_masses:
        return shared | {"mass": "log_uniform_pair", "m1_min": draw.primary_min}
    # The peak has no share, so its place and width do not matter.
    no_peak = {"delta_m": 0.0, "lam": 0.0, "mpp": 35.0, "sigpp": 5.0}
    return shared | {"alpha": PRIMARY_SLOPE, "beta": 1.0} | no_peak


@dataclass(frozen=True)
class Reference:
    """Each component names its three models and gives a value to `rate` and all their parameters.

    It may give `mass_min`, `mass_max` and `redshift_max`, which are otherwise the injections',
    and `trends` and `subpopulations`.
    """

    components: tuple[Mapping[str, Any], ...]
    source: str = "reference"

    @classmethod
    def from_spec(
        cls,
        spec: Mapping[str, Any],
        source: str = "reference",
        models: Mapping[str, Any] = DEFAULTS,
    ) -> "Reference":
        """From a [reference] table. A component that names no models has `models`."""
        parts = spec.get("components", [spec])
        if "components" in spec and (len(spec) > 1 or not isinstance(parts, list) or not parts):
            raise InputError(f"{source}: give either a list of components or one population.")
        return cls(tuple(_expand(part, source, models) for part in parts), source)

    @classmethod
    def from_json(cls, text: str, source: str = "reference") -> "Reference":
        try:
            spec = json.loads(text)
        except ValueError:
            spec = None
        if not isinstance(spec, dict):
            raise InputError(f"{source}: the stored reference population is damaged.")
        return cls.from_spec(spec, source)

    def to_spec(self) -> dict[str, Any]:
        return json.loads(self.to_json())

    def to_json(self) -> str:
        # A model given as a Python object can only be named.
        return json.dumps({"components": self.components}, sort_keys=True, default=_name_of)

    def __add__(self, other: "Reference") -> "Reference":
        return replace(self, components=self.components + other.components)

    def matches(self, other: "Reference") -> bool:
        """Whether both have the same components, in any order."""
        remaining = list(other.components)
        for part in self.components:
            twin = next((candidate for candidate in remaining if _same(part, candidate)), None)
            if twin is None:
                return False
            remaining.remove(twin)
        return not remaining

    @property
    def loads_code(self) -> bool:
        """Whether a component names a Python file."""
        return any(".py:" in str(part.get(key)) for part in self.components for key in MODEL_KEYS)

    def populations(
        self, support: Support, cosmology: Cosmology, folder: Path = Path()
    ) -> list[tuple[PopulationModel, dict[str, float]]]:
        """Each component's model and parameter values."""
        try:
            return [_build(part, support, cosmology, folder) for part in self.components]
        except InputError as error:
            raise InputError(f"{self.source}: {error}") from None


def _name_of(model: Any) -> str:
    return getattr(model, "__name__", type(model).__name__)


def _expand(part: Any, source: str, models: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(part, Mapping):
        raise InputError(f"{source}: a component must be a table, not {part!r}.")
    given = dict(part)
    base: Mapping[str, Any] = _inherited(models, given)
    if (draw := given.pop("draw", None)) is not None:
        if str(draw) not in DRAWS:
            raise InputError(f"{source}: there is no draw '{draw}'. {suggestion(str(draw), DRAWS)}")
        base = drawn_population(DRAWS[draw])
    for key in given.keys() - MODEL_KEYS:
        if not is_number(given[key]):
            raise InputError(f"{source}: {key} must be a number, not {given[key]!r}.")
    if not given.get("rate", 0) > 0:
        raise InputError(f"{source}: every reference population needs a positive rate.")
    return {**base, **given}


def _inherited(models: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The analysis's models, with the trends and sub-populations that `given` has values for."""
    inherited = {r: DEFAULTS[r] if is_binned(models[r]) else models[r] for r in DEFAULTS}
    for key, parameter in (("trends", "slope"), ("subpopulations", "fraction")):
        if kept := {n: x for n, x in models.get(key, {}).items() if f"{n}_{parameter}" in given}:
            inherited[key] = kept
    return inherited


def _same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    # A bound of the support that only one of them states is no disagreement.
    keys = (first.keys() | second.keys()) - (set(_SUPPORT_KEYS) & (first.keys() ^ second.keys()))
    pairs = ((first.get(key), second.get(key)) for key in keys)
    return all(
        math.isclose(a or 0, b or 0, rel_tol=1e-9) if is_number(a) and is_number(b) else a == b
        for a, b in pairs
    )


def _build(
    part: Mapping[str, Any], support: Support, cosmology: Cosmology, folder: Path
) -> tuple[PopulationModel, dict[str, float]]:
    values = dict(part)
    models = {key: values.pop(key) for key in MODEL_KEYS if key in values}
    support = replace(support, **{key: values.pop(key) for key in _SUPPORT_KEYS if key in values})
    model = PopulationModel(**models, support=support, cosmology=cosmology, folder=folder)
    prior = model.prior(values)
    if prior.arrays:
        raise InputError("the reference population cannot be binned, or have other arrays.")
    if prior.sampled:
        raise InputError(f"the reference population gives no value for {', '.join(prior.sampled)}.")
    if not model.allowed(as_hyper(prior.fixed)):
        raise InputError("the reference population's parameters contradict each other.")
    return model, prior.fixed
