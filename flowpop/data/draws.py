"""The distributions that LVK's O3 injections were drawn from (LIGO-T2100113)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from flowpop.cosmology import Array, Cosmology

DrawName = Literal["o3_bbh", "o3_imbh"]

PRIMARY_SLOPE = 2.35
"""Salpeter's slope: primary masses that are not log-flat go as m1 to minus this power."""

_MAX_SPIN = 0.998


@dataclass(frozen=True)
class Draw:
    """Isotropic, uniform spins. Masses go as m1^−2.35 and m2 given m1 ∝ m2, or log-flat."""

    primary_min: float
    secondary_min: float
    mass_max: float
    redshift_max: float
    time_dilation: bool
    flat_in_log_masses: bool

    def volume(self, cosmology: Cosmology) -> float:
        """What normalises the redshift density, in Gpc³ (Eqs. 16–17)."""
        redshift = np.linspace(0, self.redshift_max, 4001)
        density = self._redshift_shape(redshift, cosmology)
        return float((density[1:] + density[:-1]).sum() / 2 * redshift[1])

    def density(
        self,
        mass: Array,
        ratio: Array,
        redshift: Array,
        cosmology: Cosmology,
        with_spins: bool = True,
    ) -> Array:
        """The density in m1, q, z and, `with_spins`, in spin magnitudes and cosines of tilts."""
        low, floor, high = self.primary_min, self.secondary_min, self.mass_max
        if self.flat_in_log_masses:
            area = (np.log(high / floor) ** 2 - np.log(low / floor) ** 2) / 2
            masses = 1 / (mass * ratio * area)
        else:
            power = 1 - PRIMARY_SLOPE
            primary = power * mass**-PRIMARY_SLOPE / (high**power - low**power)
            masses = primary * 2 * ratio / (1 - (floor / mass) ** 2)
        spins = 1 / (2 * _MAX_SPIN) ** 2 if with_spins else 1
        return masses * spins * self._redshift_shape(redshift, cosmology) / self.volume(cosmology)

    def holds(self, mass: Array, ratio: Array, redshift: Array) -> bool:
        """Whether every row is within the support, give or take rounding and cosmology."""
        return bool(
            mass.min() > 0.999 * self.primary_min
            and (mass * ratio).min() > 0.999 * self.secondary_min
            and mass.max() < 1.001 * self.mass_max
            and redshift.max() < 1.01 * self.redshift_max
        )

    def _redshift_shape(self, redshift: Array, cosmology: Cosmology) -> Array:
        return cosmology.differential_volume(redshift) / (1 + redshift) ** self.time_dilation


DRAWS: dict[DrawName, Draw] = {
    "o3_bbh": Draw(2.0, 2.0, 100.0, 1.9, time_dilation=False, flat_in_log_masses=False),
    "o3_imbh": Draw(90.0, 10.0, 600.0, 2.5, time_dilation=True, flat_in_log_masses=True),
}
