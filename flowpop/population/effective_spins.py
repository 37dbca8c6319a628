"""The built-in models of the effective spins χ_eff and χ_p.

A model in these coordinates leaves the spins otherwise isotropic: see `isotropic_spins`.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from flowpop.population.component import Component, Factor
from flowpop.population.coordinates import Support
from flowpop.population.domain import Domain
from flowpop.population.pairing import reciprocal
from flowpop.population.priors import Hyper, Prior, Uniform
from flowpop.population.shapes import LOG2_E, bounded_exp2, normal_share, truncated_normal

_WIDTH = (1e-4, math.inf)


class GaussianChiEff(Component):
    """χ_eff is normal, of mean mu_chi_eff and deviation sigma_chi_eff, cut to [−1, 1].

    From Miller et al., arXiv:2001.06051.
    """

    name = "gaussian_chi_eff"
    limits: Mapping[str, tuple[float, float]] = {"sigma_chi_eff": _WIDTH}
    broadcasts = True

    def priors(self, support: Support) -> Mapping[str, Prior]:
        return {"mu_chi_eff": Uniform(-1, 1), "sigma_chi_eff": Uniform(0.05, 1)}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        def density(chi: Tensor) -> Tensor:
            return truncated_normal(hyper["mu_chi_eff"], hyper["sigma_chi_eff"], -1.0, 1.0)(chi)

        return [Factor(("chi_eff",), density, smooth=True)]


class SkewNormalChiEff(GaussianChiEff):
    """GWTC-4.0's skew-normal χ_eff (arXiv:2508.18083), cut to [−1, 1].

    It is two halves of normals that meet at their peak, mu_chi_eff. Their deviations are
    sigma_chi_eff · (1 + eps_chi_eff) below the peak and sigma_chi_eff · (1 − eps_chi_eff) above.
    """

    name = "skew_normal_chi_eff"
    limits = {"sigma_chi_eff": _WIDTH, "mu_chi_eff": (-1, 1), "eps_chi_eff": (-1, 1)}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        return {**super().priors(support), "eps_chi_eff": Uniform(-1, 1)}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        def density(chi: Tensor) -> Tensor:
            peak, width, skew = (hyper[f"{name}_chi_eff"] for name in ("mu", "sigma", "eps"))
            below, above = ((width * (1 + side * skew)).clamp(min=1e-6) for side in (1, -1))
            area = math.sqrt(math.pi / 2) * (
                below * torch.erf((1 + peak) / below * 0.5**0.5)
                + above * torch.erf((1 - peak) / above * 0.5**0.5)
            )
            score = (chi - peak).clamp(max=0) / below + (chi - peak).clamp(min=0) / above
            return bounded_exp2(-0.5 * LOG2_E * score.square()) / area

        return [Factor(("chi_eff",), density, smooth=True)]


class GaussianChiEffChiP(GaussianChiEff):
    """(χ_eff, χ_p) is a bivariate normal of correlation spin_covariance, cut to [−1, 1] × [0, 1].

    From arXiv:2010.14533.
    """

    name = "gaussian_chi_eff_chi_p"
    limits = {  # noqa: RUF012
        **dict.fromkeys(("sigma_chi_eff", "sigma_chi_p"), _WIDTH),
        "mu_chi_eff": (-1, 1),
        "mu_chi_p": (0, 1),
        "spin_covariance": (-0.99, 0.99),
    }

    def priors(self, support: Support) -> Mapping[str, Prior]:
        return {
            **super().priors(support),
            "mu_chi_p": Uniform(0.05, 1),
            "sigma_chi_p": Uniform(0.05, 1),
            "spin_covariance": Uniform(-0.75, 0.75),
        }

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        def given(score: Tensor) -> tuple[Tensor, Tensor]:
            """The mean and the deviation of χ_eff, where χ_p has this score."""
            correlation, width = hyper["spin_covariance"], hyper["sigma_chi_eff"]
            mean = hyper["mu_chi_eff"] + correlation * width * score
            return mean, width * (1 - correlation.square()).sqrt()

        def shape(chi_eff: Tensor, chi_p: Tensor) -> Tensor:
            score = (chi_p - hyper["mu_chi_p"]) / hyper["sigma_chi_p"]
            mean, width = given(score)
            return bounded_exp2(-0.5 * LOG2_E * (((chi_eff - mean) / width).square() + score**2))

        def normaliser() -> Tensor:
            low, high = ((end - hyper["mu_chi_p"]) / hyper["sigma_chi_p"] for end in (0, 1))
            # Two pieces that meet at the peak, each out to where the density has vanished.
            ends = torch.stack([low, high]).clamp(-6, 6)[:, None]
            score = ends * domain.unit_nodes
            mean, width = given(score)
            inside = normal_share((-1 - mean) / width, (1 - mean) / width).to(score.dtype)
            pieces = inside * torch.exp(-0.5 * score.square()) * ends.abs() * domain.unit_weights
            area = pieces.sum((0, 1)) * width * hyper["sigma_chi_p"] * math.sqrt(2 * math.pi)
            return reciprocal(area)

        return [Factor(("chi_eff", "chi_p"), shape, smooth=True), Factor((), normaliser)]
