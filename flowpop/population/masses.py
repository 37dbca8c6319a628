"""The built-in mass models."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from flowpop.errors import InputError
from flowpop.population.component import Component, Factor
from flowpop.population.coordinates import Support
from flowpop.population.domain import Domain
from flowpop.population.pairing import PIVOT, PairedMass, pairing_priors
from flowpop.population.priors import Fixed, Hyper, LogUniform, Normal, Prior, Uniform
from flowpop.population.shapes import (
    LOG2_E,
    Density,
    at_most,
    mixture,
    power_integral,
    power_law,
    truncated_normal,
)
from flowpop.population.trends import Trend

_POSITIVE = (0.0, math.inf)
_FRACTION = (0.0, 1.0)


def _flanks(mean: Tensor, width: Tensor) -> list[Tensor]:
    return [mean - 5 * width, mean, mean + 5 * width]


class PowerLawPeak(PairedMass):
    """p(m1) ∝ [(1 − lam) m1^−alpha on [mmin, mmax] + lam N(mpp, sigpp)] S(m1).

    Both parts are normalised before tapering, the peak up to the largest mass of the support.
    From Talbot and Thrane, arXiv:1801.02699.
    """

    name = "power_law_peak"
    mass_edges: tuple[str, ...] = ("mmin", "mmax")
    limits = {**PairedMass.limits, "lam": _FRACTION, "sigpp": _POSITIVE}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        """Table 1 of arXiv:2508.15350."""
        return {
            "alpha": Uniform(-4, 12),
            **pairing_priors(),
            "mmax": Uniform(50, 100),
            "lam": Uniform(0, 1),
            "mpp": Uniform(20, 50),
            "sigpp": Uniform(1, 10),
        }

    def allowed(self, hyper: Hyper) -> Tensor:
        return hyper["mmin"] < hyper["mmax"]

    def primary(self, hyper: Hyper, support_max: float) -> Density:
        law = power_law(-hyper["alpha"], hyper["mmin"], hyper["mmax"])
        peak = truncated_normal(hyper["mpp"], hyper["sigpp"], hyper["mmin"], support_max)
        return mixture([law, peak], [hyper["lam"]])

    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        return [hyper["mmax"], *_flanks(hyper["mpp"], hyper["sigpp"])]


class PowerLawPeakIMBH(PowerLawPeak):
    """Power Law + Peak, with a share lam_imbh in a log-normal of median m_imbh, width sig_imbh."""

    name = "power_law_peak_imbh"
    mass_edges = ("mmin", "mmax", "m_imbh")
    limits = {**PowerLawPeak.limits, "lam_imbh": _FRACTION, "sig_imbh": _POSITIVE}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        return {
            **super().priors(support),
            "lam_imbh": LogUniform(1e-5, 0.1),
            "m_imbh": LogUniform(60, support.mass_max),
            "sig_imbh": Uniform(0.05, 0.5),
        }

    def primary(self, hyper: Hyper, support_max: float) -> Density:
        stellar = super().primary(hyper, support_max)
        ends = hyper["mmin"].log(), math.log(support_max)
        heavy = truncated_normal(hyper["m_imbh"].log(), hyper["sig_imbh"], *ends)
        return mixture([stellar, lambda mass: heavy(mass.log()) / mass], [hyper["lam_imbh"]])

    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        flanks = _flanks(hyper["m_imbh"].log(), hyper["sig_imbh"])
        return [*super().breaks(hyper, support_max), *(flank.exp() for flank in flanks)]


class EvolvingPairing(PowerLawPeak):
    """Power Law + Peak, with a mass-ratio slope beta + beta_z · z."""

    name = "power_law_peak_evolving_beta"
    trends = {"beta": Trend("redshift", slope="beta_z")}  # noqa: RUF012

    def priors(self, support: Support) -> Mapping[str, Prior]:
        return {**super().priors(support), "beta_z": Uniform(-4, 4)}


class BrokenPowerLawTwoPeaks(PairedMass):
    """GWTC-4.0's model: a broken power law and two peaks, with a taper for each component.

    The shares (lam_0, lam_1, 1 − lam_0 − lam_1) are Dirichlet(1, 1, 1), and mlow_2 ≤ mlow_1.
    From arXiv:2508.18083.
    """

    name = "broken_power_law_two_peaks"
    primary_taper = ("mlow_1", "delta_m_1")
    secondary_taper = ("mlow_2", "delta_m_2")
    mass_edges = ("mlow_1", "mlow_2", "mmax")
    pairing_parameters = ("beta", "mlow_2", "delta_m_2")
    shares = ("lam_0", "lam_1")
    limits = {  # noqa: RUF012
        **dict.fromkeys(("sigpp_1", "sigpp_2", "delta_m_1", "delta_m_2"), _POSITIVE),
        **dict.fromkeys(("lam_0", "lam_1"), _FRACTION),
    }

    def priors(self, support: Support) -> Mapping[str, Prior]:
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
        low, knee = hyper["mlow_1"], hyper["break_mass"]
        return (hyper["mlow_2"] <= low) & (low < knee) & (knee < hyper["mmax"])

    def primary(self, hyper: Hyper, support_max: float) -> Density:
        low, high, knee = hyper["mlow_1"], hyper["mmax"], hyper["break_mass"]
        below, above, log_knee = -hyper["alpha_1"], -hyper["alpha_2"], knee.log()
        area = power_integral(above, high.log() - log_knee) - power_integral(
            below, low.log() - log_knee
        )
        offset, bend = -(area * knee).log2(), above - below

        def law(mass: Tensor) -> Tensor:
            log_mass = mass.log2() - log_knee * LOG2_E
            straight = torch.addcmul(offset, below, log_mass)
            return torch.addcmul(straight, bend, log_mass.clamp(min=0)).exp2() * at_most(mass, high)

        first, second = (
            truncated_normal(hyper[f"mpp_{n}"], hyper[f"sigpp_{n}"], low, support_max)
            for n in (1, 2)
        )
        return mixture([second, law, first], [hyper["lam_0"], hyper["lam_1"]])

    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        low, mean, width = hyper["mlow_1"], hyper["mpp_1"], hyper["sigpp_1"]
        # A peak centred below the lowest mass leaves only its tail, which falls from there.
        tail_end = mean + torch.hypot((low - mean).clamp(min=0), 5 * width + 1e-6)
        first = [mean - 5 * width, mean, tail_end]
        second = _flanks(hyper["mpp_2"], hyper["sigpp_2"])
        return [hyper["break_mass"], hyper["mmax"], *first, *second]


class SplineMass(PairedMass):
    """p(m1) ∝ m1^−alpha exp(f(ln m1)) S(m1), with f a cubic B-spline from `start` upwards.

    Its coefficients f_0, f_1, ... have standard normal priors, and its knots are even in ln m1.
    """

    def __init__(self, coefficients: int = 26, start: float = 4.0) -> None:
        if not (isinstance(coefficients, int) and 4 <= coefficients <= 200 and 0 < start < 50):
            raise InputError("A spline takes 4 to 200 coefficients and a start from 0 to 50 M☉.")
        self.names, self.start = [f"f_{index}" for index in range(coefficients)], start

    @property
    def name(self) -> str:
        return f"spline({len(self.names)}, {self.start:g})"

    def priors(self, support: Support) -> Mapping[str, Prior]:
        coefficients = dict.fromkeys(self.names, Normal(0, 1))
        return {"alpha": Uniform(-4, 12), **pairing_priors(), **coefficients}

    def _spacing(self, support_max: float) -> float:
        return math.log(support_max / self.start) / (len(self.names) - 3)

    def primary(self, hyper: Hyper, support_max: float) -> Density:
        intervals, spacing = len(self.names) - 3, self._spacing(support_max)
        coefficients = torch.stack(torch.broadcast_tensors(*(hyper[n] for n in self.names)))

        def density(mass: Tensor) -> Tensor:
            position = (torch.log(mass / self.start) / spacing).clamp(0, intervals)
            start = position.detach().nan_to_num().clamp(max=intervals - 1).floor()
            index, t = start.long(), position - start
            bases = ((1 - t) ** 3, (3 * t - 6) * t * t + 4, ((3 - 3 * t) * t + 3) * t + 1, t**3)
            exponent = -hyper["alpha"] * torch.log(mass / PIVOT)
            for shift, basis in enumerate(bases):
                exponent = torch.addcmul(exponent, _pick(coefficients, index + shift), basis / 6)
            return exponent.exp()

        return density

    def breaks(self, hyper: Hyper, support_max: float) -> list[Tensor]:
        steps = range(0, len(self.names) - 3, 2)
        knots = (self.start * math.exp(step * self._spacing(support_max)) for step in steps)
        return [torch.full_like(hyper["alpha"], knot) for knot in knots]


def _pick(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, where the other dimensions of `table` broadcast against `index`."""
    if table.ndim == 2 and index.shape[-1] == 1:
        # Whole rows are far quicker to read than single elements.
        return table[index[..., 0]]
    shape = torch.broadcast_shapes(table.shape[1:], index.shape)
    spread = table.movedim(0, -1).expand(*shape, -1)
    return spread.gather(-1, index.expand(shape)[..., None])[..., 0]


class LogUniformPair(Component):
    """p(m1, m2) ∝ 1/(m1 m2) for m1 in [m1_min, mmax] and m2 in [mmin, m1]: LVK's IMBH draw."""

    name = "log_uniform_pair"
    mass_edges = ("mmin", "m1_min", "mmax")
    broadcasts = True

    def priors(self, support: Support) -> Mapping[str, Prior]:
        return {"mmin": Uniform(2, 10), "m1_min": Uniform(10, 40), "mmax": Uniform(50, 100)}

    def allowed(self, hyper: Hyper) -> Tensor:
        return (hyper["mmin"] <= hyper["m1_min"]) & (hyper["m1_min"] < hyper["mmax"])

    def factors(self, hyper: Hyper, domain: Domain) -> list[Factor]:
        def primary(mass: Tensor) -> Tensor:
            floor, low, high = hyper["mmin"], hyper["m1_min"], hyper["mmax"]
            area = ((high / floor).log().square() - (low / floor).log().square()) / 2
            return at_most(low, mass) * at_most(mass, high) / area

        return [
            Factor(("mass_1_source",), primary),
            Factor(("mass_2_source",), lambda mass: at_most(hyper["mmin"], mass) / mass),
        ]
