"""A small network that imitates ln L, so that long steps need only one call of the likelihood.

It learns from the points that the sampler has tried. Its gradient costs far less than a call, and
steers Hamiltonian paths. The real likelihood accepts or rejects the end of each path, so a poor
network slows the chains but does not bias them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, softplus

from flowpop.learning.fit import Schedule, fit
from flowpop.learning.mlp import MLP, input_gradient
from flowpop.samplers.randomness import normal, resample
from flowpop.samplers.sorting import quantiles

_LEAPFROGS = 24
_WIDTH, _BATCH, _SCHEDULE = 64, 640, Schedule(steps=700, learning_rate=0.02)
# Below the chains' median by this many of their standard deviations, ln L hardly matters. So the
# network sees fewer points there, down to this share, and the values that it learns level off.
_DEPTH, _LEAST_SHARE = 4.5, 0.005
# A normal distribution's 75% and 99.5% quantiles.
_QUARTILE, _FAR = 0.674, 2.576
_MOST_BEND = 1.2
# The normal's distribution function is close to the sigmoid of this many times x.
_CUBE_SLOPE = 1.7
# A probit coordinate beyond this is at the cube's face, to double precision.
_FARTHEST = 9.0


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
    """The fields of a `Stretch`, and the layers of a network for ln L apart from a constant."""

    centre: Tensor
    scale: Tensor
    bend: Tensor
    first: Tensor
    second: Tensor
    third: Tensor
    last: Tensor

    @classmethod
    def trained(
        cls,
        tried: tuple[Tensor, Tensor],
        near: tuple[Tensor, Tensor],
        earlier: "Surrogate | None",
        generator: torch.Generator,
        report: Callable[[], None],
    ) -> "Surrogate":
        """Learn ln L.

        Args:
            tried: The probit points (point, dimension) to learn from, and their ln L.
            near: The same for points that the chains have visited. It is learnt best around those.
            earlier: Gives the weights to start from.
            generator: The source of random numbers.
            report: Is called after each step.
        """
        stretch = Stretch.fit(near[0])
        middle, spread = quantiles(near[1], [0.5]).float(), near[1].std().clamp(min=1).float()
        height = ((tried[1] - middle) / spread + _DEPTH).clamp(min=-50)
        labels = softplus(height) - _DEPTH
        points = tried[0].clamp(-_FARTHEST, _FARTHEST)
        inputs = torch.cat([stretch.inward(points).float(), _place(points)], 1)
        chance = height.double().sigmoid() + _LEAST_SHARE
        rows = resample(chance.log(), 2 * len(chance), generator)
        network = MLP([inputs.shape[1], _WIDTH, _WIDTH, _WIDTH, 1]).to(inputs.device)
        if earlier:
            for layer, own in zip(network.layers, earlier.layers(1 / spread), strict=True):
                layer.detach().copy_(own)

        def loss(generator: torch.Generator) -> Tensor:
            picked = torch.randint(len(rows), (_BATCH,), generator=generator, device=rows.device)
            batch = rows[picked]
            return huber_loss(network(inputs[batch])[0, :, 0], labels[batch], delta=0.5)

        seed = generator.initial_seed()
        fit(network, loss, _SCHEDULE, seed=seed, progress=lambda *_: report(), alone=True)
        first, second, third, last = (layer[0].detach() for layer in network.layers)
        return cls(*stretch, first, second, third, last * spread)

    def layers(self, power: float | Tensor) -> tuple[Tensor, ...]:
        """The layers of a network for `power` times ln L."""
        return self.first, self.second, self.third, power * self.last

    def paths(self, points: Tensor, beta: float) -> "Paths":
        """Paths through prior × L^β, in steps that suit these draws of it, (point, dimension)."""
        stretch = Stretch(self.centre, self.scale, self.bend)
        force = partial(_force, Stretch(*(part.float() for part in stretch)), self.layers(beta))
        z = stretch.inward(points)
        return Paths(stretch, force, _step_shape(z, force(z.float()).double()).float())


class Paths(NamedTuple):
    """Hamiltonian dynamics in the coordinates z of a `stretch`.

    Attributes:
        stretch: The coordinates.
        force: Imitates the gradient of the log density in z, (point, dimension).
        shape: The matrix that turns unit momenta into velocities.
    """

    stretch: Stretch
    force: Callable[[Tensor], Tensor]
    shape: Tensor

    def follow(
        self, points: Tensor, step: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Follow a path from each of the probit `points`, in leapfrogs of its own length `step`.

        Returns:
            The paths' ends, and what to take off the log density at the starts and at the ends to
            get the odds of accepting.
        """
        stretch, shape, step = self.stretch, self.shape, step.float()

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


def _place(points: Tensor) -> Tensor:
    """Roughly the place in the unit cube, on (−1, 1). Near a face, ln L is simpler in that."""
    return (points * _CUBE_SLOPE).sigmoid_().mul_(2).sub_(1)


def _force(stretch: Stretch, layers: tuple[Tensor, ...], z: Tensor) -> Tensor:
    """The gradient in z of the network's output, the log prior and the stretch's log Jacobian."""
    points, slope, bending = stretch.outward(z)
    place = _place(points)
    by_z, by_place = input_gradient(layers, torch.cat([z, place], 1)).chunk(2, 1)
    by_point = by_place * (1 - place.square()) * (_CUBE_SLOPE / 2) - points
    return torch.addcmul(by_z + bending, by_point, slope).nan_to_num_(0, 0, 0)


def _step_shape(z: Tensor, forces: Tensor) -> Tensor:
    """The `shape` of `Paths`, from the `forces` at draws `z`.

    The points' covariance shows how far a path must go, and the forces' how short its steps must
    be. Steps follow the geometric mean of the first and of the inverse of the second.
    """
    sizes = forces.norm(dim=1, keepdim=True) + 1e-300
    # The few forces at a wall would outweigh all the others.
    forces = forces * (quantiles(sizes[:, 0], [0.9]) / sizes).clamp(max=1)
    identity = torch.eye(z.shape[1], dtype=z.dtype, device=z.device)
    factor = torch.linalg.cholesky(z.T.cov() + 1e-6 * identity)
    stiffness, axes = torch.linalg.eigh((forces @ factor).T.cov() + 1e-6 * identity)
    return factor @ axes * stiffness**-0.25
