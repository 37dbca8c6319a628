"""The fast posterior in the form that samplers take."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowpop.errors import InputError
from flowpop.likelihood import Likelihood, undefined_at
from flowpop.population.priors import JointPrior
from flowpop.posterior import Posterior
from flowpop.samplers.base import LogLikelihood, Problem, ScaledArray, UndefinedLikelihood
from flowpop.sums.base import Sums
from flowpop.sums.one_point import TRIALS, AtOnePoint
from flowpop.sums.study import Study


def problem_of(sums: Sums, state_dir: Path | None = None) -> Problem:
    """The posterior of `sums` on the unit cube. A sampler keeps its state in `state_dir`."""
    study, posterior = sums.study, sums.posterior
    return Problem(
        posterior,
        posterior.dimension,
        study.device,
        study.seed,
        f"{sums.key} {sums.limit}",
        state_dir,
        study.progress,
        single=partial(_one_at_a_time, sums),
        undefined=partial(_undefined, posterior),
        parts=_spins_and_others(study),
        arrays=_scaled_arrays(study.prior),
    )


def _spins_and_others(study: Study) -> list[list[int]]:
    """The coordinates of the spins' parameters, and the others, if there are both kinds."""
    of_spins = {name for part in study.model.parts if part.role == "spin" for name in part.priors}
    is_spin = np.isin(study.prior.sampled, list(of_spins))
    parts = [np.flatnonzero(own).tolist() for own in (is_spin, ~is_spin)]
    return parts if all(parts) else []


def _scaled_arrays(prior: JointPrior) -> list[ScaledArray]:
    """The arrays whose scale is positive, and follows from its own coordinate alone."""
    arrays, start = [], len(prior.sampled)
    for array in prior.arrays.values():
        for name in array.needs:
            own = prior.priors[name]
            if name in prior.sampled and not own.needs and prior.box[name][0] >= 0:
                scale = partial(own.quantile, earlier={})
                arrays.append(ScaledArray(start, array.dimension, prior.sampled.index(name), scale))
        start += array.dimension
    return arrays


def _one_at_a_time(sums: Sums) -> LogLikelihood:
    """The posterior, made quick for a single point."""

    def density(likelihood: Likelihood, points: Tensor) -> tuple[Tensor]:
        posterior = copy.copy(sums.posterior)
        posterior.likelihood = likelihood
        return (posterior(points),)

    if sums.fast.device.type != "cpu" or sums.fast.prior.arrays:
        return sums.posterior
    quick = AtOnePoint(density, sums.fast, sums.fast.prior.sample_cube(TRIALS))
    return lambda point: torch.from_numpy(np.array(quick(point.numpy()[0])))


def _undefined(posterior: Posterior, point: list[float]) -> InputError:
    hyper, _ = posterior.cube.transform(torch.tensor([point], dtype=torch.float64))
    return UndefinedLikelihood(undefined_at({n: hyper[n] for n in posterior.prior.sampled}))
