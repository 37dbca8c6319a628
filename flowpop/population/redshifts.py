"""The built-in models of how the merger rate changes with redshift.

$R(z)$ is the number of mergers per unit comoving volume and source-frame time. Each model gives the
ratio $R(z) / R(0)$, and the parameter `rate` gives $R(0)$, in Gpc⁻³ yr⁻¹.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from flowpop.cosmology import Cosmology
from flowpop.errors import InputError
from flowpop.population.component import Component, Factor
from flowpop.population.coordinates import Support
from flowpop.population.domain import Domain
from flowpop.population.expansion.frame import values_of
from flowpop.population.normalisation.normalisers import interpolated
from flowpop.population.priors import Hyper, LogUniform, Prior, Uniform

_SINCE_FIRST_STARS = Support(redshift_max=20.0)
# 1/H0 in Myr, for H0 = 1 km/s/Mpc.
_HUBBLE_MYR = 977_792.2


class PowerLawRedshift(Component):
    r"""The merger rate is a power of $1 + z$.

    $$
    R(z) / R(0) = (1 + z)^\kappa
    $$

    The parameter is `lamb` ($\kappa$).

    Source: Fishbach, Holz and Farr, arXiv:1805.10270.
    """

    name = "power_law"
    broadcasts = True

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default prior, which is uniform."""
        return {"lamb": Uniform(-10, 10)}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """$R(z) / R(0)$, as one factor in `redshift`."""
        return [Factor(("redshift",), lambda z: torch.exp2(hyper["lamb"] * (1 + z).log2()))]


class MadauDickinson(Component):
    r"""The merger rate rises to a peak and then falls, as the rate of star formation does.

    $$
    R(z) \propto \frac{(1 + z)^\gamma}{1 + \left( \frac{1 + z}{1 + z_p} \right)^\kappa}
    $$

    The parameters are `gamma` ($\gamma$), the slope at low redshift; `kappa` ($\kappa$), by which
    the slope falls at high redshift; and `z_peak` ($z_p$), the redshift around which it changes.

    Source: Madau and Dickinson, arXiv:1403.0007, with gwpopulation's parameters.
    """

    name = "madau_dickinson"
    broadcasts = True
    limits = {"z_peak": (0, math.inf)}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors, which are uniform."""
        return {"gamma": Uniform(-10, 10), "kappa": Uniform(0, 10), "z_peak": Uniform(0, 4)}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """$R(z) / R(0)$, as one factor in `redshift`."""
        gamma, kappa, log_peak = hyper["gamma"], hyper["kappa"], hyper["z_peak"].log1p()

        def evolution(redshift: Tensor) -> Tensor:
            log = redshift.log1p()
            # softplus(x) = ln(1 + eˣ), so this is the log of the denominator over its value at 0.
            decline = softplus(kappa * (log - log_peak)) - softplus(-kappa * log_peak)
            return torch.exp(gamma * log - decline)

        return [Factor(("redshift",), evolution)]


class DelayTime(Component):
    r"""Binaries form as stars do, and merge after a delay that follows a power law.

    $$
    R(z) \propto \int_{\tau_{\min}} \psi[t(z) - \tau] \, \tau^\alpha \, d\tau, \qquad
    \psi \propto \frac{(1 + z)^{2.7}}{1 + [(1 + z) / 2.9]^{5.6}}
    $$

    $t(z)$ is the age of the universe, and stars form from $z = 20$ on. The parameters are
    `delay_slope` ($\alpha$) and `delay_min` ($\tau_{\min}$, in Myr). With a free H0 or Ωm, the
    ages follow them.

    Source: $\psi$ is from Madau and Dickinson, arXiv:1403.0007.
    """

    name = "delay_time"
    broadcasts = True
    limits = {"delay_min": (1e-3, 10_000), "delay_slope": (-8, 4)}  # noqa: RUF012

    def __init__(self) -> None:
        self._fixed = values_of(Cosmology())

    def in_cosmology(self, cosmology: Cosmology, free: Sequence[str]) -> Self:
        """This model with the ages of `cosmology`, but for the parameters that are `free`."""
        if "w0" in free or cosmology.w0 != -1:
            raise InputError("The redshift model delay_time needs w0 = -1.")
        other = copy.copy(self)
        other._fixed = {name: x for name, x in values_of(cosmology).items() if name not in free}
        return other

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors."""
        return {"delay_slope": Uniform(-3, 1), "delay_min": LogUniform(10, 3000)}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """$R(z)$ as a factor in `redshift`, and $1 / R(0)$."""

        def rate(own: Hyper, redshift: Tensor) -> Tensor:
            known = {n: torch.full_like(own["delay_min"], x) for n, x in self._fixed.items()}
            return _delayed({**own, **known}, redshift, domain)

        def today() -> Tensor:
            return rate(hyper, domain.unit_nodes.new_zeros(1)).clamp(min=1e-30).reciprocal()

        evolution = interpolated(rate, hyper, ["redshift"], domain, _SINCE_FIRST_STARS, False)
        return [Factor((), today), Factor(("redshift",), evolution)]


def _delayed(hyper: Hyper, redshift: Tensor, domain: Domain) -> Tensor:
    """The integral of `DelayTime`. In flat ΛCDM, 1/(1 + z) ∝ sinh(t)^⅔ for t in a suitable unit."""
    dark = (1 - hyper["Om0"]).clamp(min=1e-6)
    scale, unit_myr = (dark / hyper["Om0"]).sqrt(), 2 / 3 * _HUBBLE_MYR / hyper["H0"] / dark.sqrt()
    age = torch.asinh(scale * (1 + redshift) ** -1.5)
    longest = age - torch.asinh(scale * (1 + _SINCE_FIRST_STARS.redshift_max) ** -1.5)
    shortest = (hyper["delay_min"] / unit_myr).expand_as(longest)
    longest = longest.maximum(shortest)
    # Short delays matter by their logarithm, and long ones reach back over the peak of ψ.
    edges = torch.stack([shortest, shortest.maximum(longest / 2), longest]).log()[:, None]
    nodes, weights = (x.view(-1, *[1] * age.ndim) for x in (domain.unit_nodes, domain.unit_weights))
    log_delay = torch.addcmul(edges[:-1], edges.diff(dim=0), nodes)
    born = (age - log_delay.exp()).clamp(min=1e-4)
    log_stretch = (scale.log() - born.sinh().log()) * (2 / 3)
    stars = 2.7 * log_stretch - softplus(5.6 * (log_stretch - math.log(2.9)))
    # Delays are counted from the shortest, which keeps the values within single precision.
    terms = torch.exp(stars + (hyper["delay_slope"] + 1) * (log_delay - edges[0]))
    return (terms * edges.diff(dim=0) * weights).sum((0, 1))
