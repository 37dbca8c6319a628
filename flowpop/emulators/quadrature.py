"""Quasi-random points that cover where a campaign finds sources, for integrals over p_det."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit

from flowpop.cosmology import Array
from flowpop.data.samples import MASS_REDSHIFT, SPINS, Samples
from flowpop.population.domain import Support
from flowpop.population.drawing import adapt_edges

_BINS = 128
# Found sources thin out as z³ nearby; tails a little heavier than that keep the weights bounded.
_REDSHIFT_SCALE = 0.38


def _log_chirp_mass(mass: Array, ratio: Array) -> Array:
    return np.log(mass) + 0.6 * np.log(ratio) - 0.2 * np.log1p(ratio)


def fit_horizon(found: Samples) -> list[float]:
    """A polynomial in ln(chirp mass) for the typical ln z of a found source."""
    log_chirp = _log_chirp_mass(found["mass_1_source"], found["mass_ratio"])
    return np.polyfit(log_chirp, np.log(found["redshift"] + 1e-6), 2).tolist()


@dataclass(frozen=True)
class Proposal:
    """A density on the support: piecewise in ln m1 and in m2's place below m1, logistic in ln z.

    `max_spin` is None for a campaign without spins.
    """

    support: Support
    horizon: list[float]
    max_spin: float | None
    edges: Array

    @classmethod
    def of(cls, card: Mapping[str, Any], support: Support) -> "Proposal":
        even = np.tile(np.linspace(0, 1, _BINS + 1), (2, 1))
        return cls(support, card["horizon"], card["max_spin"], even)

    def adapted(self, samples: Samples, weights: Array) -> "Proposal":
        """The proposal moved towards `weights` on `samples`."""
        low, high = self.support.mass_min, self.support.mass_max
        height = np.log(samples["mass_1_source"] / low)
        places = (
            height / np.log(high / low),
            np.log(samples["mass_2_source"] / low) / (height + 1e-12),
        )
        bins = [np.searchsorted(e[1:-1], p) for e, p in zip(self.edges, places, strict=True)]
        edges = [adapt_edges(e, b, weights) for e, b in zip(self.edges, bins, strict=True)]
        return replace(self, edges=np.array(edges))

    def draw(self, count: int, seed: int) -> Samples:
        """Scrambled Sobol points, whose `prior` is this density."""
        engine = torch.quasirandom.SobolEngine(7, scramble=True, seed=seed)
        return self.place(engine.draw(count, dtype=torch.float64).numpy().T)

    def place(self, unit: Array) -> Samples:
        """The sources at these (7, count) points of the unit cube."""
        unit = unit.clip(1e-12, 1 - 1e-12)
        even = np.linspace(0, 1, _BINS + 1)
        first, second = (np.interp(u, even, e) for u, e in zip(unit, self.edges, strict=False))
        widths = np.take_along_axis(np.diff(self.edges), (unit[:2] * _BINS).astype(int), 1) * _BINS
        extent = np.log(self.support.mass_max / self.support.mass_min)
        mass = self.support.mass_min * np.exp(extent * first)
        ratio = np.exp(extent * first * (second - 1))
        volume = widths.prod(0) * (mass * extent) * (ratio * extent * first)

        centre = np.polyval(self.horizon, _log_chirp_mass(mass, ratio))
        ceiling = expit((np.log(self.support.redshift_max) - centre) / _REDSHIFT_SCALE)
        level = unit[2] * ceiling
        redshift = np.exp(centre + _REDSHIFT_SCALE * logit(level))
        volume *= redshift * _REDSHIFT_SCALE * ceiling / (level * (1 - level))

        coordinates = dict(zip(MASS_REDSHIFT, (mass, ratio, redshift), strict=True))
        if self.max_spin:
            spins = *(self.max_spin * unit[5:]), *(2 * unit[3:5] - 1)
            coordinates.update(zip(SPINS, spins, strict=True))
            volume *= (2 * self.max_spin) ** 2
        return Samples(coordinates, 1 / volume, np.ones_like(volume))
