r"""The built-in models of the effective spins $\chi_\mathrm{eff}$ and $\chi_p$.

$\chi_\mathrm{eff}$, from −1 to 1, is the mass-weighted mean of the two spins along the orbit's
axis. $\chi_p$, from 0 to 1, measures the spin in the orbit's plane. Gravitational waves measure
these two better than the separate spins.

Such a model says how often each value occurs. Among mergers with one value, the separate spins are
distributed as isotropic spins with that value are: see `isotropic_spins`.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from flowpop.population.component import Component, Factor
from flowpop.population.coordinates import Support
from flowpop.population.domain import Domain
from flowpop.population.normalisation.pairing import reciprocal
from flowpop.population.priors import Hyper, LogUniform, Prior, Uniform
from flowpop.population.shapes import LOG2_E, bounded_exp2, normal_share, truncated_normal

_WIDTH_LIMITS = (1e-4, math.inf)


class GaussianChiEff(Component):
    r"""The effective spin has a normal distribution, truncated to [−1, 1].

    $$
    p(\chi_\mathrm{eff}) \propto \exp\left[ -\frac{(\chi_\mathrm{eff} - \mu)^2}{2 \sigma^2} \right]
    $$

    The parameters are `mu_chi_eff` ($\mu$) and `sigma_chi_eff` ($\sigma$).

    Source: Miller et al., arXiv:2001.06051.
    """

    name = "gaussian_chi_eff"
    limits: Mapping[str, tuple[float, float]] = {"sigma_chi_eff": _WIDTH_LIMITS}
    broadcasts = True

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors, which are uniform."""
        return {"mu_chi_eff": Uniform(-1, 1), "sigma_chi_eff": Uniform(0.05, 1)}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """The density, as one factor in `chi_eff`."""

        def density(chi: Tensor) -> Tensor:
            return truncated_normal(hyper["mu_chi_eff"], hyper["sigma_chi_eff"], -1.0, 1.0)(chi)

        return [Factor(("chi_eff",), density, smooth=True)]


class SkewNormalChiEff(GaussianChiEff):
    r"""The effective spin has an epsilon-skew-normal distribution, truncated to [−1, 1].

    It is made of two half-normals of different widths, which meet at their peak:

    $$
    p(\chi_\mathrm{eff}) \propto \exp\left[ -\frac{(\chi_\mathrm{eff} - \mu)^2}{2 s^2} \right],
    \qquad s = \begin{cases} \sigma (1 + \epsilon) & \chi_\mathrm{eff} < \mu \\
    \sigma (1 - \epsilon) & \chi_\mathrm{eff} \ge \mu \end{cases}
    $$

    The parameters are `mu_chi_eff` ($\mu$), `sigma_chi_eff` ($\sigma$) and `eps_chi_eff`
    ($\epsilon$). A negative $\epsilon$ gives a longer tail towards positive spins.

    Source: LVK's GWTC-4.0 population paper, arXiv:2508.18083, after Banagiri et al.,
    arXiv:2501.06712. `SkewNormalChiEffChiP` adds their distribution of $\chi_p$.
    """

    name = "skew_normal_chi_eff"
    limits = {"sigma_chi_eff": _WIDTH_LIMITS, "mu_chi_eff": (-1, 1), "eps_chi_eff": (-1, 1)}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """GWTC-4.0's priors."""
        own = {"sigma_chi_eff": LogUniform(0.01, 4), "eps_chi_eff": Uniform(-1, 1)}
        return {**super().priors(support), **own}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """The density, as one factor in `chi_eff`."""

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


class SkewNormalChiEffChiP(SkewNormalChiEff):
    r"""`SkewNormalChiEff`, times a normal density of $\chi_p$ that is truncated to [0, 1].

    The further parameters are its peak `mu_chi_p` and its width `sigma_chi_p`.

    Source: LVK's GWTC-4.0 population paper, arXiv:2508.18083.
    """

    name = "skew_normal_chi_eff_chi_p"
    limits = {**SkewNormalChiEff.limits, "mu_chi_p": (0, 1), "sigma_chi_p": _WIDTH_LIMITS}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """GWTC-4.0's priors."""
        own = {"mu_chi_p": Uniform(0.01, 1), "sigma_chi_p": LogUniform(0.01, 1)}
        return {**super().priors(support), **own}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """A factor in `chi_eff`, and one in `chi_p`."""

        def density(chi: Tensor) -> Tensor:
            return truncated_normal(hyper["mu_chi_p"], hyper["sigma_chi_p"], 0.0, 1.0)(chi)

        return [*super().factors(hyper, domain), Factor(("chi_p",), density, smooth=True)]


class GaussianChiEffChiP(GaussianChiEff):
    r"""The two effective spins have a bivariate normal distribution, truncated to their ranges.

    $$
    p(\chi_\mathrm{eff}, \chi_p) \propto
    \exp\left[ -\frac{x^2 - 2 \rho x y + y^2}{2 (1 - \rho^2)} \right],
    \qquad x = \frac{\chi_\mathrm{eff} - \mu_\mathrm{eff}}{\sigma_\mathrm{eff}},
    \quad y = \frac{\chi_p - \mu_p}{\sigma_p}
    $$

    It is normalised on [−1, 1] × [0, 1]. The parameters are `mu_chi_eff` ($\mu_\mathrm{eff}$),
    `sigma_chi_eff` ($\sigma_\mathrm{eff}$), `mu_chi_p` ($\mu_p$), `sigma_chi_p` ($\sigma_p$) and
    the correlation coefficient $\rho$, which gwpopulation calls `spin_covariance`.

    Source: LVK's GWTC-2 population paper, arXiv:2010.14533.
    """

    name = "gaussian_chi_eff_chi_p"
    limits = {  # noqa: RUF012
        **dict.fromkeys(("sigma_chi_eff", "sigma_chi_p"), _WIDTH_LIMITS),
        "mu_chi_eff": (-1, 1),
        "mu_chi_p": (0, 1),
        "spin_covariance": (-0.99, 0.99),
    }

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors, which are uniform."""
        return {
            **super().priors(support),
            "mu_chi_p": Uniform(0.05, 1),
            "sigma_chi_p": Uniform(0.07, 1),
            "spin_covariance": Uniform(-0.75, 0.75),
        }

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """The unnormalised density in `chi_eff` and `chi_p`, and its normalising constant."""

        def chi_eff_given(score: Tensor) -> tuple[Tensor, Tensor]:
            """The mean and the standard deviation of χ_eff, given χ_p as a standard score."""
            correlation, width = hyper["spin_covariance"], hyper["sigma_chi_eff"]
            mean = hyper["mu_chi_eff"] + correlation * width * score
            return mean, width * (1 - correlation.square()).sqrt()

        def shape(chi_eff: Tensor, chi_p: Tensor) -> Tensor:
            score = (chi_p - hyper["mu_chi_p"]) / hyper["sigma_chi_p"]
            mean, width = chi_eff_given(score)
            return bounded_exp2(-0.5 * LOG2_E * (((chi_eff - mean) / width).square() + score**2))

        def normaliser() -> Tensor:
            low, high = ((end - hyper["mu_chi_p"]) / hyper["sigma_chi_p"] for end in (0, 1))
            # The integral over χ_eff has a closed form. That over χ_p is a quadrature from the peak
            # to each end of the range, or to 6σ, where the density has vanished.
            ends = torch.stack([low, high]).clamp(-6, 6)[:, None]
            score = ends * domain.unit_nodes
            mean, width = chi_eff_given(score)
            inside = normal_share((-1 - mean) / width, (1 - mean) / width).to(score.dtype)
            pieces = inside * torch.exp(-0.5 * score.square()) * ends.abs() * domain.unit_weights
            area = pieces.sum((0, 1)) * width * hyper["sigma_chi_p"] * math.sqrt(2 * math.pi)
            return reciprocal(area)

        return [Factor(("chi_eff", "chi_p"), shape, smooth=True), Factor((), normaliser)]
