"""VT for any model from the p_det emulator, by quadrature through the ordinary evaluators."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from flowpop.data.samples import Samples
from flowpop.emulators.quadrature import Proposal
from flowpop.integrals.base import Evaluator, Integrals, SampleSet, selection_tolerance
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper

if TYPE_CHECKING:
    from flowpop.emulators.pdet import PDetEmulator

_POINTS = 2**16
_PILOT = 2**14


def quadrature_sets(
    emulator: "PDetEmulator",
    model: PopulationModel,
    guide: Hyper,
    ifar_threshold_yr: float | None = None,
    refinement: float = 1.0,
    event_count: int = 60,
) -> list[SampleSet]:
    """A weighted set for each member, gathered where the populations of `guide` are detected.

    Each has points of its own, so that the members' spread holds the quadrature's error too.
    """
    emulator.require_cover(model)
    guide = {name: values[:: -(-len(values) // 96)] for name, values in guide.items()}
    proposal = Proposal.of(emulator.card, model.support)

    def detected(count: int, member: int) -> Samples:
        points = proposal.draw(count, seed=member)
        columns = {name: torch.from_numpy(v).float() for name, v in points.coordinates.items()}
        chance = emulator.members(columns, ifar_threshold_yr)[member]
        return replace(points, weight=chance.double().numpy())

    for _ in range(3):
        pilot = detected(_PILOT, 0)
        summands = model.density(pilot.coordinates, guide).detach().numpy()
        summands = summands * (pilot.weight / pilot.prior)[:, None]
        shares = (summands / (summands.sum(0) + 1e-300)).sum(1)
        if shares.any():
            proposal = proposal.adapted(pilot, shares)
    # Per-sample evaluators pay for every point, and spins are smooth enough to need fewer.
    count = (_POINTS if model.has_isotropic_spins else _POINTS // 2) * 2 ** round(
        np.log2(refinement)
    )
    tolerance = 2 * selection_tolerance(event_count)
    scale = emulator.card["analysis_time_yr"] / count
    return [
        SampleSet(detected(count, n), scale, count, emulator.source, tolerance, wide=True)
        for n in range(len(emulator.network.mlp))
    ]


def ensemble_mean(members: Evaluator) -> Evaluator:
    """One VT from the members', with their spread standing in for the Monte Carlo variance."""

    def evaluate(hyper: Hyper) -> Integrals:
        log_values = members(hyper).log_value
        floored = log_values.clamp(min=-1e4)
        mean = floored.logsumexp(1, keepdim=True) - np.log(floored.shape[1])
        spread = (floored - mean).exp().var(1, keepdim=True)
        return Integrals(torch.where(mean > -9e3, mean, -torch.inf), spread)

    return evaluate
