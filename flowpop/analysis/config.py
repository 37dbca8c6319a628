"""The tables of an analysis's TOML file."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat

from flowpop.cosmology import Cosmology
from flowpop.data.sources import EventsSection, InjectionsSection
from flowpop.emulators.pdet_training import PDetSettings
from flowpop.emulators.vt_training import VTSettings
from flowpop.pastro import TriggersSection
from flowpop.population.registry import DEFAULTS
from flowpop.samplers.multinest import MultiNest
from flowpop.samplers.nuts import NUTS
from flowpop.samplers.smc import SMC
from flowpop.sections import Section


class ModelSection(Section):
    mass: Any = DEFAULTS["mass"]
    spin: Any = DEFAULTS["spin"]
    redshift: Any = DEFAULTS["redshift"]
    trends: dict[str, Any] = Field(default_factory=dict)
    subpopulations: dict[str, Any] = Field(default_factory=dict)
    redshift_max: PositiveFloat | None = None


class CosmologySection(Section):
    hubble_constant: float = Field(default=Cosmology.hubble_constant, ge=10, le=500)
    matter_density: float = Field(default=Cosmology.matter_density, gt=0, le=1)


class Inference(Section):
    """`refinements` is how often a run that fails its certificate is improved and repeated."""

    selection: Literal["auto", "exact", "grid", "separable", "neural_vt", "neural_pdet"] = "auto"
    checkpoint: str | None = None
    sampler: Literal["auto", "smc", "multinest", "nuts"] = "auto"
    max_variance: float = Field(default=1.0, gt=0, allow_inf_nan=True)
    seed: int = Field(default=1, ge=0, lt=2**31)
    refinements: int = Field(default=2, ge=0, le=2)
    smc: SMC = SMC()
    multinest: MultiNest = MultiNest()
    nuts: NUTS = NUTS()
    vt: VTSettings = VTSettings()
    pdet: PDetSettings = PDetSettings()


class Configuration(Section):
    events: EventsSection
    injections: InjectionsSection
    triggers: TriggersSection | None = None
    model: ModelSection = ModelSection()
    cosmology: CosmologySection = CosmologySection()
    priors: dict[str, Any] = Field(default_factory=dict)
    reference: dict[str, Any] | None = None
    inference: Inference = Inference()
    truth: dict[str, float] = Field(default_factory=dict)
