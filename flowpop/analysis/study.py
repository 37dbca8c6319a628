"""Data, model and prior, checked against each other, and the exact likelihood that they define."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowpop.analysis.audit import listing
from flowpop.cube import CubeLikelihood
from flowpop.data.samples import Event, Injections
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.integrals.base import Evaluator, Integrand, SampleSet, side_by_side
from flowpop.integrals.exact import Exact
from flowpop.integrals.grid import factorises
from flowpop.likelihood import Likelihood
from flowpop.population.model import PopulationModel, as_hyper
from flowpop.population.priors import Box, Hyper, JointPrior
from flowpop.population.reference import Reference


@dataclass(frozen=True, eq=False)
class Study:
    """`events` and `injections` are cut at one threshold; `campaign` is the uncut injections."""

    events: Sequence[Event]
    injections: Injections
    campaign: Injections
    model: PopulationModel
    prior: JointPrior
    reference: Reference | None
    max_variance: float
    device: torch.device
    folder: Path

    @property
    def names(self) -> list[str]:
        return [event.name for event in self.events]

    @cached_property
    def p_astro(self) -> Tensor:
        values = [1.0 if event.p_astro is None else event.p_astro for event in self.events]
        return torch.tensor(values, dtype=torch.float64, device=self.device)

    @cached_property
    def event_sets(self) -> list[SampleSet]:
        """Samples where no injection was drawn get no weight, as those beyond z_max do."""
        sets = [SampleSet.of_event(event, len(self.events)) for event in self.events]
        if not self.injections.secondary_floors:
            return sets
        uncovered = self.injections.uncovered
        return [
            replace(
                one,
                samples=replace(one.samples, weight=one.samples.weight * ~uncovered(one.samples)),
            )
            for one in sets
        ]

    @property
    def injection_set(self) -> SampleSet:
        return SampleSet.of_injections(self.injections, len(self.events))

    @cached_property
    def prior_draws(self) -> Hyper:
        return self.prior.sample(192)

    @cached_property
    def factorises(self) -> bool:
        return factorises(self.model, self.prior_draws)

    @cached_property
    def log_reference(self) -> Tensor:
        """ln E(λ0) of each event, always by exact sums."""
        marginal = (self.p_astro > 0) & (self.p_astro < 1)
        log_reference = torch.zeros_like(self.p_astro)
        if self.reference is None:
            return log_reference
        populations = self.reference.populations(
            self.model.support, self.model.cosmology, self.folder
        )
        chosen = [event for event, keep in zip(self.events, marginal.tolist(), strict=True) if keep]
        if not chosen:
            return log_reference
        parts = []
        for model, values in populations:
            exact = Exact(
                Integrand(model, [SampleSet.of_event(event) for event in chosen]), self.device
            )
            parts.append(exact(as_hyper(values, self.device)).log_value[0] + np.log(values["rate"]))
        total = torch.stack(parts).logsumexp(0)
        if outside := [
            e.name for e, ok in zip(chosen, total.isfinite().tolist(), strict=True) if not ok
        ]:
            raise InputError(
                f"No sample of {listing(outside)} lies inside the reference population, so its "
                "p_astro cannot have come from that population."
            )
        return log_reference.masked_scatter(marginal, total)

    @cached_property
    def exact_events(self) -> Evaluator:
        return Exact(Integrand(self.model, self.event_sets), self.device)

    @cached_property
    def exact_selection(self) -> Evaluator:
        return Exact(Integrand(self.model, [self.injection_set]), self.device)

    @property
    def exact(self) -> Likelihood:
        return self.likelihood(side_by_side(self.exact_events, self.exact_selection))

    def likelihood(self, integrals: Evaluator, trained_box: Box | None = None) -> Likelihood:
        return Likelihood(
            integrals, self.prior, self.p_astro, self.log_reference, self.max_variance, trained_box
        )

    def on_cube(self, likelihood: Likelihood) -> CubeLikelihood:
        return CubeLikelihood(likelihood, self.p_astro.sum().item())

    @cached_property
    def data_key(self) -> str:
        """Equal for two studies exactly when their evidences can be compared."""
        ranked = sorted(range(len(self.events)), key=self.names.__getitem__)
        columns = [column for n in ranked for column in self.events[n].samples.columns().values()]
        constants = (
            torch.stack([self.p_astro, self.log_reference]).cpu().numpy()[:, ranked].round(6)
        )
        return fingerprint(*columns, constants, self.injections.fingerprint())

    @cached_property
    def key(self) -> str:
        """Changes whenever the exact likelihood or the prior does."""
        signature = self.model.signature(self.prior_draws).float().numpy()
        return fingerprint(
            self.data_key, self.names, signature, self.prior.to_spec(), self.max_variance
        )

    def explain_no_support(self) -> InputError:
        """Why the likelihood is zero over the whole prior."""
        with torch.no_grad():
            reached = self.exact.integrals(
                as_hyper(self.prior.sample(256), self.device)
            ).log_value.isfinite()
        lost = (~reached[:, :-1] & (self.p_astro == 1)).sum(0).tolist()
        if not reached[:, -1].any():
            return InputError(
                "No found injection lies inside the population, anywhere in the prior."
            )
        culprits = [
            name for name, count in zip(self.names, lost, strict=True) if count == max(lost)
        ]
        where = "all" if max(lost) == len(reached) else "much"
        return InputError(
            f"The likelihood is zero over the whole prior: in {where} of it no sample of "
            f"{listing(culprits)} lies inside the population. Widen the priors or remove the event."
        )
