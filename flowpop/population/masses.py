"""The built-in models of the two black holes' masses.

Masses are in the source frame, in M☉. $m_1$ is the heavier mass (the primary), $m_2$ the lighter
(the secondary), and $q = m_2 / m_1$. Every model ends at the largest mass of the support. All but
`LogUniformPair` have the mass-ratio distribution and the low-mass taper of `PowerLawPeak`.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from flowpop.errors import InputError
from flowpop.population.assembly.trends import Trend
from flowpop.population.component import Component, Factor, summed
from flowpop.population.coordinates import Support
from flowpop.population.domain import Domain
from flowpop.population.normalisation.pairing import PIVOT, PairedMass, pairing_priors, reciprocal
from flowpop.population.priors import Fixed, Hyper, LogUniform, Mapped, Normal, Prior, Uniform
from flowpop.population.shapes import (
    LOG2_E,
    Density,
    at_most,
    mixture,
    power_integral,
    power_law,
    truncated_normal,
    with_remainder,
)
from flowpop.population.splines import Spline

_POSITIVE = (0.0, math.inf)
_FRACTION = (0.0, 1.0)


def _peak_breaks(mean: Tensor, width: Tensor) -> list[Tensor]:
    """A normal peak's centre, and its edges five standard deviations away."""
    return [mean - 5 * width, mean, mean + 5 * width]


class PowerLawPeak(PairedMass):
    r"""Power Law + Peak: a power law in the primary (heavier) mass, plus a normal peak.

    $$
    p(m_1) \propto \left[ (1 - \lambda) \, P(m_1) + \lambda \, N(m_1; \mu, \sigma) \right] S(m_1),
    \qquad p(q \mid m_1) \propto q^\beta \, S(q m_1)
    $$

    $q = m_2 / m_1$ is the mass ratio. $P \propto m_1^{-\alpha}$ is normalised from $m_{\min}$ to
    $m_{\max}$ and is zero above that. The normal density $N$ is normalised from $m_{\min}$ to the
    largest mass of the support. The taper $S$ is 0 up to $m_{\min}$ and 1 from
    $m_{\min} + \delta_m$ on. In between, it is

    $$
    S(m) = \left[ 1 + \exp\left( \frac{\delta_m}{m - m_{\min}}
    + \frac{\delta_m}{m - m_{\min} - \delta_m} \right) \right]^{-1}.
    $$

    | Parameter | Symbol | Meaning |
    |---|---|---|
    | `alpha` | $\alpha$ | Minus the slope of the power law |
    | `mmin`, `mmax` | $m_{\min}$, $m_{\max}$ | The ends of the power law, in M☉ |
    | `lam` | $\lambda$ | The fraction of mergers in the peak, before the taper |
    | `mpp`, `sigpp` | $\mu$, $\sigma$ | The peak's mean and standard deviation, in M☉ |
    | `delta_m` | $\delta_m$ | The width of the taper, in M☉ |
    | `beta` | $\beta$ | The slope of the mass-ratio distribution |

    Source: Talbot and Thrane, arXiv:1801.02699.

    Examples:
        >>> import flowpop
        >>> model = flowpop.PopulationModel(mass="power_law_peak")
        >>> model.prior().box["mpp"]
        (20, 50)
    """

    name = "power_law_peak"
    mass_edges: tuple[str, ...] = ("mmin", "mmax")
    limits = {**PairedMass.limits, "lam": _FRACTION, "sigpp": _POSITIVE}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors, from Table 1 of arXiv:2508.15350."""
        return {
            "alpha": Uniform(-4, 12),
            **pairing_priors(),
            "mmax": Uniform(50, 100),
            "lam": Uniform(0, 1),
            "mpp": Uniform(20, 50),
            "sigpp": Uniform(1, 10),
        }

    def allowed(self, hyper: Hyper) -> Tensor:
        """Whether `mmin` is below `mmax`, as (batch,)."""
        return hyper["mmin"] < hyper["mmax"]

    def primary(self, hyper: Hyper, support_max: float) -> Density:
        """The sum of the power law and the peak, before the taper."""
        law = power_law(-hyper["alpha"], hyper["mmin"], hyper["mmax"])
        peak = truncated_normal(hyper["mpp"], hyper["sigpp"], hyper["mmin"], support_max)
        return mixture([law, peak], [hyper["lam"]])

    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        """The end of the power law, and the centre and the edges of the peak."""
        return [hyper["mmax"], *_peak_breaks(hyper["mpp"], hyper["sigpp"])]


class PowerLawPeakIMBH(PowerLawPeak):
    r"""Power Law + Peak, plus a log-normal peak of intermediate-mass black holes (IMBHs).

    $$
    p(m_1) \propto \left[ (1 - \lambda_I) \, p_\mathrm{PP}(m_1)
    + \frac{\lambda_I}{m_1} N(\ln m_1; \ln m_I, \sigma_I) \right] S(m_1)
    $$

    $p_\mathrm{PP}$ is `PowerLawPeak` before its taper. The normal density $N$ is normalised between
    `mmin` and the largest mass of the support. The parameters are those of `PowerLawPeak`, and:

    | Parameter | Symbol | Meaning |
    |---|---|---|
    | `lam_imbh` | $\lambda_I$ | The fraction of mergers in the IMBH peak, before the taper |
    | `m_imbh` | $m_I$ | Its median mass, in M☉ |
    | `sig_imbh` | $\sigma_I$ | Its standard deviation in $\ln m_1$ |

    Source: arXiv:2508.15350 suggests adding an IMBH component. The log-normal is flowpop's choice.
    """

    name = "power_law_peak_imbh"
    mass_edges = ("mmin", "mmax", "m_imbh")
    limits = {**PowerLawPeak.limits, "lam_imbh": _FRACTION, "sig_imbh": _POSITIVE}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors: those of `PowerLawPeak`, and three for the IMBH peak."""
        return {
            **super().priors(support),
            "lam_imbh": LogUniform(1e-5, 0.1),
            "m_imbh": LogUniform(60, support.mass_max),
            "sig_imbh": Uniform(0.05, 0.5),
        }

    def primary(self, hyper: Hyper, support_max: float) -> Density:
        """The sum of Power Law + Peak and the IMBH peak, before the taper."""
        stellar = super().primary(hyper, support_max)
        ends = hyper["mmin"].log(), math.log(support_max)
        heavy = truncated_normal(hyper["m_imbh"].log(), hyper["sig_imbh"], *ends)
        return mixture([stellar, lambda mass: heavy(mass.log()) / mass], [hyper["lam_imbh"]])

    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        """The breaks of `PowerLawPeak`, and the centre and the edges of the IMBH peak."""
        log_masses = _peak_breaks(hyper["m_imbh"].log(), hyper["sig_imbh"])
        return [*super().breaks(hyper, support_max), *(log.exp() for log in log_masses)]


class EvolvingPairing(PowerLawPeak):
    r"""Power Law + Peak, with a mass-ratio slope that changes linearly with redshift.

    $$
    p(q \mid m_1, z) \propto q^{\beta + \beta_z z} \, S(q m_1)
    $$

    The parameters are those of `PowerLawPeak`, whose source it shares, and `beta_z` ($\beta_z$).
    """

    name = "power_law_peak_evolving_beta"
    trends = {"beta": Trend("redshift", slope="beta_z")}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors: those of `PowerLawPeak`, and one for `beta_z`."""
        return {**super().priors(support), "beta_z": Uniform(-4, 4)}


class BrokenPowerLawTwoPeaks(PairedMass):
    r"""Broken Power Law + 2 Peaks, the default mass model of GWTC-4.0.

    $$
    p(m_1) \propto \left[ \lambda_0 B(m_1) + \lambda_1 N(m_1; \mu_1, \sigma_1)
    + (1 - \lambda_0 - \lambda_1) N(m_1; \mu_2, \sigma_2) \right] S_1(m_1),
    \qquad p(q \mid m_1) \propto q^\beta S_2(q m_1)
    $$

    $B \propto (m_1 / m_b)^{-\alpha}$, with $\alpha = \alpha_1$ below the break $m_b$ and $\alpha_2$
    above it, is normalised from `mlow_1` to `mmax`. The normal densities $N$ are normalised from
    `mlow_1` to the largest mass of the support. Each black hole has its own taper.

    | Parameter | Symbol | Meaning |
    |---|---|---|
    | `alpha_1`, `alpha_2` | $\alpha_1$, $\alpha_2$ | Minus the slopes below and above the break |
    | `break_mass`, `mmax` | $m_b$, $m_{\max}$ | The power law's break and its end, in M☉ |
    | `lam_0`, `lam_1` | $\lambda_0$, $\lambda_1$ | Fractions in the power law and the first peak |
    | `mpp_1`, `mpp_2` | $\mu_1$, $\mu_2$ | The means of the peaks, in M☉ |
    | `sigpp_1`, `sigpp_2` | $\sigma_1$, $\sigma_2$ | Their standard deviations, in M☉ |
    | `mlow_1`, `delta_m_1` | | The start and the width of the primary's taper $S_1$, in M☉ |
    | `mlow_2`, `delta_m_2` | | The same for the secondary's taper $S_2$ |
    | `beta` | $\beta$ | The slope of the mass-ratio distribution |

    Source: LVK's GWTC-4.0 population paper, arXiv:2508.18083.
    """

    name = "broken_power_law_two_peaks"
    primary_taper = ("mlow_1", "delta_m_1")
    secondary_taper = ("mlow_2", "delta_m_2")
    mass_edges: tuple[str, ...] = ("mlow_1", "mlow_2", "mmax")
    pairing_parameters: tuple[str, ...] = ("beta", "mlow_2", "delta_m_2")
    shares = ("lam_0", "lam_1")
    limits = {  # noqa: RUF012
        **dict.fromkeys(("sigpp_1", "sigpp_2", "delta_m_1", "delta_m_2"), _POSITIVE),
        **dict.fromkeys(("lam_0", "lam_1"), _FRACTION),
    }

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors. The three fractions are Dirichlet(1, 1, 1), and `mmax` is fixed."""
        return {
            "alpha_1": Uniform(-4, 12),
            "alpha_2": Uniform(-4, 12),
            "break_mass": Uniform(20, 50),
            "mmax": Fixed(min(300.0, support.mass_max)),
            "lam_0": Uniform(0, 1),
            "lam_1": Uniform(0, 1),
            "mpp_1": Uniform(5, 20),
            "sigpp_1": Uniform(0, 10),
            "mpp_2": Uniform(25, 60),
            "sigpp_2": Uniform(0, 10),
            "mlow_1": Uniform(3, 10),
            "delta_m_1": Uniform(0, 10),
            "mlow_2": Uniform(3, "mlow_1"),
            "delta_m_2": Uniform(0, 10),
            "beta": Uniform(-2, 7),
        }

    def allowed(self, hyper: Hyper) -> Tensor:
        """Whether `mlow_2` ≤ `mlow_1` < `break_mass` < `mmax`, as (batch,)."""
        low, break_mass = hyper["mlow_1"], hyper["break_mass"]
        return (hyper["mlow_2"] <= low) & (low < break_mass) & (break_mass < hyper["mmax"])

    def primary(self, hyper: Hyper, support_max: float) -> Density:
        """The sum of the broken power law and the two peaks, before the taper."""
        return mixture(self.shapes(hyper, support_max), [hyper["lam_0"], hyper["lam_1"]])

    def shapes(self, hyper: Hyper, support_max: float) -> list[Density]:
        """The second peak, the broken power law and the first peak, each normalised."""
        low, high, break_mass = hyper["mlow_1"], hyper["mmax"], hyper["break_mass"]
        below, above, log_break = -hyper["alpha_1"], -hyper["alpha_2"], break_mass.log()
        area = power_integral(above, high.log() - log_break) - power_integral(
            below, low.log() - log_break
        )
        offset, slope_change = -(area * break_mass).log2(), above - below

        def law(mass: Tensor) -> Tensor:
            log_mass = mass.log2() - log_break * LOG2_E
            straight = torch.addcmul(offset, below, log_mass)
            return torch.addcmul(straight, slope_change, log_mass.clamp(min=0)).exp2() * at_most(
                mass, high
            )

        first, second = (
            truncated_normal(hyper[f"mpp_{n}"], hyper[f"sigpp_{n}"], low, support_max)
            for n in (1, 2)
        )
        return [second, law, first]

    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        """The break and the end of the power law, and the centres and the edges of the peaks."""
        low, mean, width = hyper["mlow_1"], hyper["mpp_1"], hyper["sigpp_1"]
        # If the peak is centred below the lowest mass, only its upper tail is left. The last break
        # is where the density has fallen by as much as it does at 5σ, wherever it starts from.
        tail_end = mean + torch.hypot((low - mean).clamp(min=0), 5 * width + 1e-6)
        first = [mean - 5 * width, mean, tail_end]
        second = _peak_breaks(hyper["mpp_2"], hyper["sigpp_2"])
        return [hyper["break_mass"], hyper["mmax"], *first, *second]


class ExtendedTwoPeaks(BrokenPowerLawTwoPeaks):
    """Broken Power Law + 2 Peaks, in which the power law and each peak have their own pairing.

    `beta`, `mlow_2` and `delta_m_2` are the power law's. The peaks have `beta_peak_1`,
    `mlow_2_peak_1` and `delta_m_2_peak_1`, and the same with `_peak_2`.

    Source: LVK's GWTC-4.0 population paper, arXiv:2508.18083.
    """

    name = "extended_broken_power_law_two_peaks"
    is_steep = True
    _ENDINGS = ("_peak_2", "", "_peak_1")
    _OWN = BrokenPowerLawTwoPeaks.pairing_parameters

    def __init__(self) -> None:
        self.pairing_parameters = tuple(n + end for end in self._ENDINGS for n in self._OWN)
        self.mass_edges = ("mlow_1", "mmax", *(f"mlow_2{end}" for end in self._ENDINGS))
        self.limits = self.limits | {f"delta_m_2{end}": _POSITIVE for end in self._ENDINGS}

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors. Those of the mass ratio's slopes are wider than with one pairing."""
        plain = {**super().priors(support), "beta": Uniform(-10, 13)}
        return plain | {n + end: plain[n] for end in sorted(self._ENDINGS) for n in self._OWN}

    def allowed(self, hyper: Hyper) -> Tensor:
        """Whether every pairing meets the constraints of `BrokenPowerLawTwoPeaks`, as (batch,)."""
        highest = hyper["mlow_2_peak_1"].maximum(hyper["mlow_2_peak_2"])
        return super().allowed(hyper) & (highest <= hyper["mlow_1"])

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        """The normalising constant, and the sum of the three parts with their pairings."""

        def part(index: int, ending: str) -> list[Factor]:
            def primary(mass: Tensor) -> Tensor:
                share = with_remainder([hyper["lam_0"], hyper["lam_1"]])[index]
                return share * self.shapes(hyper, domain.support.mass_max)[index](mass)

            own = Mapped(hyper, lambda name, x: hyper[name + ending] if name in self._OWN else x)
            return [Factor(("mass_1_source",), primary), *self.pairing_factors(own, domain)]

        parts = [part(index, ending) for index, ending in enumerate(self._ENDINGS)]
        return [Factor((), lambda: reciprocal(self.area(hyper, domain))), summed(parts)]


class SplineMass(PairedMass):
    r"""A power law in the primary mass, multiplied by a flexible spline.

    $$
    p(m_1) \propto m_1^{-\alpha} \exp[s(\ln m_1)] \, S(m_1)
    $$

    The knots run from `start` to the largest mass of the support. Below `start`, $s$ is constant.
    The parameters are `alpha` ($\alpha$) and the coefficients `f_0`, `f_1`, ... The taper $S$ and
    the mass ratio, with `mmin`, `delta_m` and `beta`, are those of `PowerLawPeak`.

    Source: it follows Power Law + Spline of Edelman et al., arXiv:2109.06137, with B-splines in
    place of an interpolating spline.

    Args:
        coefficients: The number of coefficients, from 4 to 200.
        start: The mass of the first knot, in M☉.
    """

    def __init__(self, coefficients: int = 26, start: float = 4.0) -> None:
        self.spline, self.start = Spline("f_", coefficients), start
        if not 0 < start < 50:
            raise InputError(f"A spline takes a start from 0 to 50 M☉, not {start!r}.")

    @property
    def name(self) -> str:
        """The model's name with its two options, such as "spline(26, 4)"."""
        return f"spline({self.spline.count}, {self.start:g})"

    def to_options(self) -> dict[str, float]:
        """The number of coefficients, and the mass of the first knot."""
        return {"coefficients": self.spline.count, "start": self.start}

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors. Each coefficient is standard normal."""
        coefficients = dict.fromkeys(self.spline.names, Normal(0, 1))
        return {"alpha": Uniform(-4, 12), **pairing_priors(), **coefficients}

    def primary(self, hyper: Hyper, support_max: float) -> Density:
        """The power law times the exponential of the spline, before the taper."""

        def density(mass: Tensor) -> Tensor:
            unit = torch.log(mass / self.start) / math.log(support_max / self.start)
            return torch.exp(self.spline.at(hyper, unit) - hyper["alpha"] * torch.log(mass / PIVOT))

        return density

    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        """Every second knot, which is enough for quadrature because the spline is smooth."""
        units = (step / self.spline.intervals for step in range(0, self.spline.intervals, 2))
        knots = (self.start * (support_max / self.start) ** unit for unit in units)
        return [torch.full_like(hyper["alpha"], knot) for knot in knots]


class LogUniformPair(Component):
    r"""Both masses are uniform in their logarithms, as in LVK's O3 IMBH injections.

    $$
    p(m_1, m_2) \propto \frac{1}{m_1 m_2},
    \qquad m_{1,\min} \le m_1 \le m_{\max}, \quad m_{\min} \le m_2 \le m_1
    $$

    The parameters are `m1_min` ($m_{1,\min}$), `mmax` ($m_{\max}$) and `mmin` ($m_{\min}$), all in
    M☉.

    Source: the note that describes those injections, LIGO-T2100113.
    """

    name = "log_uniform_pair"
    mass_edges = ("mmin", "m1_min", "mmax")
    broadcasts = True

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """The default priors, which are uniform."""
        return {"mmin": Uniform(2, 10), "m1_min": Uniform(10, 40), "mmax": Uniform(50, 100)}

    def allowed(self, hyper: Hyper) -> Tensor:
        """Whether `mmin` ≤ `m1_min` < `mmax`, as (batch,)."""
        return (hyper["mmin"] <= hyper["m1_min"]) & (hyper["m1_min"] < hyper["mmax"])

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        r"""The density in $m_1$ and $q$, which is $m_1 \, p(m_1, m_2)$, as two factors."""

        def primary(mass: Tensor) -> Tensor:
            floor, low, high = hyper["mmin"], hyper["m1_min"], hyper["mmax"]
            area = ((high / floor).log().square() - (low / floor).log().square()) / 2
            return at_most(low, mass) * at_most(mass, high) / area

        return [
            Factor(("mass_1_source",), primary),
            Factor(("mass_2_source",), lambda mass: at_most(hyper["mmin"], mass) / mass),
        ]
