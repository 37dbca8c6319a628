"""A change of coordinates that straightens the ridge between an array and the scale of its prior.

Such an array is its scale σ times a map of unit normals, and a sampler moves those normals. That
suits the directions which the data leave free. But where the data fix the array, the normals must
shrink as 1/σ. That makes a curved ridge, along which chains are ten times slower than elsewhere.

If the data give a direction the precision h, its normal has the width 1/√(1 + σ²h). So it is
sampled in units of that width. This is partial centring (Papaspiliopoulos et al., arXiv:0708.3797).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.samplers.base import ScaledArray
from flowpop.samplers.metric import steepest_directions
from flowpop.samplers.probit import to_cube


class Visits(NamedTuple):
    """Points (..., dimension), the log density there (...), and its gradients."""

    points: Tensor
    log_density: Tensor
    gradients: Tensor


class Centring(NamedTuple):
    """The map from centred coordinates to probit ones.

    Attributes:
        arrays: The arrays whose scale is sampled.
        axes: Orthonormal directions, each within one array, (dimension, directions).
        pivots: The logarithms of the scales at which the map changes nothing, (arrays,).
        shares: The data's share σ²h / (1 + σ²h) of each direction's precision at those scales,
            (arrays, directions). It is 0 for the directions of other arrays.
        power: That of the precision which gives the unit. The inverse map has the opposite one.
    """

    arrays: Sequence[ScaledArray]
    axes: Tensor
    pivots: Tensor
    shares: Tensor
    power: float = -0.5

    @classmethod
    def none(cls, like: Tensor) -> "Centring":
        """The identity, for points such as `like` (dimension,)."""
        return cls((), like.new_zeros(len(like), 0), like.new_zeros(0), like.new_zeros(0, 0))

    @classmethod
    def fit(cls, arrays: Sequence[ScaledArray], visits: Visits) -> "Centring":
        """The map that suits some draws of the posterior, (draw, chain) in probit coordinates."""
        points, gradients = visits.points.flatten(0, 1), visits.gradients.flatten(0, 1)
        if not arrays:
            return cls.none(points[0])
        log_scales = _log_scales(arrays, points)
        pivots, axes, shares = log_scales.mean(0), [], []
        for array, scale in zip(arrays, (log_scales - pivots).exp().T, strict=True):
            # The prior's gradient is −point, so the rest is the likelihood's. It grows with σ.
            pulls = torch.zeros_like(points)
            pulls[:, array.coordinates] = (gradients + points)[:, array.coordinates] / scale[
                :, None
            ]
            pulls = pulls - pulls.mean(0)
            axes.append(steepest_directions(pulls)[:, : array.size])
            # In a direction with the share c, that gradient has the variance c² / (1 − c).
            variance = (pulls @ axes[-1]).square().mean(0)
            shares.append(2 / (1 + (1 + 4 / variance).sqrt()))
        return cls(arrays, torch.cat(axes, 1), pivots, torch.block_diag(*shares))

    @property
    def inverse(self) -> "Centring":
        """The map from probit coordinates to centred ones."""
        return self._replace(power=-self.power)

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor | float]:
        """Where `points` (..., dimension) go, and the logarithm of the Jacobian there."""
        if not len(self.pivots):
            return points, 0.0
        growth = (2 * (_log_scales(self.arrays, points) - self.pivots)).expm1()
        log_factors = self.power * (growth @ self.shares).log1p()
        return points + (points @ self.axes * log_factors.expm1()) @ self.axes.T, log_factors.sum(
            -1
        )

    def carry(self, visits: Visits) -> Visits:
        """Where `visits` go, with their log density and its gradient in the new coordinates."""
        moved, log_jacobian = self(visits.points)
        with torch.enable_grad():
            tracked = moved.detach().requires_grad_()
            back, log_jacobian_back = self.inverse(tracked)
            total = (back * visits.gradients).sum(-1) + log_jacobian_back
            (gradients,) = torch.autograd.grad(total.sum(), tracked)
        return Visits(moved, visits.log_density - log_jacobian, gradients)


def _log_scales(arrays: Sequence[ScaledArray], points: Tensor) -> Tensor:
    scales = [array.scale(to_cube(points[..., array.scale_coordinate])) for array in arrays]
    return torch.stack(scales, -1).log()
