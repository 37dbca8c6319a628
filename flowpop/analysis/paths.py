"""The fast likelihoods: which one a study gets, and how each is improved when it falls short."""

from dataclasses import dataclass, replace
from functools import cached_property

from flowpop.analysis.study import Study
from flowpop.data.samples import Samples
from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.pdet_selection import ensemble_mean, quadrature_sets
from flowpop.emulators.vt import VTEmulator
from flowpop.files import fingerprint
from flowpop.integrals.base import Evaluator, Integrand, SampleSet, side_by_side
from flowpop.integrals.exact import Exact
from flowpop.integrals.fastest import fastest
from flowpop.integrals.placement import Guide
from flowpop.integrals.separable import Separable
from flowpop.likelihood import Likelihood
from flowpop.population.priors import Hyper
from flowpop.samplers.scout import POINTS, scout

_GUIDE_DRAWS = 768
_PRIOR_STRICTNESS = 0.04


@dataclass(frozen=True, eq=False)
class FastPath:
    """`selection` names the evaluator of VT. `posterior` is where it must be most accurate."""

    study: Study
    selection: str
    emulator: VTEmulator | PDetEmulator | None = None
    posterior: Hyper | None = None
    refinement: float = 1.0
    batch: int = 1024

    @classmethod
    def direct(cls, study: Study) -> "FastPath":
        """The quickest path that needs no training."""
        return cls(study, "grid" if study.factorises else "separable")

    def __str__(self) -> str:
        return f"{self.selection} ({self.emulator.source})" if self.emulator else self.selection

    @cached_property
    def guide(self) -> Guide:
        """Strict near the posterior, which a coarse grid scouts out, and loose over the prior."""
        study, posterior = self.study, self.posterior
        wide = (study.prior_draws, _PRIOR_STRICTNESS)
        if (
            posterior is None
            and study.factorises
            and self.selection != "separable"
            and study.prior.sampled
        ):
            coarse = study.on_cube(self._likelihood(Guide.of(wide), 1.0))
            start = study.prior.sample_cube(POINTS).to(study.device)
            posterior = coarse.hyper(scout(coarse, start).to(study.device))
        return Guide.of(wide) if posterior is None else Guide.of(wide, (posterior, 1.0))

    @cached_property
    def likelihood(self) -> Likelihood:
        return (
            self.study.exact
            if self.selection == "exact"
            else self._likelihood(self.guide, self.refinement)
        )

    def _likelihood(self, guide: Guide, refinement: float) -> Likelihood:
        study, emulator = self.study, self.emulator

        def evaluator(sets: list[SampleSet]) -> Evaluator:
            integrand = Integrand(study.model, sets)
            if self.selection == "separable":
                return Separable(integrand, study.device, guide.hyper, refinement)
            return fastest(integrand, study.device, guide, refinement, self.batch)

        if emulator is None:
            return study.likelihood(evaluator([*study.event_sets, study.injection_set]))
        events = evaluator(study.event_sets)
        if isinstance(emulator, VTEmulator):
            return study.likelihood(
                side_by_side(events, emulator.evaluator(study.device)), emulator.box
            )
        return study.likelihood(side_by_side(events, ensemble_mean(evaluator(self._quadrature))))

    @property
    def with_exact_quadrature(self) -> Likelihood:
        """Exact sums over the events and over p_det's points: the judge where injections fail."""
        selection = Exact(Integrand(self.study.model, self._quadrature), self.study.device)
        return self.study.likelihood(
            side_by_side(self.study.exact_events, ensemble_mean(selection))
        )

    @property
    def detected(self) -> Samples:
        """Weighted sources that the search finds."""
        from_pdet = isinstance(self.emulator, PDetEmulator)
        return self._quadrature[0].samples if from_pdet else self.study.injections.samples

    @property
    def key(self) -> str:
        weights = self.emulator.network.state_dict().values() if self.emulator else ()
        arrays = (tensor.cpu().numpy() for tensor in (*weights, *(self.posterior or {}).values()))
        return fingerprint(self.study.key, self.selection, self.refinement, *arrays)

    def refined(self, posterior: Hyper) -> "FastPath":
        """Twice as fine, and tuned to `posterior`."""
        thinned = {name: values[:_GUIDE_DRAWS].cpu() for name, values in posterior.items()}
        return replace(self, posterior=thinned, refinement=2 * self.refinement)

    @cached_property
    def _quadrature(self) -> list[SampleSet]:
        assert isinstance(self.emulator, PDetEmulator)
        study = self.study
        return quadrature_sets(
            self.emulator,
            study.model,
            self.guide.hyper if self.posterior else study.prior_draws,
            study.injections.ifar_threshold_yr,
            self.refinement,
            len(study.events),
        )
