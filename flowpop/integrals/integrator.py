"""Integrators: they take hyper-parameters, and give integrals with their Monte Carlo variances."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from flowpop.devices import free_memory, full_precision
from flowpop.integrals.integrand import GRAIN, Indices, Integrand
from flowpop.population.priors import Hyper, batch_size, select

T = TypeVar("T")

# Above this many (sample, point) pairs, a gradient saves memory by recomputing each chunk of rows.
_MOST_KEPT_FOR_GRADIENT = 2**22
# Batches of a gradient up to this size, as of the last chains to finish, are all cut alike.
_FEWEST_FOR_GRADIENT = 16


class Integrals(NamedTuple):
    """The integrals of a population over some sample sets: one for each event, or one for VT.

    Attributes:
        log_value: Their logarithms at unit rate, as float64 (batch, sets).
        variance: The Monte Carlo variances of those logarithms, in the same shape.
    """

    log_value: Tensor
    variance: Tensor

    def with_rows(self, rows: Tensor, others: "Integrals") -> "Integrals":
        """A copy in which the points at the indices `rows` have the values of `others`."""
        return Integrals(*(x.index_copy(0, rows, y) for x, y in zip(self, others, strict=True)))


class Batch(dict[str, Tensor]):
    """A batch of hyper-parameters, which also keeps results that two integrators can share."""

    def __init__(self, hyper: Hyper) -> None:
        super().__init__(hyper)
        self._shared: dict[str, Any] = {}

    def once(self, key: str, compute: Callable[[], T]) -> T:
        """The result of `compute`, which is called only the first time that `key` is asked for."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def cast(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """The hyper-parameters in this precision."""
        return {name: values.to(dtype) for name, values in self.items()}

    @property
    def needs_gradient(self) -> bool:
        """Whether autograd is following any of the hyper-parameters."""
        return torch.is_grad_enabled() and any(values.requires_grad for values in self.values())


class Integrator(Protocol):
    """Anything that gives `Integrals` for a `Batch`: a sum over samples, or a neural network.

    Attributes:
        most_points: The largest batch that it should be given at once.
    """

    most_points: int

    def __call__(self, batch: Batch) -> Integrals: ...


def batches(hyper: Hyper, most_points: int) -> Iterator[Batch]:
    """`hyper` in consecutive parts of at most `most_points`."""
    count = batch_size(hyper)
    for start in range(0, max(count, 1), most_points):
        yield Batch(
            select(hyper, slice(start, start + most_points)) if count > most_points else hyper
        )


def joined(parts: list[Integrals]) -> Integrals:
    """The integrals of consecutive batches, as one."""
    return parts[0] if len(parts) == 1 else Integrals(*map(torch.cat, zip(*parts, strict=True)))


def integrate(integrator: Integrator, hyper: Hyper) -> Integrals:
    """The integrals at any number of points."""
    return joined([integrator(batch) for batch in batches(hyper, integrator.most_points)])


def integrate_all(integrators: Sequence[Integrator], hyper: Hyper) -> list[Integrals]:
    """`integrate` for several integrators, which share their tables."""
    most_points = min(one.most_points for one in integrators)
    with full_precision():
        parts = [[one(batch) for one in integrators] for batch in batches(hyper, most_points)]
    return [joined(list(own)) for own in zip(*parts, strict=True)]


class SampleSum(ABC):
    """An integrator that adds up the summands of an `Integrand`, in chunks of rows.

    Attributes:
        unit: The scale of `summands` and `sums`: what they give for a true summand of 1.
        least_sum: A sum below this, in those units, counts as zero.
    """

    most_points: int
    unit = 1.0
    least_sum = 1e-150

    def __init__(self, integrand: Integrand, device: torch.device, elements_on_cpu: int) -> None:
        self.integrand, self.device = integrand, device
        # On a CPU a chunk should stay in cache. Elsewhere it should be as large as is safe: an
        # evaluation holds a few dozen temporaries, of up to eight bytes an element.
        on_cpu = device.type == "cpu"
        self.elements = elements_on_cpu if on_cpu else min(free_memory(device) // 1024, 2**26)
        self._owners = self._grain_owners(integrand.starts)
        self._square_weights = torch.tensor(integrand.square_weights[:, None], device=device)
        self._log_scale = torch.tensor(integrand.log_scale - np.log(self.unit), device=device)
        self._inverse_draws = torch.tensor(1 / integrand.draws, device=device)

    @abstractmethod
    def summands(self, batch: Batch, rows: slice) -> Tensor:
        """Weight times density for these `rows` of the integrand, as (rows, batch)."""

    @abstractmethod
    def on(self, integrand: Integrand) -> "SampleSum":
        """The same kind of sum, over another integrand of the same model."""

    def chunks(self, batch: Batch) -> list[slice]:
        """The rows in pieces of a size that suits this batch."""
        points = max(batch_size(batch), 1)
        if batch.needs_gradient and points > 1:
            # A gradient may keep a matrix for each chunk, so batches of similar size share them.
            points = max(1 << (points - 1).bit_length(), _FEWEST_FOR_GRADIENT)
        length = GRAIN * max(self.elements // GRAIN // points, 1)
        total = len(self.integrand)
        return [slice(start, min(start + length, total)) for start in range(0, total, length)]

    def all_summands(self, batch: Batch) -> Tensor:
        """`summands` of every row."""
        chunks = self.chunks(batch) or [slice(0, 0)]
        return torch.cat([self.summands(batch, rows) for rows in chunks])

    def _grain_owners(self, starts: Indices) -> Tensor:
        owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts) // GRAIN)
        return torch.tensor(owners, device=self.device)

    def sums(self, batch: Batch, starts: Indices | None = None) -> Tensor:
        """Σw and Σw² of each set, as float64 (2, sets, batch). `starts` cuts other sets."""
        owners = self._owners if starts is None else self._grain_owners(starts)
        count = self.integrand.set_count if starts is None else len(starts) - 1
        totals = torch.zeros(2, count, batch_size(batch), dtype=torch.float64, device=self.device)
        is_large = len(self.integrand) * batch_size(batch) > _MOST_KEPT_FOR_GRADIENT
        for index, rows in enumerate(self.chunks(batch)):
            grains = partial(self._grain_sums, batch, rows)
            # The first chunk is kept, since it also does the work that the others share.
            recompute = index and is_large and batch.needs_gradient
            sums = checkpoint(grains, use_reentrant=False) if recompute else grains()
            totals.index_add_(1, owners[rows.start // GRAIN : rows.stop // GRAIN], sums)
        return totals

    def _grain_sums(self, batch: Batch, rows: slice) -> Tensor:
        values = self.summands(batch, rows)
        squares = values.square() * self._square_weights[rows].to(values.dtype)
        return torch.stack([x.unflatten(0, (-1, GRAIN)).sum(1) for x in (values, squares)]).double()

    def __call__(self, batch: Batch) -> Integrals:
        sums, squares = self.sums(batch).mT
        filled = (sums > self.least_sum) & (sums < torch.inf)
        # Any other sum is zero, unless the model is negative, infinite or NaN at some sample.
        otherwise = torch.where(sums.abs() <= self.least_sum, -torch.inf, torch.nan)
        sums = torch.where(filled, sums, 1.0)
        log_value = torch.where(filled, sums.log() + self._log_scale, otherwise)
        # Σw² ≤ (Σw)² for positive weights, so more than that is an approximation's error.
        ratio = torch.where(filled, (squares / sums.square()).nan_to_num(1.0).clamp(max=1), 1.0)
        return Integrals(log_value, (ratio - self._inverse_draws).clamp(min=0))
