"""What NUTS knows between two blocks of transitions, and the file from which it resumes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.learning.storage import load_state, save_tensors
from flowpop.samplers.base import Problem, ScaledArray
from flowpop.samplers.centring import Centring, Visits
from flowpop.samplers.metric import Metric
from flowpop.samplers.probit import ProbitLikelihood, log_prior

_KIND = "nuts"


class Geometry(NamedTuple):
    """The chains' own coordinates. `metric` and then `centring` turn them into probit ones."""

    metric: Metric
    centring: Centring

    @classmethod
    def of_prior(cls, like: Tensor) -> "Geometry":
        """The probit coordinates themselves, for points such as `like` (dimension,)."""
        return cls(Metric.of_prior(like), Centring.none(like))

    @classmethod
    def fit(cls, arrays: Sequence[ScaledArray], visits: Visits) -> "Geometry":
        """The coordinates in which the posterior of these `visits` is nearly a unit normal."""
        centring = Centring.fit(arrays, visits)
        centred = centring.inverse.carry(visits)
        return cls(Metric.fit(centred.points, centred.gradients), centring)

    def to_probit(self, visits: Visits) -> Visits:
        """`visits` in these coordinates, turned into probit ones."""
        points, log_density, gradients = visits
        points, gradients = self.metric.to_probit(points), self.metric.gradient_to_probit(gradients)
        return self.centring.carry(Visits(points, log_density, gradients))

    def from_probit(self, visits: Visits) -> Visits:
        """The inverse of `to_probit`."""
        points, log_density, gradients = self.centring.inverse.carry(visits)
        gradients = self.metric.gradient_from_probit(gradients)
        return Visits(self.metric.from_probit(points), log_density, gradients)

    def steepness(self, visits: Visits) -> Tensor:
        """`Metric.steepness`, for these `visits` in probit coordinates."""
        return self.metric.steepness(self.centring.inverse.carry(visits).gradients)


class State(NamedTuple):
    """The chains between two blocks of transitions.

    Attributes:
        history: The current window of the warm-up, and later all the draws, in probit coordinates.
            Its tensors start with (transition, chain). The chains stand at its last entry, and
            after the warm-up only that one has a gradient.
        geometry: The coordinates in which the chains move.
        log_step: The logarithm of each chain's step length, (chain,).
        reported: The reported quantities of each draw, (draw, chain, quantities).
        transitions: How many each chain has made.
        calls: How many points the likelihood has been given.
        divergences: How many transitions after the warm-up diverged.
    """

    history: Visits
    geometry: Geometry
    log_step: Tensor
    reported: Tensor
    transitions: int = 0
    calls: int = 0
    divergences: int = 0

    @property
    def latest(self) -> Visits:
        """The history of only where the chains stand."""
        return Visits(*(part[-1:] for part in self.history))

    @property
    def log_likelihood(self) -> Tensor:
        """ln L throughout the history, (transition, chain)."""
        return self.history.log_density - log_prior(self.history.points)

    def draws(self) -> Tensor:
        """The history after its starting point, as (draw, chain, dimension + 1) with ln L last."""
        return torch.cat([self.history.points, self.log_likelihood[..., None]], 2)[1:]

    def save(self, path: Path, key: str) -> None:
        """Write the state. `key` names the run."""
        metric, centring = self.geometry
        parts = self._asdict() | self.history._asdict() | metric._asdict() | centring._asdict()
        numbers = {name: value for name, value in parts.items() if isinstance(value, int)}
        tensors = {name: value for name, value in parts.items() if isinstance(value, Tensor)}
        save_tensors(path, _KIND, tensors, {"key": key, "numbers": numbers})

    @classmethod
    def load(cls, path: Path | None, key: str, problem: Problem) -> "State | None":
        """The saved state, if it is this run's and the likelihood of `problem` reproduces it."""
        tensors, description = load_state(path, _KIND, key)
        if not tensors:
            return None
        parts = {name: part.to(problem.device) for name, part in tensors.items()}
        history = Visits(*map(parts.pop, Visits._fields))
        metric = Metric(*map(parts.pop, Metric._fields))
        centring = Centring(
            problem.arrays, parts.pop("axes"), parts.pop("pivots"), parts.pop("shares")
        )
        state = cls(history, Geometry(metric, centring), **(description["numbers"] | parts))
        is_same = ProbitLikelihood(problem).reproduces(history.points, state.log_likelihood)
        return state if is_same else None
