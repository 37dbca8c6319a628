"""The fast likelihoods: which one a study gets, and how each is improved when it falls short."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from flowpop.analysis.study import Study
from flowpop.data.samples import Samples
from flowpop.emulators.pdet import PDetEmulator
from flowpop.emulators.pdet_selection import ensemble_mean, quadrature_sets
from flowpop.emulators.vt import VTEmulator
from flowpop.files import fingerprint
from flowpop.integrals.base import Evaluator, Integrand, SampleSet, side_by_side
from flowpop.integrals.exact import Exact
from flowpop.integrals.fastest import fastest
from flowpop.integrals.grid import factorises
from flowpop.integrals.separable import Separable
from flowpop.likelihood import Likelihood
from flowpop.population.priors import Hyper


@dataclass(frozen=True, eq=False)
class FastPath:
    """`selection` names the evaluator of VT. Nodes go where the model is rough at `guide`."""

    study: Study
    selection: str
    guide: Hyper
    emulator: VTEmulator | PDetEmulator | None = None
    refinement: float = 1.0
    batch: int = 1024

    @classmethod
    def direct(cls, study: Study) -> "FastPath":
        """The quickest path that needs no training."""
        return cls(
            study, "grid" if factorises(study.model, study.guide) else "separable", study.guide
        )

    def __str__(self) -> str:
        return f"{self.selection} ({self.emulator.source})" if self.emulator else self.selection

    @cached_property
    def likelihood(self) -> Likelihood:
        study, emulator = self.study, self.emulator
        if self.selection == "exact":
            return study.exact
        if emulator is None:
            return study.likelihood(self._evaluator([*study.event_sets, study.injection_set]))
        events = self._evaluator(study.event_sets)
        if isinstance(emulator, VTEmulator):
            return study.likelihood(
                side_by_side(events, emulator.evaluator(study.device)), emulator.box
            )
        return study.likelihood(
            side_by_side(events, ensemble_mean(self._evaluator(self._quadrature)))
        )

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
        network = self.emulator.network.state_dict().values() if self.emulator else ()
        arrays = (tensor.cpu().numpy() for tensor in (*network, *self.guide.values()))
        return fingerprint(self.study.key, self.selection, self.refinement, *arrays)

    def refined(self, posterior: Hyper) -> "FastPath":
        """Twice the nodes, placed for `posterior` and, in case that is wrong, for the prior."""
        step = max(len(posterior["rate"]) // 96, 1)
        guide = {
            name: torch.cat([posterior[name][::step].cpu(), values[:32]])
            for name, values in self.study.guide.items()
        }
        return replace(self, guide=guide, refinement=2 * self.refinement)

    @cached_property
    def _quadrature(self) -> list[SampleSet]:
        assert isinstance(self.emulator, PDetEmulator)
        threshold = self.study.injections.ifar_threshold_yr
        return quadrature_sets(
            self.emulator, self.study.model, self.guide, threshold, self.refinement
        )

    def _evaluator(self, sets: list[SampleSet]) -> Evaluator:
        arguments = (
            Integrand(self.study.model, sets),
            self.study.device,
            self.guide,
            self.refinement,
        )
        return (
            Separable(*arguments)
            if self.selection == "separable"
            else fastest(*arguments, self.batch)
        )
