"""Distances and volumes in a flat universe, from splines that are quick for millions of samples."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.interpolate import CubicHermiteSpline, CubicSpline, PPoly

Array = NDArray[np.float64]

_MAX_REDSHIFT = 100.0
_GPC_PER_MPC = 1e-3
_LIGHT_KM_S = 299_792.458


@dataclass(frozen=True)
class Cosmology:
    r"""A flat universe of matter and a cosmological constant.

    Its expansion rate is $H(z) = H_0 \sqrt{\Omega_m (1 + z)^3 + 1 - \Omega_m}$. The defaults are
    those of LVK's catalogues (`Planck15_LAL`). Each method takes a number or an array of any shape,
    for redshifts up to 100, and returns the same shape.

    Attributes:
        hubble_constant: $H_0$, in km/s/Mpc.
        matter_density: $\Omega_m$, the matter's share of today's density.

    Examples:
        >>> round(float(Cosmology().luminosity_distance(1.0)))
        6786
    """

    hubble_constant: float = 67.9
    matter_density: float = 0.3065

    @property
    def w0(self) -> float:
        """The dark energy's pressure divided by its density: −1 for a cosmological constant."""
        return -1.0

    @cached_property
    def _comoving_distance(self) -> PPoly:
        # Importing astropy for this one integral would take a twentieth of a whole run.
        redshift = np.expm1(np.linspace(0, np.log1p(_MAX_REDSHIFT), 2048))
        dark = (1 + redshift) ** (3 * (1 + self.w0))
        density = dark + self.matter_density * ((1 + redshift) ** 3 - dark)
        hubble = self.hubble_constant * np.sqrt(density)
        return CubicSpline(redshift, _LIGHT_KM_S / hubble).antiderivative()

    def luminosity_distance(self, redshift: ArrayLike) -> Array:
        """The luminosity distance at `redshift`, in Mpc."""
        return (1 + np.asarray(redshift)) * self._comoving_distance(redshift)

    def distance_derivative(self, redshift: ArrayLike) -> Array:
        """The derivative of the luminosity distance with respect to `redshift`, in Mpc."""
        comoving = self._comoving_distance
        return comoving(redshift) + (1 + np.asarray(redshift)) * comoving(redshift, 1)

    def redshift(self, luminosity_distance: ArrayLike) -> Array:
        """The redshift at `luminosity_distance`, which is in Mpc."""
        nodes = self._comoving_distance.x
        distances, slopes = self.luminosity_distance(nodes), 1 / self.distance_derivative(nodes)
        return CubicHermiteSpline(distances, nodes, slopes)(luminosity_distance)

    def comoving_volume(self, redshift: ArrayLike) -> Array:
        """The comoving volume within `redshift` over the whole sky, in Gpc³."""
        return 4 * np.pi / 3 * (_GPC_PER_MPC * self._comoving_distance(redshift)) ** 3

    def differential_volume(self, redshift: ArrayLike) -> Array:
        """The derivative dVc/dz of `comoving_volume` at `redshift`, in Gpc³."""
        comoving = self._comoving_distance
        return 4 * np.pi * _GPC_PER_MPC**3 * comoving(redshift) ** 2 * comoving(redshift, 1)


@dataclass(frozen=True)
class DarkEnergyCosmology(Cosmology):
    """A flat universe whose dark energy has a density proportional to $(1 + z)^{3 (1 + w_0)}$.

    Simulations use it as their true cosmology. Files are never written in it.

    Attributes:
        w0: The dark energy's pressure divided by its density.
    """

    w0: float = -1.0
