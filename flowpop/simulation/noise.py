"""Noise triggers: a steep bulk over the whole bank, and slower glitches at high mass."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaln

from flowpop.cosmology import Array

THRESHOLD = 56.0
"""The least ρ̃² that the search keeps."""

_LOG_CHIRP = np.log([4.0, 120.0])


class _Kind(NamedTuple):
    """Triggers a year, the scale of their excess in ρ̃², and a Beta shape for each template axis."""

    rate: float
    scale: float
    shapes: tuple[tuple[float, float], ...]


_KINDS = (
    _Kind(150.0, 3.0, ((2.0, 2.5), (3.0, 1.3), (5.0, 5.0))),
    _Kind(20.0, 10.0, ((9.0, 2.2), (2.5, 1.8), (4.0, 5.0))),
)


def ifar_yr(statistic: Array) -> Array:
    """One over the rate of louder noise triggers."""
    rate = sum(kind.rate * np.exp((THRESHOLD - statistic) / kind.scale) for kind in _KINDS)
    return 1 / np.maximum(rate, 1e-10)


def statistic_at(ifar: float) -> float:
    """The ρ̃² at which the IFAR is this many years."""
    return brentq(lambda statistic: np.log(ifar_yr(statistic) / ifar), THRESHOLD, 1000)


def draw_noise(years: float, random: np.random.Generator) -> dict[str, Array]:
    """The templates and ρ̃² of the noise triggers in so many `years`."""
    parts = []
    for kind in _KINDS:
        count = random.poisson(kind.rate * years)
        chirp, ratio, spin = (random.beta(*shape, count) for shape in kind.shapes)
        chirp = np.exp(np.interp(chirp, [0, 1], _LOG_CHIRP))
        parts.append(
            [chirp, ratio, 2 * spin - 1, THRESHOLD + random.exponential(kind.scale, count)]
        )
    names = ("chirp_mass", "mass_ratio", "chi_eff", "statistic")
    return dict(zip(names, np.concatenate(parts, axis=1), strict=True))


def noise_density(triggers: Mapping[str, Array]) -> Array:
    """Triggers a year, per unit chirp mass, mass ratio, χ_eff and ρ̃²."""
    chirp = np.interp(np.log(triggers["chirp_mass"]), _LOG_CHIRP, [0, 1])
    unit = np.clip(
        [chirp, triggers["mass_ratio"], (triggers["chi_eff"] + 1) / 2], 1e-300, 1 - 1e-16
    )
    total = np.zeros_like(chirp)
    for kind in _KINDS:
        a, b = np.transpose(kind.shapes)[..., None]
        log_template = ((a - 1) * np.log(unit) + (b - 1) * np.log1p(-unit) - betaln(a, b)).sum(0)
        excess = (triggers["statistic"] - THRESHOLD) / kind.scale
        total += kind.rate / kind.scale * np.exp(log_template - excess)
    return total / (2 * triggers["chirp_mass"] * np.ptp(_LOG_CHIRP))
