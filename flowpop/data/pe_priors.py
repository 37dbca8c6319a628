"""The priors of parameter estimation (PE): how they are stated, and their densities."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowpop.cosmology import Array, Cosmology
from flowpop.data.frames import LVK
from flowpop.errors import InputError, suggestion

MASS_PRIORS: dict[str, Callable[[Array, Array, Array], Array | float]] = {
    "detector_components": lambda first, second, redshift: 1.0,
    "source_components": lambda first, second, redshift: (1 + redshift) ** -2.0,
    "chirp_mass_and_ratio": lambda first, second, redshift: (
        (first * second) ** 0.6 / (first + second) ** 0.2 / first**2
    ),
}
"""Densities in the two detector-frame masses, at a given redshift. Each is flat in its name."""


def _power_of_distance(power: float) -> Callable[[Array, Array, Cosmology], Array]:
    return lambda distance, z, cosmology: distance**power * cosmology.distance_derivative(z)


DISTANCE_PRIORS: dict[str, Callable[[Array, Array, Cosmology], Array]] = {
    "euclidean": _power_of_distance(2),
    "comoving_volume": lambda distance, z, cosmology: cosmology.differential_volume(z),
    "comoving_volume_time": lambda distance, z, cosmology: (
        cosmology.differential_volume(z) / (1 + z)
    ),
    "uniform": _power_of_distance(0),
    "log_uniform": _power_of_distance(-1),
}
"""Densities in redshift, given the luminosity distances, the redshifts and their cosmology."""


def _flat_chi_eff(aligned: Array, ratio: Array) -> Array:
    """cogwheel's density in both aligned components: flat in χ_eff, then in their difference."""
    total = aligned[0] + ratio * aligned[1]
    width = np.minimum(1, total + ratio) - np.maximum(-1, total - ratio)
    return ratio / (2 * (1 + ratio) * width)


ALIGNED_PRIORS: dict[str, Callable[[Array, Array], Array | float]] = {
    "flat_chi_eff": _flat_chi_eff,
    "flat_aligned": lambda aligned, ratio: 0.25,
    "volumetric": lambda aligned, ratio: np.prod(0.75 * (1 - aligned**2), axis=0),
}
"""Spin priors other than 'isotropic', as densities in the (2, N) components along the orbit.

In all of them, each spin's in-plane part is uniform in the disc that is left to it.
"""

CHOICES = {
    "mass": tuple(MASS_PRIORS),
    "distance": tuple(DISTANCE_PRIORS),
    "spin": ("isotropic", *ALIGNED_PRIORS),
}


@dataclass(frozen=True)
class PePrior:
    """A PE prior in three parts, each a name from `CHOICES` or None where it is not known.

    `cosmology` is the one in which a comoving volume or a source-frame mass was meant.
    """

    mass: str | None = None
    distance: str | None = None
    spin: str | None = None
    cosmology: Cosmology = field(default=LVK, compare=False)

    @property
    def parts(self) -> dict[str, str]:
        """The parts that are known."""
        return {part: name for part in CHOICES if (name := getattr(self, part))}

    def __str__(self) -> str:
        parts = ", ".join(f"{part} {name}" for part, name in self.parts.items())
        preset = next((name for name, prior in PRESETS.items() if prior == self), None)
        return f"'{preset}' ({parts})" if preset else parts

    def filled_from(self, other: "PePrior") -> "PePrior":
        """This prior, with the parts that it lacks taken from `other`."""
        cosmology = self.cosmology if self.distance else other.cosmology
        return PePrior(**other.parts | self.parts, cosmology=cosmology)

    def contradicts(self, other: "PePrior") -> bool:
        """Whether a part that both know differs."""
        return any(other.parts.get(part, name) != name for part, name in self.parts.items())


USUAL = PePrior(mass="detector_components", spin="isotropic")
"""What nearly every analysis takes for masses and spins. There is no usual distance prior."""

PRESETS = {
    "nocosmo": PePrior("detector_components", "euclidean", "isotropic"),
    "cosmo": PePrior("detector_components", "comoving_volume_time", "isotropic"),
    "comoving": PePrior("detector_components", "comoving_volume", "isotropic"),
    "ias": PePrior("detector_components", "euclidean", "flat_chi_eff"),
    "ias_cosmo": PePrior("detector_components", "comoving_volume_time", "flat_chi_eff"),
    "ogc": PePrior("source_components", "comoving_volume", "isotropic"),
}


def cogwheel_prior(name: str) -> PePrior | None:
    """The prior that cogwheel or CogwheelPop calls `name`, such as IASPriorComovingVT."""
    match = re.fullmatch(r"[A-Za-z]*(IAS|LVC)Prior(ComovingVT|\(cosmo\)|\(nocosmo\))?", name)
    if not match:
        return None
    is_cosmo = match[2] in ("ComovingVT", "(cosmo)")
    return PRESETS[{"IAS": ("ias", "ias_cosmo"), "LVC": ("nocosmo", "cosmo")}[match[1]][is_cosmo]]


def parse_pe_prior(spec: Any) -> PePrior:
    """A prior from a preset's name, a table of its parts, or their names joined by `+`."""
    if isinstance(spec, PePrior):
        return spec
    if isinstance(spec, str):
        if known := PRESETS.get(spec.lower()) or cogwheel_prior(spec):
            return known
        owners = {name: part for part, names in CHOICES.items() for name in names}
        words = [word.strip().lower() for word in spec.split("+")]
        for word in set(words) - set(owners):
            raise InputError(f"unknown value '{word}'. {suggestion(word, [*PRESETS, *owners])}")
        if len({owners[word] for word in words}) < len(words):
            raise InputError(f"'{spec}' names two priors for one part.")
        spec = {owners[word]: word for word in words}
    if not isinstance(spec, Mapping) or not spec:
        raise InputError(f"needs a name or a table of mass, distance and spin, not {spec!r}.")
    for part, name in spec.items():
        if part not in CHOICES:
            raise InputError(f"unknown key '{part}'. {suggestion(part, CHOICES)}")
        if name not in CHOICES[part]:
            hint = suggestion(str(name), CHOICES[part])
            raise InputError(f"unknown {part} prior {name!r}. {hint}")
    return PePrior(**spec)
