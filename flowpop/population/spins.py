r"""The built-in models of the spins' magnitudes and tilts.

A black hole's dimensionless spin has a magnitude $a$ from 0 to 1, and a tilt $t$, which is its
angle from the orbit's axis. Each model is a density in $a_1$, $a_2$, $\cos t_1$ and $\cos t_2$.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from flowpop.errors import InputError
from flowpop.population.component import Component, Factor, summed
from flowpop.population.coordinates import Support
from flowpop.population.domain import Domain
from flowpop.population.priors import Hyper, Prior, Uniform
from flowpop.population.shapes import LOG2_E, at_most, bounded_exp2, truncated_normal

_PLAIN_OPTIONS = {"minimum_tilt": False, "identical_magnitudes": True, "identical_tilts": True}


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


def _tilt_factor(
    hyper: Hyper, shape: Callable[[int], tuple[Tensor, Tensor]], lowest: str | None = None
) -> Factor:
    """The tilts of LVK's default spin models: both isotropic, or both normal in their cosine.

    Args:
        hyper: The hyper-parameters, with `xi_spin`.
        shape: Gives the peak and the width of the normal density, for the body 1 or 2.
        lowest: The name of the parameter above which the cosines are normalised. None means −1.
    """

    def low() -> Tensor | float:
        return hyper[lowest].clamp(max=0.999) if lowest else -1.0

    def normal(body: int) -> Factor:
        return Factor((f"cos_tilt_{body}",), lambda x: truncated_normal(*shape(body), low(), 1)(x))

    # A table of both tilts could not follow a narrow peak, but one of each can.
    isotropic = Factor((), lambda: (1 - hyper["xi_spin"]) / (1 - low()) ** 2)
    return summed([[isotropic], [Factor((), lambda: hyper["xi_spin"]), normal(1), normal(2)]])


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

    def caps(self, hyper: Hyper) -> Mapping[str, Tensor]:
        """The variance at which the smaller of those shape parameters is 1."""
        mean = hyper["mu_chi"].minimum(1 - hyper["mu_chi"])
        return {"sigma_chi": mean.square() * (1 - mean) / (1 + mean)}

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """A factor for each magnitude, and one for both tilts."""

        def magnitude(spin: Tensor) -> Tensor:
            alpha, beta = _beta_shapes(hyper)
            offset = ((alpha + beta).lgamma() - alpha.lgamma() - beta.lgamma()) * LOG2_E
            rising = torch.addcmul(offset, alpha - 1, spin.clamp(min=1e-10).log2())
            return bounded_exp2(torch.addcmul(rising, beta - 1, (1 - spin).clamp(min=1e-10).log2()))

        def about_one(body: int) -> tuple[Tensor, Tensor]:
            return torch.ones_like(hyper["sigma_spin"]), hyper["sigma_spin"]

        magnitudes = (Factor((axis,), magnitude) for axis in ("a_1", "a_2"))
        return [*magnitudes, _tilt_factor(hyper, about_one)]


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

    Source: LVK's GWTC-4.0 population paper, arXiv:2508.18083, which also has the options' models.

    Args:
        minimum_tilt: Cut the cosines of both tilts below the parameter `t_min`.
        identical_magnitudes: If false, the lighter body has `mu_chi_2` and `sigma_chi_2`.
        identical_tilts: If false, it has `mu_spin_2` and `sigma_spin_2`.
    """

    base_name = "gwtc4_default"
    broadcasts = True
    limits: Mapping[str, tuple[float, float]] = {**DefaultGWTC3.limits, "mu_spin": (-1, 1)}

    def __init__(
        self,
        minimum_tilt: bool = False,
        identical_magnitudes: bool = True,
        identical_tilts: bool = True,
    ) -> None:
        given = minimum_tilt, identical_magnitudes, identical_tilts
        if not all(isinstance(option, bool) for option in given):
            raise InputError(f"The options of the spin model {self.base_name} are true or false.")
        pairs = zip(_PLAIN_OPTIONS.items(), given, strict=True)
        self._options = {name: value for (name, plain), value in pairs if value != plain}
        self._lowest = "t_min" if minimum_tilt else None
        # The parameters of which the lighter body has its own.
        self._separate = [] if identical_magnitudes else ["mu_chi", "sigma_chi"]
        self._separate += [] if identical_tilts else ["mu_spin", "sigma_spin"]
        further = {f"{name}_2": self.limits[name] for name in self._separate}
        self.limits = {**self.limits, **further, **({"t_min": (-1, 1)} if minimum_tilt else {})}

    @property
    def name(self) -> str:
        """The model's name, with any options that were changed."""
        options = ", ".join(f"{key}: {str(x).lower()}" for key, x in self._options.items())
        return f"{self.base_name}({options})" if options else self.base_name

    def to_options(self) -> dict[str, bool]:
        """The options that were changed."""
        return self._options

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """GWTC-4.0's priors, which are uniform."""
        priors = {
            **DefaultGWTC3().priors(support),
            "sigma_chi": Uniform(0.005, 1),
            "sigma_spin": Uniform(0.01, 4),
            "mu_spin": Uniform(-1, 1),
        }
        priors |= {f"{name}_2": priors[name] for name in self._separate}
        return priors | ({"t_min": Uniform(-1, 1)} if self._lowest else {})

    def shape_of(self, hyper: Hyper, kind: str, body: int) -> tuple[Tensor, Tensor]:
        """The peak and the width of one `body`, for the `kind` "chi" or "spin"."""
        ending = "_2" if body == 2 and f"mu_{kind}" in self._separate else ""
        return hyper[f"mu_{kind}{ending}"], hyper[f"sigma_{kind}{ending}"]

    def magnitude_factors(self, hyper: Hyper, body: int) -> list[Factor]:
        """The density of the magnitude of `body` 1 or 2."""

        def magnitude(spin: Tensor) -> Tensor:
            return truncated_normal(*self.shape_of(hyper, "chi", body), 0.0, 1.0)(spin)

        return [Factor((f"a_{body}",), magnitude)]

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """A factor for each magnitude, one for both tilts, and any cuts of those."""

        def is_above(cosine: Tensor) -> Tensor:
            return at_most(hyper["t_min"].clamp(max=0.999), cosine)

        return [
            *self.magnitude_factors(hyper, 1),
            *self.magnitude_factors(hyper, 2),
            _tilt_factor(hyper, partial(self.shape_of, hyper, "spin"), self._lowest),
            *(Factor((f"cos_tilt_{body}",), is_above) for body in (1, 2) if self._lowest),
        ]
