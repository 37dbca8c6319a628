"""Adam in the eigenbasis of each layer's gradient covariance (SOAP, arXiv:2409.11321).

Small networks fitted to high precision are badly conditioned, which this removes.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

# The share that each running average keeps at a step: of the gradient, and of its squares.
_MOMENTUM = 0.95
_MEMORY = 0.95
_STEPS_PER_BASIS = 10


class Soap:
    """The optimiser. Matrices, or stacks of them, are rotated along their last two axes.

    Other parameters get plain Adam.

    Attributes:
        steps: How many steps it has taken.
        states: Each parameter's running averages and bases. `mean` and `square` are of the
            rotated gradient.
    """

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float = 0.0) -> None:
        self.parameters, self.weight_decay, self.steps = list(parameters), weight_decay, 0
        self.states: list[dict[str, Tensor]] = [{} for _ in self.parameters]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Move each parameter against its gradient, and clear the gradient."""
        self.steps += 1
        for parameter, state in zip(self.parameters, self.states, strict=True):
            if parameter.grad is not None:
                self._update(parameter, parameter.grad, state, learning_rate)
                parameter.grad = None

    def _update(
        self, parameter: Tensor, gradient: Tensor, state: dict[str, Tensor], learning_rate: float
    ) -> None:
        if not state:
            state.update(mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
        if gradient.ndim < 2:
            parameter.add_(self._adam(gradient, state), alpha=-learning_rate)
            return
        # As stacks of matrices, each product below is one fused call.
        shape = (-1, *gradient.shape[-2:])
        gradient = gradient.reshape(shape)
        if "left" not in state:
            _start_bases(state, gradient)
        else:
            for side, factor in (("left", gradient), ("right", gradient.mT)):
                covariance = state[f"{side}_covariance"]
                covariance.baddbmm_(factor, factor.mT, beta=_MEMORY, alpha=1 - _MEMORY)
            if self.steps % _STEPS_PER_BASIS == 0:
                _turn_bases(state)
        left, right = state["left"], state["right"]
        direction = left.bmm(self._adam(left.mT.bmm(gradient).bmm(right), state))
        kept = 1 - learning_rate * self.weight_decay
        parameter.view(shape).baddbmm_(direction, right.mT, beta=kept, alpha=-learning_rate)

    def _adam(self, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        mean = state["mean"].lerp_(gradient, 1 - _MOMENTUM)
        spread = state["square"].lerp_(gradient.square(), 1 - _MEMORY).sqrt().add_(1e-12)
        debias = (1 - _MEMORY**self.steps) ** 0.5 / (1 - _MOMENTUM**self.steps)
        # Just after the basis turns, old momentum can dwarf an axis's recorded spread.
        return (mean / spread).mul_(debias).clamp_(-1, 1)


def _start_bases(state: dict[str, Tensor], gradient: Tensor) -> None:
    state.update(mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    for side, factor in (("left", gradient), ("right", gradient.mT)):
        covariance = state[f"{side}_covariance"] = factor @ factor.mT
        basis = torch.linalg.eigh(covariance.double()).eigenvectors.flip(-1)
        state[side] = basis.to(gradient.dtype).contiguous()


def _turn_bases(state: dict[str, Tensor]) -> None:
    """One power iteration turns the axes smoothly, so their recorded spreads stay valid."""
    mean = state["left"] @ state["mean"] @ state["right"].mT
    for side in ("left", "right"):
        basis = torch.linalg.qr(state[f"{side}_covariance"].double() @ state[side].double()).Q
        state[side] = basis.to(mean.dtype).contiguous()
    state["mean"] = state["left"].mT @ mean @ state["right"]
