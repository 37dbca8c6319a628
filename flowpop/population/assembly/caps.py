"""Drawing a parameter only up to the cap that a constraint sets, so that no sampler meets a wall.

A posterior may pile up against a constraint, as that of the Default spins does. Many of the SMC's
proposals then fall outside, and the trajectories of NUTS end there after a few steps.
"""

import torch
from torch import Tensor

from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, JointPrior, Uniform

# Where the cap is below the whole prior, no value is allowed. This keeps the logarithm finite.
_LEAST_SHARE = 1e-9


class CappedCube:
    """A unit cube in which a capped parameter's coordinate spans only the values below its cap.

    That is so if its prior is uniform between two numbers, and no other prior depends on it.
    """

    def __init__(self, model: PopulationModel, prior: JointPrior) -> None:
        self._parts, self._prior = model.parts, prior
        needed = {name for own in prior.priors.values() for name in own.needs}
        uniform = (
            n for n, own in prior.priors.items() if isinstance(own, Uniform) and not own.needs
        )
        self._may_be_capped = set(uniform) - needed

    def transform(self, points: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The hyper-parameters at `points`, and the logarithm of the prior's density there."""
        hyper, log_density = self._prior.transform(points), torch.zeros_like(points.sum(1))
        for name, share in self._shares(hyper).items():
            low, _ = self._prior.box[name]
            hyper[name] = low + share * (hyper[name] - low)
            log_density = log_density + share.log()
        return hyper, log_density

    def uncapped(self, points: Tensor) -> Tensor:
        """The points of the prior's own cube that give the same hyper-parameters."""
        moved = points.clone()
        for name, share in self._shares(self._prior.transform(points)).items():
            moved[:, self._prior.sampled.index(name)] *= share
        return moved

    def _shares(self, hyper: Hyper) -> dict[str, Tensor]:
        """How much of each capped parameter's prior lies below its cap."""
        shares = {}
        for name, cap in (item for part in self._parts for item in part.caps(hyper).items()):
            if name in self._may_be_capped:
                low, high = self._prior.box[name]
                shares[name] = ((cap - low) / (high - low)).clamp(_LEAST_SHARE, 1)
        return shares
