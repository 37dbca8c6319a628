"""Distances and volumes in a flat universe, quick enough for millions of samples."""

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
    """The defaults are LVK's. Distances are in Mpc and volumes in Gpc³."""

    hubble_constant: float = 67.9
    matter_density: float = 0.3065

    @property
    def w0(self) -> float:
        """The dark energy's pressure over its density: −1, for a cosmological constant."""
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
        return (1 + np.asarray(redshift)) * self._comoving_distance(redshift)

    def distance_derivative(self, redshift: ArrayLike) -> Array:
        """d(luminosity distance)/dz."""
        comoving = self._comoving_distance
        return comoving(redshift) + (1 + np.asarray(redshift)) * comoving(redshift, 1)

    def redshift(self, luminosity_distance: ArrayLike) -> Array:
        nodes = self._comoving_distance.x
        distances, slopes = self.luminosity_distance(nodes), 1 / self.distance_derivative(nodes)
        return CubicHermiteSpline(distances, nodes, slopes)(luminosity_distance)

    def comoving_volume(self, redshift: ArrayLike) -> Array:
        return 4 * np.pi / 3 * (_GPC_PER_MPC * self._comoving_distance(redshift)) ** 3

    def differential_volume(self, redshift: ArrayLike) -> Array:
        """dVc/dz over the whole sky."""
        comoving = self._comoving_distance
        return 4 * np.pi * _GPC_PER_MPC**3 * comoving(redshift) ** 2 * comoving(redshift, 1)


@dataclass(frozen=True)
class DarkEnergyCosmology(Cosmology):
    """A universe whose dark energy has another constant equation of state. No file is in one."""

    w0: float = -1.0
