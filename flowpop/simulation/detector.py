"""The simulated detector: what it records of a source.

It records a *template*, which is a measured detector-frame chirp mass, mass ratio and χ_eff, and a
ranking *statistic* ρ̃², which is the square of the observed signal-to-noise ratio (SNR).

The observed SNR is Θ · loudness / distance plus unit Gaussian noise. The factor Θ ~ Beta(2, 4)
stands for the source's orientation and sky position. The template is the source's true one plus
Gaussian errors, whose sizes depend only on the observed SNR.

The functions work on arrays with one element for each source. Masses are in M☉. `sensitivity` is
the detector's range as a multiple of O3's.
"""

from collections.abc import Mapping

import numpy as np
from scipy.special import wrightomega

from flowpop.cosmology import Array, Cosmology
from flowpop.population.coordinates import effective_spin

# The scale of the SNR, and the detector-frame total mass in M☉ above which it falls. They are set
# so that the sensitive volume is near O3's from 10 to 80 M☉.
_LOUDNESS_MPC = 2200.0
_BAND_EDGE = 250.0
# Below this chirp mass in M☉, the relative error of the chirp mass shrinks with the mass.
_LIGHT = 50.0

# Gauss–Hermite nodes and weights, to average over the SNR's Gaussian noise.
_NOISE, _NOISE_WEIGHTS = np.polynomial.hermite_e.hermegauss(20)


def chirp_fraction(ratio: Array) -> Array:
    """The chirp mass divided by the primary mass, at this mass `ratio`."""
    return ratio**0.6 / (1 + ratio) ** 0.2


def true_template(sources: Mapping[str, Array]) -> tuple[Array, Array, Array]:
    """The detector-frame chirp mass in M☉, the mass ratio and χ_eff of each source."""
    ratio = sources["mass_ratio"]
    chirp = sources["mass_1_source"] * (1 + sources["redshift"]) * chirp_fraction(ratio)
    return chirp, ratio, effective_spin(sources)


def loudness(chirp: Array, ratio: Array, spin: Array, sensitivity: float) -> Array:
    """The SNR that a source with the best orientation would have at 1 Mpc.

    It rises as the chirp mass to the power 5/6, and then falls, because heavy binaries merge at
    frequencies too low for the detector.

    Args:
        chirp: The detector-frame chirp mass.
        ratio: The mass ratio.
        spin: χ_eff. A positive one makes a heavy binary merge at a higher frequency.
        sensitivity: The detector's range as a multiple of O3's.
    """
    total = chirp / chirp_fraction(ratio) * (1 + ratio)
    return (
        _LOUDNESS_MPC
        * sensitivity
        * chirp ** (5 / 6)
        / np.sqrt(1 + (total / _BAND_EDGE / (1 + 0.5 * spin)) ** 2.5)
    )


def best_snr(sources: Mapping[str, Array], cosmology: Cosmology, sensitivity: float = 1.0) -> Array:
    """The SNR that each of `sources` would have with the best orientation, and no noise."""
    distance = cosmology.luminosity_distance(sources["redshift"])
    return loudness(*true_template(sources), sensitivity) / distance


def chance_above(snr: Array | float, best: Array) -> Array:
    """The probability of observing an SNR above `snr`, for sources whose `best_snr` is `best`."""
    chance = np.zeros_like(best)
    for noise, weight in zip(_NOISE, _NOISE_WEIGHTS / _NOISE_WEIGHTS.sum(), strict=True):
        needed = ((snr - noise) / best).clip(0, 1)
        # The probability that Θ ~ Beta(2, 4) exceeds `needed`.
        chance += weight * np.square(np.square(1 - needed)) * (1 + 4 * needed)
    return chance


def errors(snr: Array) -> tuple[Array, Array, Array]:
    """The standard deviations of the measured `chirp_coordinate`, mass ratio and χ_eff.

    They shrink with the observed `snr`. The numbers are chosen to resemble real posteriors.
    """
    return 1.6 / snr, 0.03 + 1.4 / snr, 0.06 + 1.2 / snr


def chirp_coordinate(chirp: Array) -> Array:
    """A function of the chirp mass in which the measurement error is the same at every mass.

    It is steeper for light binaries, whose chirp masses are therefore measured better.
    """
    return np.log(chirp) - _LIGHT / chirp


def chirp_from_coordinate(coordinate: Array) -> Array:
    """The inverse of `chirp_coordinate`."""
    return _LIGHT / wrightomega(np.log(_LIGHT) - coordinate)


def chirp_stretch(chirp: Array) -> Array:
    """The derivative of `chirp_coordinate` with respect to ln(chirp mass)."""
    return 1 + _LIGHT / chirp


def fold(values: Array, low: float, high: float) -> Array:
    """Reflect `values` at the ends of [low, high] until they lie inside.

    Unlike truncation, this keeps a Gaussian error symmetric between the truth and the measurement.
    """
    return high - np.abs((values - low) % (2 * (high - low)) - (high - low))


def observe(
    sources: Mapping[str, Array],
    least_snr: float,
    cosmology: Cosmology,
    sensitivity: float,
    random: np.random.Generator,
) -> dict[str, Array]:
    """Draw what the detector records of each source, given that its SNR exceeds `least_snr`.

    Returns:
        The columns `chirp_mass`, `mass_ratio`, `chi_eff` and `statistic`, each (sources,).
    """
    best = best_snr(sources, cosmology, sensitivity)
    target = random.random(len(best)) * chance_above(least_snr, best)
    # Bisection finds the SNR at which `chance_above` equals the target.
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
