"""Likelihoods on the unit cube whose evidence and marginals are known in closed form."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from flowpop.samplers.base import Problem

ndtr = torch.special.ndtr


@dataclass(frozen=True)
class Known:
    """`uniforms` maps posterior points to columns that are each uniform on (0, 1)."""

    dimension: int
    log_likelihood: Callable
    log_evidence: float
    uniforms: Callable

    def problem(self, device="cpu", **changes):
        return Problem(self.log_likelihood, self.dimension, torch.device(device), **changes)


def log_normal(x, mean, width):
    return -0.5 * ((x - mean) / width) ** 2 - math.log(width * math.sqrt(2 * math.pi))


def correlated(dimension, width=0.02):
    """A Gaussian chain in which neighbours have correlation 0.9."""

    def whiten(u):
        x = (u - 0.5) / width
        return torch.cat([x[:, :1], (x[:, 1:] - 0.9 * x[:, :-1]) / math.sqrt(0.19)], 1)

    log_evidence = dimension * math.log(width * math.sqrt(2 * math.pi))
    log_evidence += (dimension - 1) / 2 * math.log(0.19)
    return Known(
        dimension,
        lambda u: -0.5 * whiten(u).square().sum(1),
        log_evidence,
        lambda u: ndtr(torch.cat([whiten(u), (u - 0.5) / width], 1)),
    )


def two_modes(dimension=4):
    """Far apart, of unequal width, and holding 25% and 75% of the mass."""
    modes = [(0.25, 0.25, 0.02), (0.75, 0.7, 0.035)]

    def log_likelihood(u):
        parts = [math.log(share) + log_normal(u, *shape).sum(1) for share, *shape in modes]
        return torch.logaddexp(*parts)

    def uniforms(u):
        return sum(share * ndtr((u - mean) / width) for share, mean, width in modes)

    return Known(dimension, log_likelihood, 0.0, uniforms)


def walled():
    """Zero on 90% of the cube. A wall halves the peak; one parameter piles against a face."""

    def log_likelihood(u):
        value = log_normal(u[:, 0], 0.5, 0.05) - 20 * u[:, 1] + log_normal(u[:, 3], 0.4, 0.03)
        return torch.where((u[:, 0] > 0.5) & (u[:, 2] > 0.8), value, -math.inf)

    def uniforms(u):
        columns = [
            2 * ndtr((u[:, 0] - 0.5) / 0.05) - 1,
            1 - (-20 * u[:, 1]).exp(),
            (u[:, 2] - 0.8) / 0.2,
            ndtr((u[:, 3] - 0.4) / 0.03),
        ]
        return torch.stack(columns, 1)

    return Known(4, log_likelihood, math.log(0.5 / 20 * 0.2), uniforms)


def ridge(dimension=4):
    """Pairs of parameters on a thin parabola."""

    def whiten(u):
        along = (u[:, ::2] - 0.5) / 0.08
        return torch.cat([along, (u[:, 1::2] - 0.2 - 0.02 * along**2) / 0.01], 1)

    return Known(
        dimension,
        lambda u: -0.5 * whiten(u).square().sum(1),
        dimension / 2 * math.log(2 * math.pi * 0.08 * 0.01),
        lambda u: ndtr(whiten(u)),
    )


TARGETS = {
    "correlated": correlated(5),
    "two_modes": two_modes(),
    "walled": walled(),
    "ridge": ridge(),
}


class Killed(Exception):
    pass


class Counted:
    """A likelihood that counts its points, and dies on the call that passes `limit`."""

    def __init__(self, function, limit=math.inf):
        self.function, self.limit, self.points = function, limit, 0

    def __call__(self, cube):
        self.points += len(cube)
        if self.points > self.limit:
            raise Killed
        return self.function(cube)


def assert_identical(first, second):
    for name, value in vars(first).items():
        other = getattr(second, name)
        assert torch.equal(value, other) if torch.is_tensor(value) else value == other, name


def assert_matches(draws, known):
    """Within four standard errors of the evidence, and the 0.01% level of each column's KS test."""
    assert draws.converged
    assert abs(draws.log_evidence - known.log_evidence) < 4 * draws.log_evidence_error
    columns = known.uniforms(draws.points.cpu()).sort(0).values
    expected = (torch.arange(len(columns))[:, None] + 0.5) / len(columns)
    assert (columns - expected).abs().max() < 2.23 / math.sqrt(draws.effective_size)
