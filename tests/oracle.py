"""Eq. 5 in plain NumPy, sharing no code with the package."""

import numpy as np
from astropy.cosmology import FlatLambdaCDM
from scipy import stats
from scipy.integrate import cumulative_trapezoid, trapezoid
from scipy.special import expit

COSMOLOGY = FlatLambdaCDM(H0=67.9, Om0=0.3065)


def smoothing(mass, low, width):
    if not width:
        return 1.0 * (mass >= low)
    x = np.clip(mass - low, 1e-9, width - 1e-9)
    return expit(-width / x - width / (x - width))


def primary(mass, v):
    slope = 1 - v["alpha"]
    law = mass ** -v["alpha"] * slope / (v["mmax"] ** slope - v["mmin"] ** slope)
    ends = (np.array([v["mmin"], 100]) - v["mpp"]) / v["sigpp"]
    peak = stats.truncnorm.pdf(mass, *ends, v["mpp"], v["sigpp"])
    mixed = (1 - v["lam"]) * law * (mass <= v["mmax"]) + v["lam"] * peak
    return mixed * smoothing(mass, v["mmin"], v["delta_m"])


def summands(samples, v):
    """n(θ|λ) / prior for each sample."""
    mass, ratio, redshift = (samples[n] for n in ("mass_1_source", "mass_ratio", "redshift"))
    grid = np.geomspace(v["mmin"], 100, 200_001)
    secondary = grid ** v["beta"] * smoothing(grid, v["mmin"], v["delta_m"])
    partners = np.interp(mass, grid, cumulative_trapezoid(secondary, grid, initial=0))
    density = primary(mass, v) / trapezoid(primary(grid, v), grid) * mass / (partners + 1e-200)
    density *= (mass * ratio) ** v["beta"] * smoothing(mass * ratio, v["mmin"], v["delta_m"])
    volume = 4e-9 * np.pi * COSMOLOGY.differential_comoving_volume(redshift).value
    density *= volume * (1 + redshift) ** (v["lamb"] - 1) * (redshift <= 1.9) * (mass <= 100)
    return v["rate"] * density / (2 * 0.998) ** 2 / samples.prior


def likelihood(events, injections, threshold, values, reference):
    """ln L, VT, var(ln L) and each event's p_astro under `values`."""
    found = summands(injections.samples, values)[injections.ifar_yr > threshold]
    found *= injections.analysis_time_yr / injections.total_generated
    log_likelihood = -found.sum()
    variance = np.sum(found**2) - found.sum() ** 2 / injections.total_generated
    chances = []
    for event in (event for event in events if event.ifar_yr > threshold):
        w = summands(event.samples, values)
        signal = w.mean()
        if event.p_astro < 1:
            signal *= event.p_astro / summands(event.samples, reference).mean()
        log_likelihood += np.log(signal + 1 - event.p_astro)
        chances.append(signal / (signal + 1 - event.p_astro))
        if w.any():
            variance += chances[-1] ** 2 * (np.sum(w**2) / w.sum() ** 2 - 1 / len(w))
    return log_likelihood, found.sum() / values["rate"], variance, chances


def effective_spins(samples):
    ratio = samples["mass_ratio"]
    along = [samples[f"a_{n}"] * samples[f"cos_tilt_{n}"] for n in (1, 2)]
    across = [samples[f"a_{n}"] * np.sin(np.arccos(samples[f"cos_tilt_{n}"])) for n in (1, 2)]
    return {
        "chi_eff": (along[0] + ratio * along[1]) / (1 + ratio),
        "chi_p": np.maximum(across[0], across[1] * ratio * (4 * ratio + 3) / (3 * ratio + 4)),
    }


def isotropic_chi_eff(chi, ratio):
    """p(χ_eff | q), as a mean over equally likely cells of the heavier body's aligned spin."""

    def below(spin):
        spin = np.clip(spin / 0.998, -1, 1)
        return 0.5 + spin * (1 - np.log(np.abs(spin) + 1e-300)) / 2

    # In each cell of the lighter body's spin, the heavier's density is averaged in closed form.
    half = 0.998 * np.linspace(0, 1, 151) ** 2
    edges = np.concatenate([-half[:0:-1], half])[:, None]
    first = below((1 + ratio) * chi - ratio * edges)
    averages = -np.diff(first, axis=0) / (ratio * np.diff(edges, axis=0))
    return (1 + ratio) * (np.diff(below(edges), axis=0) * averages).sum(0)


def chi_eff_ratio(samples, mean, width):
    """A normal χ_eff's density over the isotropic one's."""
    chi = effective_spins(samples)["chi_eff"]
    normal = stats.truncnorm.pdf(chi, (-1 - mean) / width, (1 - mean) / width, mean, width)
    return normal / isotropic_chi_eff(chi, samples["mass_ratio"])


def summands_in_slices(samples, values_at):
    """`summands` with parameters that change with redshift, interpolated between 7 redshifts."""
    nodes = 0.95 * (1 - np.cos(np.pi * (np.arange(7) + 0.5) / 7))
    redshift = samples["redshift"].clip(max=1.9)
    logs = [np.log(summands(samples, values_at(node)) + 1e-300) for node in nodes]
    bases = [np.prod([(redshift - z) / (n - z) for z in nodes if z != n], axis=0) for n in nodes]
    return np.exp(np.sum(np.multiply(logs, bases), axis=0))


def confident_likelihood(events, injections, weights):
    """ln L of events that are all real, where `weights(samples)` gives n(θ|λ) / prior."""
    exposure = injections.analysis_time_yr / injections.total_generated
    each = [np.log(weights(event.samples).mean()) for event in events]
    return sum(each) - exposure * weights(injections.samples).sum()
