"""The simulated search's noise triggers.

There are two kinds. Gaussian noise gives many quiet triggers over the whole template bank. Glitches
give fewer but louder ones, mostly at high mass. The rate of each falls exponentially with ρ̃².
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaln

from flowpop.cosmology import Array

THRESHOLD = 56.0
"""The least ρ̃² that the search keeps."""

# The template bank's range of detector-frame chirp mass, in M☉.
_LOG_CHIRP = np.log([4.0, 120.0])


class _Kind(NamedTuple):
    """One kind of noise trigger.

    Attributes:
        rate: The triggers a year above `THRESHOLD`.
        scale: The mean of their ρ̃² less `THRESHOLD`.
        shapes: The parameters of a Beta distribution over the range of each of ln(chirp mass), the
            mass ratio and χ_eff.
    """

    rate: float
    scale: float
    shapes: tuple[tuple[float, float], ...]


_KINDS = (
    _Kind(150.0, 3.0, ((2.0, 2.5), (3.0, 1.3), (5.0, 5.0))),
    _Kind(20.0, 10.0, ((9.0, 2.2), (2.5, 1.8), (4.0, 5.0))),
)


def ifar_yr(statistic: Array) -> Array:
    """The inverse false-alarm rate in years: one over the rate of noise above `statistic`."""
    rate = sum(kind.rate * np.exp((THRESHOLD - statistic) / kind.scale) for kind in _KINDS)
    return 1 / np.maximum(rate, 1e-10)


def statistic_at(ifar: float) -> float:
    """The ρ̃² at which the IFAR is `ifar` years."""
    return brentq(lambda statistic: np.log(ifar_yr(statistic) / ifar), THRESHOLD, 1000)


def draw_noise(years: float, random: np.random.Generator) -> dict[str, Array]:
    """Draw the noise triggers of so many `years`, with the columns of `detector.observe`."""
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
    """The rate of noise at each of `triggers`: per year, chirp mass in M☉, q, χ_eff and ρ̃²."""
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
