"""An analysis: what users build, from a file or from arrays, and run."""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from flowpop.analysis import loading
from flowpop.analysis.accuracy import Accuracy, measure_accuracy
from flowpop.analysis.audit import require_ifars
from flowpop.analysis.choice import Choice, choose_integrators, train_around_pilot
from flowpop.analysis.config import Inference
from flowpop.analysis.inference import infer, sampler_problem
from flowpop.analysis.inputs import Inputs
from flowpop.analysis.networks import new_pdet
from flowpop.analysis.noise_limit import with_remedy
from flowpop.analysis.outside_draws import judge_outside_draws
from flowpop.analysis.recording import record, require_own_result
from flowpop.analysis.target import Target
from flowpop.devices import Device, resolve_device
from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.vt import VTEmulator
from flowpop.errors import InputError
from flowpop.likelihood import Likelihood
from flowpop.progress import Progress, silent
from flowpop.results.influence import leave_one_out
from flowpop.results.result import Result
from flowpop.samplers.base import Problem


@dataclass(frozen=True, eq=False, repr=False)
class Analysis(Inputs):
    """Events, injections and a model, which are checked against each other at once.

    `Inputs` lists the arguments. `from_toml` reads them from a configuration file, and `run` infers
    the population.
    """

    _chosen: list[Choice] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        try:
            self.prior, self.log_reference  # noqa: B018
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
            stored = loading.stored_reference(catalog)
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
            kept = Inference.parse(self.inference, "inference")
            changes["inference"] = {**dict(kept), **changes["inference"]}
        if "ifar_threshold_yr" in changes and "events" not in changes:
            self._require_recut(changes["ifar_threshold_yr"])
        # The reference population stays what it was, whatever the model becomes.
        changes.setdefault("reference", self.reference_population)
        origin = {
            **self.origin,
            "changed": sorted({*self.origin.get("changed", ()), *changes} - {"reference"}),
        }
        return dataclasses.replace(self, **{"origin": origin, **changes})

    def _require_recut(self, threshold_yr: float | None) -> None:
        """Refuse a threshold that would move the injections' cut but not the events'."""
        own = self.data.injections.ifar_threshold_yr
        threshold_yr = threshold_yr or self.injections.ifar_threshold_yr
        if threshold_yr != own:
            require_ifars(self.events)
        if threshold_yr < own and "file" in self.origin:
            raise InputError(
                f"The events were read at IFAR > {own:g} yr. For {threshold_yr:g} yr, read them "
                "again: Analysis.from_toml(path, ifar_threshold_yr=...)."
            )

    def choice(self, state_dir: Path | None = None) -> Choice:
        """The integrators of the fast likelihood.

        The first call chooses them, which takes a pilot run, and trains a network if one is needed.
        """
        if not self._chosen:
            self._chosen.append(choose_integrators(self, state_dir))
        return self._chosen[0]

    def likelihood(self, exact: bool = False) -> Likelihood:
        """The configured fast likelihood or, with `exact`, the Monte Carlo sums that judge it."""
        return self.exact if exact else self.choice().everywhere

    def problem(self) -> Problem:
        """The fast likelihood on the unit cube, for a sampler of your own."""
        return sampler_problem(self.choice(), self.settings.seed)

    def target(self) -> Target:
        """The fast likelihood and the prior as NumPy functions, for any sampler or optimiser."""
        self._require_numbers()
        return Target(self.choice())

    def certify(
        self,
        draws: ArrayLike | Mapping[str, ArrayLike],
        weights: ArrayLike | None = None,
        *,
        log_evidence: float = math.nan,
        log_evidence_error: float = 0.0,
    ) -> Result:
        """The result, with its certificate, of posterior draws that another sampler made.

        Args:
            draws: Of the posterior of `target()`, (draws, parameters), in the order of its `names`.
                A table or a dictionary with those columns will do too.
            weights: Their weights, (draws,), if those differ. They need not add up to one.
            log_evidence: ln Z from a nested sampler: the logarithm of the integral of
                `log_likelihood(prior_transform(u))` over the unit cube.
            log_evidence_error: That sampler's standard error of it.
        """
        self._require_numbers()
        start = time.perf_counter()
        judged = judge_outside_draws(
            self, self.choice, draws, weights, (log_evidence, log_evidence_error)
        )
        judged = with_remedy(self, self.choice(), judged)
        result = record(self, self.choice(), judged, time.perf_counter() - start)
        result.provenance["inference"]["sampler"] = "external"
        return result

    def _require_numbers(self) -> None:
        self._require_sampled()
        if self.prior.arrays:
            raise InputError(
                "target() and certify() take no binned model, nor other array parameters. Use "
                "run(), or problem() for the posterior on the unit cube."
            )

    def _require_sampled(self) -> None:
        if not self.prior.dimension:
            raise InputError("Every parameter is fixed, so there is nothing to infer.")

    def run(self, state_dir: str | Path | None = None) -> Result:
        """Sample and certify. With `state_dir`, a killed run continues where it stopped."""
        self._require_sampled()
        start = time.perf_counter()
        folder = None if state_dir is None else Path(state_dir)
        judged, choice = infer(self, self.choice(folder), folder)
        judged = with_remedy(self, choice, judged, folder)
        return record(self, choice, judged, time.perf_counter() - start)

    def validate(self) -> Accuracy:
        """The fast path's errors against exact Monte Carlo, over the prior and the posterior."""
        return measure_accuracy(self, self.choice())

    def train_vt(self, state_file: Path | None = None) -> VTEmulator:
        """A new VT emulator for this model, prior box and campaign."""
        return train_around_pilot(self, state_file)

    def train_pdet(self, state_file: Path | None = None) -> PDetEmulator:
        """A new p_det emulator for this campaign."""
        return new_pdet(self, state_file)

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
            return self.replace(events=[e for e in self.data.events if e.name != name]).run()

        require_own_result(self, result)
        return leave_one_out(result, without if rerun else None, self.progress)
