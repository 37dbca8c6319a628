"""Adam in the eigenbasis of each layer's gradient covariance (SOAP, arXiv:2409.11321).

Small networks fitted to high precision are badly conditioned, which this removes.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_MEMORY = 0.95
_STEPS_PER_BASIS = 10


class Soap(torch.optim.Optimizer):
    """Matrices, or stacks of them, are rotated along their last two axes; the rest get Adam."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "step": 0})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                group["step"] += 1
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, step = self.state[parameter], group["step"]
        if not state:
            state.update(mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
        mean = state["mean"].lerp_(gradient, 1 - _MOMENTUM)
        is_matrix = gradient.ndim >= 2
        if is_matrix:
            _track_basis(state, "left", gradient @ gradient.mT, step)
            _track_basis(state, "right", gradient.mT @ gradient, step)
            gradient, mean = state["left"].mT @ torch.stack([gradient, mean]) @ state["right"]
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        state["square"].lerp_(gradient.square(), 1 - _MEMORY)
        debias = (1 - _MEMORY**step) ** 0.5 / (1 - _MOMENTUM**step)
        # Just after the basis turns, old momentum can dwarf an axis's recorded spread.
        direction = (mean * debias).div_(state["square"].sqrt().add_(1e-12)).clamp_(-1, 1)
        if is_matrix:
            direction = state["left"] @ direction @ state["right"].mT
        parameter.add_(direction, alpha=-group["lr"])


def _track_basis(state: dict[str, Tensor], side: str, outer: Tensor, step: int) -> None:
    covariance = state.setdefault(f"{side}_covariance", outer).lerp_(outer, 1 - _MEMORY)
    if side not in state:
        basis = torch.linalg.eigh(covariance.double()).eigenvectors.flip(-1)
    elif step % _STEPS_PER_BASIS == 0:
        # One power iteration turns the axes smoothly, so their recorded spreads stay valid.
        basis = torch.linalg.qr(covariance.double() @ state[side].double()).Q
    else:
        return
    state[side] = basis.to(outer.dtype).contiguous()
