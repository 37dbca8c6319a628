"""All that the sums and the certificate need to know of an analysis."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from flowpop.cosmology import Array
from flowpop.data.samples import Event, Injections
from flowpop.emulators.pdet_training import PDetSettings
from flowpop.emulators.vt_training import VTSettings
from flowpop.integrals.integrand import Indices
from flowpop.integrals.integrator import SampleSum
from flowpop.likelihood import Likelihood
from flowpop.population.model import PopulationModel
from flowpop.population.priors import JointPrior
from flowpop.population.reference import Reference
from flowpop.progress import Progress

# The ceiling of a catalogue of only a few signals.
_LOWEST_CEILING = 8


def ceiling(signals: float) -> float:
    """The highest variance of ln L that is worth sampling, for this many `signals`.

    It is reached with four effective injections for each signal, which is the least that Farr
    (arXiv:1904.10879) accepts, or with four effective samples of each event.
    """
    return float(max(round(signals / 4), _LOWEST_CEILING))


class Pools(NamedTuple):
    """How the events of a `Study` stand for its candidates, if the faint ones are pooled.

    Attributes:
        unpooled: The analysis with a term for every candidate.
        entries: For each candidate, the index of the event or the pool that holds it.
        single: How many of the events are single candidates. They come before the pools.
        some: Some hundreds of the pooled candidates, which stand for all where halves are compared.
        of_some: The exact likelihood of those.
        multiples: How many candidates each of them stands for.
    """

    unpooled: "Study"
    entries: Indices
    single: int
    some: list[Event]
    of_some: Likelihood
    multiples: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Study:
    """An analysis whose inputs have been checked.

    Attributes:
        events: The events above the threshold.
        injections: The found injections above the same threshold.
        campaign: The injections before that threshold was applied.
        reference: The population under which the events' p_astro were computed.
        exact: The likelihood with every sum over all samples, in double precision.
        found: Its sum over the found injections.
        key: A fingerprint that changes whenever `exact` or the prior does.
        stated_limit: The user's limit on the variance of ln L, or None for "auto".
        selection: The way to compute VT that the user asked for.
        checkpoint: The emulator that the user named.
        refinements: How many times sums that fail their check may be made finer.
        smooth: Whether the sampler follows gradients, and so needs a smooth posterior.
        vt: How to train a VT emulator.
        pdet: How to train a p_det emulator.
        seed: The seed of all random numbers.
        folder: Where to look for model files and checkpoints.
        progress: Is told each stage and the fraction of it that is done.
        pools: If `events` and `exact` hold pools of faint candidates, what they stand for.
    """

    events: list[Event]
    injections: Injections
    campaign: Injections
    reference: Reference | None
    exact: Likelihood
    found: SampleSum
    key: str
    stated_limit: float | None
    selection: str
    checkpoint: str | None
    refinements: int
    smooth: bool
    vt: VTSettings
    pdet: PDetSettings
    seed: int
    folder: Path
    progress: Progress
    pools: Pools | None = None

    @property
    def ceiling(self) -> float:
        """The limit under which a run starts, so that it sees what a lower one would remove."""
        return max(ceiling(self.whole.p_astro.sum().item()), 2 * (self.stated_limit or 0))

    @property
    def whole(self) -> Likelihood:
        """`exact`, with a term for every candidate even if they are pooled."""
        return self.pools.unpooled.exact if self.pools else self.exact

    @property
    def model(self) -> PopulationModel:
        """The population."""
        return self.exact.model

    @property
    def prior(self) -> JointPrior:
        """The prior of its parameters."""
        return self.exact.prior

    @property
    def is_moved_by_nuts(self) -> bool:
        """Whether NUTS moves the particles on their way to the final sums, and not the SMC."""
        return self.smooth and self.model.has_arrays

    @property
    def device(self) -> torch.device:
        """Where the sums are computed."""
        return self.exact.device

    @property
    def names(self) -> list[str]:
        """The events' names."""
        return [event.name for event in self.events]
