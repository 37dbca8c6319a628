"""Exact posterior samples of a simulated candidate, assuming that it is a signal.

The prior is uniform in `detector.chirp_coordinate` and in the mass ratio, isotropic in the spins,
and proportional to x² in x = distance / loudness. With that prior the posterior is a product of
parts that can each be drawn directly, so no Markov chain is needed.
"""

from collections.abc import Mapping

import numpy as np

from flowpop.cosmology import Array, Cosmology
from flowpop.data.samples import Samples
from flowpop.population.coordinates import MAX_SPIN, effective_spin
from flowpop.simulation import detector

# The mean of Θ³ for the orientation factor Θ ~ Beta(2, 4). The prior in distance weights Θ by Θ³,
# so its posterior is Beta(5, 4).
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
    """Draw independent samples of the source behind one candidate.

    Args:
        trigger: The candidate's `chirp_mass`, `mass_ratio`, `chi_eff` and `statistic`.
        count: The number of samples.
        cosmology: The one in which to write source-frame masses and redshifts.
        sensitivity: The detector's range as a multiple of O3's.
        random: The source of random numbers.

    Returns:
        The samples. Their `prior` is divided by the evidence. So for a population of density n(θ),
        the mean of n(θ)/prior is the rate of signals at this trigger, in the units of
        `noise.noise_density`.
    """
    snr = np.sqrt(trigger["statistic"])
    chirp_error, ratio_error, spin_error = map(float, detector.errors(snr))
    observed = np.asarray(trigger["chirp_mass"])
    chirp = detector.chirp_from_coordinate(
        random.normal(detector.chirp_coordinate(observed), chirp_error, count)
    )
    sources, spin_evidence = _ratios_and_spins(trigger, ratio_error, spin_error, count, random)
    ratio = sources["mass_ratio"]

    # The noise-free SNR has the prior SNR⁻⁴, and lies within 7 deviations of the observed one.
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
    """Draw mass ratios and spins, by rejection sampling on the measured χ_eff.

    Also returns the likelihood of that measurement, averaged over the prior.
    """
    # The measured χ_eff was reflected at ±1, so it has two mirror images.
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
