"""A copula, which correlates two coordinates and leaves the distribution of each as it was."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from flowpop.cosmology import Cosmology
from flowpop.errors import InputError, suggestion
from flowpop.population.assembly.part import Part
from flowpop.population.component import Factor, axes_of
from flowpop.population.coordinates import AXES, OWN_AXES, roles_of
from flowpop.population.domain import Domain
from flowpop.population.expansion.frame import Frame
from flowpop.population.normalisation.cumulative import cumulative
from flowpop.population.priors import Hyper, Uniform, batch_size
from flowpop.population.shapes import Density

KAPPA = "copula_kappa"
"""The name of the copula's parameter."""

KAPPA_LIMITS = (-40.0, 40.0)
"""Past these, the density would overflow single precision."""

_AXES = [axis for axis in AXES if axis != "mass_2_source"]
# The volume is tabulated at this many even nodes, among which are all that `cumulative` asks for.
_VOLUME_NODES = 2**13 + 1


def frank(first: Tensor, second: Tensor, kappa: Tensor) -> Tensor:
    r"""The density of Frank's copula at two cumulative probabilities $u$ and $v$.

    $$
    c(u, v) = \frac{\kappa \, (1 - e^{-\kappa}) \, e^{-\kappa (u + v)}}
    {\left[ 1 - e^{-\kappa} - (1 - e^{-\kappa u}) (1 - e^{-\kappa v}) \right]^2}
    $$

    A positive `kappa` gives a positive correlation.

    Examples:
        >>> half = torch.tensor([0.5])
        >>> round(frank(half, half, torch.tensor([5.0])).item(), 3)
        1.474
    """
    # At κ = 0 the formula is 0/0. Moving κ slightly gives the limit, and the right gradient too.
    nudge = 1e-8 if kappa.dtype == torch.float64 else 1e-4
    kappa = torch.where(kappa.abs() < nudge, kappa + 2 * nudge, kappa)
    # In this form the two terms have the same sign, so nothing cancels.
    u, v = torch.exp(kappa * first / 2), torch.exp(kappa * second / 2)
    scale = (-kappa * torch.expm1(-kappa)).rsqrt()
    below, above = (scale * torch.expm1(-kappa * share) for share in (second, 1 - second))
    return torch.addcmul(u.reciprocal() * (below * v), u, above / v).square().reciprocal()


class Coupled(Part):
    """A part whose density is multiplied by a copula with a coordinate of an earlier role.

    For any value x of that coordinate, p(y) c(u(x), v(y)) integrates to 1, so this is p(y | x).

    Args:
        parts: The population's part in each role.
        pair: The two coordinates, the earlier one first.
        cosmology: It sets how many mergers there are at each redshift.
        frame: The cosmological parameters that vary, if any do.
    """

    def __init__(
        self,
        parts: Mapping[str, Part],
        pair: tuple[str, str],
        cosmology: Cosmology,
        frame: Frame | None,
    ) -> None:
        self.earlier, plain = (parts[role] for role in roles_of(pair))
        vars(self).update(vars(plain))
        self.pair, self._frame = pair, frame
        self.priors = self.priors | {self.prefix + KAPPA: Uniform(-20, 20)}
        unit = torch.linspace(0, 1, _VOLUME_NODES, dtype=torch.float64)
        redshifts = self.support.from_unit("redshift", unit)
        self._volumes = torch.tensor(cosmology.differential_volume(redshifts.numpy())) / (
            1 + redshifts
        )

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """The part's own factors, and the copula's."""
        both = self.earlier.factors(hyper, domain), super().factors(hyper, domain)
        for part, own, axis in zip((self.earlier, self), both, self.pair, strict=True):
            _require_marginal(part, own, axis)

        @cache
        def shares() -> list[Density]:
            first = [*both[0], *([self._volume(hyper)] if self.pair[0] == "redshift" else [])]
            pairs = zip((first, both[1]), self.pair, strict=True)
            return [cumulative(own, axis, domain, batch_size(hyper)) for own, axis in pairs]

        def density(first: Tensor, second: Tensor) -> Tensor:
            return frank(shares()[0](first), shares()[1](second), hyper[self.prefix + KAPPA])

        return [*both[1], Factor(self.pair, density, smooth=True)]

    def _volume(self, hyper: Hyper) -> Factor:
        """What turns R(z) into the mergers in a year of our time."""

        def density(redshift: Tensor) -> Tensor:
            place = self.support.to_unit("redshift", redshift) * (_VOLUME_NODES - 1)
            volumes = self._volumes.to(redshift)[place.round().long()]
            return volumes * self._frame.volume_ratio(redshift, hyper) if self._frame else volumes

        return Factor(("redshift",), density)


def parse_pair(spec: Any) -> tuple[str, str]:
    """The two coordinates that `copula` names under [model], the earlier one first."""
    if isinstance(spec, str) or not isinstance(spec, Sequence) or len(spec) != 2:
        raise InputError(f'copula must be like ["mass_ratio", "chi_eff"], not {spec!r}.')
    for axis in (axis for axis in spec if axis not in _AXES):
        raise InputError(f"A copula cannot have '{axis}'. {suggestion(str(axis), _AXES)}")
    if len(roles_of(spec)) < 2:
        raise InputError(
            "A copula joins coordinates of two roles among redshift, masses and spins, but "
            f"{spec[0]} and {spec[1]} have one model. Write their correlation into that."
        )
    first, second = sorted(spec, key=AXES.index)
    return first, second


def _require_marginal(part: Part, factors: Sequence[Factor], axis: str) -> None:
    axes = axes_of(factors)
    if conditions := ", ".join(sorted(axes.difference(OWN_AXES[part.role]))):
        raise InputError(
            f"{part} changes with {conditions}, so a copula could not leave the distribution of "
            f"{axis} as it is. Use either the copula or that dependence."
        )
    if part.role == "spin" and axis not in axes:
        raise InputError(
            f"{part} is no density in {axis}, which the copula needs. For chi_eff, choose "
            'spin = "gaussian_chi_eff" or another model of it.'
        )
