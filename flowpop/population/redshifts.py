"""The built-in models of R(z)/R(0)."""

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
    """R(z) ∝ (1 + z)^lamb, from arXiv:1805.10270."""

    name = "power_law"
    broadcasts = True

    def priors(self, support: Support) -> Mapping[str, Prior]:
        return {"lamb": Uniform(-10, 10)}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        return [Factor(("redshift",), lambda z: torch.exp2(hyper["lamb"] * (1 + z).log2()))]


class MadauDickinson(Component):
    """R(z) ∝ (1 + z)^gamma / (1 + ((1 + z)/(1 + z_peak))^kappa), after arXiv:1403.0007."""

    name = "madau_dickinson"
    broadcasts = True
    limits = {"z_peak": (0, math.inf)}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        return {"gamma": Uniform(-10, 10), "kappa": Uniform(0, 10), "z_peak": Uniform(0, 4)}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        gamma, kappa, log_peak = hyper["gamma"], hyper["kappa"], hyper["z_peak"].log1p()

        def evolution(redshift: Tensor) -> Tensor:
            log = redshift.log1p()
            decline = softplus(kappa * (log - log_peak)) - softplus(-kappa * log_peak)
            return torch.exp(gamma * log - decline)

        return [Factor(("redshift",), evolution)]
