"""Normalising constants that differ from source to source, as under a trend.

Each value costs a whole quadrature, which is too much for every sample. So the logarithm is
computed on a grid and interpolated. Where that grid cannot follow it, a far finer one is computed,
and only the few samples at a jump of that one get a quadrature of their own.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from flowpop.population.coordinates import Support
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper, batch_size

# Nodes along each axis, for one to four conditions.
_EXACT_NODES = (129, 25, 11, 7)
_FAST_NODES = (33, 13, 7, 5)
# The largest fourth difference of the logarithm at which cubic interpolation is trusted. The error
# on a smooth curve is a fortieth of it.
_EXACT_ROUGHNESS = 2e-3
_FAST_ROUGHNESS = 2e-2
# The nodes of the finer grid, and the change of the logarithm across a cell that is a jump.
_FINER_NODES, _JUMP = 4097, 0.05

Grids = dict[str, tuple[Tensor, Tensor]]
"""The logarithms on each grid that has been computed, with where they cannot be interpolated."""


def interpolated(
    evaluate: Callable[..., Tensor],
    hyper: Hyper,
    axes: Sequence[str],
    domain: Domain,
    support: Support,
    is_adaptive: bool,
    grids: Grids | None = None,
) -> Callable[..., Tensor]:
    """The function `evaluate(hyper, *conditions)` of the conditions, interpolated on `support`.

    Finding the values to compute afresh makes a GPU wait. So there the fast likelihood takes the
    finer grid, and straight lines where that is rough, unless `evaluate` `is_adaptive` and waits
    anyway. The exact likelihood corrects it.

    A caller whose function has no parameters may pass the same `grids` each time, to keep them.
    """
    known = {} if grids is None else grids
    may_wait = domain.is_exact or is_adaptive or domain.device.type == "cpu"
    count = (_FAST_NODES if may_wait and not domain.is_exact else _EXACT_NODES)[len(axes) - 1]
    batch = batch_size(hyper)

    def grid() -> tuple[Tensor, Tensor]:
        unit = torch.linspace(0, 1, count, dtype=torch.float64, device=domain.device)
        nodes = torch.meshgrid([support.nodes(axis, unit) for axis in axes], indexing="ij")
        values = evaluate(hyper, *(domain.tensor(x)[..., None] for x in nodes))
        logs = _log(values).expand(*nodes[0].shape, batch)
        limit = _EXACT_ROUGHNESS if domain.is_exact else _FAST_ROUGHNESS
        return logs.flatten(0, -2), ~(_roughness(logs.detach()) <= limit).flatten(0, -2)

    def afresh(values: Tensor, rough: Tensor, flat: Sequence[Tensor]) -> Tensor:
        if not rough.any():
            return values
        source, point = rough.nonzero().unbind(1)
        chosen = {name: column[point] for name, column in hyper.items()}
        found = evaluate(chosen, *(x.expand(-1, batch)[source, point][None] for x in flat))
        return values.index_put((source, point), found[0].to(values.dtype))

    def from_grid(*flat: Tensor, may_refine: bool = False) -> Tensor:
        stencils = [
            cubic_taps(support.to_unit(a, x), count) for a, x in zip(axes, flat, strict=True)
        ]
        logs, rough_nodes = known["coarse"]
        total = straight = logs.new_zeros(())
        rough = torch.zeros((), dtype=torch.bool, device=logs.device)
        for taps in itertools.product(*stencils):
            index = sum(tap.node * count**n for n, tap in enumerate(reversed(taps)))
            rows = torch.as_tensor(index).expand(-1, batch)
            read = logs.gather(0, rows)
            total = total + read * math.prod(tap.weight for tap in taps)
            rough = rough | rough_nodes.gather(0, rows)
            if not may_wait:
                hats = ((1 - tap.distance.abs()).clamp(min=0) for tap in taps)
                straight = straight + read * math.prod(hats)
        if not may_wait:
            return torch.where(rough, straight, total).exp()
        values = total.masked_fill(rough, 0).exp()
        if may_refine and rough.any():
            return torch.where(rough, from_finer_grid(*flat), values)
        return afresh(values, rough, flat)

    def from_finer_grid(condition: Tensor) -> Tensor:
        if "finer" not in known:
            unit = torch.linspace(0, 1, _FINER_NODES, dtype=torch.float64, device=domain.device)
            logs = _log(from_grid(domain.tensor(support.nodes(axes[0], unit))[:, None]))
            known["finer"] = logs, ~(logs.detach().diff(dim=0).abs() <= _JUMP)
        logs, jumps = known["finer"]
        place = (support.to_unit(axes[0], condition) * (_FINER_NODES - 1)).expand(-1, batch)
        below = place.detach().long().clamp(max=_FINER_NODES - 2)
        across = (place - below).to(logs.dtype)
        read = torch.lerp(logs.gather(0, below), logs.gather(0, below + 1), across)
        return afresh(read.exp(), jumps.gather(0, below), [condition])

    def density(*conditions: Tensor) -> Tensor:
        shape = torch.broadcast_shapes(*(x.shape for x in conditions), (batch,))
        if math.prod(shape[:-1]) <= count ** len(axes):
            return evaluate(hyper, *conditions)
        if not known:
            known["coarse"] = grid()
        flat = [x.reshape(-1, x.shape[-1]) for x in torch.broadcast_tensors(*conditions)]
        # The fast likelihood reads a table, which has fewer nodes than the finer grid.
        pays = domain.is_exact or grids is not None or len(flat[0]) > _FINER_NODES
        return from_grid(*flat, may_refine=pays and len(axes) == 1).view(shape)

    return density


def _log(values: Tensor) -> Tensor:
    return values.clamp(min=torch.finfo(values.dtype).tiny).log()


def _roughness(logs: Tensor) -> Tensor:
    """The size of the fourth differences about each node, summed over the axes."""
    total = torch.zeros_like(logs)
    for axis in range(logs.ndim - 1):
        differences = logs.diff(4, dim=axis).abs().movedim(axis, -1)
        padded = pad(differences.reshape(1, -1, differences.shape[-1]), (2, 2), mode="replicate")
        total += padded.view(*differences.shape[:-1], -1).movedim(-1, axis)
    return total


class Tap(NamedTuple):
    """A node that an interpolation reads, its weight, and its distance in cells."""

    node: Tensor
    weight: Tensor
    distance: Tensor


def cubic_taps(unit: Tensor, count: int) -> list[Tap]:
    """The four nearest of `count` even nodes, each with its Lagrange weight and its distance."""
    position = unit * (count - 1)
    first = (position.detach().floor() - 1).clamp(0, count - 4)
    a, b, c, d = distances = [position - first - tap for tap in range(4)]
    weights = (-b * c * d / 6, a * c * d / 2, -a * b * d / 2, a * b * c / 6)
    return [Tap(first.long() + tap, weights[tap], distances[tap]) for tap in range(4)]
