"""The built-in models of the spins' magnitudes and tilts."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from flowpop.population.component import Component, Factor
from flowpop.population.coordinates import Support
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper, Prior, Uniform
from flowpop.population.shapes import LOG2_E, Density, bounded_exp2, truncated_normal


class Isotropic(Component):
    """Directions are isotropic, and magnitudes uniform up to 0.998."""

    name = "isotropic"
    broadcasts = True

    def priors(self, support: Support) -> Mapping[str, Prior]:
        return {}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        # Their density is the one that spins have when no factor depends on them.
        return []


def _default_factors(magnitude: Density, hyper: Hyper, peak: str | None = None) -> list[Factor]:
    """Independent magnitudes; both tilts isotropic, or with chance xi_spin both normal.

    The normals are centred on the parameter named `peak`, or else on cos t = 1.
    """

    def tilts(first: Tensor, second: Tensor) -> Tensor:
        share, width = hyper["xi_spin"], hyper["sigma_spin"]
        normal = truncated_normal(hyper[peak] if peak else torch.ones_like(width), width, -1.0, 1.0)
        return torch.addcmul((1 - share) / 4, share * normal(first), normal(second))

    return [
        Factor(("a_1",), magnitude),
        Factor(("a_2",), magnitude),
        Factor(("cos_tilt_1", "cos_tilt_2"), tilts),
    ]


class DefaultGWTC3(Component):
    """Beta magnitudes of mean mu_chi and *variance* sigma_chi; tilts peak at cos t = 1.

    As in LVK's released samples, the prior keeps both Beta shape parameters above 1.
    """

    name = "gwtc3_default"
    broadcasts = True
    limits = {  # noqa: RUF012
        "mu_chi": (0, 1),
        "sigma_chi": (0, math.inf),
        "xi_spin": (0, 1),
        "sigma_spin": (1e-3, math.inf),
    }

    def priors(self, support: Support) -> Mapping[str, Prior]:
        return {
            "mu_chi": Uniform(0, 1),
            "sigma_chi": Uniform(0.005, 0.25),
            "xi_spin": Uniform(0, 1),
            "sigma_spin": Uniform(0.1, 4),
        }

    def allowed(self, hyper: Hyper) -> Tensor:
        return torch.minimum(*_beta_shapes(hyper)) > 1

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        def magnitude(spin: Tensor) -> Tensor:
            alpha, beta = _beta_shapes(hyper)
            offset = ((alpha + beta).lgamma() - alpha.lgamma() - beta.lgamma()) * LOG2_E
            rising = torch.addcmul(offset, alpha - 1, spin.clamp(min=1e-10).log2())
            return bounded_exp2(torch.addcmul(rising, beta - 1, (1 - spin).clamp(min=1e-10).log2()))

        return _default_factors(magnitude, hyper)


def _beta_shapes(hyper: Hyper) -> tuple[Tensor, Tensor]:
    mean = hyper["mu_chi"]
    concentration = mean * (1 - mean) / hyper["sigma_chi"] - 1
    return mean * concentration, (1 - mean) * concentration


class DefaultGWTC4(Component):
    """Normal magnitudes of *standard deviation* sigma_chi; tilts peak at cos t = mu_spin."""

    name = "gwtc4_default"
    broadcasts = True
    limits = {**DefaultGWTC3.limits, "mu_spin": (-1, 1)}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        return {
            **DefaultGWTC3().priors(support),
            "sigma_chi": Uniform(0.005, 1),
            "mu_spin": Uniform(-1, 1),
        }

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        def magnitude(spin: Tensor) -> Tensor:
            return truncated_normal(hyper["mu_chi"], hyper["sigma_chi"], 0.0, 1.0)(spin)

        return _default_factors(magnitude, hyper, peak="mu_spin")
