"""A linear change of coordinates that makes a posterior nearly a unit normal: NUTS's mass matrix.

NUTS works in probit coordinates, in which the prior is a unit normal. Of the hundreds of directions
of a binned model, the data narrow only some dozens, and those are not along the axes. They are the
directions in which the gradient of ln L varies most, so a few hundred draws find them, where a full
covariance matrix would need many thousands.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Each direction adds to the cost of a step. Those past this many are hardly narrowed.
_MOST_DIRECTIONS = 128
_DRAWS_FOR_A_DIRECTION = 3
# Added to the diagonal of each covariance, as a share of it, so that it can be inverted.
_RIDGE = 1e-10
# A variance below this is rounding error, from chains that did not move.
_ROUNDING = 1e-20


class Metric(NamedTuple):
    """The map from the sampler's coordinates to probit ones.

    It stretches a vector along some orthonormal directions, and then scales each axis.

    Attributes:
        scale: The factor for each axis, (dimension,).
        directions: (dimension, directions).
        stretch: The factor for each direction, (directions,).
    """

    scale: Tensor
    directions: Tensor
    stretch: Tensor

    @classmethod
    def of_prior(cls, like: Tensor) -> "Metric":
        """The identity, for points such as `like` (dimension,)."""
        return cls(torch.ones_like(like), like.new_zeros(len(like), 0), like.new_zeros(0))

    @classmethod
    def fit(cls, points: Tensor, gradients: Tensor) -> "Metric":
        """The map that suits some draws of the posterior.

        For a normal posterior it is right however little of it the chains have crossed, since it
        compares the spread of the points with that of the gradients, as the package nutpie does.

        Args:
            points: In probit coordinates, (draw, chain, dimension).
            gradients: Those of the log posterior there, likewise.
        """
        points, gradients = ((x - x.mean(0)).flatten(0, 1) for x in (points, gradients))
        # Along an axis of width w ≤ 1, the gradient falls by 1/w² for each unit.
        precision = -(points * gradients).sum(0) / points.square().sum(0).clamp(min=_ROUNDING)
        scale = precision.clamp(min=1).rsqrt()
        # The prior's gradient is −point, so this is the likelihood's.
        basis = steepest_directions((gradients + points) * scale)
        spread, steepness = (_covariance(x @ basis) for x in (points / scale, gradients * scale))
        # The covariance C of a normal distribution solves C · steepness · C = spread.
        root, inverse_root = _power(steepness, 0.5), _power(steepness, -0.5)
        covariance = inverse_root @ _power(root @ spread @ root, 0.5) @ inverse_root
        variances, rotation = torch.linalg.eigh(covariance)
        return cls(scale, basis @ rotation, variances.abs().sqrt())

    def to_probit(self, positions: Tensor) -> Tensor:
        """The sampler's `positions` (..., dimension) in probit coordinates."""
        return self.scale * self._stretched(positions, self.stretch)

    def from_probit(self, points: Tensor) -> Tensor:
        """The inverse of `to_probit`."""
        return self._stretched(points / self.scale, 1 / self.stretch)

    def gradient_from_probit(self, gradients: Tensor) -> Tensor:
        """`gradients` (..., dimension) in probit coordinates, turned into the sampler's."""
        return self._stretched(gradients * self.scale, self.stretch)

    def gradient_to_probit(self, gradients: Tensor) -> Tensor:
        """The inverse of `gradient_from_probit`."""
        return self._stretched(gradients, 1 / self.stretch) / self.scale

    def steepness(self, gradients: Tensor) -> Tensor:
        """A number that is inversely proportional to the longest safe step under this map.

        It is (Σ 1/width⁴)^¼ over the posterior's principal axes, which sets a step's error in the
        energy. `gradients` are as for `fit`.
        """
        rows = self.gradient_from_probit(gradients - gradients.mean(0)).flatten(0, 1)
        products = rows @ rows.T if len(rows) < rows.shape[1] else rows.T @ rows
        return (products.square().sum() + _ROUNDING) ** 0.25

    def _stretched(self, vectors: Tensor, factors: Tensor) -> Tensor:
        return vectors + (vectors @ self.directions * (factors - 1)) @ self.directions.T


def steepest_directions(gradients: Tensor) -> Tensor:
    """Those in which `gradients` (draws, dimension) are largest, as (dimension, directions)."""
    count = min(_MOST_DIRECTIONS, len(gradients) // _DRAWS_FOR_A_DIRECTION)
    return torch.linalg.svd(gradients, full_matrices=False).Vh[:count].T


def _covariance(centred: Tensor) -> Tensor:
    matrix = centred.T @ centred / len(centred)
    return matrix + torch.diag(_RIDGE * matrix.diagonal() + _ROUNDING)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    """A power of a symmetric, positive definite `matrix`."""
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=1e-15 * values[-1]) ** exponent @ vectors.T
