"""Exact posterior samples for a trigger, on the supposition that it is a signal.

The prior is flat in the chirp-mass coordinate and in q, isotropic in spins, and Euclidean in
distance over loudness. Under it the posterior factorises, and no sampler is needed.
"""

from collections.abc import Mapping

import numpy as np

from flowpop.cosmology import Array, Cosmology
from flowpop.data.samples import Samples
from flowpop.population.coordinates import MAX_SPIN, effective_spin
from flowpop.simulation import detector

# The third moment of the orientation factor's Beta(2, 4), which tilts it to Beta(5, 4).
_MEAN_CUBE = 1 / 14


def _gaussian(offset: Array, width: float) -> Array:
    return np.exp(-0.5 * (offset / width) ** 2) / (width * np.sqrt(2 * np.pi))


def draw_posterior(
    trigger: Mapping[str, float],
    count: int,
    cosmology: Cosmology,
    sensitivity: float,
    random: np.random.Generator,
) -> Samples:
    """`prior` is scaled so that the mean of n(θ)/prior is the yearly density of such signals."""
    snr = np.sqrt(trigger["statistic"])
    chirp_error, ratio_error, spin_error = map(float, detector.errors(snr))
    observed = np.asarray(trigger["chirp_mass"])
    chirp = detector.chirp_from_coordinate(
        random.normal(detector.chirp_coordinate(observed), chirp_error, count)
    )
    sources, spin_evidence = _ratios_and_spins(trigger, ratio_error, spin_error, count, random)
    ratio = sources["mass_ratio"]

    grid = np.linspace(max(snr - 7, 1), snr + 7, 4001)
    density = _gaussian(grid - snr, 1) / grid**4
    cumulative = (
        np.concatenate([[0], np.cumsum(density[1:] + density[:-1])]) * (grid[1] - grid[0]) / 2
    )
    expected_snr = np.interp(random.random(count) * cumulative[-1], cumulative, grid)
    loudness = detector.loudness(chirp, ratio, effective_spin(sources), sensitivity)
    distance = random.beta(5, 4, count) * loudness / expected_snr
    redshift = cosmology.redshift(distance)
    mass = chirp / (1 + redshift) / detector.chirp_fraction(ratio)

    prior = detector.chirp_stretch(chirp) / mass / (2 * MAX_SPIN) ** 2
    prior *= distance**2 / loudness**3 * cosmology.distance_derivative(redshift)
    evidence = (
        spin_evidence
        * _MEAN_CUBE
        * cumulative[-1]
        * detector.chirp_stretch(observed)
        / observed
        / (2 * snr)
    )
    return Samples(
        {"mass_1_source": mass, "mass_ratio": ratio, "redshift": redshift, **sources},
        prior / evidence,
        np.ones(count),
    )


def _ratios_and_spins(
    trigger: Mapping[str, float],
    ratio_error: float,
    spin_error: float,
    count: int,
    random: np.random.Generator,
) -> tuple[dict[str, Array], float]:
    """By rejection on χ_eff. Also the mean likelihood of the observed χ_eff."""
    images = np.array([0, 2, -2]) + np.array([1, -1, -1]) * trigger["chi_eff"]
    ceiling = _gaussian(images - np.linspace(-1, 1, 2001)[:, None], spin_error).sum(1).max()
    blocks: list[dict[str, Array]] = []
    means, kept = [], 0
    while kept < count:
        size = 2 * count * min(len(blocks) + 1, 50)
        sources = {
            "mass_ratio": detector.fold(
                random.normal(trigger["mass_ratio"], ratio_error, size), 0, 1
            )
        }
        sources |= {name: random.uniform(0, MAX_SPIN, size) for name in ("a_1", "a_2")}
        sources |= {name: random.uniform(-1, 1, size) for name in ("cos_tilt_1", "cos_tilt_2")}
        likelihood = _gaussian(images[:, None] - effective_spin(sources), spin_error).sum(0)
        accepted = random.random(size) * ceiling < likelihood
        blocks.append({name: values[accepted] for name, values in sources.items()})
        means.append((likelihood.mean(), size))
        kept += accepted.sum()
    joined = {name: np.concatenate([block[name] for block in blocks])[:count] for name in blocks[0]}
    values, sizes = np.transpose(means)
    return joined, float(np.average(values, weights=sizes))
