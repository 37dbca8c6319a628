"""The reference population: the one that was assumed when p_astro was computed.

A candidate's p_astro, its probability of being astrophysical, depends on an assumed population and
merger rate. The likelihood must know that population, λ0, to convert p_astro to any other. It may
be a sum of components, as in Eq. 15 of arXiv:2508.15350.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flowpop.cosmology import Cosmology
from flowpop.data.injections.draws import DRAWS, PRIMARY_SLOPE, Draw
from flowpop.data.mergers.tables import MOST_PARAMETERS
from flowpop.errors import InputError, suggestion
from flowpop.population.assembly.copula import KAPPA
from flowpop.population.binned import is_binned
from flowpop.population.coordinates import Support
from flowpop.population.model import PopulationModel
from flowpop.population.priors import as_hyper, is_number
from flowpop.population.registry import DEFAULTS, find_component

MODEL_KEYS = (*DEFAULTS, "synthesis", "copula", "trends", "subpopulations")
"""The keys of a component that choose its model. The others give numbers."""

_SUPPORT_KEYS = ("mass_min", "mass_max", "redshift_max")


def drawn_population(draw: Draw) -> dict[str, Any]:
    """The population of LVK's injection set `draw`, as a reference component without a `rate`."""
    support = dict(
        zip(_SUPPORT_KEYS, (draw.secondary_min, draw.mass_max, draw.redshift_max), strict=True)
    )
    # A draw without the time dilation 1/(1 + z) is the same as a rate that grows as 1 + z.
    shared = {**DEFAULTS, **support, "lamb": 0.0 if draw.time_dilation else 1.0}
    shared |= {"mmin": draw.secondary_min, "mmax": draw.mass_max}
    if draw.flat_in_log_masses:
        return shared | {"mass": "log_uniform_pair", "m1_min": draw.primary_min}
    # With lam = 0 there is no peak, so its mean and width can be anything.
    no_peak = {"delta_m": 0.0, "lam": 0.0, "mpp": 35.0, "sigpp": 5.0}
    return shared | {"alpha": PRIMARY_SLOPE, "beta": 1.0} | no_peak


@dataclass(frozen=True)
class Reference:
    """A reference population, which is a sum of components. Add two with `+`.

    Attributes:
        components: For each component, a table with the names of its `mass`, `spin` and `redshift`
            models, its `rate` in Gpc⁻³ yr⁻¹, and a value for each of their parameters. It may also
            have `trends`, `subpopulations`, and `mass_min`, `mass_max` and `redshift_max`, which
            default to the range of the injections.
        source: Where it was read from, for error messages.

    Examples:
        >>> reference = Reference.from_spec({"draw": "o3_bbh", "rate": 200.0})
        >>> reference.components[0]["alpha"]
        2.35
    """

    components: tuple[Mapping[str, Any], ...]
    source: str = "reference"

    @classmethod
    def from_spec(
        cls,
        spec: Mapping[str, Any],
        source: str = "reference",
        models: Mapping[str, Any] = DEFAULTS,
        folder: Path = Path(),
    ) -> "Reference":
        """Read a [reference] table.

        Args:
            spec: One component, or a list of them under "components". A component may name one of
                LVK's injection sets as `draw`, in place of models and parameters.
            source: Where the table is, for error messages.
            models: The [model] table. A component that names no model for a role takes this one's,
                if its values are for that, and otherwise the default.
            folder: The folder to which the path of a model's `file.py` is relative.
        """
        parts = spec.get("components", [spec])
        if "components" in spec and (len(spec) > 1 or not isinstance(parts, list) or not parts):
            raise InputError(f"{source}: give either a list of components or one population.")
        return cls(tuple(_expand(part, source, models, folder) for part in parts), source)

    @classmethod
    def from_json(cls, text: str, source: str = "reference") -> "Reference":
        """Read the `text` that `to_json` wrote. `source` names its file in error messages."""
        try:
            spec = json.loads(text)
        except ValueError:
            spec = None
        if not isinstance(spec, dict):
            raise InputError(f"{source}: the stored reference population is damaged.")
        return cls.from_spec(spec, source)

    def to_spec(self) -> dict[str, Any]:
        """The reference as a [reference] table."""
        return json.loads(self.to_json())

    def to_json(self) -> str:
        """The reference as JSON text, for storing with p_astro values."""
        # A model given as a Python object can only be named.
        return json.dumps({"components": self.components}, sort_keys=True, default=_name_of)

    def __add__(self, other: "Reference") -> "Reference":
        return replace(self, components=self.components + other.components)

    def matches(self, other: "Reference") -> bool:
        """Whether `other` has the same components, in any order."""
        remaining = list(other.components)
        for part in self.components:
            twin = next((candidate for candidate in remaining if _same(part, candidate)), None)
            if twin is None:
                return False
            remaining.remove(twin)
        return not remaining

    @property
    def loads_code(self) -> bool:
        """Whether a component's model is in a Python file, which building it would run."""
        return any(".py:" in str(part.get(key)) for part in self.components for key in MODEL_KEYS)

    def populations(
        self, support: Support, cosmology: Cosmology, folder: Path = Path()
    ) -> list[tuple[PopulationModel, dict[str, float]]]:
        """Build each component's model, and return it with its parameter values.

        Args:
            support: The masses and redshifts of a component that does not state its own.
            cosmology: The cosmology of the source frame.
            folder: The folder to which the path of a model's `file.py` is relative.
        """
        try:
            return [_build(part, support, cosmology, folder) for part in self.components]
        except InputError as error:
            raise InputError(f"{self.source}: {error}") from None


def _name_of(model: Any) -> str:
    return getattr(model, "__name__", type(model).__name__)


def _expand(part: Any, source: str, models: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    if not isinstance(part, Mapping):
        raise InputError(f"{source}: a component must be a table, not {part!r}.")
    given = dict(part)
    if (draw := given.pop("draw", None)) is not None:
        if str(draw) not in DRAWS:
            raise InputError(f"{source}: there is no draw '{draw}'. {suggestion(str(draw), DRAWS)}")
        base = drawn_population(DRAWS[draw])
    else:
        try:
            base = _inherited(models, given, folder)
        except InputError as error:
            raise InputError(f"{source} takes its models from [model]. {error}") from None
    for key in given.keys() - MODEL_KEYS:
        if not is_number(given[key]):
            raise InputError(f"{source}: {key} must be a number, not {given[key]!r}.")
    if not given.get("rate", 0) > 0:
        raise InputError(f"{source}: every reference population needs a positive rate.")
    return {**base, **given}


def _inherited(models: Mapping[str, Any], given: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Those of the analysis's models, trends and sub-populations that `given` has values for."""

    def count_values(role: str, spec: Any) -> int:
        return len(given.keys() & find_component(role, spec, folder).priors(Support()).keys())

    inherited: dict[str, Any] = dict(DEFAULTS)
    # A channel has few settings, so more values than that must be for the default masses.
    is_parametric = "mass" in given or count_values("mass", DEFAULTS["mass"]) > MOST_PARAMETERS
    if models.get("synthesis") is not None and not is_parametric:
        inherited["synthesis"] = models["synthesis"]
    for role, default in DEFAULTS.items():
        if role in given or models[role] == default or is_binned(models[role]):
            continue
        # Models share some names, such as mmin, so one value does not show which is meant.
        if count_values(role, models[role]) >= max(count_values(role, default), 1):
            inherited[role] = models[role]
    if models.get("copula") and KAPPA in given:
        inherited["copula"] = models["copula"]
    for key, endings in (
        ("trends", ("slope", "above", "node2")),
        ("subpopulations", ("fraction",)),
    ):
        own = models.get(key, {}).items()
        if kept := {n: x for n, x in own if any(f"{n}_{end}" in given for end in endings)}:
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
    for key in part.keys() & _SUPPORT_KEYS & model.default_priors.keys():
        raise InputError(f"{key} is both a limit of the reference and a parameter. Rename that.")
    prior = model.prior(values)
    if prior.arrays:
        raise InputError("the reference population cannot be binned, or have other arrays.")
    if prior.sampled:
        names = ", ".join(dict.fromkeys(one.component.name for one in model.parts))
        raise InputError(
            f"the reference population gives no value for {', '.join(prior.sampled)}. If its "
            f"models are not {names}, name its mass, spin or redshift."
        )
    if not model.allowed(as_hyper(prior.fixed)):
        raise InputError("the reference population's parameters contradict each other.")
    return model, prior.fixed
