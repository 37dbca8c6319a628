"""Finding the parameters that move a step of the density, such as a hard upper mass."""

import torch
from torch import Tensor

from flowpop.population.component import axes_of, product
from flowpop.population.coordinates import as_columns
from flowpop.population.domain import Domain
from flowpop.population.model import PopulationModel
from flowpop.population.priors import JointPrior

_TRIALS = 512
# After so many, a smooth change has shrunk by 10⁸, and a jump not at all.
_HALVINGS = 26


@torch.no_grad()
def step_parameters(model: PopulationModel, prior: JointPrior) -> list[str]:
    """The sampled parameters in which the density at some source jumps.

    Each trial moves one parameter between two prior draws, at a source of its own, and keeps
    halving the interval towards the larger change. Only at a jump does the change not shrink.
    """
    hyper, domain = prior.sample(_TRIALS), Domain(model.support, fineness=1)
    axes = set().union(*model.axes(hyper))
    columns = {axis: x.T for axis, x in as_columns(model.places(_TRIALS), axes).items()}

    def jumps(name: str) -> bool:
        def density(values: Tensor) -> Tensor:
            moved = hyper | {name: values}
            parts = (part for part in model.parts if name in (*part.priors, *part.sources.values()))
            factors = [f for part in parts for f in part.factors(moved, domain) if axes_of([f])]
            return product(factors, columns).expand(1, _TRIALS)[0]

        low, high = hyper[name], hyper[name].roll(1)
        at_low, at_high = density(low), density(high)
        first_change = (at_high - at_low).abs()
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            at_middle = density(middle)
            lower = (at_middle - at_low).abs() > (at_high - at_middle).abs()
            low, at_low = torch.where(lower, low, middle), torch.where(lower, at_low, at_middle)
            high, at_high = torch.where(lower, middle, high), torch.where(lower, at_middle, at_high)
        change = (at_high - at_low).abs()
        kept = (change > 1e-2 * first_change) & (change > 1e-2 * at_low.maximum(at_high))
        return bool((kept & (change > 1e-30 * first_change.nanmedian())).sum() > _TRIALS // 100)

    # A cosmology moves the samples across every step, the support's edges among them.
    moving = model.frame.names if model.frame else ()
    return [name for name in prior.sampled if name in moving or (name != "rate" and jumps(name))]
