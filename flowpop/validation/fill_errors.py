"""How far the errors of the flow behind `fill_posteriors` move a posterior.

Every filled candidate has its samples from the same flow, so their errors add up and do not average
out. Each member of the ensemble saw half of the injections, and so differs from the ensemble about
as much as that differs from the truth. The posterior is reweighted to each member.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.data.samples import Event
from flowpop.devices import full_precision
from flowpop.integrals.integrand import Integrand, SampleSet
from flowpop.integrals.integrator import integrate
from flowpop.integrals.reduction import pick_rows
from flowpop.pastro.filling import Filling
from flowpop.population.priors import Hyper
from flowpop.sums.base import Sums
from flowpop.sums.empty_bins import without_empty_bins
from flowpop.validation.certificate import MAX_MEDIAN_SHIFT, Finding
from flowpop.validation.errors import MonteCarloError, sum_of_squares
from flowpop.validation.propagation import ramp

# So many candidates stand for all, with so many samples from each member.
_CANDIDATES, _SAMPLES = 256, 512
# The flow is refused if a quantile of its posteriors is off by more than this.
_MOST_MISFIT = 0.05
# A few hundred draws show a median's shift only as that of the quantiles between these levels.
_WINDOW = 0.25, 0.75


class FillError(NamedTuple):
    """What each member of the ensemble would change, were it used alone.

    Attributes:
        log_evidence: The shift of ln Z, (members,).
        medians: The rms shift of each median.
        findings: Any reason not to trust the filled samples.
    """

    log_evidence: Array
    medians: dict[str, float]
    findings: list[Finding]

    def added_to(self, error: MonteCarloError) -> MonteCarloError:
        """`error`, with these errors in it. Other injections would give another flow too."""
        sketch, members = error.sketch.copy(), len(self.log_evidence)
        sketch[:, :members] += self.log_evidence / math.sqrt(members)
        medians = {name: math.hypot(x, self.medians[name]) for name, x in error.medians.items()}
        return MonteCarloError(math.sqrt(sum_of_squares(sketch)), medians, sketch)


@torch.no_grad()
@full_precision()
def fill_error(
    filling: Filling,
    events: Sequence[Event],
    p_astro: Array,
    sums: Sums,
    hyper: Hyper,
    values: Mapping[str, Array],
) -> FillError:
    """Measure the flow's errors.

    Args:
        filling: The flow.
        events: The candidates that it filled.
        p_astro: Their p_astro under the posterior, (events,).
        sums: The run's sums.
        hyper: Equally weighted draws of the posterior.
        values: The quantities whose medians are wanted, at those draws.
    """
    rows, chance, _ = pick_rows(p_astro, np.array([0, len(events)]), _CANDIDATES, pad_to=1)
    chosen = [events[row] for row in rows]
    members = filling.members_samples([event.name for event in chosen], _SAMPLES)
    shared = sorted(set(members[0]).intersection(*members))
    changes = torch.zeros(len(members), len(hyper["rate"]), dtype=torch.float64)
    for change, samples in zip(changes, members if shared else (), strict=False):
        own = [replace(chosen[index], samples=samples[index]) for index in shared]
        change += _event_terms(own, sums, hyper).cpu() @ torch.tensor(1 / chance[shared])
    changes = (changes - changes.mean(0)).nan_to_num(0, 0, 0)

    even = torch.full_like(changes[0], 1 / changes.shape[1])
    moves = changes.softmax(1) - even
    medians = {
        name: (moves @ ramp(own, even, _WINDOW)).square().mean().sqrt().item()
        for name, own in values.items()
    }
    shifts = {name: medians[name] / own.std() for name, own in values.items() if np.ptp(own)}
    log_evidence = (changes.logsumexp(1) - math.log(len(even))).numpy()
    return FillError(log_evidence, medians, _findings(shifts, filling.flow.misfit))


def _event_terms(events: Sequence[Event], sums: Sums, hyper: Hyper) -> Tensor:
    """Each event's term of ln L, (draws, events). Its samples' prior is the reference itself."""
    study, cosmology = sums.study, sums.study.injections.cosmology
    converted = (replace(one, samples=one.samples.in_cosmology(cosmology)) for one in events)
    sets = [SampleSet.of_event(one, study.injections) for one in converted]
    rows = without_empty_bins(
        Integrand.of(study.model, sets, study.prior.sample(1)), study.found.integrand
    )
    ratios = integrate(sums.full.events.on(rows), hyper).log_value.exp() * hyper["rate"][:, None]
    p_astro = ratios.new_tensor([one.p_astro for one in events])
    return (p_astro * ratios + 1 - p_astro).log()


def _findings(shifts: Mapping[str, float], misfit: float) -> list[Finding]:
    findings, advice = [], "Give more injections, or posterior samples for more candidates."
    if large := {name: float(x) for name, x in shifts.items() if x > MAX_MEDIAN_SHIFT}:
        worst = max(large, key=large.__getitem__)
        message = (
            f"The errors of the filled posteriors move the median of {worst} by "
            f"{large[worst]:.1f} standard deviations. {advice}"
        )
        findings.append(Finding("rough_filling", large, message, True))
    if misfit > _MOST_MISFIT:
        message = (
            "The filled posteriors fail on injections that their flow did not see: a quantile is "
            f"off by over {misfit:.2f}. Raise steps under [triggers.fill]."
        )
        findings.append(Finding("misfit_filling", {"filled posteriors": misfit}, message, True))
    return findings
