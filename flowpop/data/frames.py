"""The same sources in another cosmology.

Detectors measure redshifted masses and luminosity distances. Those stay fixed, and source-frame
masses and redshifts follow from the cosmology.
"""

from flowpop.cosmology import Array, Cosmology

LVK = Cosmology()
"""The cosmology of every input that states none."""
# Those of bilby and PyCBC, and of cogwheel, with their neutrinos counted as matter.
PLANCK15 = Cosmology(67.74, 0.3089)
PLANCK18 = Cosmology(67.66, 0.3111)


def convert_redshift(redshift: Array | float, old: Cosmology, new: Cosmology) -> Array:
    """The redshift in `new` of sources that are at `redshift` in `old`."""
    return new.redshift(old.luminosity_distance(redshift))


def convert_sources(
    mass: Array, redshift: Array, density: Array, old: Cosmology, new: Cosmology
) -> tuple[Array, Array, Array]:
    """Source-frame masses, redshifts and a density in both, taken from `old` to `new`."""
    converted = convert_redshift(redshift, old, new).clip(min=0)
    stretch = (1 + converted) / (1 + redshift)
    jacobian = stretch * new.distance_derivative(converted) / old.distance_derivative(redshift)
    return mass / stretch, converted, density * jacobian
