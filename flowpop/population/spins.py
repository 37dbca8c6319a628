r"""The built-in models of the spins' magnitudes and tilts.

A black hole's dimensionless spin has a magnitude $a$ from 0 to 1, and a tilt $t$, which is its
angle from the orbit's axis. Each model is a density in $a_1$, $a_2$, $\cos t_1$ and $\cos t_2$.
"""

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
    r"""Spins point in random directions, and their magnitudes are uniform.

    $$
    p(a_1, a_2, \cos t_1, \cos t_2) = \frac{1}{(2 a_{\max})^2}, \qquad a_1, a_2 \le a_{\max} = 0.998
    $$

    It has no parameters. Source: the spins of LVK's O3 injections, LIGO-T2100113.
    """

    name = "isotropic"
    broadcasts = True

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """An empty mapping, since the model has no parameters."""
        return {}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """An empty list: a population with no factor in the spins has isotropic spins."""
        return []


def _default_factors(magnitude: Density, hyper: Hyper, peak: str | None = None) -> list[Factor]:
    """The factors of LVK's default spin models: one for each magnitude, and one for both tilts.

    Args:
        magnitude: The density of each magnitude.
        hyper: The hyper-parameters, with `xi_spin` and `sigma_spin`.
        peak: The name of the parameter at which the tilts' cosines peak. None means at 1.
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
    r"""The default spin model of GWTC-3: Beta-distributed magnitudes, and partly aligned tilts.

    $$
    p = \mathrm{Beta}(a_1) \, \mathrm{Beta}(a_2) \left[ \frac{1 - \xi}{4}
    + \xi \, N(\cos t_1; 1, \sigma_t) \, N(\cos t_2; 1, \sigma_t) \right]
    $$

    The normal densities $N$ are normalised on [−1, 1].

    | Parameter | Symbol | Meaning |
    |---|---|---|
    | `mu_chi` | | The mean of the Beta distribution |
    | `sigma_chi` | | Its **variance** |
    | `xi_spin` | $\xi$ | The fraction of mergers with roughly aligned spins |
    | `sigma_spin` | $\sigma_t$ | The standard deviation of their $\cos t$, before truncation |

    Source: Wysocki et al., arXiv:1805.06442, for the magnitudes, and Talbot and Thrane,
    arXiv:1704.08370, for the tilts.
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
        """The default priors, which are uniform."""
        return {
            "mu_chi": Uniform(0, 1),
            "sigma_chi": Uniform(0.005, 0.25),
            "xi_spin": Uniform(0, 1),
            "sigma_spin": Uniform(0.1, 4),
        }

    def allowed(self, hyper: Hyper) -> Tensor:
        """Whether both shape parameters of the Beta distribution exceed 1, as (batch,).

        This keeps the density finite at 0 and 1. LVK's released samples have the same constraint.
        """
        return torch.minimum(*_beta_shapes(hyper)) > 1

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """A factor for each magnitude, and one for both tilts."""

        def magnitude(spin: Tensor) -> Tensor:
            alpha, beta = _beta_shapes(hyper)
            offset = ((alpha + beta).lgamma() - alpha.lgamma() - beta.lgamma()) * LOG2_E
            rising = torch.addcmul(offset, alpha - 1, spin.clamp(min=1e-10).log2())
            return bounded_exp2(torch.addcmul(rising, beta - 1, (1 - spin).clamp(min=1e-10).log2()))

        return _default_factors(magnitude, hyper)


def _beta_shapes(hyper: Hyper) -> tuple[Tensor, Tensor]:
    """The shape parameters of the Beta distribution of mean `mu_chi` and variance `sigma_chi`."""
    mean = hyper["mu_chi"]
    concentration = mean * (1 - mean) / hyper["sigma_chi"] - 1
    return mean * concentration, (1 - mean) * concentration


class DefaultGWTC4(Component):
    r"""The default spin model of GWTC-4.0: normal magnitudes, and tilts with a free peak.

    $$
    p = N(a_1; \mu_\chi, \sigma_\chi) \, N(a_2; \mu_\chi, \sigma_\chi) \left[ \frac{1 - \xi}{4}
    + \xi \, N(\cos t_1; \mu_t, \sigma_t) \, N(\cos t_2; \mu_t, \sigma_t) \right]
    $$

    The normal densities $N$ are normalised on [0, 1] for magnitudes, and on [−1, 1] for tilts.

    | Parameter | Symbol | Meaning |
    |---|---|---|
    | `mu_chi` | $\mu_\chi$ | The peak of the magnitudes |
    | `sigma_chi` | $\sigma_\chi$ | Their **standard deviation**, before truncation |
    | `xi_spin` | $\xi$ | The fraction of mergers whose tilts are not isotropic |
    | `mu_spin`, `sigma_spin` | $\mu_t$, $\sigma_t$ | The peak and the width of their $\cos t$ |

    Source: LVK's GWTC-4.0 population paper, arXiv:2508.18083.
    """

    name = "gwtc4_default"
    broadcasts = True
    limits = {**DefaultGWTC3.limits, "mu_spin": (-1, 1)}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors, which are uniform."""
        return {
            **DefaultGWTC3().priors(support),
            "sigma_chi": Uniform(0.005, 1),
            "mu_spin": Uniform(-1, 1),
        }

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """A factor for each magnitude, and one for both tilts."""

        def magnitude(spin: Tensor) -> Tensor:
            return truncated_normal(hyper["mu_chi"], hyper["sigma_chi"], 0.0, 1.0)(spin)

        return _default_factors(magnitude, hyper, peak="mu_spin")
