"""The likelihood as a sampler sees it: on the unit cube, and finite past the variance limit."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.integrals.base import Integrals
from flowpop.likelihood import Likelihood, Terms
from flowpop.population.priors import LogUniform

# A fast variance is rough, so the sampler's limit is looser; the exact one is applied afterwards.
_SLACK = 1.15
_PENALTY = 15.0


class Evaluation(NamedTuple):
    """`log_prior` is the prior's density on the cube, and `penalty` the cost of excess variance."""

    hyper: dict[str, Tensor]
    integrals: Integrals
    terms: Terms
    log_prior: Tensor
    penalty: Tensor

    @property
    def log_target(self) -> Tensor:
        return self.terms.log_likelihood + self.log_prior - self.penalty


class CubeLikelihood:
    """Its integral over the cube is the evidence.

    A log-uniform rate is drawn about the value that explains `count` events, which removes the
    posterior's strongest correlation. The change of variable is exact, and covers the whole prior.
    """

    def __init__(self, likelihood: Likelihood, count: float) -> None:
        self.likelihood, self.prior = likelihood, likelihood.prior
        self.dimension = len(self.prior.sampled)
        self.count = max(count, 1.0)
        self.log_allowed = math.log(self.prior.allowed_fraction)
        self.stand_in = self.prior.sample_cube(1).to(likelihood.device)

    def __call__(self, points: Tensor) -> Tensor:
        return self.evaluate(points).log_target

    def hyper(self, points: Tensor) -> dict[str, Tensor]:
        return self.evaluate(points).hyper

    def evaluate(self, points: Tensor) -> Evaluation:
        hyper = self.prior.transform(points)
        allowed = self.prior.allowed(hyper)
        log_prior = torch.where(allowed, points.new_full((), -self.log_allowed), -torch.inf)
        if self.log_allowed:
            # Where its constraints fail a model may be undefined, and NaN would reach gradients.
            hyper = self.prior.transform(torch.where(allowed[:, None], points, self.stand_in))
        integrals = self.likelihood.integrals(hyper)
        if isinstance(rate_prior := self.prior.priors["rate"], LogUniform):
            unit = points[:, self.prior.sampled.index("rate")]
            hyper["rate"], log_jacobian = self._rate(unit, integrals.log_value[:, -1], rate_prior)
            log_prior = log_prior + log_jacobian
        terms = self.likelihood.combine(integrals, hyper["rate"])
        return Evaluation(hyper, integrals, terms, log_prior, self._penalty(terms.variance))

    def _rate(self, unit: Tensor, log_vt: Tensor, prior: LogUniform) -> tuple[Tensor, Tensor]:
        """ln R from a Cauchy distribution cut to the prior's range, and ln(prior / Cauchy)."""
        low, high, width = math.log(prior.low), math.log(prior.high), self.count**-0.5
        centre = (math.log(self.count) - log_vt).clamp(low, high)
        start, stop = torch.atan((low - centre) / width), torch.atan((high - centre) / width)
        offset = torch.tan(torch.lerp(start, stop, unit))
        jacobian = (1 + offset.square()) * (stop - start) * (width / (high - low))
        return torch.exp(centre + width * offset), jacobian.log()

    def _penalty(self, variance: Tensor) -> Tensor:
        limit = min(self.likelihood.max_variance, 1e300)
        return (variance - _SLACK * limit).clamp(min=0) * (_PENALTY / min(limit, 1.0))
