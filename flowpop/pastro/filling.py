"""Posterior samples for candidates that have none, from their templates and statistics."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from flowpop.cosmology import Array
from flowpop.data.samples import Samples
from flowpop.data.tables import numeric_column
from flowpop.data.triggers import Triggers
from flowpop.errors import InputError, listing
from flowpop.files import cache_folder, fingerprint
from flowpop.pastro.coverage import Coverage
from flowpop.pastro.settings import FillSettings
from flowpop.pastro.sources import ReferenceRate, Sources, sources_of
from flowpop.population.coordinates import Support
from flowpop.progress import Progress
from flowpop.weights import kish_size

if TYPE_CHECKING:
    from flowpop.pastro.source_flow import SourceFlow

logger = logging.getLogger(__name__)

MIN_INJECTIONS = 500
"""The fewest effective injections that posteriors are learnt from."""

# A candidate's samples follow its p_astro. But each gets its even share of this many, and at least
# the second number.
_SHARED_SAMPLES, _FEWEST_SAMPLES = 500_000, 32
# Draws outside the reference population are rejected. A candidate is refused if all of so many are.
_MOST_DRAWS = 4096
# This share of the foreground may lie outside its population, as by rounding at the edges.
_MOST_OUTSIDE = 0.01


@dataclass(frozen=True, eq=False)
class Filling:
    """The candidates that lack samples, and the flow that gives them some.

    Attributes:
        flow: The flow.
        rate: The foreground's population, which is the prior of every sample.
        names: The candidates.
        conditions: Their standardised templates and statistics, (candidates, conditions).
        source: What error messages call their table.
    """

    flow: "SourceFlow"
    rate: ReferenceRate
    names: pd.Index
    conditions: Array
    source: str

    @classmethod
    def of(
        cls,
        candidates: pd.DataFrame,
        source: str,
        foreground: Sequence[Triggers],
        coverage: Coverage,
        rate: ReferenceRate,
        settings: FillSettings,
        *,
        seed: int,
        device: torch.device,
        progress: Progress,
    ) -> "Filling":
        """Train the flow on the `foreground`, or take it from the cache.

        It is conditioned on the same templates and statistics as the p_astro model of `coverage`.
        Only then does Eq. 5 hold for these samples.
        """
        sources, templates, statistic, weight = _injections(foreground, coverage, rate)
        # Like p_astro, the flow sees only the order of the statistic: the share that is louder.
        louder = np.cumsum(weight[::-1])[::-1] / weight.sum()

        def conditions(templates: Array, statistics: Array) -> Array:
            share = louder.take(np.searchsorted(statistic, statistics), mode="clip")
            return np.column_stack([coverage.space.features(templates), -np.log(share) - 1])

        training = sources, conditions(templates, statistic), weight, rate.support
        flow = _cached_flow(*training, settings, seed, device, progress)
        own = conditions(*coverage.read(candidates, source))
        return cls(flow, rate, pd.Index(candidates["name"]), own, source)

    def samples(self, p_astro: Array, most: int, seed: int) -> list[Samples]:
        """Each candidate's samples from the whole ensemble: up to `most`, by its `p_astro`."""
        members, dimensions = self.flow.network.members, self.flow.network.dimensions
        fewest = max(_SHARED_SAMPLES / len(p_astro), _FEWEST_SAMPLES)
        counts = np.ceil(np.minimum(np.maximum(most * p_astro, fewest), most) / members).astype(int)
        random, found = np.random.default_rng(seed), dict[int, Samples]()
        while len(left := np.setdiff1d(np.arange(len(counts)), list(found))):
            owners = np.repeat(left, counts[left])
            uniform = random.random((members, len(owners), dimensions), dtype=np.float32)
            drawn = self.flow.sample(uniform, self.conditions[owners])
            found |= self._by_owner(drawn, np.tile(owners, members))
            if lost := [n for n in left if n not in found and counts[n] * members >= _MOST_DRAWS]:
                raise InputError(
                    f"{self.source}: no source in the reference population gives a trigger like "
                    f"that of {listing(self.names[lost])}. Give it posterior samples."
                )
            counts *= 4
        return [found[index] for index in range(len(counts))]

    def members_samples(self, names: Sequence[str], count: int) -> list[dict[int, Samples]]:
        """For each member, about `count` samples of these candidates, by their place in `names`.

        All members use the same random numbers, so that little but the flows makes them differ.
        """
        members, dimensions = self.flow.network.members, self.flow.network.dimensions
        owners = np.repeat(np.arange(len(names)), count)
        uniform = np.random.default_rng(0).random((len(owners), dimensions))
        conditions = self.conditions[self.names.get_indexer(names)][owners]
        drawn = self.flow.sample(np.tile(uniform, (members, 1, 1)), conditions)
        return [
            self._by_owner({n: x.reshape(members, -1)[member] for n, x in drawn.items()}, owners)
            for member in range(members)
        ]

    def _by_owner(self, drawn: Sources, owners: np.ndarray) -> dict[int, Samples]:
        """The draws inside the reference population, for each of the `owners` that has any."""
        prior = self.rate(drawn)
        inside = np.flatnonzero(prior > 0)
        inside = inside[np.argsort(owners[inside], kind="stable")]
        ones, cosmology = np.ones_like(prior), self.rate.cosmology
        kept = Samples(drawn, prior, ones, cosmology, is_stated=True).select(inside)
        indices, starts, counts = np.unique(owners[inside], return_index=True, return_counts=True)
        return {
            index: kept.select(slice(start, start + count))
            for index, start, count in zip(indices.tolist(), starts, counts, strict=True)
        }


def _injections(
    foreground: Sequence[Triggers], coverage: Coverage, rate: ReferenceRate
) -> tuple[Sources, Array, Array, Array]:
    """The sources, templates, statistics and weights of the fitted rows, quietest first."""
    files = " and ".join(part.source for part in foreground)
    each = [sources_of(part, coverage.columns) for part in foreground]
    if any(own.keys() != each[0].keys() for own in each):
        raise InputError(f"{files} must have the same spin columns for their sources.")

    def joined(name: str) -> Array:
        parts = (numeric_column(p.table, name, p.source, allow_infinite=True) for p in foreground)
        return np.concatenate(list(parts))

    statistic, weight = joined("statistic"), joined("weight")
    rows = np.flatnonzero((statistic >= coverage.threshold) & (weight > 0))
    rows = rows[np.argsort(statistic[rows], kind="stable")]
    if (size := kish_size(weight[rows])) < MIN_INJECTIONS:
        raise InputError(
            f"{files} is worth {size:.0f} injections, but fill_posteriors needs {MIN_INJECTIONS}."
        )
    sources = {name: np.concatenate([own[name] for own in each])[rows] for name in each[0]}
    if (outside := np.average(rate(sources) == 0, weights=weight[rows])) > _MOST_OUTSIDE:
        raise InputError(
            f"{files}: {outside:.0%} of the sources lie outside the reference population, so the "
            "weights cannot stand for it. Are the masses in the source frame?"
        )
    templates = np.column_stack([joined(name)[rows] for name in coverage.columns])
    return sources, templates, statistic[rows], weight[rows]


def _cached_flow(
    sources: Sources,
    conditions: Array,
    weight: Array,
    support: Support,
    settings: FillSettings,
    seed: int,
    device: torch.device,
    progress: Progress,
) -> "SourceFlow":
    from flowpop.learning.storage import train_into_cache
    from flowpop.pastro.source_flow import SourceFlow

    trained = settings.model_dump(exclude={"samples"}) | vars(support)
    key = fingerprint(*sources.values(), conditions, weight, trained, seed, version("flowpop"))
    path = cache_folder() / "pastro" / f"sources_{key[:24]}.safetensors"
    if os.access(path, os.R_OK):
        with suppress(InputError):  # A damaged one is trained again.
            flow = SourceFlow.load(path, device)
            logger.info("Using the posteriors' flow trained earlier on these triggers: %s", path)
            return flow

    def train(folder: Path | None) -> SourceFlow:
        return SourceFlow.train(
            *(sources, conditions, weight, support, settings),
            seed=seed,
            device=device,
            key=key,
            state_file=folder and folder / "sources.safetensors",
            progress=progress,
        )

    return train_into_cache(path, train)
