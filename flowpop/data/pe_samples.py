"""Converting the samples of a parameter-estimation (PE) code to flowpop's coordinates and prior."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowpop.cosmology import Array, Cosmology
from flowpop.data.columns import draw_weights, numbers
from flowpop.data.frames import PLANCK18
from flowpop.data.hdf5 import Columns
from flowpop.data.pe_priors import ALIGNED_PRIORS, DISTANCE_PRIORS, MASS_PRIORS, USUAL, PePrior
from flowpop.data.samples import Samples
from flowpop.errors import InputError

# What bilby and PESummary, GWTC-1 and cogwheel call a quantity. `mass_1` is in the detector frame.
_SPELLINGS = {
    "mass_1": ("mass_1", "m1_detector_frame_Msun", "m1"),
    "mass_2": ("mass_2", "m2_detector_frame_Msun", "m2"),
    "mass_1_source": ("mass_1_source", "m1_source"),
    "mass_2_source": ("mass_2_source", "m2_source"),
    "mass_ratio": ("mass_ratio", "q"),
    "luminosity_distance": ("luminosity_distance", "luminosity_distance_Mpc", "d_luminosity"),
    "redshift": ("redshift", "z"),
    **{name: (name,) for name in ("chirp_mass", "chirp_mass_source", "chi_eff")},
    **{f"a_{i}": (f"a_{i}", f"spin{i}") for i in "12"},
    **{f"tilt_{i}": (f"tilt_{i}",) for i in "12"},
    **{f"cos_tilt_{i}": (f"cos_tilt_{i}", f"costilt{i}") for i in "12"},
    **{f"spin_{i}{c}": (f"spin_{i}{c}", f"s{i}{c}_n", f"s{i}{c}") for i in "12" for c in "xy"},
    **{f"spin_{i}z": (f"spin_{i}z", f"s{i}z", f"chi_{i}", f"spin{i}z") for i in "12"},
}
# So many equal values mean that a parameter was fixed, and not that a chain stalled briefly.
_LEAST_FIXED_ROWS = 10


class _Quantities:
    """A table's columns under bilby's names, checked as they are taken."""

    def __init__(self, columns: Mapping[str, Any], source: str) -> None:
        self.columns, self.source = columns, source
        self._first: tuple[str, int] | None = None

    def spelling(self, name: str) -> str:
        return next((key for key in _SPELLINGS[name] if key in self.columns), name)

    def __contains__(self, name: str) -> bool:
        return self.spelling(name) in self.columns

    def __getitem__(self, name: str) -> Array:
        key = self.spelling(name)
        values = numbers(self.columns, key, self.source)
        signed = name.startswith(("cos_tilt", "spin_", "tilt", "a_", "chi_"))
        if values.ndim != 1 or not (np.isfinite(values) & (signed | (values > 0))).all():
            wanted = "finite" if signed else "finite and positive"
            raise InputError(f"{self.source}: column '{key}' must be {wanted} in every row.")
        self._first = first, count = self._first or (key, len(values))
        if len(values) != count:
            raise InputError(f"{self.source}: columns '{key}' and '{first}' differ in length.")
        return values


def has_pe_columns(columns: Mapping[str, Any]) -> bool:
    """Whether `columns` include a mass and a distance, under names that some PE code uses."""
    given = _Quantities(columns, "")
    masses = ("mass_1", "mass_1_source", "chirp_mass", "chirp_mass_source")
    distances = ("luminosity_distance", "redshift")
    return any(name in given for name in masses) and any(name in given for name in distances)


def mass_frame(columns: Mapping[str, Any]) -> str:
    """The frame of the masses that `convert_samples` takes from `columns`: detector or source."""
    given = _Quantities(columns, "")
    return "detector" if "mass_1" in given or "chirp_mass" in given else "source"


def polar_spin(x: Array, y: Array, z: Array) -> tuple[Array, Array]:
    """The magnitudes of spins and the cosines of their tilts, from components of shape (rows,).

    `z` is along the orbit's axis. A spin of zero gets a cosine of 1.
    """
    magnitude = np.sqrt(x**2 + y**2 + z**2)
    return magnitude, np.divide(z, magnitude, out=np.ones_like(z), where=magnitude > 0)


def convert_samples(columns: Mapping[str, Any], prior: PePrior, source: str) -> Samples:
    """Convert a PE code's samples to `Samples`, computing the density of their prior.

    In rows where the second mass is the heavier, the two objects are swapped.

    Args:
        columns: The samples, under the names of bilby, PESummary, GWTC-1 or cogwheel.
        prior: The PE prior. It must have a distance part; the others default to `USUAL`.
        source: What error messages call the samples.

    Returns:
        The samples, in the cosmology of `prior`.
    """
    if "prior" in columns:
        raise InputError(
            f"{source} has a column 'prior', but it is not clear in which masses and distance that "
            "is a density. Drop it, or write the samples in flowpop's layout."
        )
    if isinstance(columns, Columns):
        columns.preload([*(key for keys in _SPELLINGS.values() for key in keys), "weights"])
    given, prior = _Quantities(columns, source), prior.filled_from(USUAL)
    assert prior.mass and prior.distance and prior.spin
    if "luminosity_distance" not in given and "redshift" in given:
        distance = prior.cosmology.luminosity_distance(given["redshift"])
    else:
        distance = given["luminosity_distance"]
    first, second = _detector_masses(given, distance, prior.cosmology)
    mass, ratio = np.maximum(first, second), np.minimum(first, second) / np.maximum(first, second)
    spins, spin_density = _spins(given, second > first, ratio, prior.spin)
    _refuse_fixed({"distance": distance, "mass_1": mass, "mass_ratio": ratio, **spins}, source)

    redshift = prior.cosmology.redshift(distance)
    density = DISTANCE_PRIORS[prior.distance](distance, redshift, prior.cosmology)
    density *= MASS_PRIORS[prior.mass](first, second, redshift) * spin_density
    # The Jacobian from both detector-frame masses to (m1 source, q).
    density *= mass * (1 + redshift)
    converted = {"mass_1_source": mass / (1 + redshift), "mass_ratio": ratio, "redshift": redshift}
    # The evidence depends on the prior's arbitrary scale. Setting it here, before any change of
    # cosmology, keeps evidences comparable between cosmologies.
    converted["prior"] = density / density.mean() if len(density) else density
    if (weight := draw_weights(columns, source)) is not None:
        converted["weight"] = weight
    return Samples.from_columns(converted | spins, source, prior.cosmology)


def _refuse_fixed(columns: Mapping[str, Array], source: str) -> None:
    for name, values in columns.items():
        if len(values) >= _LEAST_FIXED_ROWS and np.ptp(values) < 1e-12:
            raise InputError(
                f"{source}: {name} was fixed at {values[0]:g}, and such samples cannot be "
                "reweighted to a population in which it varies."
            )


def _detector_masses(
    given: _Quantities, distance: Array, cosmology: Cosmology
) -> tuple[Array, Array]:
    if "mass_1" in given and "mass_2" in given:
        return given["mass_1"], given["mass_2"]
    if "mass_1_source" in given and "mass_2_source" in given:
        ratio = given["mass_2_source"] / given["mass_1_source"]
    else:
        ratio = given["mass_ratio"]
    suffix = "_source" if mass_frame(given.columns) == "source" else ""
    if f"chirp_mass{suffix}" in given and f"mass_1{suffix}" not in given:
        first = given[f"chirp_mass{suffix}"] * (1 + ratio) ** 0.2 / ratio**0.6
    else:
        first = given[f"mass_1{suffix}"]
    if suffix:
        # cogwheel stores no redshift, and takes it from Planck18.
        own = PLANCK18 if "d_luminosity" in given.columns else cosmology
        first = first * (1 + (given["redshift"] if "redshift" in given else own.redshift(distance)))
    return first, first * ratio


def _spins(
    given: _Quantities, is_swapped: NDArray[np.bool_], ratio: Array, prior: str
) -> tuple[dict[str, Array], Array | float]:
    """The spin coordinates, and the factor that the spin prior adds to `prior`."""

    def in_order(pair: Any) -> Array:
        return np.where(is_swapped, np.array(pair)[::-1], np.array(pair))

    if any(name in given for name in ("spin_1x", "tilt_1", "cos_tilt_1")):
        magnitudes, cosines = map(in_order, zip(*(_polar(given, i) for i in "12"), strict=True))
        aligned = magnitudes * cosines
        is_aligned = (magnitudes * (1 - np.abs(cosines)) < 1e-9).all(axis=1)
        if not is_aligned.any():
            spins = {"a_1": magnitudes[0], "a_2": magnitudes[1]}
            spins |= {"cos_tilt_1": cosines[0], "cos_tilt_2": cosines[1]}
            if prior == "isotropic":
                return spins, 1.0
            # Each spin's in-plane part is uniform in a disc of area π(1 − s_z²), and the Jacobian
            # from Cartesian components to the magnitude and the tilt's cosine is 2π a².
            discs = np.prod(2 * magnitudes**2 / (1 - aligned**2), axis=0)
            return spins, ALIGNED_PRIORS[prior](aligned, ratio) * discs
        if not is_aligned.all():
            raise InputError(
                f"{given.source}: one object's spins are aligned and the other's are not, and such "
                "samples cannot be reweighted to a population."
            )
    elif "spin_1z" in given:
        aligned = in_order([given["spin_1z"], given["spin_2z"]])
    elif "chi_eff" in given and prior == "isotropic":
        return {"chi_eff": given["chi_eff"]}, 1.0
    else:
        raise InputError(
            f"{given.source} has neither spin tilts nor aligned spin components. chi_eff alone "
            "will do only if the spin prior was isotropic."
        )
    spins = {"chi_eff": (aligned[0] + ratio * aligned[1]) / (1 + ratio)}
    if prior == "isotropic":
        return spins, 1.0
    # Samples without tilts stand for isotropic spins, whose components have the density −ln|s| / 2.
    isotropic = np.prod(-np.log(np.abs(aligned).clip(1e-12, 1 - 1e-12)) / 2, axis=0)
    return spins, ALIGNED_PRIORS[prior](aligned, ratio) / isotropic


def _polar(given: _Quantities, i: str) -> tuple[Array, Array]:
    if f"a_{i}" in given and f"cos_tilt_{i}" in given:
        return given[f"a_{i}"], given[f"cos_tilt_{i}"]
    if f"spin_{i}x" in given and not (f"a_{i}" in given and f"tilt_{i}" in given):
        return polar_spin(*(given[f"spin_{i}{axis}"] for axis in "xyz"))
    return given[f"a_{i}"], np.cos(given[f"tilt_{i}"])
