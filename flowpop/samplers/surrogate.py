"""A small network that imitates ln L, so that long steps need only one call of the likelihood.

It learns from the points that the sampler has tried. Its gradient costs far less than a call, and
steers Hamiltonian paths. The real likelihood accepts or rejects the end of each path, so a poor
network slows the chains but does not bias them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, softplus

from flowpop.learning.fit import Schedule, fit
from flowpop.learning.mlp import MLP, input_gradient
from flowpop.samplers.randomness import normal, resample
from flowpop.samplers.sorting import quantiles

_LEAPFROGS = 40
_WIDTH, _BATCH, _SCHEDULE = 64, 512, Schedule(steps=1500, learning_rate=0.015)
# Below the chains' median by this many of their standard deviations, ln L hardly matters. So the
# network sees fewer points there, down to this share, and the values that it learns level off.
_DEPTH, _LEAST_SHARE = 3.5, 0.03
# A normal distribution's 75% and 99.5% quantiles.
_QUARTILE, _FAR = 0.674, 2.576
_MOST_BEND = 1.2
# 2Φ(x) − 1, the place in the unit cube, is close to the tanh of this many times x.
_CUBE_SLOPE = 0.85


class Stretch(NamedTuple):
    """Coordinates z in which long tails are short: x = centre + scale · sinh(bend · z) / bend.

    Each of the three has a value for each coordinate, (dimension,).
    """

    centre: Tensor
    scale: Tensor
    bend: Tensor

    @classmethod
    def fit(cls, points: Tensor) -> "Stretch":
        """So that the quartiles and far quantiles of `points` are about those of a unit normal."""
        lowest, low, centre, high, highest = quantiles(points.T, [0.005, 0.25, 0.5, 0.75, 0.995]).T
        scale = (high - low) / (2 * _QUARTILE) + 1e-12
        excess = (highest - lowest) / (2 * _FAR * scale) - 1
        # This solves sinh(u) / u ≈ 1 + u² / 6 = 1 + excess, for u = bend · _FAR.
        return cls(
            centre, scale, ((6 * excess.clamp(min=1e-3)).sqrt() / _FAR).clamp(max=_MOST_BEND)
        )

    def inward(self, points: Tensor) -> Tensor:
        """The z of these probit points."""
        return ((points - self.centre) / self.scale * self.bend).asinh() / self.bend

    def outward(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The probit points x, dx/dz, and the derivative of ln(dx/dz)."""
        # One exponential is several times faster than sinh, cosh and tanh.
        rising = (z * self.bend).exp()
        falling = rising.reciprocal()
        odd, even = rising - falling, rising + falling
        points = torch.addcmul(self.centre, odd, self.scale / (2 * self.bend))
        return points, even * (self.scale / 2), odd / even * self.bend


class Surrogate(NamedTuple):
    """The fields of a `Stretch`, the shape of the steps in z, and the network's layers."""

    centre: Tensor
    scale: Tensor
    bend: Tensor
    shape: Tensor
    first: Tensor
    second: Tensor
    third: Tensor
    last: Tensor

    @classmethod
    def trained(
        cls,
        tried: tuple[Tensor, Tensor],
        posterior: tuple[Tensor, Tensor],
        generator: torch.Generator,
        report: Callable[[], None],
    ) -> "Surrogate":
        """Learn ln L where it was `tried`, and most closely near the `posterior` draws.

        Both hold probit points (point, dimension) and their ln L.
        """
        stretch = Stretch.fit(posterior[0])
        middle, spread = quantiles(posterior[1], [0.5]), posterior[1].std().clamp(min=1)
        height = ((tried[1] - middle) / spread + _DEPTH).clamp(min=-50)
        rows = resample((height.sigmoid() + _LEAST_SHARE).log(), 2 * len(height), generator)
        labels = (softplus(height) - _DEPTH).float()
        inputs = _features(stretch.inward(tried[0]), tried[0]).float()
        network = MLP([inputs.shape[1], _WIDTH, _WIDTH, _WIDTH, 1]).to(inputs.device)

        def loss(generator: torch.Generator) -> Tensor:
            batch = rows[
                torch.randint(len(rows), (_BATCH,), generator=generator, device=rows.device)
            ]
            return huber_loss(network(inputs[batch])[0, :, 0], labels[batch], delta=0.1)

        seed = generator.initial_seed()
        fit(network, loss, _SCHEDULE, seed=seed, progress=lambda *_: report(), alone=True)
        *hidden, last = (layer[0].detach() for layer in network.layers)
        surrogate = cls(*stretch, stretch.scale, *hidden, last * spread.float())
        z = stretch.inward(posterior[0])
        return surrogate._replace(shape=_step_shape(z, surrogate.force(z.float()).double()))

    @property
    def stretch(self) -> Stretch:
        """The coordinates in which the paths run."""
        return Stretch(self.centre, self.scale, self.bend)

    def force(self, z: Tensor) -> Tensor:
        """The gradient of the imitated log posterior in z, (point, dimension)."""
        points, slope, bending = Stretch(*(part.to(z.dtype) for part in self.stretch)).outward(z)
        features = _features(z, points)
        layers = self.first, self.second, self.third, self.last
        by_z, by_place = input_gradient(layers, features).chunk(2, 1)
        by_point = by_place * (1 - features[:, z.shape[1] :].square()) * _CUBE_SLOPE - points
        return torch.addcmul(by_z + bending, by_point, slope).nan_to_num_(0, 0, 0)

    def propose(
        self, points: Tensor, step: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Follow a Hamiltonian path from each of `points`, in leapfrogs of length `step`.

        Returns:
            The paths' ends, and what to take off the log posterior at the starts and at the ends
            to get the odds of accepting.
        """
        stretch, shape, step = self.stretch, self.shape.float(), step.float()

        def energy(z: Tensor, momentum: Tensor) -> Tensor:
            return 0.5 * momentum.double().square().sum(1) - stretch.outward(z)[1].log().sum(1)

        start = stretch.inward(points)
        momentum = normal(shape, generator, *start.shape)
        here = energy(start, momentum)
        z = start.float().addcmul(step / 2, momentum @ shape.T)
        for remaining in reversed(range(_LEAPFROGS)):
            # Capped, so that a steep wall turns a path back instead of flinging it away.
            momentum += (step * (self.force(z) @ shape)).clamp_(-1, 1)
            z.addcmul_(step if remaining else step / 2, momentum @ shape.T)
        return stretch.outward(z.double())[0], here, energy(z.double(), momentum)


def _features(z: Tensor, points: Tensor) -> Tensor:
    """The network's inputs. Near a face of the cube, ln L is simpler in the cube than in z."""
    return torch.cat([z, (points * _CUBE_SLOPE).tanh()], 1)


def _step_shape(z: Tensor, forces: Tensor) -> Tensor:
    """A matrix that turns unit momenta into velocities in z.

    The points' covariance shows how far a path must go, and the forces' how short its steps must
    be. Steps follow the geometric mean of the first and of the inverse of the second.
    """
    sizes = forces.norm(dim=1, keepdim=True)
    # The few forces at a wall would outweigh all the others.
    forces = forces * (quantiles(sizes[:, 0], [0.9]) / sizes).clamp(max=1)
    identity = torch.eye(z.shape[1], dtype=z.dtype, device=z.device)
    factor = torch.linalg.cholesky(z.T.cov() + 1e-6 * identity)
    stiffness, axes = torch.linalg.eigh((forces @ factor).T.cov() + 1e-6 * identity)
    return factor @ axes * stiffness**-0.25
