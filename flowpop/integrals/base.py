"""The one interface of every evaluator: hyper-parameters in, integrals and their noise out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.data.samples import MASS_REDSHIFT, SPINS, Event, Injections, Samples
from flowpop.errors import InputError
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper


class Integrals(NamedTuple):
    """Float64 (batch, sets): ln ∫ at unit rate, and the Monte Carlo variance of that logarithm."""

    log_value: Tensor
    variance: Tensor


Evaluator = Callable[[Hyper], Integrals]

_NATS = 0.008


@dataclass(frozen=True, eq=False)
class SampleSet:
    """The sum `scale` · Σ weight · n(θ|λ) / prior over `samples`, which came from `draws` draws.

    `tolerance` is the rms relative error that an approximation may make in it, along each axis.
    A `wide` set covers the whole support, as injections do.
    """

    samples: Samples
    scale: float
    draws: float
    label: str
    tolerance: float
    wide: bool = False

    @classmethod
    def of_event(cls, event: Event, event_count: int = 1) -> "SampleSet":
        samples, tolerance = event.samples, _NATS / max(event_count, 30) ** 0.5
        draws = samples.independent_draws
        return cls(samples, 1 / samples.weight.sum(), draws, f"Event {event.name}", tolerance)

    @classmethod
    def of_injections(cls, injections: Injections, event_count: int = 60) -> "SampleSet":
        exposure = injections.analysis_time_yr / injections.total_generated
        tolerance = selection_tolerance(event_count)
        return cls(
            injections.samples,
            exposure,
            injections.total_generated,
            injections.source,
            tolerance,
            wide=True,
        )


def selection_tolerance(event_count: int) -> float:
    """An error in ln VT enters ln L once for every event."""
    return _NATS / 2 / max(event_count, 30)


class Integrand:
    """Sample sets laid end to end, with everything that does not depend on λ in their weights.

    The weights of a set add up to one, and `log_scale` holds what was divided out.
    """

    def __init__(self, model: PopulationModel, sets: Sequence[SampleSet]) -> None:
        self.model = model
        names = MASS_REDSHIFT if model.has_isotropic_spins else (*MASS_REDSHIFT, *SPINS)
        parts = [self._weigh(one, names) for one in sets]
        self.coordinates = {
            name: np.concatenate(
                [one.samples[name][rows] for one, (rows, _) in zip(sets, parts, strict=True)]
            )
            for name in (*names, "mass_2_source")
        }
        totals = np.array([weights.sum() for _, weights in parts])
        self.weights = np.concatenate([weights / weights.sum() for _, weights in parts])
        self.sizes = np.array([len(weights) for _, weights in parts])
        self.starts = np.concatenate([[0], np.cumsum(self.sizes)])
        with np.errstate(divide="ignore"):
            self.log_scale = np.log(totals * [one.scale for one in sets])
        self.draws = np.array([one.draws for one in sets], dtype=float)
        self.wide = [one.wide for one in sets]
        self.tolerances = np.array([one.tolerance for one in sets])

    def _weigh(self, one: SampleSet, names: Sequence[str]) -> tuple[np.ndarray, Array]:
        samples = one.samples
        if SPINS[0] in names and not samples.has_spins:
            raise InputError(
                f"{one.label} has no spin columns, so it serves only the isotropic spin model, "
                f"not {self.model.spin.name}."
            )
        weights = self.model.measure(samples.coordinates) * samples.weight / samples.prior
        rows = np.flatnonzero(weights)
        # In order of the lighter mass, whole runs of samples lie above a model's taper.
        rows = rows[np.argsort(samples["mass_2_source"][rows], kind="stable")]
        return rows, weights[rows]

    def __len__(self) -> int:
        return len(self.sizes)

    def rows(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index + 1])


class Finish:
    """Turns sums over an integrand's weights, Σw and Σw², into `Integrals`."""

    def __init__(self, integrand: Integrand, device: torch.device) -> None:
        self.log_scale = torch.tensor(integrand.log_scale, device=device)
        self.inverse_draws = torch.tensor(1 / integrand.draws, device=device)

    def __call__(self, sums: Tensor, squares: Tensor) -> Integrals:
        """Both are (sets, batch). A sum of signed weights may be ≤ 0, which counts as empty."""
        sums, squares = sums.T.double(), squares.T.double()
        filled = (sums > 1e-150) & (sums < torch.inf)
        sums = torch.where(filled, sums, 1.0)
        log_value = torch.where(filled, sums.log() + self.log_scale, -torch.inf)
        # Σw² ≤ (Σw)² for positive weights, so more than that is an approximation's error.
        ratio = (squares / sums.square()).nan_to_num(1.0).clamp(max=1)
        ratio = torch.where(filled, ratio, 1.0)
        return Integrals(log_value, (ratio - self.inverse_draws).clamp(min=0))


def in_batches(evaluate: Evaluator, hyper: Hyper, size: int) -> Integrals:
    count = len(next(iter(hyper.values())))
    if count <= size:
        return evaluate(hyper)
    even = -(-count // -(-count // size))
    parts = [
        evaluate({name: values[start : start + even] for name, values in hyper.items()})
        for start in range(0, count, even)
    ]
    return Integrals(*(torch.cat(columns) for columns in zip(*parts, strict=True)))


def side_by_side(*evaluators: Evaluator) -> Evaluator:
    """One evaluator whose sets are those of each of `evaluators` in turn."""

    def evaluate(hyper: Hyper) -> Integrals:
        parts = [evaluator(hyper) for evaluator in evaluators]
        return Integrals(*(torch.cat(columns, dim=1) for columns in zip(*parts, strict=True)))

    return evaluate


def working_elements(device: torch.device, on_cpu: int) -> int:
    """How large a temporary tensor should be: `on_cpu` to stay in cache, or sized to a GPU."""
    if device.type != "cuda":
        return on_cpu
    # An evaluation holds a few dozen temporaries, of up to eight bytes an element.
    return torch.cuda.get_device_properties(device).total_memory // 1024


def cast(hyper: Hyper, dtype: torch.dtype) -> dict[str, Tensor]:
    return dict(zip(hyper, torch.stack(list(hyper.values())).to(dtype), strict=True))
