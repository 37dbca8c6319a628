"""The population likelihood with marginal events: Eq. 5 of arXiv:2508.15350."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowpop.errors import InputError
from flowpop.integrals.integrator import Integrals, Integrator, SampleSum, integrate_all
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Box, Hyper, JointPrior, Values, as_hyper


class Terms(NamedTuple):
    """The parts of ln L, without the variance limit.

    Attributes:
        event_log_likelihood: Each event's term of ln L, (batch, events).
        event_variance: The Monte Carlo variance of that term, (batch, events).
        p_astro: Each event's probability of being a signal under this population, (batch, events).
        expected: R · VT, the expected number of signals, (batch,).
        log_vt: ln VT, with VT in Gpc³ yr, (batch,).
        sample_variance: The Monte Carlo variance of each event's ln E(λ), (batch, events).
        vt_variance: The Monte Carlo variance of ln VT, (batch,).
    """

    event_log_likelihood: Tensor
    event_variance: Tensor
    p_astro: Tensor
    expected: Tensor
    log_vt: Tensor
    sample_variance: Tensor
    vt_variance: Tensor

    @property
    def log_likelihood(self) -> Tensor:
        """ln L, (batch,)."""
        return self.event_log_likelihood.sum(1) - self.expected

    @property
    def selection_variance(self) -> Tensor:
        """The Monte Carlo variance of `expected`, (batch,)."""
        return torch.where(self.expected > 0, self.expected.square() * self.vt_variance, torch.inf)

    @property
    def variance(self) -> Tensor:
        """The Monte Carlo variance of ln L, (batch,)."""
        return self.event_variance.sum(1) + self.selection_variance

    @property
    def limited_selection_variance(self) -> Tensor:
        """`selection_variance` with the number of signals in place of R · VT, (batch,)."""
        return self.p_astro.sum(1).clamp(min=1).square() * self.vt_variance

    @property
    def limited_variance(self) -> Tensor:
        """The variance that `max_variance` limits, (batch,).

        As in LVK's rule, it counts the signals where `variance` has R · VT. So a population cannot
        get under the limit by lowering its rate.
        """
        return self.event_variance.sum(1) + self.limited_selection_variance


@dataclass(frozen=True, eq=False, repr=False)
class Likelihood:
    r"""The likelihood of a population's hyper-parameters λ, batched and differentiable.

    $$\ln L = -R\,VT(\lambda)
    + \sum_i \ln\left[p_i \frac{E_i(\lambda)}{E_i(\lambda_0)} + 1 - p_i\right]$$

    $R\,VT$ is the expected number of detected signals. $E_i$ is the population's rate density,
    averaged over event i's posterior samples with their prior divided out. $p_i$ is the event's
    probability of being a signal under the reference population $\lambda_0$. This is Eq. 5 of
    arXiv:2508.15350. Get one from `Analysis.likelihood`.

    Each method takes `hyper`, which maps a hyper-parameter's name to a number or to values of shape
    (batch,). An array parameter has the shape (size,) or (batch, size). Fixed parameters may be
    left out.

    Attributes:
        events: The integrator of each event's E(λ).
        selection: The integrator of VT(λ).
        model: The population.
        prior: The prior of its parameters.
        p_astro: Each event's probability of being a signal under the reference population λ0.
        log_reference: Each event's ln E(λ0), rate included. It is 0 where `p_astro` is 0 or 1.
        max_variance: The limit on `Terms.limited_variance`, the Monte Carlo variance of ln L.
        trained_box: Hyper-parameters outside it are refused, since a network was trained in it.
        counts: If faint candidates are pooled, how many alike ones each event stands for. Its
            `p_astro` is then their sum, as are its `Terms`.
    """

    events: SampleSum
    selection: Integrator
    model: PopulationModel
    prior: JointPrior
    p_astro: Tensor
    log_reference: Tensor
    max_variance: float = 1.0
    trained_box: Box = field(default_factory=dict)
    counts: Tensor | None = None

    @property
    def device(self) -> torch.device:
        """Where it is computed."""
        return self.p_astro.device

    def log_prob(self, hyper: Values) -> Tensor:
        """ln L, (batch,). It is −inf where its Monte Carlo variance exceeds `max_variance`."""
        terms = self.terms(hyper)
        is_kept = terms.limited_variance <= self.max_variance
        return torch.where(is_kept, terms.log_likelihood, -torch.inf)

    def variance(self, hyper: Values) -> Tensor:
        """The Monte Carlo variance of ln L, (batch,)."""
        return self.terms(hyper).variance

    def vt(self, hyper: Values) -> Tensor:
        """The sensitive volume-time in Gpc³ yr, (batch,). It needs no `rate`."""
        _, selection = self.defined_integrals(self._complete(hyper, self.model.shape_parameters))
        return selection.log_value[:, 0].exp()

    def terms(self, hyper: Values) -> Terms:
        """Every part of ln L and of its variance."""
        complete = self._complete(hyper, list(self.prior.priors))
        return self.combine(*self.defined_integrals(complete), complete["rate"])

    def integrals(self, hyper: Hyper) -> tuple[Integrals, Integrals]:
        """The events' integrals and the selection's, at unit rate. `hyper` must be complete."""
        events, selection = integrate_all([self.events, self.selection], hyper)
        return events, selection

    def defined_integrals(self, hyper: Hyper) -> tuple[Integrals, Integrals]:
        """`integrals`, but an `InputError` is raised where a user's model makes them NaN."""
        events, selection = self.integrals(hyper)
        if not self.model.is_built_in:
            total = events.log_value.sum(1) + selection.log_value[:, 0]
            # A model need not be defined where its constraints fail.
            if (undefined := total.isnan() & self.model.allowed(hyper)).any():
                names = (name for name in self.prior.sampled if name in hyper)
                raise InputError(undefined_at({n: hyper[n].detach()[undefined][0] for n in names}))
        return events, selection

    def combine(self, events: Integrals, selection: Integrals, rate: Tensor) -> Terms:
        """The terms of ln L at `rate` (batch,), in Gpc⁻³ yr⁻¹, from the integrals at unit rate."""
        each = self.p_astro if self.counts is None else self.p_astro / self.counts
        log_signal = events.log_value + rate.log()[:, None] + (each.log() - self.log_reference)
        # Where an event is outside the population, −inf would make the gradient NaN.
        floored = log_signal.clamp(min=-1e30)
        total = torch.logaddexp(floored, torch.log1p(-each))
        p_astro = torch.exp(floored - total)
        if self.counts is not None:
            total, p_astro = self.counts * total, self.counts * p_astro
        log_vt = selection.log_value[:, 0]
        expected = rate * log_vt.exp()
        return Terms(
            torch.where(total <= -1e29, -torch.inf, total),
            p_astro.square() * events.variance,
            p_astro,
            expected,
            log_vt,
            events.variance,
            # With no injection inside the population, VT is not zero but unknown.
            torch.where(log_vt > -torch.inf, selection.variance[:, 0], torch.inf),
        )

    def of_events(self, events: Integrals, rate: Tensor) -> Terms:
        """`combine` where VT is not wanted. Only the events' parts then have a meaning."""
        nothing = torch.zeros_like(events.log_value[:, :1])
        return self.combine(events, Integrals(nothing, nothing), rate)

    def _complete(self, hyper: Values, names: Sequence[str]) -> dict[str, Tensor]:
        values = {**self.prior.fixed, **dict(hyper.items())}
        for name in names:
            if name not in values:
                others = values.keys() - self.prior.priors.keys()
                hint = f" Not used: {', '.join(sorted(others))}." if others else ""
                raise InputError(f"No value is given for the hyper-parameter '{name}'.{hint}")
        complete = as_hyper(self.prior.shaped({name: values[name] for name in names}), self.device)
        self.model.require_simulated(complete)
        for name, (low, high) in self.trained_box.items():
            slack = 1e-6 * max(abs(low), abs(high))
            if not ((complete[name] >= low - slack) & (complete[name] <= high + slack)).all():
                raise InputError(
                    f"{name} is outside [{low:g}, {high:g}], where the VT emulator was trained. "
                    "Widen the prior, or use the exact likelihood."
                )
        return complete


def undefined_at(point: Mapping[str, Any]) -> str:
    """The message for a model that gives no likelihood at this `point`, of a number each."""
    values = (f"{name} = {float(value):.6g}" for name, value in point.items() if name != "rate")
    return (
        f"The model is NaN, infinite or negative at {', '.join(values) or 'its fixed parameters'}. "
        "Correct it there, or narrow the priors."
    )
