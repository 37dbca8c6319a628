"""The tables of an analysis's TOML file, with their keys and defaults."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PositiveFloat,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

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
    """The table `[model]`: the population model.

    Attributes:
        mass: The mass model: a built-in name, `"file.py:name"`, or a table of a name and options.
        spin: The spin model, in the same forms.
        redshift: The model of how the rate changes with redshift, in the same forms.
        synthesis: In place of those three, a population from simulations: a checkpoint, the name
            of a shipped one, or a table with the keys of `SynthesisSettings`.
        copula: Two coordinates that Frank's copula correlates.
        trends: For each parameter that changes with a source coordinate, how it does.
        subpopulations: For each further population, by name, the models that are its own.
        redshift_max: The population's highest redshift. By default it is that of the injections.
    """

    mass: Any = DEFAULTS["mass"]
    spin: Any = DEFAULTS["spin"]
    redshift: Any = DEFAULTS["redshift"]
    synthesis: Any = None
    copula: Any = None
    trends: dict[str, Any] = Field(default_factory=dict)
    subpopulations: dict[str, Any] = Field(default_factory=dict)
    redshift_max: PositiveFloat | None = None


class CosmologySection(Section):
    """The table `[cosmology]`: the flat ΛCDM cosmology of the source frame. The default is LVK's.

    Attributes:
        hubble_constant: H0, in km/s/Mpc.
        matter_density: Ωm, the density of matter today as a fraction of the critical density.
    """

    hubble_constant: float = Field(default=Cosmology.hubble_constant, ge=10, le=500)
    matter_density: float = Field(default=Cosmology.matter_density, gt=0, le=1)


class Inference(Section):
    """The table `[inference]`: how the posterior is computed.

    Attributes:
        selection: How the expected number of detections is computed. "auto" takes a p_det emulator
            where the noise of the injection sum matters, and otherwise the fastest way.
        checkpoint: The file of a trained emulator. Without one, a neural choice trains its own.
        sampler: The sampler. "auto" is NUTS for a model with array parameters, and otherwise SMC.
        max_variance: The largest Monte Carlo variance of ln L that is accepted. Hyper-parameters
            with a larger one get a likelihood of zero. With "auto", the run chooses a limit that
            does not shape the posterior.
        seed: The seed of all random numbers.
        refinements: How many times sums that fail a check may be made more accurate. The third
            time, they run over every sample.
        smc: The settings of the sequential Monte Carlo sampler.
        multinest: The settings of MultiNest.
        nuts: The settings of the No-U-Turn sampler.
        vt: The size and training of an emulator of the sensitive volume-time.
        pdet: The size and training of an emulator of the detection probability.
    """

    selection: Literal["auto", "exact", "grid", "separable", "neural_vt", "neural_pdet"] = "auto"
    checkpoint: str | None = None
    sampler: Literal["auto", "smc", "multinest", "nuts"] = "auto"
    max_variance: Annotated[float, Field(allow_inf_nan=True)] | Literal["auto"] = "auto"
    seed: int = Field(default=1, ge=0, lt=2**31)
    refinements: int = Field(default=3, ge=0, le=3)
    smc: SMC = SMC()
    multinest: MultiNest = MultiNest()
    nuts: NUTS = NUTS()
    vt: VTSettings = VTSettings()
    pdet: PDetSettings = PDetSettings()

    @field_validator("max_variance", mode="wrap")
    @classmethod
    def _positive_or_auto(cls, value: Any, convert: ValidatorFunctionWrapHandler) -> Any:
        with suppress(ValidationError):
            if (limit := convert(value)) == "auto" or limit > 0:
                return limit
        raise ValueError(f'it must be "auto" or a number above 0, not {value!r}.')


class Configuration(Section):
    """A whole configuration file. Each attribute is one of its tables.

    Attributes:
        events: The events and their posterior samples.
        injections: The injections.
        triggers: A search's triggers, if p_astro is to be computed from them.
        model: The population model.
        cosmology: The cosmology of the source frame.
        priors: The priors that differ from the model's defaults.
        reference: The population under which the events' p_astro were computed.
        inference: How the posterior is computed.
        truth: The true hyper-parameters of a simulation, which the report shows.
    """

    events: EventsSection
    injections: InjectionsSection
    triggers: TriggersSection | None = None
    model: ModelSection = ModelSection()
    cosmology: CosmologySection = CosmologySection()
    priors: dict[str, Any] = Field(default_factory=dict)
    reference: dict[str, Any] | None = None
    inference: Inference = Inference()
    truth: dict[str, float] = Field(default_factory=dict)
