"""The model at every sample, in double precision: the judge of every other evaluator."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flowpop.integrals.base import Finish, Integrals, Integrand, cast, in_batches, working_elements
from flowpop.population.component import product
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper


@dataclass(frozen=True)
class _Chunk:
    """Consecutive samples, and their weights as a matrix with a row for each set among them."""

    rows: slice
    sets: slice
    weights: Tensor
    squared_weights: Tensor


class Exact:
    """Sums over samples in chunks that stay in cache, with the batch as the last axis."""

    _BATCH = 128
    _ELEMENTS = 2**17
    _SETS_PER_CHUNK = 8

    def __init__(
        self, integrand: Integrand, device: torch.device, domain: Domain | None = None
    ) -> None:
        self.model = integrand.model
        self.domain = domain or Domain(self.model.support, device=device)
        self.columns = {
            name: self.domain.tensor(values)[:, None]
            for name, values in integrand.coordinates.items()
        }
        length = self._ELEMENTS // self._BATCH * (16 if device.type == "cuda" else 1)
        self.batch = working_elements(device, self._ELEMENTS) // length
        self.chunks = self._cut(integrand, length)
        self.finish = Finish(integrand, device)
        self.set_count = len(integrand)

    def _cut(self, integrand: Integrand, length: int) -> list[_Chunk]:
        owners = np.repeat(np.arange(len(integrand)), integrand.sizes)
        cuts = {*range(0, len(owners), length), *integrand.starts[:: self._SETS_PER_CHUNK].tolist()}
        edges = sorted(cuts | {len(owners)})
        chunks = []
        for rows in map(slice, edges, edges[1:]):
            first, last = int(owners[rows][0]), int(owners[rows][-1])
            members = owners[rows] == np.arange(first, last + 1)[:, None]
            weights = self.domain.tensor(members * integrand.weights[rows])
            chunks.append(_Chunk(rows, slice(first, last + 1), weights, weights.square()))
        return chunks

    def __call__(self, hyper: Hyper) -> Integrals:
        return in_batches(self._evaluate, hyper, self.batch)

    def _density(self, hyper: Hyper) -> Callable[[slice], Tensor]:
        factors = self.model.factors(hyper, self.domain)
        return lambda rows: product(factors, {n: c[rows] for n, c in self.columns.items()})

    def _evaluate(self, hyper: Hyper) -> Integrals:
        hyper = cast(hyper, self.domain.dtype)
        density = self._density(hyper)
        template = next(iter(hyper.values()))
        sums, squares = (template.new_zeros(self.set_count, len(template)) for _ in range(2))
        for chunk in self.chunks:
            values = density(chunk.rows)
            sums[chunk.sets] += chunk.weights @ values
            squares[chunk.sets] += chunk.squared_weights @ values.square()
        return self.finish(sums, squares)
