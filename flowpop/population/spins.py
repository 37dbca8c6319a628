"""The built-in spin models."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from flowpop.population.component import Component, Factor
from flowpop.population.domain import Domain, Support
from flowpop.population.priors import Hyper, Prior, Uniform
from flowpop.population.shapes import LOG2_E, Density, at_most, bounded_exp2, truncated_normal

MAX_SPIN = 0.998


class Isotropic(Component):
    """Directions are isotropic, and magnitudes uniform up to 0.998."""

    name = "isotropic"

    def priors(self, support: Support) -> Mapping[str, Prior]:
        return {}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        def density(magnitude: Tensor) -> Tensor:
            return at_most(magnitude, MAX_SPIN) / (2 * MAX_SPIN)

        return [Factor(("a_1",), density), Factor(("a_2",), density)]


def _default_factors(magnitude: Density, mean: Tensor, hyper: Hyper) -> list[Factor]:
    """Independent magnitudes; both tilts isotropic, or with chance xi_spin both normal."""
    share, width = hyper["xi_spin"], hyper["sigma_spin"]

    # The product of two normals is one exponential, quadratic in the cosines.
    summit = share * truncated_normal(mean, width, -1.0, 1.0)(mean).square()
    curvature = -0.5 * LOG2_E / width.square()
    coefficients = torch.stack([curvature, -2 * mean * curvature, 2 * mean.square() * curvature])

    def tilts(first: Tensor, second: Tensor) -> Tensor:
        powers = torch.cat([first.square() + second.square(), first + second, first**0], dim=1)
        return torch.addcmul((1 - share) / 4, summit, bounded_exp2(powers @ coefficients))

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
        alpha, beta = _beta_shapes(hyper)
        offset = (alpha + beta).lgamma() - alpha.lgamma() - beta.lgamma()
        coefficients = LOG2_E * torch.stack([alpha - 1, beta - 1, offset])

        def magnitude(spin: Tensor) -> Tensor:
            logs = torch.cat([spin, 1 - spin], dim=1).clamp(min=1e-10).log()
            return bounded_exp2(torch.cat([logs, spin**0], dim=1) @ coefficients)

        return _default_factors(magnitude, torch.ones_like(alpha), hyper)


def _beta_shapes(hyper: Hyper) -> tuple[Tensor, Tensor]:
    mean = hyper["mu_chi"]
    concentration = mean * (1 - mean) / hyper["sigma_chi"] - 1
    return mean * concentration, (1 - mean) * concentration


class DefaultGWTC4(Component):
    """Normal magnitudes of *standard deviation* sigma_chi; tilts peak at cos t = mu_spin."""

    name = "gwtc4_default"
    limits = {**DefaultGWTC3.limits, "mu_spin": (-1, 1)}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        return {
            **DefaultGWTC3().priors(support),
            "sigma_chi": Uniform(0.005, 1),
            "mu_spin": Uniform(-1, 1),
        }

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        magnitude = truncated_normal(hyper["mu_chi"], hyper["sigma_chi"], 0.0, 1.0)
        return _default_factors(magnitude, hyper["mu_spin"], hyper)
