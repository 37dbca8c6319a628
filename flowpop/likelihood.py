"""Eq. 5 of arXiv:2508.15350: ln L = −R VT + Σ ln[p E(λ)/E(λ0) + 1 − p]."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flowpop.errors import InputError
from flowpop.integrals.base import Evaluator, Integrals
from flowpop.population.model import Values, as_hyper
from flowpop.population.priors import Box, JointPrior


class Terms(NamedTuple):
    """The parts of ln L, without the variance limit: (batch,), or (batch, events)."""

    event_log_likelihood: Tensor
    event_variance: Tensor
    p_astro: Tensor
    expected: Tensor
    selection_variance: Tensor

    @property
    def log_likelihood(self) -> Tensor:
        return self.event_log_likelihood.sum(1) - self.expected

    @property
    def variance(self) -> Tensor:
        return self.event_variance.sum(1) + self.selection_variance


class Likelihood:
    """Batched and differentiable. `integrals` gives each event's E(λ) and, last, VT(λ).

    `log_reference` is each event's ln E(λ0), rate included. An event whose `p_astro` is 1 needs
    none and contributes ln E(λ). Hyper-parameters outside `trained_box` are refused.
    """

    def __init__(
        self,
        integrals: Evaluator,
        prior: JointPrior,
        p_astro: Tensor,
        log_reference: Tensor,
        max_variance: float = 1.0,
        trained_box: Box | None = None,
    ) -> None:
        self.integrals, self.prior = integrals, prior
        self.max_variance, self.trained_box = max_variance, trained_box or {}
        self.device = p_astro.device
        self.marginal = (p_astro > 0) & (p_astro < 1)
        self._log_signal = p_astro.log() - torch.where(self.marginal, log_reference, 0.0)
        self._log_noise = torch.log1p(-p_astro)

    def combine(self, integrals: Integrals, rate: Tensor) -> Terms:
        """The terms at `rate`, from integrals at unit rate."""
        log_values = integrals.log_value + rate.log()[:, None]
        log_signal = log_values[:, :-1] + self._log_signal
        # Stand-ins for −inf keep gradients finite where an event is outside the population.
        floored = log_signal.clamp(min=-1e30)
        events = torch.logaddexp(floored, self._log_noise)
        p_astro = torch.exp(floored - events)
        expected = log_values[:, -1].exp()
        return Terms(
            torch.where(events > -1e29, events, -torch.inf),
            p_astro.square() * integrals.variance[:, :-1],
            p_astro,
            expected,
            # With no injection inside the population, VT is not zero but unknown.
            torch.where(expected > 0, expected.square() * integrals.variance[:, -1], torch.inf),
        )

    def terms(self, hyper: Values) -> Terms:
        """Every part of ln L and of its variance. Fixed parameters may be left out of `hyper`."""
        complete = self._complete(hyper, list(self.prior.priors))
        return self.combine(self.integrals(complete), complete["rate"])

    def log_prob(self, hyper: Values) -> Tensor:
        """ln L, which is −inf where its Monte Carlo variance exceeds `max_variance`."""
        terms = self.terms(hyper)
        return torch.where(terms.variance <= self.max_variance, terms.log_likelihood, -torch.inf)

    def variance(self, hyper: Values) -> Tensor:
        """The Monte Carlo variance of ln L."""
        return self.terms(hyper).variance

    def vt(self, hyper: Values) -> Tensor:
        """The sensitive volume-time in Gpc³ yr. It needs no `rate`."""
        names = [name for name in self.prior.priors if name != "rate"]
        return self.integrals(self._complete(hyper, names)).log_value[:, -1].exp()

    def _complete(self, hyper: Values, names: Sequence[str]) -> dict[str, Tensor]:
        values = {**self.prior.fixed, **dict(hyper.items())}
        for name in names:
            if name not in values:
                others = values.keys() - self.prior.priors.keys()
                hint = f" Not used: {', '.join(sorted(others))}." if others else ""
                raise InputError(f"No value is given for the hyper-parameter '{name}'.{hint}")
        complete = as_hyper({name: values[name] for name in names}, self.device)
        for name, (low, high) in self.trained_box.items():
            slack = 1e-6 * max(abs(low), abs(high))
            if not ((complete[name] >= low - slack) & (complete[name] <= high + slack)).all():
                raise InputError(
                    f"{name} is outside [{low:g}, {high:g}], where the VT emulator was trained. "
                    "Widen the prior, or use the exact likelihood."
                )
        return complete
