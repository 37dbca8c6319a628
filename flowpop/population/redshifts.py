"""The built-in models of how the merger rate changes with redshift.

$R(z)$ is the number of mergers per unit comoving volume and source-frame time. Each model gives the
ratio $R(z) / R(0)$, and the parameter `rate` gives $R(0)$, in Gpc⁻³ yr⁻¹.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import softplus

from flowpop.population.component import Component, Factor
from flowpop.population.coordinates import Support
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper, Prior, Uniform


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
