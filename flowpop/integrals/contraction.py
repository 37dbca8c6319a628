"""Many compressed sums at once: sets of similar size share each matrix product."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from flowpop.integrals.compression import Compressed
from flowpop.population.domain import Domain

# Costs in multiply-adds, from profiles on a CPU: one element of a temporary, and a group's launch.
_ELEMENT = 20
_LAUNCH = 4e6
_LARGEST_GROUP = 128


@dataclass(frozen=True)
class _Group:
    """Each set's nodes in m1 and m2, its core (sets, m1, m2 × rank) and its basis in z."""

    first_nodes: Tensor
    second_nodes: Tensor
    core: Tensor
    basis: Tensor

    def __call__(self, first: Tensor, second: Tensor, third: Tensor) -> Tensor:
        first, second = embedding(self.first_nodes, first), embedding(self.second_nodes, second)
        third = (self.basis @ third).unflatten(0, (len(self.core), 1, -1))
        if first.shape[2] == 1:
            # torch.compile turns a product with one column into a scalar loop, but not one row.
            pairs = (first.mT @ self.core).view(*second.shape[:2], -1, 1)
            return ((pairs * third).sum(2) * second).sum(1)
        return (self.core @ (second[:, :, None] * third).flatten(1, 2) * first).sum(1)


class Contraction:
    """Three tables (nodes, batch) to sums (sets, batch). Each set's `pieces` begin at `starts`.

    `used` holds the nodes that the tables' rows stand for. `batch` is the number of points that
    calls will bring: the fewer, the larger the groups.
    """

    def __init__(
        self,
        pieces: Sequence[Compressed],
        starts: Sequence[int],
        used: Sequence[np.ndarray],
        domain: Domain,
        batch: int,
    ) -> None:
        members = _group_by_shape(np.array([piece.core.shape for piece in pieces]), batch)
        self.groups = [_stack([pieces[n] for n in group], used, domain) for group in members]
        self.places = torch.tensor(np.argsort(np.concatenate(members)), device=domain.device)
        self.starts = torch.tensor(starts, device=domain.device)
        self.widest = max(len(group.core) * max(group.core.shape[1:]) for group in self.groups)

    @property
    def multiply_adds(self) -> int:
        """In the matrix products, for one point."""
        return sum(group.core.numel() + group.basis.numel() for group in self.groups)

    def __call__(self, tables: Sequence[Tensor]) -> Tensor:
        # A negative piece is all error, and a sampler would find where it cancels the others.
        sums = torch.cat([group(*tables) for group in self.groups]).relu()
        # Unlike index_add, this adds in a fixed order on a GPU.
        return embedding_bag(self.places, sums, self.starts, mode="sum")


def _stack(pieces: Sequence[Compressed], used: Sequence[np.ndarray], domain: Domain) -> _Group:
    height, width, rank = np.max([piece.core.shape for piece in pieces], axis=0)
    firsts, seconds = (np.zeros((len(pieces), size), int) for size in (height, width))
    core = np.zeros((len(pieces), height, width, rank))
    basis = np.zeros((len(pieces), rank, len(used[2])))
    for index, piece in enumerate(pieces):
        first, second, third = map(np.searchsorted, used, piece.nodes)
        firsts[index] = np.pad(first, (0, height - len(first)), "edge")
        seconds[index] = np.pad(second, (0, width - len(second)), "edge")
        core[index][tuple(map(slice, piece.core.shape))] = piece.core
        basis[index][: len(piece.basis), third] = piece.basis
    return _Group(
        torch.tensor(firsts, device=domain.device),
        torch.tensor(seconds, device=domain.device),
        domain.tensor(core).flatten(2),
        domain.tensor(basis).flatten(0, 1),
    )


def _group_by_shape(shapes: np.ndarray, batch: int) -> list[np.ndarray]:
    """The cheapest split into groups, each padded to its largest shape and launched once."""
    order = np.lexsort([shapes[:, 0], np.log2(shapes[:, 1] * shapes[:, 2]) * 2 // 1])
    # One point is limited by memory traffic, which costs as much as a few dozen multiply-adds.
    launch = _LAUNCH / max(batch, 32)
    best, previous = np.zeros(len(order) + 1), np.zeros(len(order) + 1, dtype=int)
    for stop in range(1, len(order) + 1):
        tail = shapes[order[max(stop - _LARGEST_GROUP, 0) : stop][::-1]]
        height, width, depth = np.maximum.accumulate(tail).T
        sizes, pairs = np.arange(1, len(tail) + 1), width * depth
        cost = sizes * (height * pairs + _ELEMENT * (3 * height + pairs + width)) + launch
        total = best[stop - sizes] + cost
        best[stop], previous[stop] = total.min(), stop - sizes[total.argmin()]
    groups, stop = [], len(order)
    while stop:
        groups.append(order[previous[stop] : stop])
        stop = previous[stop]
    return groups
