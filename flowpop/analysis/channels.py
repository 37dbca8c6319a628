"""What a result gains if its population has channels: branching fractions, and their errors."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.special import logsumexp, softmax

from flowpop.cosmology import Array
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, select
from flowpop.population.summaries.rates import subpopulation_volumes
from flowpop.population.synthesis.emulator import CENTRAL, FIRST_RESAMPLED
from flowpop.results.possible import quoted_rates
from flowpop.results.result import Result
from flowpop.results.statistics import equally_weighted, quantiles
from flowpop.sums.base import Sums
from flowpop.validation.certificate import Certificate, Finding
from flowpop.validation.channel_errors import (
    ChannelSums,
    channel_findings,
    median_shifts,
    table_and_blur,
)
from flowpop.validation.judging import Judged

# The posterior draws that are reweighted to each further flow.
_DRAWS = 512


class ChannelRecord:
    """The channels' part of one result.

    Args:
        sums: The run's sums.
        judged: Its posterior.

    Attributes:
        fractions: Each sub-population's share of all mergers and of the detections, at every draw.
    """

    def __init__(self, sums: Sums, judged: Judged) -> None:
        self._model, self._judged = sums.study.model, judged
        self._rows = equally_weighted(judged.weights.cpu().numpy(), _DRAWS)
        self._hyper = select(judged.fast.hyper, torch.as_tensor(self._rows))
        self._sums = ChannelSums.of(
            sums.full.events.integrand, sums.detected.integrand, self._hyper
        )
        everywhere = judged.fast.hyper
        self.fractions = _fractions(self._model, everywhere, self._sums.of_detections(everywhere))

    def added_to(self, result: Result) -> Result:
        """`result` with the errors and the findings that come from its channels."""
        model, events = self._model, list(result.events["name"])
        count = FIRST_RESAMPLED + min(one.card.resamples for one in model.channels.values())
        log_ratios, chances, derived = self._under_members(count)
        drawn = {name: np.tile(x[self._rows], (count, 1)) for name, x in result.draws.items()}
        errors = {
            name: table_and_blur(median_shifts(values, log_ratios))
            for name, values in (drawn | derived).items()
        }
        in_deviations = {n: errors[n] / x[0].std() for n, x in drawn.items() if np.ptp(x[0])}
        extrapolated = dict(zip(events, self._sums.extrapolated(self._hyper).tolist(), strict=True))
        findings = channel_findings(model, in_deviations, extrapolated)

        evidences = logsumexp(log_ratios, axis=1)
        errors["log_evidence"] = table_and_blur(evidences[1:] - evidences[0])
        means = np.einsum("mked,md->mke", chances, softmax(log_ratios, axis=1))
        of_members = np.hypot(*table_and_blur(means[1:] - means[0]))
        names = [f"{name}_probability_error" for name in result.subpopulations]
        return replace(
            result,
            log_evidence_error=math.hypot(result.log_evidence_error, *errors["log_evidence"]),
            certificate=with_findings(result.certificate, findings),
            events=result.events.assign(**dict(zip(names, of_members, strict=False))),
            simulation_errors=errors,
            other_flows={"rows": self._rows, "log_ratios": log_ratios},
            predicted_rates={
                name: quantiles(rates, result.weights)
                for name, rates in _predicted(model, self._judged.fast.hyper).items()
            },
        )

    def _under_members(self, count: int) -> tuple[Array, Array, dict[str, Array]]:
        """What each of `count` members of the ensemble makes of the draws.

        Returns:
            The log of its likelihood over the first member's, (members, draws); each event's chance
            of coming from each sub-population, (members, sub-populations, events, draws); and the
            quantities that follow from the parameters, each (members, draws).
        """
        hyper, terms = self._hyper, self._judged.terms
        p_astro, expected = (x.cpu().numpy()[self._rows].T for x in (terms.p_astro, terms.expected))
        events, detections, derived = [], [], []
        for member in range(count):
            model = self._model.with_member(member)
            sums = self._sums if member == CENTRAL else self._sums.with_model(model, hyper)
            events.append(sums.of_events(hyper))
            detections.append(sums.of_detections(hyper))
            rates = _predicted(model, hyper)
            derived.append(
                quoted_rates(model, hyper)
                | _fractions(model, hyper, detections[-1])
                | {f"{n}_predicted_rate": x for n, x in rates.items()}
            )
        signals = p_astro * np.array(events) / events[0].sum(0).clip(min=1e-300)
        brackets = (signals.sum(1) + (1 - p_astro)).clip(min=1e-300)
        growth = np.sum(detections, 1) / detections[0].sum(0) - 1
        return (
            np.log(brackets).sum(1) - expected * growth,
            signals / brackets[:, None],
            {name: np.array([one[name] for one in derived]) for name in derived[0]},
        )


def _fractions(model: PopulationModel, hyper: Hyper, detections: Array) -> dict[str, Array]:
    if len(model.subpopulations) < 2:
        return {}
    counts = {"merger": subpopulation_volumes(model, hyper).numpy(), "detected": detections}
    return {
        f"{name}_{kind}_fraction": share
        for kind, own in counts.items()
        for name, share in zip(model.subpopulations, own / own.sum(0), strict=True)
    }


def _predicted(model: PopulationModel, hyper: Hyper) -> dict[str, Array]:
    """R(0) of each channel whose table has absolute yields."""
    return {
        n: one.predicted_rate(hyper) for n, one in model.channels.items() if one.card.is_absolute
    }


def with_findings(certificate: Certificate, findings: list[Finding]) -> Certificate:
    """`certificate` with further `findings`, which may make it "unreliable"."""
    changed = replace(
        certificate,
        findings=(*certificate.findings, *findings),
        notes=(*certificate.notes, *(one.message for one in findings)),
    )
    denials = " ".join(one.message for one in findings if one.denies)
    return (
        replace(changed, status="unreliable", verdict=denials)
        if denials and changed.passed
        else changed
    )
