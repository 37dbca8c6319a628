"""Sorting along the last axis. On a CPU it goes through NumPy, which is several times faster."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def sort(values: Tensor) -> Tensor:
    """The `values` in rising order."""
    if values.device.type == "cpu":
        return torch.from_numpy(np.sort(values.contiguous().numpy()))
    return values.sort().values


def quantiles(values: Tensor, shares: Sequence[float]) -> Tensor:
    """The values below which these `shares` of each row lie, (..., share)."""
    ordered = sort(values)
    return torch.stack([ordered[..., int(share * values.shape[-1])] for share in shares], -1)


def ranks(values: Tensor) -> Tensor:
    """For each of the `values`, how many in its row are lower."""
    values = values.contiguous()
    on_host = values.device.type == "cpu"
    order = torch.from_numpy(np.argsort(values.numpy())) if on_host else values.argsort()
    # Equal values share the place of the first of them.
    ordered = values.gather(-1, order)
    rises = torch.nn.functional.pad(ordered[..., 1:] > ordered[..., :-1], (1, 0))
    places = (torch.arange(values.shape[-1], device=values.device) * rises).cummax(-1).values
    return torch.empty_like(order).scatter_(-1, order, places)


def normal_ranks(values: Tensor) -> Tensor:
    """Each row of `values`, mapped by rank to the quantiles of a unit normal."""
    count = values.shape[-1]
    quantiles = (torch.arange(count, dtype=values.dtype, device=values.device) + 0.5) / count
    return torch.special.ndtri(quantiles)[ranks(values)]
