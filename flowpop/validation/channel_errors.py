"""How far the finite tables and the blur of a population's channels move a posterior.

Each channel has further flows: one with half the blur, and some on resampled rows. Posterior draws
are reweighted to each. Two flows have a smooth ratio, so a few of the samples are enough for that.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.errors import listing
from flowpop.integrals.integrand import Integrand
from flowpop.integrals.integrator import batches
from flowpop.integrals.reduction import thinned
from flowpop.population.component import product
from flowpop.population.domain import Domain
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, batch_size, select
from flowpop.population.synthesis.channel import Channel
from flowpop.validation.certificate import Finding

# The rows that are kept of each event and of the detected sources, and the draws that choose them.
_EVENT_ROWS, _DETECTED_ROWS, _CHOOSING_DRAWS = 256, 16384, 16
# The sums are taken over about this many pairs of a row and a draw at once.
_PAIRS = 2**18
# A median's shift is taken as the mean shift of these quantiles, which has less noise.
_LEVELS = np.linspace(0.4, 0.6, 21)
# A shift of less than this many posterior deviations is not worth a remark.
_SMALL_SHIFT = 0.1
# A flow that fits a setting left out by this many nats worse has too coarse a grid to learn from.
_POOR_INTERPOLATION = 0.1


@dataclass(frozen=True, eq=False)
class ChannelSums:
    """The sums over each sub-population, on the rows that matter to a posterior.

    Attributes:
        events: Some of the events' samples.
        detected: Some of the sources whose sum is VT.
    """

    events: Integrand
    detected: Integrand

    @classmethod
    def of(cls, events: Integrand, detected: Integrand, hyper: Hyper) -> "ChannelSums":
        """Thin these two integrands, for the posterior draws `hyper`."""
        few = select(hyper, slice(_CHOOSING_DRAWS))
        count = _DETECTED_ROWS // detected.set_count
        return cls(_important(events, _EVENT_ROWS, few), _important(detected, count, few))

    def with_model(self, model: PopulationModel, hyper: Hyper) -> "ChannelSums":
        """The same rows under another member of the ensemble."""
        return ChannelSums(*(own.with_model(model, hyper) for own in (self.events, self.detected)))

    def of_events(self, hyper: Hyper) -> Array:
        """Each event's E(λ) up to a constant, as (sub-populations, events, draws)."""
        return _sums(self.events, hyper)

    def of_detections(self, hyper: Hyper) -> Array:
        """VT up to a constant, as (sub-populations, draws)."""
        return np.exp(self.detected.log_scale) @ _sums(self.detected, hyper)

    def extrapolated(self, hyper: Hyper) -> Array:
        """The share of each event's sum that comes from where a channel has next to no rows."""
        events, few = self.events, select(hyper, slice(_CHOOSING_DRAWS))
        model, domain, columns = _placed(events, few)
        single = {name: domain.tensor(values) for name, values in few.items()}
        summands = torch.cat(list(_summands(events, few)), 2)
        in_tail = torch.zeros_like(summands, dtype=torch.bool)
        for index, parts in enumerate(model.subpopulations.values()):
            if isinstance(channel := parts["mass"].component, Channel):
                own = (p for p in model.parts if p.component is channel and p.role != "redshift")
                density = product([f for p in own for f in p.factors(single, domain)], columns)
                in_tail[index] = (density * columns["mass_1_source"]).log() < channel.card.tail
        tail, whole = (
            np.bincount(events.owners, x.sum((0, 2)).cpu().numpy(), events.set_count)
            for x in (summands * in_tail, summands)
        )
        return tail / whole.clip(min=1e-300)


def _placed(
    integrand: Integrand, hyper: Hyper
) -> tuple[PopulationModel, Domain, dict[str, Tensor]]:
    domain = Domain(integrand.model.support, torch.float32, hyper["rate"].device)
    columns = {name: domain.tensor(x)[:, None] for name, x in integrand.sources.items()}
    return (
        integrand.model,
        domain,
        columns | {k: domain.tensor(x) for k, x in integrand.bases.items()},
    )


def _summands(integrand: Integrand, hyper: Hyper) -> Iterator[Tensor]:
    """For a few draws at a time, the summands as (sub-populations, rows, draws)."""
    model, domain, columns = _placed(integrand, hyper)
    weights = domain.tensor(integrand.weights * integrand.blend.T)[..., None]
    for batch in batches(hyper, max(_PAIRS // len(integrand), 1)):
        shape = len(integrand), batch_size(batch)
        factors = model.factors(batch.cast(domain.dtype), domain)
        values = [product(own, columns).expand(shape) for own in factors]
        yield torch.stack(values).mul_(weights)


def _sums(integrand: Integrand, hyper: Hyper) -> Array:
    owners, parts = torch.tensor(integrand.owners, device=hyper["rate"].device), []
    for values in _summands(integrand, hyper):
        empty = values.new_zeros(len(values), integrand.set_count, values.shape[2])
        parts.append(empty.index_add_(1, owners, values))
    return torch.cat(parts, 2).cpu().double().numpy()


def _important(integrand: Integrand, count: int, hyper: Hyper) -> Integrand:
    """About `count` rows of each set. Half follow the whole sum, and half each part of it alike."""
    means = sum(values.sum(2) for values in _summands(integrand, hyper))
    parts, owners = torch.as_tensor(means).cpu().double().numpy(), integrand.owners

    def shares(values: Array) -> Array:
        return values / np.bincount(owners, values).clip(min=1e-300)[owners]

    return thinned(integrand, count, shares(parts.sum(0)) + np.mean(list(map(shares, parts)), 0))


def median_shifts(values: Array, log_ratios: Array) -> Array:
    """How far each further flow moves the median of a quantity.

    Args:
        values: The quantity at equally weighted draws, under each member, (members, draws).
        log_ratios: The logarithm of each member's likelihood over the first's, in the same shape.
    """
    medians = []
    for own, logs in zip(values, log_ratios, strict=True):
        order = np.argsort(own)
        weights = np.exp(logs - logs.max())[order]
        levels = (weights.cumsum() - weights / 2) / weights.sum()
        medians.append(np.interp(_LEVELS, levels, own[order]).mean())
    return np.array(medians[1:]) - medians[0]


def table_and_blur(shifts: Array) -> Array:
    """The rms of the resampled flows' `shifts`, and the shift with half the blur, as (2, ...)."""
    return np.stack([np.sqrt(np.square(shifts[1:]).mean(0)), shifts[0]])


def channel_findings(
    model: PopulationModel, errors: Mapping[str, Array], extrapolated: Mapping[str, float]
) -> list[Finding]:
    """What a user should know of the channels.

    Args:
        model: The population.
        errors: For each quantity, `table_and_blur` in its posterior standard deviations.
        extrapolated: For each event, what `ChannelSums.extrapolated` gives.
    """
    cards = {channel.prefix: channel.card for channel in model.channels.values()}
    cases = [
        (
            "unexplained",
            {name: share for name, share in extrapolated.items() if share > 0.5},
            "No channel explains these events. They lie where the tables have next to no rows, so "
            "the flows' extrapolation decides their part: {}.",
        ),
        (
            "coarse_grid",
            {
                prefix + name: nats
                for prefix, card in cards.items()
                for name, (_, nats) in card.left_out.items()
                if nats > _POOR_INTERPOLATION
            },
            "A flow fitted a left-out value of these settings poorly, so trust them only near the "
            "simulated values: {}.",
        ),
        (
            "blur",
            {n: float(b) for n, (table, b) in errors.items() if abs(b) > max(table, _SMALL_SHIFT)},
            "Halving the blur moves these by more than the finite tables do: {}.",
        ),
        (
            "rough_channel",
            {name: float(np.hypot(*both)) for name, both in errors.items() if np.hypot(*both) > 1},
            "The finite tables and the blur move these by more than their posterior's standard "
            "deviation: {}. Simulate more mergers.",
        ),
    ]
    return [
        Finding(kind, values, text.format(listing(values, 8)), denies=kind == "rough_channel")
        for kind, values, text in cases
        if values
    ]
