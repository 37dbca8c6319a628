"""An analysis: what users build, from a file or from arrays, and run."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from flowpop.analysis import loading
from flowpop.analysis.accuracy import Accuracy, measure_accuracy
from flowpop.analysis.audit import audit, require_ifars
from flowpop.analysis.config import Inference
from flowpop.analysis.inference import infer
from flowpop.analysis.paths import FastPath
from flowpop.analysis.recording import record
from flowpop.analysis.sampling import problem
from flowpop.analysis.selection import choose_path, new_pdet, new_vt
from flowpop.analysis.study import Study
from flowpop.cosmology import Cosmology
from flowpop.data.samples import Event, Injections
from flowpop.devices import Device, resolve_device
from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.vt import VTEmulator
from flowpop.errors import InputError
from flowpop.likelihood import Likelihood
from flowpop.population.domain import Support
from flowpop.population.model import PopulationModel
from flowpop.population.reference import Reference
from flowpop.population.registry import DEFAULTS
from flowpop.progress import Progress, silent
from flowpop.results.influence import leave_one_out
from flowpop.results.result import Result
from flowpop.samplers.base import Problem


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """Events, injections and a model. The keywords are those of a configuration file.

    `mass`, `spin` and `redshift` may also be functions or `Component`s. The threshold defaults to
    the one that the injections were cut at, and applies to both them and the events.
    """

    events: Sequence[Event]
    injections: Injections
    _: dataclasses.KW_ONLY
    mass: Any = DEFAULTS["mass"]
    spin: Any = DEFAULTS["spin"]
    redshift: Any = DEFAULTS["redshift"]
    redshift_max: float | None = None
    priors: Mapping[str, Any] = field(default_factory=dict)
    reference: Mapping[str, Any] | Reference | None = None
    ifar_threshold_yr: float | None = None
    all_candidates_real: bool = False
    inference: Mapping[str, Any] | Inference = field(default_factory=Inference)
    cosmology: Cosmology = field(default_factory=Cosmology)
    device: Device = None
    folder: Path = field(default_factory=Path)
    progress: Progress = silent
    origin: Mapping[str, Any] = field(default_factory=dict)
    trigger_fit: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            self.study.log_reference  # noqa: B018
            if self.settings.sampler == "multinest":
                self.settings.multinest.require()
        except InputError as error:
            if "file" not in self.origin or str(error).startswith(self.origin["file"]):
                raise
            raise InputError(f"{self.origin['file']}: {error}") from None

    @classmethod
    def from_toml(
        cls,
        path: str | Path,
        device: Device = None,
        *,
        seed: int | None = None,
        ifar_threshold_yr: float | None = None,
        progress: Progress = silent,
    ) -> "Analysis":
        """Read a configuration. `seed` and `ifar_threshold_yr` overrule the file's."""
        path, device = Path(path), resolve_device(device)
        config = loading.read_configuration(path, seed, ifar_threshold_yr)
        arguments, catalog = loading.read_inputs(config, path)
        if ifar_threshold_yr is not None:
            require_ifars(catalog.events)
        arguments |= {"device": device, "progress": progress}
        stated = loading.stated_reference(config, path)
        if config.triggers is None:
            stored = loading.travelling_reference(catalog)
        else:
            if "p_astro" in catalog.table:
                raise InputError(
                    f"{path}: give p_astro in {catalog.source} or [triggers], not both."
                )
            # Every other fault should show before the flows are trained.
            trial: dict[str, Any] = {**arguments, "all_candidates_real": True}
            cls(**trial, reference=stated)
            seed = config.inference.seed
            events, stored, fit = loading.assess_triggers(config, catalog, seed, device, progress)
            arguments |= {"events": events, "trigger_fit": fit}
        return cls(**arguments, reference=loading.agreed_reference(stated, stored, path))

    def replace(self, **changes: Any) -> "Analysis":
        """A variation on this analysis. `inference` settings that are not given are kept."""
        if isinstance(changes.get("inference"), Mapping):
            changes["inference"] = {**dict(self.settings), **changes["inference"]}
        if "ifar_threshold_yr" in changes and "events" not in changes:
            self._require_recut(changes["ifar_threshold_yr"])
        # The reference population stays what it was, whatever the model becomes.
        changes.setdefault("reference", self.study.reference)
        origin = {
            **self.origin,
            "changed": sorted({*self.origin.get("changed", ()), *changes} - {"reference"}),
        }
        return dataclasses.replace(self, **{"origin": origin, **changes})

    def _require_recut(self, threshold_yr: float | None) -> None:
        """Refuse a threshold that would move the injections' cut but not the events'."""
        own = self.study.injections.ifar_threshold_yr
        threshold_yr = threshold_yr or self.injections.ifar_threshold_yr
        if threshold_yr != own:
            require_ifars(self.events)
        if threshold_yr < own and "file" in self.origin:
            raise InputError(
                f"The events were read at IFAR > {own:g} yr. For {threshold_yr:g} yr, read them "
                "again: Analysis.from_toml(path, ifar_threshold_yr=...)."
            )

    @cached_property
    def settings(self) -> Inference:
        return Inference.parse(self.inference, "inference")

    @cached_property
    def study(self) -> Study:
        """The data above the threshold, with the model and the prior."""
        events, injections, campaign = audit(
            self.events,
            self.injections,
            threshold_yr=self.ifar_threshold_yr,
            cosmology=self.cosmology,
            redshift_max=self.redshift_max,
            has_reference=bool(self.reference),
            all_candidates_real=self.all_candidates_real,
        )
        redshift_max = self.redshift_max or injections.redshift_max
        roles = {role: getattr(self, role) for role in DEFAULTS}
        support = Support(injections.mass_min, injections.mass_max, redshift_max)
        model = PopulationModel(
            **roles, support=support, cosmology=self.cosmology, folder=self.folder
        )
        prior = model.prior(self.priors)
        model.require_defined(prior.sample(192))
        reference = self.reference
        if isinstance(reference, Mapping):
            reference = Reference.from_spec(reference, "reference", roles)
        limit, device = self.settings.max_variance, resolve_device(self.device)
        return Study(
            events, injections, campaign, model, prior, reference, limit, device, self.folder
        )

    @cached_property
    def path(self) -> FastPath:
        """The configured fast path. Getting it trains an emulator, if one is needed."""
        return choose_path(self.study, self.settings, self.progress)

    def likelihood(self, exact: bool = False) -> Likelihood:
        """The configured fast likelihood or, with `exact`, the Monte Carlo sums that judge it."""
        return self.study.exact if exact else self.path.likelihood

    def problem(self) -> Problem:
        """The fast likelihood on the unit cube, for a sampler of your own."""
        return problem(self.path, self.settings.seed)

    def run(self, state_dir: str | Path | None = None) -> Result:
        """Sample and certify. With `state_dir`, a killed run continues where it stopped."""
        if not self.study.prior.sampled:
            raise InputError("Every parameter is fixed, so there is nothing to infer.")
        start = time.perf_counter()
        folder = None if state_dir is None else Path(state_dir)
        judged, path = infer(self.path, self.settings, folder, self.progress)
        return record(
            judged, path, self.settings, self.origin, self.trigger_fit, time.perf_counter() - start
        )

    def validate(self) -> Accuracy:
        """The fast path's errors against exact Monte Carlo, over the prior and the posterior."""
        return measure_accuracy(self.path, self.settings.seed, self.progress)

    def train_vt(self, state_file: Path | None = None) -> VTEmulator:
        """A new VT emulator for this model, prior box and campaign."""
        return new_vt(self.study, self.settings, state_file, self.progress)

    def train_pdet(self, state_file: Path | None = None) -> PDetEmulator:
        """A new p_det emulator for this campaign."""
        return new_pdet(self.study, self.settings, state_file, self.progress)

    def sweep(
        self, thresholds_yr: Sequence[float], state_dir: str | Path | None = None
    ) -> list[Result]:
        """A result at each threshold. They share one reading of the data and one set of p_astro."""
        variations = [self.replace(ifar_threshold_yr=threshold) for threshold in thresholds_yr]
        return [
            one.run(state_dir and Path(state_dir) / f"{one.ifar_threshold_yr:g}")
            for one in variations
        ]

    def influence(self, result: Result, rerun: bool = True) -> pd.DataFrame:
        """How far each event moves each parameter's mean, in standard deviations, largest first.

        It comes from reweighting `result` or, where the weights are too uneven, from a `rerun`.
        """

        def without(name: str) -> Result:
            return self.replace(events=[e for e in self.study.events if e.name != name]).run()

        if result.provenance["analysis_key"] != self.study.key:
            raise InputError(
                "The result is not from this analysis: its data, model or priors differ."
            )
        return leave_one_out(result, without if rerun else None, self.progress)
