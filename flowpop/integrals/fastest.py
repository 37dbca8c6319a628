"""The quickest evaluator that a model's structure allows."""

import torch

from flowpop.integrals.base import Evaluator, Integrand
from flowpop.integrals.grid import Grid, factorises
from flowpop.integrals.placement import Guide
from flowpop.integrals.separable import Separable


def fastest(
    integrand: Integrand,
    device: torch.device,
    guide: Guide,
    refinement: float = 1.0,
    batch: int = 1024,
) -> Evaluator:
    if factorises(integrand.model, guide.hyper):
        return Grid(integrand, device, guide, refinement, batch)
    return Separable(integrand, device, guide.hyper, refinement)
