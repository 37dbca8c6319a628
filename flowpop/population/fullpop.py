"""FullPop, GWTC-4.0's one model for neutron stars and black holes alike."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from flowpop.population.component import Component, Factor, summed
from flowpop.population.coordinates import NEUTRON_STAR_MAX, Support
from flowpop.population.domain import Domain
from flowpop.population.normalisation.pairing import reciprocal
from flowpop.population.priors import Fixed, Hyper, LogUniform, Prior, Uniform
from flowpop.population.shapes import at_most, normal_share, power_integral, truncated_normal
from flowpop.population.spins import DefaultGWTC4

# LVK's code normalises the peaks and each piece of the pairing between these masses, in M☉.
_LOWEST, _HIGHEST = 0.5, 350.0
# No search covers a primary above the first of these masses with a secondary below the second.
_HEAVY, _LIGHT = 60.0, 2.0
# The cells in ln m over which the density is normalised, in the fast and the exact likelihood.
_FAST_CELLS, _EXACT_CELLS = 384, 2048
_NEUTRON_STAR_SPIN = 0.4


class FullPop(Component):
    r"""Both masses follow one distribution, and a power of their ratio pairs them.

    $$
    p(m_1, m_2) \propto p(m_1) \, p(m_2) \, f(q), \qquad
    p(m) = P(m) \left[ 1 + c_1 N_1(m) + c_2 N_2(m) \right] n(m) \, n_2(m) \, h(m) \, l(m)
    $$

    $P$ is a continuous power law in three pieces, and the $N$ are normal peaks. With the smooth
    step $H(m; a, \eta) = 1 / [1 + (a / m)^\eta]$, the roll-offs are $h = H(m; m_{\min}, \eta_0)$
    and $l = H(m; m_{\max}, -\eta_5)$, and a notch from $a$ to $b$ is
    $1 - A \, H(m; a, \eta) \, H(m; b, -\eta')$. $f \propto q^\beta$ has one $\beta$ for a secondary
    below `mbreak` and another above, and each piece is normalised on its own. Pairs with
    $m_1 \ge 60$ and $m_2 \le 2$ M☉ are left out.

    | Parameter | Meaning |
    |---|---|
    | `alpha_1`, `alpha_dip`, `alpha_2` | The three slopes of $P \propto m^{+\alpha}$ |
    | `NSmax`, `BHmin` | Where its slope changes, and the ends of the first notch, in M☉ |
    | `A`, `n1`, `n2` | That notch's depth, and the sharpness of its ends |
    | `UPPERmin`, `UPPERmax`, `A2`, `n3`, `n4` | The same for the second notch |
    | `NSmin`, `n0`, `BHmax`, `n5` | The mass and the sharpness of each roll-off |
    | `mu1`, `sig1`, `mix1`, `mu2`, `sig2`, `mix2` | Each peak's mean, deviation and weight $c$ |
    | `beta_pair_1`, `beta_pair_2`, `mbreak` | The pairing |

    Source: LVK's GWTC-4.0 population paper, arXiv:2508.18083, as the package gwpopulation-fullpop
    defines it. Here the density is normalised on the support, so `rate` counts every merger in it.
    """

    name = "fullpop"
    broadcasts = True
    rate_prior = LogUniform(1, 10_000)
    limits = {  # noqa: RUF012
        **dict.fromkeys(("A", "A2"), (0.0, 1.0)),
        **dict.fromkeys(("sig1", "sig2", "mix1", "mix2"), (0.0, math.inf)),
        **dict.fromkeys(("NSmin", "NSmax", "BHmin", "BHmax"), (0.1, math.inf)),
        **dict.fromkeys(("UPPERmin", "UPPERmax"), (0.1, math.inf)),
        "mbreak": (_LOWEST, _HEAVY),
    }

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """GWTC-4.0's priors."""
        ranges = {
            **{"alpha_1": (-10, 2), "alpha_dip": (-3, 2), "alpha_2": (-3, 2)},
            **{"beta_pair_1": (-2, 3), "beta_pair_2": (-2, 7)},
            **{"NSmin": (1, 1.4), "NSmax": (1.4, 5), "BHmin": (5, 9), "BHmax": (60, 200)},
            **{"A": (0, 1), "A2": (0, 1), "UPPERmin": (30, 90), "UPPERmax": (60, 150)},
            **{"mu1": (17, 50), "sig1": (4, 20), "mix1": (0, 1000)},
            **{"mu2": (6, 12), "sig2": (0, 5), "mix2": (0, 500), "n5": (-4, 12)},
        }
        fixed = {"n0": 50.0, "n1": 50.0, "n2": 50.0, "n3": 30.0, "n4": 30.0, "mbreak": 5.0}
        return {
            **{name: Uniform(*ends) for name, ends in ranges.items()},
            **{name: Fixed(value) for name, value in fixed.items()},
        }

    def allowed(self, hyper: Hyper) -> Tensor:
        """Whether `NSmax` is at most `BHmin`, as (batch,)."""
        return hyper["NSmax"] <= hyper["BHmin"]

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """p(m) for each body, the sum of the pairing's two pieces, and the normalising constant."""
        highest = max(_HIGHEST, domain.support.mass_max)

        def each(mass: Tensor) -> Tensor:
            return _one_mass(hyper, mass, highest)

        def piece(number: int) -> list[Factor]:
            def of_second(mass: Tensor) -> Tensor:
                beta, height = _pairing(hyper, number, highest)
                is_heavy = at_most(hyper["mbreak"], mass)
                return (
                    height
                    * torch.exp(beta * mass.log())
                    * (is_heavy if number == 2 else 1 - is_heavy)
                )

            def of_first(mass: Tensor) -> Tensor:
                # The 1 is dm2/dq = m1.
                return torch.exp((1 - hyper[f"beta_pair_{number}"]) * mass.log())

            return [
                Factor(("mass_2_source",), of_second),
                Factor(("mass_1_source",), of_first, True),
            ]

        def is_searched(first: Tensor, second: Tensor) -> Tensor:
            return 1 - at_most(-first, -_HEAVY) * at_most(second, _LIGHT)

        return [
            Factor((), lambda: reciprocal(_area(hyper, domain, highest))),
            Factor(("mass_1_source",), each),
            Factor(("mass_2_source",), each),
            Factor(("mass_1_source", "mass_2_source"), is_searched, fixed=True),
            summed([piece(1), piece(2)]),
        ]


def _one_mass(hyper: Hyper, mass: Tensor, highest: float) -> Tensor:
    """p(m), up to a constant."""
    log = mass.log()

    def past(edge: str) -> Tensor:
        return log - hyper[edge].log()

    def step(edge: str, sharpness: Tensor) -> Tensor:
        # The clamp keeps clear of subnormal numbers, which processors handle slowly.
        logit = torch.addcmul(-sharpness * hyper[edge].log(), sharpness, log)
        return logit.clamp(-30, 30).sigmoid()

    exponent = hyper["alpha_1"] * log
    for edge, below, above in (("NSmax", "1", "dip"), ("BHmin", "dip", "2")):
        change = hyper[f"alpha_{above}"] - hyper[f"alpha_{below}"]
        exponent = torch.addcmul(exponent, change, past(edge).clamp(min=0))
    peaks = mass.new_ones(())
    for n in (1, 2):
        peak = truncated_normal(hyper[f"mu{n}"], hyper[f"sig{n}"], _LOWEST, highest)
        peaks = torch.addcmul(peaks, hyper[f"mix{n}"], peak(mass))
    density = exponent.exp() * peaks * step("NSmin", hyper["n0"]) * step("BHmax", -hyper["n5"])
    for depth, start, rise, end, fall in (
        ("A", "NSmax", "n1", "BHmin", "n2"),
        ("A2", "UPPERmin", "n3", "UPPERmax", "n4"),
    ):
        inside = step(start, hyper[rise]) * step(end, -hyper[fall])
        density = torch.addcmul(density, density * inside, -hyper[depth])
    return density


def _pairing(hyper: Hyper, number: int, highest: float) -> tuple[Tensor, Tensor]:
    """The slope of one piece of f(q), and the height that normalises it."""
    beta = hyper[f"beta_pair_{number}"]
    lightest = hyper["mbreak"] if number == 2 else torch.full_like(beta, _LOWEST)
    return beta, -1 / power_integral(beta, torch.log(lightest / highest))


def _area(hyper: Hyper, domain: Domain, highest: float) -> Tensor:
    """∬ p(m1) p(m2) f(q) over the support, as a running sum over m2 inside a sum over m1."""
    cells = _EXACT_CELLS if domain.is_exact else _FAST_CELLS
    low, high = map(math.log, domain.support.ends("mass_1_source"))
    width = (high - low) / cells
    starts = low + width * torch.arange(cells, dtype=domain.dtype, device=domain.device)[:, None]
    log = starts + width / 2
    counts = _one_mass(hyper, log.exp(), highest) * (log.exp() * width)

    def below(log_edge: Tensor | float) -> Tensor:
        """The share of each cell that lies below a mass."""
        return ((log_edge - starts) / width).clamp(0, 1)

    light, total = below(hyper["mbreak"].log()), counts.new_zeros(())
    for number, share in ((1, light), (2, 1 - light)):
        beta, height = _pairing(hyper, number, highest)
        power = torch.exp(beta * log)
        first, second = counts / power, counts * power * share
        pairs = (first * (second.cumsum(0) - second / 2)).sum(0)
        heavy = (first * (1 - below(math.log(_HEAVY)))).sum(0)
        total = total + height * (pairs - heavy * (second * below(math.log(_LIGHT))).sum(0))
    return total


class FullPopSpins(DefaultGWTC4):
    """GWTC-4.0's default spins, with magnitudes that end at 0.4 for a body below 2.5 M☉.

    Each magnitude is normalised up to its own end. That of a black hole is `amax`, which is fixed
    at 1. The other parameters and the options are those of `DefaultGWTC4`.

    Source: the package gwpopulation-fullpop.
    """

    base_name = "fullpop"
    limits = {**DefaultGWTC4.limits, "amax": (_NEUTRON_STAR_SPIN, 1.0)}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors."""
        return {**super().priors(support), "amax": Fixed(1.0)}

    def magnitude_factors(self, hyper: Hyper, body: int) -> list[Factor]:
        """The normal density on [0, 1], its cuts, and what normalises it again at each mass."""
        spin, mass = f"a_{body}", f"mass_{body}_source"

        def normaliser(masses: Tensor) -> Tensor:
            mean, width = self.shape_of(hyper, "chi", body)
            slow, fast, whole = (
                normal_share(-mean / width, (end - mean) / width).to(masses.dtype)
                for end in (_NEUTRON_STAR_SPIN, hyper["amax"], 1.0)
            )
            # `reciprocal` leaves no neutron star where the peak is very many deviations above 0.4.
            return whole * torch.where(
                masses < NEUTRON_STAR_MAX, reciprocal(slow), reciprocal(fast)
            )

        def is_possible(spins: Tensor, masses: Tensor) -> Tensor:
            return ((spins <= _NEUTRON_STAR_SPIN) | (masses >= NEUTRON_STAR_MAX)).to(spins.dtype)

        return [
            *super().magnitude_factors(hyper, body),
            Factor((spin,), lambda spins: at_most(spins, hyper["amax"])),
            Factor((mass,), normaliser),
            Factor((spin, mass), is_possible, fixed=True),
        ]
