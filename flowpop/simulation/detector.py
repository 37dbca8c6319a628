"""What a mock detector records of a source: a template and ρ̃², and nothing else.

The signal-to-noise ratio is Θ · loudness / distance plus unit Gaussian noise, with the orientation
factor Θ ~ Beta(2, 4). The template is the source's, blurred by errors that depend on the observed
ratio alone. So the likelihood of the data is known exactly.
"""

from collections.abc import Mapping

import numpy as np
from scipy.special import wrightomega

from flowpop.cosmology import Array, Cosmology
from flowpop.population.coordinates import effective_spin

TEMPLATE = ("chirp_mass", "mass_ratio", "chi_eff")

# Set so that the sensitive volume is near O3's from 10 to 80 solar masses.
_LOUDNESS_MPC = 2200.0
_BAND_EDGE = 250.0
_LIGHT = 50.0

_NOISE, _NOISE_WEIGHTS = np.polynomial.hermite_e.hermegauss(20)


def chirp_fraction(ratio: Array) -> Array:
    """Chirp mass over primary mass."""
    return ratio**0.6 / (1 + ratio) ** 0.2


def true_template(sources: Mapping[str, Array]) -> tuple[Array, Array, Array]:
    """The detector-frame chirp mass in M☉, the mass ratio and χ_eff of each source."""
    ratio = sources["mass_ratio"]
    chirp = sources["mass_1_source"] * (1 + sources["redshift"]) * chirp_fraction(ratio)
    return chirp, ratio, effective_spin(sources)


def loudness(chirp: Array, ratio: Array, spin: Array, sensitivity: float) -> Array:
    """The best-oriented signal-to-noise ratio at 1 Mpc. Heavy binaries merge below the band.

    `sensitivity` is the detector's range over O3's.
    """
    total = chirp / chirp_fraction(ratio) * (1 + ratio)
    return (
        _LOUDNESS_MPC
        * sensitivity
        * chirp ** (5 / 6)
        / np.sqrt(1 + (total / _BAND_EDGE / (1 + 0.5 * spin)) ** 2.5)
    )


def best_snr(sources: Mapping[str, Array], cosmology: Cosmology, sensitivity: float = 1.0) -> Array:
    """The signal-to-noise ratio that each source would have if it were oriented best."""
    distance = cosmology.luminosity_distance(sources["redshift"])
    return loudness(*true_template(sources), sensitivity) / distance


def chance_above(snr: Array | float, best: Array) -> Array:
    """The probability of observing more than `snr` from sources with this `best_snr`."""
    chance = np.zeros_like(best)
    for noise, weight in zip(_NOISE, _NOISE_WEIGHTS / _NOISE_WEIGHTS.sum(), strict=True):
        needed = ((snr - noise) / best).clip(0, 1)
        chance += weight * np.square(np.square(1 - needed)) * (1 + 4 * needed)
    return chance


def errors(snr: Array) -> tuple[Array, Array, Array]:
    """Standard deviations of the chirp-mass coordinate, of q and of χ_eff."""
    return 1.6 / snr, 0.03 + 1.4 / snr, 0.06 + 1.2 / snr


def chirp_coordinate(chirp: Array) -> Array:
    """Errors are even in this coordinate: light binaries are measured best."""
    return np.log(chirp) - _LIGHT / chirp


def chirp_from_coordinate(coordinate: Array) -> Array:
    """The inverse of `chirp_coordinate`."""
    return _LIGHT / wrightomega(np.log(_LIGHT) - coordinate)


def chirp_stretch(chirp: Array) -> Array:
    """d(coordinate)/d ln(chirp mass)."""
    return 1 + _LIGHT / chirp


def fold(values: Array, low: float, high: float) -> Array:
    """Reflect into [low, high], which leaves a Gaussian kernel symmetric in truth and data."""
    return high - np.abs((values - low) % (2 * (high - low)) - (high - low))


def observe(
    sources: Mapping[str, Array],
    least_snr: float,
    cosmology: Cosmology,
    sensitivity: float,
    random: np.random.Generator,
) -> dict[str, Array]:
    """The template and `statistic` of each source, given that it is louder than `least_snr`."""
    best = best_snr(sources, cosmology, sensitivity)
    target = random.random(len(best)) * chance_above(least_snr, best)
    low, high = np.full_like(best, least_snr), np.maximum(best, least_snr) + 8
    for _ in range(20):
        snr = np.sqrt(low * high)
        louder = chance_above(snr, best) > target
        low, high = np.where(louder, snr, low), np.where(louder, high, snr)
    chirp, ratio, spin = true_template(sources)
    shifts = [random.normal(0, error) for error in errors(snr)]
    return {
        "chirp_mass": chirp_from_coordinate(chirp_coordinate(chirp) + shifts[0]),
        "mass_ratio": fold(ratio + shifts[1], 0, 1),
        "chi_eff": fold(spin + shifts[2], -1, 1),
        "statistic": snr**2,
    }
