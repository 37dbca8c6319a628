"""From a parameter-estimation code's columns to flowpop's coordinates and prior density."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from flowpop.cosmology import Array, Cosmology
from flowpop.data.columns import numbers
from flowpop.data.frames import LVK
from flowpop.data.samples import Samples, effective_spin
from flowpop.errors import InputError

PePrior = Literal["nocosmo", "cosmo", "comoving", "ias"]

# Planck18, which cogwheel uses, with its neutrinos counted as matter.
_COGWHEEL = Cosmology(67.66, 0.3111)

# What bilby and PESummary, GWTC-1 and cogwheel call a quantity. `mass_1` is in the detector frame.
_SPELLINGS = {
    "mass_1": ("mass_1", "m1_detector_frame_Msun", "m1"),
    "mass_2": ("mass_2", "m2_detector_frame_Msun", "m2"),
    "mass_1_source": ("mass_1_source", "m1_source"),
    "mass_2_source": ("mass_2_source", "m2_source"),
    "mass_ratio": ("mass_ratio", "q"),
    "luminosity_distance": ("luminosity_distance", "luminosity_distance_Mpc", "d_luminosity"),
    "redshift": ("redshift", "z"),
    "weight": ("weights", "weight"),
    **{f"a_{i}": (f"a_{i}", f"spin{i}") for i in "12"},
    **{f"cos_tilt_{i}": (f"cos_tilt_{i}", f"costilt{i}") for i in "12"},
    **{f"spin_{i}{c}": (f"spin_{i}{c}", f"s{i}{c}_n", f"s{i}{c}") for i in "12" for c in "xyz"},
}


class _Quantities:
    def __init__(self, columns: Mapping[str, Any], source: str) -> None:
        self.columns, self.source = columns, source
        self._first: tuple[str, int] | None = None

    def _spelling(self, name: str) -> str:
        return next((key for key in _SPELLINGS.get(name, ()) if key in self.columns), name)

    def __contains__(self, name: str) -> bool:
        return self._spelling(name) in self.columns

    def __getitem__(self, name: str) -> Array:
        key = self._spelling(name)
        values = numbers(self.columns, key, self.source)
        signed = name.startswith(("cos_tilt", "spin_", "tilt", "a_", "weight"))
        if values.ndim != 1 or not (np.isfinite(values) & (signed | (values > 0))).all():
            wanted = "finite" if signed else "finite and positive"
            raise InputError(f"{self.source}: column '{key}' must be {wanted} in every row.")
        self._first = first, count = self._first or (key, len(values))
        if len(values) != count:
            raise InputError(f"{self.source}: columns '{key}' and '{first}' differ in length.")
        return values


def polar_spin(x: Array, y: Array, z: Array) -> tuple[Array, Array]:
    """A spin's magnitude and the cosine of its tilt."""
    magnitude = np.sqrt(x**2 + y**2 + z**2)
    return magnitude, np.divide(z, magnitude, out=np.ones_like(z), where=magnitude > 0)


def convert_samples(
    columns: Mapping[str, Any], prior: PePrior, cosmology: Cosmology, source: str
) -> Samples:
    """Redshifts and source masses in `cosmology`, and the density of `prior` in them."""
    given = _Quantities(columns, source)
    if "luminosity_distance" not in given and "redshift" in given:
        distance = LVK.luminosity_distance(given["redshift"])
    else:
        distance = given["luminosity_distance"]
    mass, ratio = _detector_masses(given, distance)
    redshift = LVK.redshift(distance)
    converted = {"mass_1_source": mass / (1 + redshift), "mass_ratio": ratio, "redshift": redshift}
    converted |= _spins(given, ratio, prior)
    # Flat in both detector-frame masses is m1 (1+z)² in (m1, q).
    density = mass * (1 + redshift) * _distance_prior(distance, prior)
    density *= LVK.distance_derivative(redshift)
    if prior == "ias":
        density *= _flat_chi_eff_prior(converted)
    converted["prior"] = density / density.mean() if len(density) else density
    if "weight" in given:
        converted["weight"] = given["weight"]
    # Going by way of LVK's cosmology fixes the prior's constant, on which the evidence depends.
    return Samples.from_columns(converted, source).in_cosmology(cosmology)


def _detector_masses(given: _Quantities, distance: Array) -> tuple[Array, Array]:
    if "mass_1" in given and "mass_2" in given:
        return given["mass_1"], given["mass_2"] / given["mass_1"]
    if "mass_1_source" in given and "mass_2_source" in given:
        ratio = given["mass_2_source"] / given["mass_1_source"]
    else:
        ratio = given["mass_ratio"]
    if "mass_1" in given:
        return given["mass_1"], ratio
    if "chirp_mass" in given:
        return given["chirp_mass"] * (1 + ratio) ** 0.2 / ratio**0.6, ratio
    from_cogwheel = "redshift" not in given and "d_luminosity" in given.columns
    redshift = _COGWHEEL.redshift(distance) if from_cogwheel else given["redshift"]
    return given["mass_1_source"] * (1 + redshift), ratio


def _spins(given: _Quantities, ratio: Array, prior: PePrior) -> dict[str, Array]:
    # `chi_1` is bilby's name for the aligned component of an isotropic spin.
    if "chi_1" in given or not any(name in given for name in ("spin_1x", "tilt_1", "cos_tilt_1")):
        effective = effective_spin(given.columns, ratio, given.source)
        if effective and prior != "ias":
            return effective
        raise InputError(
            f"{given.source} has no spin tilts. Aligned components or chi_eff alone will do only "
            "if the prior was isotropic, not aligned or flat in chi_eff."
        )
    spins: dict[str, Array] = {}
    for i in "12":
        if f"spin_{i}x" in given and f"a_{i}" not in given:
            magnitude, cosine = polar_spin(*(given[f"spin_{i}{axis}"] for axis in "xyz"))
        elif f"tilt_{i}" in given:
            magnitude, cosine = given[f"a_{i}"], np.cos(given[f"tilt_{i}"])
        else:
            magnitude, cosine = given[f"a_{i}"], given[f"cos_tilt_{i}"]
        if len(cosine) and (np.abs(cosine) > 1 - 1e-9).all():
            raise InputError(
                f"{given.source}: the spins are aligned, and such samples cannot be reweighted "
                "to a population with tilted spins."
            )
        spins |= {f"a_{i}": magnitude, f"cos_tilt_{i}": cosine}
    return spins


def _distance_prior(distance: Array, prior: PePrior) -> Array:
    """The density in luminosity distance, which no later choice of cosmology changes."""
    if prior in ("nocosmo", "ias"):
        return distance**2
    redshift = LVK.redshift(distance)
    comoving = LVK.differential_volume(redshift) / LVK.distance_derivative(redshift)
    return comoving / (1 + redshift) if prior == "cosmo" else comoving


def _flat_chi_eff_prior(columns: Mapping[str, Array]) -> Array:
    """cogwheel's IASPrior: flat in χ_eff, then in the spin difference, then in each spin's disc."""
    ratio = columns["mass_ratio"]
    magnitudes = np.array([columns["a_1"], columns["a_2"]])
    aligned = magnitudes * [columns["cos_tilt_1"], columns["cos_tilt_2"]]
    total = aligned[0] + ratio * aligned[1]
    width = np.minimum(1, total + ratio) - np.maximum(-1, total - ratio)
    return ratio / (2 * (1 + ratio) * width) * np.prod(2 * magnitudes**2 / (1 - aligned**2), axis=0)
