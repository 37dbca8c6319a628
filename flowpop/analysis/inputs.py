"""What an analysis is given, and the exact likelihood that follows from it."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from flowpop.analysis.config import Inference
from flowpop.cosmology import Cosmology
from flowpop.data.audit.consistency import Audited, audit
from flowpop.data.samples import Event, Injections
from flowpop.devices import Device, resolve_device
from flowpop.files import fingerprint
from flowpop.integrals.integrator import SampleSum
from flowpop.likelihood import Likelihood
from flowpop.population.assembly.file_priors import unused_lines
from flowpop.population.coordinates import Support
from flowpop.population.expansion.free_cosmology import with_priors_cosmology
from flowpop.population.model import PopulationModel
from flowpop.population.normalisation.checks import require_valid
from flowpop.population.priors import JointPrior, as_hyper
from flowpop.population.reference import MODEL_KEYS, Reference
from flowpop.population.registry import DEFAULTS
from flowpop.progress import Progress, WhenSlow
from flowpop.sums import exact
from flowpop.sums.study import Study, ceiling

logger = logging.getLogger(__name__)

# The prior draws at which a model is tried before a run.
_TRIAL_DRAWS = 192


@dataclass(frozen=True, eq=False, repr=False)
class Inputs:
    """The arguments of an `Analysis`. The keywords are those of a configuration file.

    Attributes:
        events: The candidates, with their posterior samples.
        injections: The found injections of the same search.
        mass: A built-in model's name, `"file.py:name"`, a function or a `Component`.
        spin: The spin model, in any of those forms.
        redshift: The model of the rate's change with redshift, in any of those forms.
        synthesis: In place of those three, a population from simulations, as under [model].
        copula: Two coordinates that Frank's copula correlates, as under [model].
        trends: Parameters that change with a coordinate, as under [model.trends].
        subpopulations: Further populations, as under [model.subpopulations].
        redshift_max: Where the population ends. By default it is where the injections do.
        priors: Priors that differ from the model's defaults, as under [priors].
        reference: The population under which the events' p_astro were computed.
        ifar_threshold_yr: The least inverse false-alarm rate in years, for events and injections
            alike. By default it is the one that the injections were cut at.
        all_candidates_real: Count candidates below an IFAR of 1 yr as signals, with no p_astro.
        inference: Settings, as under [inference].
        cosmology: The cosmology of the source frame. `priors` may free its H0, Om0 and w0.
        device: Where to compute. By default it is CUDA when present.
        folder: Where to look for model files and checkpoints.
        progress: Is told each stage and the fraction of it that is done. By default a long job
            prints a line now and then.
        origin: What the result records of the configuration file.
        trigger_fit: What the report shows of the triggers behind p_astro, and the `Filling`.
    """

    events: Sequence[Event]
    injections: Injections
    _: dataclasses.KW_ONLY
    mass: Any = DEFAULTS["mass"]
    spin: Any = DEFAULTS["spin"]
    redshift: Any = DEFAULTS["redshift"]
    synthesis: Any = None
    copula: Sequence[str] | None = None
    trends: Mapping[str, Any] = field(default_factory=dict)
    subpopulations: Mapping[str, Any] = field(default_factory=dict)
    redshift_max: float | None = None
    priors: Mapping[str, Any] = field(default_factory=dict)
    reference: Mapping[str, Any] | Reference | None = None
    ifar_threshold_yr: float | None = None
    all_candidates_real: bool = False
    inference: Mapping[str, Any] | Inference = field(default_factory=Inference)
    cosmology: Cosmology = field(default_factory=Cosmology)
    device: Device = None
    folder: Path = field(default_factory=Path)
    progress: Progress = field(default_factory=WhenSlow)
    origin: Mapping[str, Any] = field(default_factory=dict)
    trigger_fit: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def settings(self) -> Inference:
        """The [inference] settings, checked, with `sampler = "auto"` resolved."""
        settings, arrays = Inference.parse(self.inference, "inference"), self.model.has_arrays
        if settings.sampler != "auto":
            return settings
        return settings.model_copy(update={"sampler": "nuts" if arrays else "smc"})

    @cached_property
    def data(self) -> Audited:
        """The events and injections above the threshold, checked against each other."""
        return audit(
            self.events,
            self.injections,
            threshold_yr=self.ifar_threshold_yr,
            cosmology=self.cosmology,
            redshift_max=self.redshift_max,
            has_reference=bool(self.reference),
            all_candidates_real=self.all_candidates_real,
        )

    @property
    def names(self) -> list[str]:
        """The names of the events above the threshold."""
        return [event.name for event in self.data.events]

    @property
    def _model_spec(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in MODEL_KEYS}

    @cached_property
    def model(self) -> PopulationModel:
        """The population, on the support of the injections."""
        injections = self.data.injections
        covered = Support(injections.mass_min, injections.mass_max, injections.redshift_max)
        places = {
            name: getattr(self, name) for name in ("cosmology", "folder", "device", "progress")
        }
        build = partial(PopulationModel, **self._model_spec, **places)
        return with_priors_cosmology(build, self.priors, covered, self.redshift_max)

    @cached_property
    def prior(self) -> JointPrior:
        """The prior of the hyper-parameters, on whose draws the model has been checked."""
        prior = self.model.prior(self.priors)
        if unused := ", ".join(unused_lines(self.priors, prior.priors)):
            logger.warning("Skipping the prior file's %s, which the model does not have.", unused)
        require_valid(self.model, as_hyper(prior.sample(_TRIAL_DRAWS), resolve_device(self.device)))
        return prior

    @cached_property
    def reference_population(self) -> Reference | None:
        """`reference` as a `Reference`."""
        if isinstance(self.reference, Mapping):
            return Reference.from_spec(self.reference, "reference", self._model_spec, self.folder)
        return self.reference

    @cached_property
    def log_reference(self) -> Tensor:
        """ln E(λ0), each marginal event's sum under the reference population, (events,)."""
        events, _, campaign = self.data
        return exact.reference_integrals(events, self.reference_population, campaign, self.folder)

    @property
    def stated_limit(self) -> float | None:
        """The limit on the variance of ln L, or None if the run is to choose it."""
        return None if self.settings.max_variance == "auto" else self.settings.max_variance

    @cached_property
    def exact(self) -> Likelihood:
        """The likelihood with every sum over all samples, in double precision."""
        limit = self.stated_limit or ceiling(exact.p_astro_of(self.data.events).sum().item())
        device = resolve_device(self.device)
        parts = self.data.events, self.data.injections, self.model, self.prior, self.log_reference
        return exact.exact_likelihood(*parts, limit, device)

    @cached_property
    def data_key(self) -> str:
        """A fingerprint that is equal for two analyses exactly when their evidences compare."""
        return exact.data_key(self.data.events, self.data.injections, self.log_reference)

    @cached_property
    def key(self) -> str:
        """A fingerprint that changes whenever the exact likelihood or the prior does."""
        rows = len(self.data.injections.samples) + sum(len(e.samples) for e in self.data.events)
        values, limit = exact.likelihood_key(self.exact, rows), self.settings.max_variance
        return fingerprint(self.data_key, self.names, values, self.prior.to_spec(), limit)

    def unpooled_study(self) -> Study:
        """All of this, in the form in which the sums and the certificate take it."""
        settings, found = self.settings, self.exact.selection
        assert isinstance(found, SampleSum)
        return Study(
            **self.data._asdict(),
            reference=self.reference_population,
            exact=self.exact,
            found=found,
            key=self.key,
            stated_limit=self.stated_limit,
            selection=settings.selection,
            checkpoint=settings.checkpoint,
            refinements=settings.refinements,
            smooth=settings.sampler == "nuts",
            vt=settings.vt,
            pdet=settings.pdet,
            seed=settings.seed,
            folder=self.folder,
            progress=self.progress,
        )
