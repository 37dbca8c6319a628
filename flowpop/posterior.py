"""The posterior as a sampler sees it: on the unit cube, and finite past the variance limit."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.likelihood import Likelihood, Terms
from flowpop.population.assembly.caps import CappedCube
from flowpop.population.priors import LogUniform, select

# Past the variance limit, the density falls as this power of the variance: by e for each 1%.
_STEEPNESS = 100.0
# With hundreds of signals, noise in ln L would outgrow that. So the fall is also at least this many
# times the growth of the noise's standard deviation.
_DEVIATIONS = 10.0
# For a smooth posterior: the standard deviation of its fall in ln(variance), and how many times
# wider than the posterior the rate is drawn.
_SMOOTH_FALL, _SMOOTH_WIDENING = 0.1, 6.0
# Its fall starts at this share of the limit. A gentle fall allows long steps, and with this early
# start it leaves no more draws past the limit than a steep one does.
_SMOOTH_START = 0.92


class Evaluation(NamedTuple):
    """The posterior at some points of the cube.

    Attributes:
        hyper: The hyper-parameters there.
        terms: The parts of ln L.
        log_prior: The logarithm of the prior's density on the cube.
        penalty: What is taken off ln L for excess variance.
    """

    hyper: dict[str, Tensor]
    terms: Terms
    log_prior: Tensor
    penalty: Tensor

    @property
    def log_density(self) -> Tensor:
        """The logarithm of the unnormalised density that is sampled."""
        return self.terms.log_likelihood + self.log_prior - self.penalty


class Posterior:
    """Likelihood times prior, as a density on the unit cube. Its integral is the evidence.

    The rate is strongly correlated with the other parameters, since R · VT must be near the number
    of events. So a log-uniform rate's coordinate is measured from that value. This change of
    variable is exact, and covers the whole prior. The same holds for that of `CappedCube`.

    A sampler that starts where L = 0 cannot tell which way to go. So past the variance limit the
    density does not drop to zero, but is lowered by a steep penalty. The certificate later removes
    the penalty and applies the limit exactly.

    Args:
        likelihood: It holds the prior too.
        slack: The penalty starts at this many times the variance limit. A value above 1 allows for
            errors in a fast likelihood's variance.
        smooth: Suit a sampler that follows gradients. The penalty then starts gradually, and the
            rate's coordinate is nearly linear over the whole posterior.
    """

    def __init__(self, likelihood: Likelihood, slack: float = 1.0, smooth: bool = False) -> None:
        self.likelihood, self.prior, self._smooth = likelihood, likelihood.prior, smooth
        self.dimension, self.cube = self.prior.dimension, CappedCube(likelihood.model, self.prior)
        self._limit = min(slack * likelihood.max_variance, 1e300) * (_SMOOTH_START if smooth else 1)
        self._count = max(likelihood.p_astro.sum().item(), 1.0)
        self._log_allowed = math.log(self.prior.allowed_fraction)
        self.allowed_point = self.prior.sample_cube(1).to(likelihood.device)

    def __call__(self, points: Tensor) -> Tensor:
        """The logarithm of the density at `points` (batch, dimension)."""
        if not self._log_allowed or len(points) == 1 or points.device.type != "cpu":
            return self.evaluate(points).log_density
        # A CPU skips the points that the constraints rule out. A GPU would have to wait for that.
        hyper, log_prior = self.cube.transform(points)
        rows = self.prior.allowed(hyper).nonzero()[:, 0]
        if not len(rows):
            return self.evaluate(points).log_density
        found = self._evaluate(points[rows], select(hyper, rows), log_prior[rows])
        return points.new_full((len(points),), -torch.inf).index_copy(0, rows, found.log_density)

    def hyper(self, points: Tensor) -> dict[str, Tensor]:
        """The hyper-parameters at `points`."""
        return self.evaluate(points).hyper

    def evaluate(self, points: Tensor) -> Evaluation:
        """The density at `points`, with its parts."""
        hyper, log_prior = self.cube.transform(points)
        allowed = self.prior.allowed(hyper)
        if self._log_allowed:
            # Where its constraints fail a model may be undefined, and NaN would reach gradients.
            hyper, _ = self.cube.transform(
                torch.where(allowed[:, None], points, self.allowed_point)
            )
        return self._evaluate(points, hyper, torch.where(allowed, log_prior, -torch.inf))

    def _evaluate(self, points: Tensor, hyper: dict[str, Tensor], log_prior: Tensor) -> Evaluation:
        events, selection = self.likelihood.integrals(hyper)
        log_prior = log_prior - self._log_allowed
        if isinstance(rate_prior := self.prior.priors["rate"], LogUniform):
            unit = points[:, self.prior.sampled.index("rate")]
            hyper["rate"], log_jacobian = self._rate(unit, selection.log_value[:, 0], rate_prior)
            log_prior = log_prior + log_jacobian
        terms = self.likelihood.combine(events, selection, hyper["rate"])
        return Evaluation(hyper, terms, log_prior, self.penalty(terms.limited_variance))

    def penalty(self, variance: Tensor) -> Tensor:
        """What is taken off ln L where its variance is this."""
        excess = (variance / self._limit).clamp(min=1).log()
        fall = 0.5 * (excess / _SMOOTH_FALL).square() if self._smooth else _STEEPNESS * excess
        return fall.maximum(_DEVIATIONS * self._limit**0.5 * (excess / 2).expm1())

    def _rate(self, unit: Tensor, log_vt: Tensor, prior: LogUniform) -> tuple[Tensor, Tensor]:
        """R, with ln R from a Cauchy distribution cut to the prior, and ln(prior / Cauchy)."""
        low, high, width = math.log(prior.low), math.log(prior.high), self._count**-0.5
        width *= _SMOOTH_WIDENING if self._smooth else 1
        centre = (math.log(self._count) - log_vt).clamp(low, high)
        start, stop = torch.atan((low - centre) / width), torch.atan((high - centre) / width)
        offset = torch.tan(torch.lerp(start, stop, unit))
        jacobian = (1 + offset.square()) * (stop - start) * (width / (high - low))
        return torch.exp(centre + width * offset), jacobian.log()
