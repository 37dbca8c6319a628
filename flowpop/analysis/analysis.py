"""An analysis: what users build, from a file or from arrays, and run."""

import dataclasses
import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from flowpop.analysis import loading, loop
from flowpop.analysis.accuracy import Accuracy, measure_accuracy
from flowpop.analysis.config import Inference
from flowpop.analysis.inputs import Inputs
from flowpop.analysis.recording import record, require_own_result
from flowpop.analysis.target import Target
from flowpop.analysis.triggers import with_triggers
from flowpop.cosmology import Array
from flowpop.data.audit.consistency import require_ifars
from flowpop.devices import Device, resolve_device
from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.vt import VTEmulator
from flowpop.errors import InputError
from flowpop.likelihood import Likelihood
from flowpop.outputs import discard_state
from flowpop.progress import Progress, WhenSlow, silent
from flowpop.results.cross_validation import LeaveOneOut, leave_one_out_score
from flowpop.results.influence import leave_one_out
from flowpop.results.result import Result
from flowpop.samplers.base import Chains, Problem
from flowpop.sums.base import Sums
from flowpop.sums.guide import guide_around
from flowpop.sums.neural_pdet import new_pdet
from flowpop.sums.neural_vt import new_vt
from flowpop.sums.rough import RoughSums
from flowpop.sums.selection import InjectionSum
from flowpop.sums.study import Study
from flowpop.validation.outside_draws import judge_outside_draws
from flowpop.validation.survey import Survey, surveyed

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class Analysis(Inputs):
    """A population analysis: events, injections, a model and its priors.

    Build one from a configuration file with `from_toml`, or from objects in memory. `Inputs` lists
    the arguments. They are checked against each other at once, and any fault raises `InputError`.
    Then `run` infers the population.

    Examples:
        Simulate a small observing run, and ask how many signals its true population would give.

        >>> from flowpop.simulation.run import (
        ...     O3_LIKE, RunSettings, simulate_catalog, simulate_search
        ... )
        >>> settings = RunSettings(injections=20_000, samples=200, least_ifar_yr=1)
        >>> events = simulate_catalog(O3_LIKE, settings, seed=1).events
        >>> injections = simulate_search(settings, seed=1).injections
        >>> analysis = Analysis(events, injections, mass="power_law_peak", device="cpu")
        >>> expected = analysis.likelihood(exact=True).terms(O3_LIKE).expected
        >>> 40 < expected.item() < 60
        True
    """

    _reached: list[loop.Position] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        try:
            self.prior, self.log_reference  # noqa: B018
            if self.settings.sampler == "multinest":
                self.settings.multinest.require()
        except InputError as error:
            if "file" not in self.origin or str(error).startswith(self.origin["file"]):
                raise
            raise InputError(f"{self.origin['file']}: {error}") from None

    def __repr__(self) -> str:
        return f"<Analysis of {len(self.names)} events, with {self.prior.dimension} parameters>"

    def _repr_html_(self) -> str:
        from flowpop.results.notebook import analysis_in_html  # It imports matplotlib.

        found = self.data.injections
        data = (
            f"{len(self.names):,} events and {len(found.samples):,} found injections at IFAR > "
            f"{found.ifar_threshold_yr:g} yr, from {found.analysis_time_yr:.3g} yr."
        )
        return analysis_in_html(data, self.model.describe(), self.prior.to_spec())

    @classmethod
    def from_toml(
        cls,
        path: str | Path,
        device: Device = None,
        *,
        seed: int | None = None,
        ifar_threshold_yr: float | None = None,
        progress: Progress | None = None,
    ) -> "Analysis":
        """Read an analysis, and the data files that it names, from a configuration file.

        Args:
            path: The TOML file. Paths inside it are relative to its folder.
            device: Where to compute, such as "cpu" or "cuda". By default it is CUDA when present.
            seed: Replaces the file's seed.
            ifar_threshold_yr: Replaces the file's threshold on the inverse false-alarm rate.
            progress: Is called with the name of each stage and the fraction of it that is done.
                By default a long job prints a line now and then.
        """
        path, device = Path(path), resolve_device(device)
        config = loading.read_configuration(path, seed, ifar_threshold_yr)
        arguments, catalog = loading.read_inputs(config, path)
        if ifar_threshold_yr is not None:
            require_ifars(catalog.events)
        arguments |= {"device": device, "progress": progress or WhenSlow()}
        stated = loading.stated_reference(config, path)
        if config.triggers is None:
            stored = loading.stored_reference(catalog)
            return cls(**arguments, reference=loading.agreed_reference(stated, stored, path))
        if "p_astro" in catalog.table:
            raise InputError(f"{path}: give p_astro in {catalog.source} or [triggers], not both.")
        if len(catalog.events) == len(catalog.table):
            # Every other fault should show before the flows are trained.
            trial: dict[str, Any] = {**arguments, "all_candidates_real": True}
            cls(**trial, reference=stated)
        return cls(**with_triggers(config, path, catalog, stated, arguments))

    def replace(self, **changes: Any) -> "Analysis":
        """A copy of this analysis with some arguments changed. No file is read again.

        Args:
            **changes: Any arguments of `Analysis`, such as `spin="gwtc3_default"`. Each replaces
                the old value, except `inference`, whose other settings are kept.
        """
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

    def choice(self, state_dir: Path | None = None) -> Sums:
        """How this analysis computes its fast likelihood.

        The first call takes some seconds: it locates the posterior, fits the fast sums there, and
        trains a network if one is asked for. If `run` has to refine those sums, later calls give
        the refined ones. Under `max_variance = "auto"` their limit is the one that `run` chose, and
        until then the ceiling.

        Args:
            state_dir: A folder from which an interrupted call can continue.
        """
        return self._position(state_dir).offered

    @property
    def study(self) -> Study:
        """The analysis as the sums and the certificate take it, with faint candidates pooled."""
        return self.beginning[0]

    @cached_property
    def beginning(self) -> tuple[Study, Chains | None]:
        """The `study`, and the chains from which a run goes on, or None for the prior."""
        return loop.begin(self.unpooled_study(), self.settings)

    def _position(self, state_dir: Path | None) -> loop.Position:
        """Where a run stands once it has the latest sums."""
        if not self._reached:
            self._reached.append(loop.start(*self.beginning, self.settings, state_dir))
        return self._reached[0]

    def likelihood(self, exact: bool = False) -> Likelihood:
        """The population likelihood, to evaluate at hyper-parameters of your own.

        Args:
            exact: Sum over every sample and injection in double precision. Otherwise the fast
                likelihood is returned, which takes some seconds to prepare on the first call.
        """
        if not exact:
            return self.choice().everywhere
        limit = self.choice().limit if self._reached else self.exact.max_variance
        return dataclasses.replace(self.exact, max_variance=limit)

    def problem(self) -> Problem:
        """The fast posterior as a torch function on the unit cube, for a sampler in torch."""
        return dataclasses.replace(loop.problem(self.choice()), progress=silent)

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
        evidence = log_evidence, log_evidence_error
        judged = judge_outside_draws(self.study, self._surveyed, draws, weights, evidence)
        result = record(self, self.choice(), judged, time.perf_counter() - start)
        result.provenance["inference"]["sampler"] = "external"
        return result

    def _surveyed(self) -> tuple[Sums, Survey | None]:
        """The sums of `target()`, and draws that show what their limit removes."""
        position = self._position(None)
        if position.survey or position.offered.limit == self.study.ceiling:
            return position.offered, position.survey
        check = position.sums.check(loop.locate(position, self.settings, None)[0])
        return position.offered, surveyed(position.sums, check.fast, check.true)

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
        """Sample the posterior with the fast likelihood, and check it against the exact one.

        Args:
            state_dir: A folder for the sampler's state. With it, a run that was killed continues
                where it stopped when it is called again.

        Returns:
            The weighted posterior draws, the evidence and the certificate. Look at
            `result.certificate.status` before you use it.
        """
        self._require_sampled()
        start = time.perf_counter()
        folder = None if state_dir is None else Path(state_dir)
        position, judged = loop.finish(self._position(folder), self.settings, folder)
        self._reached[0] = position
        result = record(self, position.sums, judged, time.perf_counter() - start)
        if not result.certificate.passed:
            status = result.certificate.status
            logger.warning("The result is %s, not certified. Its verdict says why.", status)
        return result

    def validate(self) -> Accuracy:
        """Measure the fast likelihood's errors, over the prior and over a short run's posterior."""
        return measure_accuracy(self._position(None), self.settings)

    def train_vt(self, state_file: Path | None = None) -> VTEmulator:
        """Train a network for VT(λ). It serves this model, these injections and these priors.

        Args:
            state_file: A file from which an interrupted training can continue.
        """
        if self.model.has_arrays:
            raise InputError("A VT emulator cannot be trained for a binned model, or other arrays.")
        folder = state_file and state_file.with_name(f"{state_file.name}.posterior")
        rough = RoughSums.of(self.study, InjectionSum(self.study))
        points, _ = loop.locate(loop.Position(rough), self.settings, folder)
        emulator = new_vt(self.study, points, guide_around(rough.posterior, points), state_file)
        if folder:
            discard_state(folder)
        return emulator

    def train_pdet(self, state_file: Path | None = None) -> PDetEmulator:
        """Train a network for the detection probability. It serves any model on these injections.

        Args:
            state_file: A file from which an interrupted training can continue.
        """
        return new_pdet(self.study, state_file, self.settings.seed)

    def sweep(
        self, thresholds_yr: Sequence[float], state_dir: str | Path | None = None
    ) -> list[Result]:
        """Run the analysis at several thresholds, to see what the marginal events add.

        Args:
            thresholds_yr: Thresholds on the inverse false-alarm rate, in years. None may be below
                the one at which the events were read.
            state_dir: As for `run`.

        Returns:
            A result for each threshold, in the same order.
        """
        variations = [self.replace(ifar_threshold_yr=threshold) for threshold in thresholds_yr]
        return [
            one.run(state_dir and Path(state_dir) / f"{one.ifar_threshold_yr:g}")
            for one in variations
        ]

    def influence(self, result: Result, rerun: bool = True) -> pd.DataFrame:
        """How far each event moves each parameter's mean, in posterior standard deviations.

        The posterior without an event comes from reweighting the draws of `result`.

        Args:
            result: A result of this analysis.
            rerun: Run the analysis again without an event where reweighting is unreliable.

        Returns:
            A row for each event, the most influential first.
        """
        require_own_result(self, result)
        return leave_one_out(result, self._run_without if rerun else None, self.progress)

    def leave_one_out(self, result: Result) -> LeaveOneOut:
        """The leave-one-out score, with a run without each event that reweighting cannot leave out.

        Args:
            result: A result of this analysis.
        """

        def rerun(index: int) -> tuple[Result, Array]:
            other = self._run_without(result.single_events["name"].iloc[index])
            terms = self.likelihood().terms(other.hyper(slice(None)))
            return other, terms.event_log_likelihood[:, index].cpu().numpy()

        require_own_result(self, result)
        return leave_one_out_score(result, rerun)

    def _run_without(self, name: str) -> Result:
        return self.replace(events=[e for e in self.data.events if e.name != name]).run()
