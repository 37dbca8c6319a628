"""An analysis's likelihood and prior as NumPy functions, for other people's samplers."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.errors import InputError
from flowpop.likelihood import Likelihood, undefined_at
from flowpop.sums.base import Sums
from flowpop.sums.guarded import GuardedLikelihood
from flowpop.sums.one_point import TRIALS, AtOnePoint, Function
from flowpop.sums.parameters import as_parameters, as_points
from flowpop.tracing.recorder import Program

# Below this many points, taking them one by one is quicker than a batch in torch.
_LEAST_BATCH = 12
# Even far from the posterior, the reduced sums overstate the variance by only a few percent. So at
# this multiple of the limit, a point is past it and the sums over every sample are not needed.
_SURELY_PAST_LIMIT = 1.5


class Target:
    """The fast likelihood and the prior of an analysis. `Analysis.target()` makes one.

    Every method takes one point, (D,), or several, (B, D), with the D parameters in the order of
    `names`. A target can be pickled, and works in the processes of a pool, forked or spawned.

    Attributes:
        names: The sampled parameters.
        bounds: The lowest and the highest value of each, (D, 2).
    """

    def __init__(self, sums: Sums) -> None:
        likelihood = sums.everywhere
        prior, device = likelihood.prior, likelihood.device
        self.names = list(prior.sampled)
        self.bounds = np.array([prior.box[name] for name in self.names])
        self._limit = likelihood.max_variance
        self._for_batches: Likelihood | None = likelihood

        cube = prior.sample_cube(TRIALS).to(device)
        trials = as_points(prior, sums.guide or prior.transform(cube))[:TRIALS]
        self._transform = AtOnePoint(_transform, likelihood, cube).lightest()
        self._prior = AtOnePoint(_log_prior, likelihood, trials).lightest()
        self._near = self._far = AtOnePoint(_parts, likelihood, trials).lightest()
        if (
            isinstance(likelihood, GuardedLikelihood)
            and likelihood.far.events is not likelihood.events
        ):
            self._far = AtOnePoint(_parts, likelihood.far, trials).lightest()

    def prior_transform(self, u: ArrayLike) -> Array:
        """Turn uniform numbers into draws of the prior, as nested samplers ask.

        Where a model has constraints, part of the cube breaks them. ln L is −inf there.

        Args:
            u: Points of the unit cube, (D,) or (B, D).

        Returns:
            The parameters there, in the same shape.
        """
        points = self._checked(u)
        if not (points.min(initial=0) >= 0 and points.max(initial=1) <= 1):
            raise InputError("prior_transform takes points of the unit cube, from 0 to 1.")
        values = self._apply(lambda point: np.array(self._transform(point)[0]), _transform, points)
        return values.reshape(points.shape)

    def log_prior(self, x: ArrayLike) -> Any:
        """The logarithm of the prior's normalised density.

        Args:
            x: The parameters, (D,) or (B, D).

        Returns:
            A float for one point, and otherwise (B,).
        """
        return self._apply(lambda point: float(self._prior(point)[0]), _log_prior, self._checked(x))

    def log_likelihood(self, x: ArrayLike) -> Any:
        """ln L. It is −inf outside the prior, and where its variance exceeds `max_variance`.

        Args:
            x: The parameters, (D,) or (B, D).

        Returns:
            A float for one point, and otherwise (B,).
        """
        return self._apply(self._log_likelihood_at, _log_likelihood, self._checked(x))

    def log_posterior(self, x: ArrayLike) -> Any:
        """The sum of `log_prior` and `log_likelihood`, as Markov chain samplers want it.

        Args:
            x: The parameters, (D,) or (B, D).

        Returns:
            A float for one point, and otherwise (B,).
        """
        return self.log_prior(x) + self.log_likelihood(x)

    def _log_likelihood_at(self, point: Array) -> float:
        if not self._prior(point)[0] > -math.inf:
            return -math.inf
        value, variance, is_near = self._near(point)
        is_past_limit = _SURELY_PAST_LIMIT * self._limit < variance < math.inf
        if not (is_near or is_past_limit or self._far is self._near):
            value, variance, _ = self._far(point)
        if math.isnan(value):
            raise InputError(undefined_at(dict(zip(self.names, point, strict=True))))
        return float(value) if variance <= self._limit else -math.inf

    def _checked(self, values: ArrayLike) -> Array:
        points = np.asarray(values, dtype=float)
        if points.ndim not in (1, 2) or points.shape[-1] != len(self.names):
            raise InputError(
                f"A point has {len(self.names)} values ({', '.join(self.names)}), and several "
                f"points are rows of those. The shape given is {points.shape}."
            )
        return points

    def _apply(self, at_one: Callable[[Array], Any], in_batch: Function, points: Array) -> Any:
        """Evaluate one function point by point or as a batch, whichever is quicker."""
        likelihood = self._for_batches
        if points.ndim == 1:
            return at_one(points)
        if likelihood is None or len(points) < _LEAST_BATCH:
            return np.array([at_one(point) for point in points], dtype=float)
        with torch.no_grad():
            batch = torch.tensor(points.copy(), device=likelihood.device)
            return in_batch(likelihood, batch)[0].cpu().numpy()

    @cached_property
    def _pickled(self) -> bytes:
        # The standard pickler cannot take a model that is a lambda, or that a notebook defines.
        import cloudpickle

        # A pool may send a copy with every task, so the large likelihood is left out if it can be.
        is_recorded = isinstance(self._near, Program) and isinstance(self._far, Program)
        return cloudpickle.dumps(vars(self) | ({"_for_batches": None} if is_recorded else {}))

    def __getstate__(self) -> bytes:
        return self._pickled

    def __setstate__(self, state: bytes) -> None:
        import cloudpickle

        vars(self).update(cloudpickle.loads(state))


def _transform(likelihood: Likelihood, cube: Tensor) -> tuple[Tensor]:
    return (as_points(likelihood.prior, likelihood.prior.transform(cube)),)


def _log_prior(likelihood: Likelihood, points: Tensor) -> tuple[Tensor]:
    return (likelihood.prior.log_density(as_parameters(likelihood.prior, points)),)


def _log_likelihood(likelihood: Likelihood, points: Tensor) -> tuple[Tensor]:
    rows = (_log_prior(likelihood, points)[0] > -torch.inf).nonzero()[:, 0]
    values = points.new_full((len(points),), -torch.inf)
    if len(rows):
        values[rows] = likelihood.log_prob(as_parameters(likelihood.prior, points[rows]))
    return (values,)


def _parts(likelihood: Likelihood, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """ln L and its variance from the likelihood's own sums, and whether those are accurate there.

    An event with no sample inside the population makes ln L −inf, and is left out of the variance:
    the reduced sums may merely have dropped its few samples that are inside.
    """
    hyper = as_parameters(likelihood.prior, points)
    if isinstance(likelihood, GuardedLikelihood):
        events, selection, holds = likelihood.near(hyper)
    else:
        events, selection = likelihood.integrals(hyper)
        holds = torch.ones_like(points[:, 0], dtype=torch.bool)
    terms = likelihood.combine(events, selection, hyper["rate"])
    of_events = torch.where(terms.event_log_likelihood > -torch.inf, terms.event_variance, 0.0)
    return terms.log_likelihood, of_events.sum(1) + terms.limited_selection_variance, holds
