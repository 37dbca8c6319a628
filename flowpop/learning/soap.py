"""The SOAP optimiser (Vyas et al., arXiv:2409.11321).

Adam scales each weight's step by the typical size of its gradient. SOAP does the same after
rotating a layer's gradient G onto the eigenvectors of the running averages of G Gᵀ and Gᵀ G. That
undoes the correlations between weights, which otherwise keep a small network from becoming precise.
"""

# pytorch-optimizer's SOAP is as accurate, but makes a training about half as long again. It also
# cannot take a stack of independent matrices: it would couple the members of an ensemble.

from collections.abc import Iterable

import torch
from torch import Tensor

# The decay per step of the running averages: of the gradient (Adam's β₁), and of its squares and
# covariances (β₂). These and the steps between updates of the eigenvectors are the paper's values.
_MEAN_DECAY = 0.95
_SQUARE_DECAY = 0.95
_STEPS_PER_BASIS = 10
# Added to a denominator, to avoid dividing by zero.
_EPSILON = 1e-12


class Soap:
    """The SOAP optimiser, whose learning rate is given at each step.

    Args:
        parameters: The tensors to optimise. One with more than two axes is taken as a stack of
            independent matrices, in its last two. A vector or a scalar is optimised by plain Adam.

    Attributes:
        steps: The number of steps taken so far.
        states: A dict for each parameter. `mean` and `square` are the running averages of the
            rotated gradient and of its square. `left_covariance` and `right_covariance` are those
            of G Gᵀ and Gᵀ G, and `left` and `right` hold their eigenvectors, the *bases*.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters, self.steps = list(parameters), 0
        self.states: list[dict[str, Tensor]] = [{} for _ in self.parameters]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Take one step downhill, of about `learning_rate` at most, and clear the gradients."""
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
        # With exactly three axes, each product below is a single batched call.
        shape = (-1, *gradient.shape[-2:])
        gradient = gradient.reshape(shape)
        if "left" not in state:
            _start_bases(state, gradient)
        else:
            for side, factor in (("left", gradient), ("right", gradient.mT)):
                covariance = state[f"{side}_covariance"]
                covariance.baddbmm_(factor, factor.mT, beta=_SQUARE_DECAY, alpha=1 - _SQUARE_DECAY)
            if self.steps % _STEPS_PER_BASIS == 0:
                _update_bases(state)
        left, right = state["left"], state["right"]
        direction = left.bmm(self._adam(left.mT.bmm(gradient).bmm(right), state))
        parameter.view(shape).baddbmm_(direction, right.mT, alpha=-learning_rate)

    def _adam(self, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        mean = state["mean"].lerp_(gradient, 1 - _MEAN_DECAY)
        spread = state["square"].lerp_(gradient.square(), 1 - _SQUARE_DECAY).sqrt().add_(_EPSILON)
        # Both averages start from zero. This is Adam's correction for that.
        debias = (1 - _SQUARE_DECAY**self.steps) ** 0.5 / (1 - _MEAN_DECAY**self.steps)
        # Just after the bases change, `mean` can far exceed `spread`, so the step is limited.
        return (mean / spread).mul_(debias).clamp_(-1, 1)


def _start_bases(state: dict[str, Tensor], gradient: Tensor) -> None:
    state.update(mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    for side, factor in (("left", gradient), ("right", gradient.mT)):
        covariance = state[f"{side}_covariance"] = factor @ factor.mT
        basis = torch.linalg.eigh(covariance.double()).eigenvectors.flip(-1)
        state[side] = basis.to(gradient.dtype).contiguous()


def _update_bases(state: dict[str, Tensor]) -> None:
    """Bring the eigenvectors up to date, by one step of the power method.

    Unlike a new decomposition, this keeps each axis near where it was, so `square` stays valid.
    """
    mean = state["left"] @ state["mean"] @ state["right"].mT
    for side in ("left", "right"):
        basis = torch.linalg.qr(state[f"{side}_covariance"].double() @ state[side].double()).Q
        state[side] = basis.to(mean.dtype).contiguous()
    state["mean"] = state["left"].mT @ mean @ state["right"]
