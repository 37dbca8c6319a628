r"""The stochastic background: the gravitational waves of all mergers, added together.

$$
\Omega_\mathrm{GW}(f) = \frac{f}{\rho_c c^2} \int \frac{R(z) \, dz}{(1 + z) H(z)}
\left\langle \frac{dE}{df_s} \right\rangle, \qquad f_s = (1 + z) f
$$

Source: Phinney, arXiv:astro-ph/0108028.
"""

import math

import numpy as np
import torch
from scipy import constants
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.population.component import Factor
from flowpop.population.domain import Domain
from flowpop.population.expansion.frame import expansion, values_of
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper
from flowpop.population.summaries.point_sums import Points
from flowpop.results.integration import RegionRate
from flowpop.results.regions import Range, Region

# G M☉/c³, in seconds.
_SOLAR_TIME = 4.925490947641267e-6
_MEGAPARSEC = 1e6 * constants.parsec
# π M f at the merger, at the ringdown, across the ringdown and at the end. Each is a cubic in the
# symmetric mass ratio, lowest power first: Table I of Ajith et al., arXiv:0909.2867, with no spin.
_FREQUENCIES = np.array(
    [
        [0.0663, 0.6437, -0.05822, -7.092],
        [0.185, 0.1469, -0.0249, 2.325],
        [0.0925, -0.4098, 1.829, -2.87],
        [0.3236, -0.1331, -0.2714, 4.922],
    ]
)


def radiated_energy(mass: Array, ratio: Array, frequency: Array | float) -> Array:
    """The energy that a merger radiates for each unit of ln f, in M☉ c².

    It is that of the waveform IMRPhenomB without spins, which has inspiral, merger and ringdown.

    Args:
        mass: The heavier mass, in M☉.
        ratio: The lighter mass over the heavier.
        frequency: The wave's frequency at the source, in Hz.
    """
    total, eta = mass * (1 + ratio), ratio / (1 + ratio) ** 2
    merger, ringdown, width, end = np.polynomial.polynomial.polyval(eta, _FREQUENCIES.T)

    # Each stage's amplitude, over that of a Newtonian inspiral, as a function of x = π M f.
    def inspiral(x: Array) -> Array:
        return 1 + (451 / 168 * eta - 323 / 224) * x ** (2 / 3)

    def plunge(x: Array) -> Array:
        return np.sqrt(x) * (1 - 1.8897 * np.cbrt(x) + 1.6557 * x ** (2 / 3))

    def ringing(x: Array) -> Array:
        return x ** (7 / 6) / ((x - ringdown) ** 2 + width**2 / 4)

    x, joined = math.pi * _SOLAR_TIME * total * frequency, inspiral(merger) / plunge(merger)
    stages = inspiral(x), joined * plunge(x)
    amplitude = np.select(
        [x < merger, x < ringdown, x < end],
        [*stages, joined * plunge(ringdown) / ringing(ringdown) * ringing(x)],
    )
    return total * eta * x ** (2 / 3) * amplitude**2 / 3


class Emission(RegionRate):
    """One sub-population's part of Ω_GW at a `frequency` in Hz, from a range of `redshifts`."""

    def __init__(
        self,
        model: PopulationModel,
        index: int,
        redshifts: Range,
        hyper: Hyper,
        frequency: float,
        possible: bool | None,
    ) -> None:
        self._frequency, region = frequency, Region(redshift=redshifts)
        super().__init__(model, index, region, hyper, per_volume=True, possible=possible)

    def place(self, unit: Array) -> tuple[Points, np.ndarray]:
        (sources, weights), rows = super().place(unit)
        stretch = 1 + sources["redshift"]
        energy = radiated_energy(
            sources["mass_1_source"], sources["mass_ratio"], stretch * self._frequency
        )
        return Points(sources, weights * energy / stretch**2), rows

    def _factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        frame = self.model.frame
        cosmology = values_of(self.model.cosmology) | (frame.values(hyper) if frame else {})
        values = {name: domain.tensor(torch.as_tensor(x)) for name, x in cosmology.items()}
        # 1 M☉ c² in each Gpc³ and year, for a Hubble time, over the critical density, at H0 = 1.
        hubble, volume = 1e3 / _MEGAPARSEC, (1e3 * _MEGAPARSEC / constants.c) ** 3
        scale = 8 * math.pi / 3 * _SOLAR_TIME / (hubble**3 * volume * constants.Julian_year)

        def density(redshift: Tensor) -> Tensor:
            return scale / values["H0"] ** 3 / expansion(redshift.log1p(), values)

        return [*super()._factors(hyper, domain), Factor(("redshift",), density, smooth=True)]
