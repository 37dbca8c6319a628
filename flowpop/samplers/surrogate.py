"""A small network that imitates ln L, so that long steps need only one call of the likelihood.

It learns from the points that the sampler has tried. Its value and its gradient cost far less than
a call, so the chains take many steps on it at a time. The real likelihood accepts or rejects the
end of each such walk, so a poor network slows the chains but does not bias them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, softplus

from flowpop.learning.fit import Schedule, fit
from flowpop.learning.mlp import MLP, input_gradient, output
from flowpop.samplers.hamiltonian import Gradient, SinhMap
from flowpop.samplers.particles import Particles
from flowpop.samplers.randomness import resample
from flowpop.samplers.sorting import quantiles

_WIDTH, _BATCH, _SCHEDULE = 64, 640, Schedule(steps=700, learning_rate=0.02)
# Below the chains' median by this many of their standard deviations, ln L hardly matters. So the
# network sees fewer points there, down to this share, and the values that it learns level off.
_DEPTH, _LEAST_SHARE = 4.5, 0.005


class Surrogate(NamedTuple):
    """The fields of a `SinhMap`, and the layers of a network for ln L apart from a constant."""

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
        tried: Particles,
        near: Particles,
        earlier: "Surrogate | None",
        generator: torch.Generator,
        report: Callable[[], None],
    ) -> "Surrogate":
        """Learn ln L.

        Args:
            tried: The points to learn from, in single precision.
            near: Points that the chains have visited. It is learnt best around those.
            earlier: Gives the weights to start from.
            generator: The source of random numbers.
            report: Is called after each step.
        """
        sinh, usual = SinhMap.fit(near.points.flatten(0, 1)), near.log_likelihood.flatten()
        middle, spread = quantiles(usual, [0.5]).float(), usual.std().clamp(min=1).float()
        height = ((tried.log_likelihood.flatten() - middle) / spread + _DEPTH).clamp(min=-50)
        labels = softplus(height) - _DEPTH
        inputs = _inputs(sinh, tried.points.flatten(0, 1))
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
        return cls(*sinh, first, second, third, last * spread)

    @property
    def sinh(self) -> SinhMap:
        """The coordinates that it reads."""
        return SinhMap(self.centre, self.scale, self.bend)

    def layers(self, power: float | Tensor) -> tuple[Tensor, ...]:
        """The layers of a network for `power` times ln L."""
        return self.first, self.second, self.third, power * self.last

    def value(self, points: Tensor) -> Tensor:
        """Imitates ln L at probit `points` (point, dimension), apart from a constant."""
        return output(self.layers(1.0), _inputs(self.sinh, points)).to(points.dtype)

    def gradient(self, power: float) -> Gradient:
        """Imitates the gradient of `power` times ln L."""
        layers = self.layers(power)

        def partial_gradients(z: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
            # tanh(x) is roughly the place in the cube. Near a face, ln L is simpler in that.
            place = (2 * points).sigmoid_().mul_(2).sub_(1)  # This is quicker than torch's tanh.
            by_z, by_place = input_gradient(layers, torch.cat([z, place], 1)).chunk(2, 1)
            return by_z, torch.ops.aten.tanh_backward(by_place, place)

        return partial_gradients


def _inputs(sinh: SinhMap, points: Tensor) -> Tensor:
    # Further out, a probit coordinate is at the cube's face to double precision.
    points = points.clamp(-9, 9).float()
    return torch.cat([sinh.inward(points).float(), points.tanh()], 1)
