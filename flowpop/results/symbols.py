"""How parameters, coordinates and numbers are shown to people."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

RATE_UNIT = "Gpc⁻³ yr⁻¹"
MASS_UNIT = "M☉"
HUBBLE_UNIT = "km s⁻¹ Mpc⁻¹"


class Notation(NamedTuple):
    """How a quantity is written.

    Attributes:
        text: Its symbol in plain text.
        latex: Its symbol in LaTeX's math mode.
        unit: Its unit in plain text.
    """

    text: str
    latex: str
    unit: str = ""

    @property
    def label(self) -> str:
        """The symbol with its unit, as an axis shows them."""
        return f"{self.text} [{self.unit}]" if self.unit else self.text


COORDINATES = {
    "mass_1_source": Notation("m₁", "m_1", MASS_UNIT),
    "mass_2_source": Notation("m₂", "m_2", MASS_UNIT),
    "mass_ratio": Notation("q", "q"),
    "total_mass_source": Notation("M", "M", MASS_UNIT),
    "chirp_mass_source": Notation("M_chirp", r"\mathcal{M}", MASS_UNIT),
    "redshift": Notation("z", "z"),
    "a_1": Notation("a₁", "a_1"),
    "a_2": Notation("a₂", "a_2"),
    "cos_tilt_1": Notation("cos θ₁", r"\cos\theta_1"),
    "cos_tilt_2": Notation("cos θ₂", r"\cos\theta_2"),
    "chi_eff": Notation("χ_eff", r"\chi_\mathrm{eff}"),
    "chi_p": Notation("χ_p", r"\chi_\mathrm{p}"),
}
"""Every coordinate of a source that a result can be asked about."""

_PARAMETERS = {
    "alpha": Notation("α", r"\alpha"),
    "alpha_1": Notation("α₁", r"\alpha_1"),
    "alpha_2": Notation("α₂", r"\alpha_2"),
    "beta": Notation("β", r"\beta"),
    "beta_z": Notation("dβ/dz", r"\mathrm{d}\beta/\mathrm{d}z"),
    "mmin": Notation("mₘᵢₙ", r"m_\mathrm{min}", MASS_UNIT),
    "mmax": Notation("mₘₐₓ", r"m_\mathrm{max}", MASS_UNIT),
    "m1_min": Notation("m₁,ₘᵢₙ", r"m_{1,\mathrm{min}}", MASS_UNIT),
    "mlow_1": Notation("m₁,low", r"m_{1,\mathrm{low}}", MASS_UNIT),
    "mlow_2": Notation("m₂,low", r"m_{2,\mathrm{low}}", MASS_UNIT),
    "break_mass": Notation("m_break", r"m_\mathrm{break}", MASS_UNIT),
    "m_imbh": Notation("m_IMBH", r"m_\mathrm{IMBH}", MASS_UNIT),
    "sig_imbh": Notation("σ_IMBH", r"\sigma_\mathrm{IMBH}"),
    "lam_imbh": Notation("λ_IMBH", r"\lambda_\mathrm{IMBH}"),
    "delta_m": Notation("δₘ", r"\delta_m", MASS_UNIT),
    "delta_m_1": Notation("δₘ₁", r"\delta_{m,1}", MASS_UNIT),
    "delta_m_2": Notation("δₘ₂", r"\delta_{m,2}", MASS_UNIT),
    "lam": Notation("λₚₑₐₖ", r"\lambda_\mathrm{peak}"),
    "lam_0": Notation("λ₀", r"\lambda_0"),
    "lam_1": Notation("λ₁", r"\lambda_1"),
    "mpp": Notation("μₘ", r"\mu_m", MASS_UNIT),
    "mpp_1": Notation("μ₁", r"\mu_1", MASS_UNIT),
    "mpp_2": Notation("μ₂", r"\mu_2", MASS_UNIT),
    "sigpp": Notation("σₘ", r"\sigma_m", MASS_UNIT),
    "sigpp_1": Notation("σ₁", r"\sigma_1", MASS_UNIT),
    "sigpp_2": Notation("σ₂", r"\sigma_2", MASS_UNIT),
    "lamb": Notation("κ", r"\kappa"),
    "kappa": Notation("κ", r"\kappa"),
    "gamma": Notation("γ", r"\gamma"),
    "z_peak": Notation("zₚₑₐₖ", r"z_\mathrm{peak}"),
    "mu_chi": Notation("μᵪ", r"\mu_\chi"),
    "sigma_chi": Notation("σᵪ", r"\sigma_\chi"),
    "mu_spin": Notation("μₜ", r"\mu_t"),
    "sigma_spin": Notation("σₜ", r"\sigma_t"),
    "xi_spin": Notation("ζ", r"\zeta"),
    "mu_chi_eff": Notation("μ_eff", r"\mu_\mathrm{eff}"),
    "sigma_chi_eff": Notation("σ_eff", r"\sigma_\mathrm{eff}"),
    "eps_chi_eff": Notation("ε_eff", r"\epsilon_\mathrm{eff}"),
    "mu_chi_p": Notation("μₚ", r"\mu_\mathrm{p}"),
    "sigma_chi_p": Notation("σₚ", r"\sigma_\mathrm{p}"),
    "spin_covariance": Notation("ρ", r"\rho"),
    "H0": Notation("H₀", "H_0", HUBBLE_UNIT),
    "Om0": Notation("Ωₘ", r"\Omega_\mathrm{m}"),
    "w0": Notation("w₀", "w_0"),
    "rate": Notation("R₀", "R_0", RATE_UNIT),
    "rate_z0p2": Notation("R(z = 0.2)", "R(z = 0.2)", RATE_UNIT),
    "rate_bns": Notation("R₀(BNS)", r"R_0(\mathrm{BNS})", RATE_UNIT),
    "rate_nsbh": Notation("R₀(NSBH)", r"R_0(\mathrm{NSBH})", RATE_UNIT),
    "rate_bbh": Notation("R₀(BBH)", r"R_0(\mathrm{BBH})", RATE_UNIT),
    "copula_kappa": Notation("κ_copula", r"\kappa_\mathrm{copula}"),
    "delay_slope": Notation("α_τ", r"\alpha_\tau"),
    "delay_min": Notation("τₘᵢₙ", r"\tau_\mathrm{min}", "Myr"),
    "t_min": Notation("cos θₘᵢₙ", r"\cos\theta_\mathrm{min}"),
}
# GWTC-3's Default spins have a variance under the name that GWTC-4.0 gives a standard deviation.
_SPIN_VARIANCE = Notation("σᵪ²", r"\sigma_\chi^2")
_LATEX_TEXT = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " ", "\r": " "}
)


def notation(name: str, model: Mapping[str, Any] | None = None) -> Notation:
    """How papers write a parameter. A user's own parameter is shown by its name.

    Args:
        name: The parameter.
        model: A result's `provenance["model"]`, which tells its trends and sub-populations.
    """
    model = model or {}
    further = model.get("subpopulations", {})
    owners = [one for one in (*further, "main") if further and name.startswith(f"{one}_")]
    owner = max(owners, key=len) if owners and name not in _PARAMETERS else ""
    stem = name.removesuffix("_slope")
    trend = model.get("trends", {}).get(stem) if stem != name else None
    trend = None if trend and "shape" in trend else trend
    own = (stem if trend else name).removeprefix(f"{owner}_" if owner else "")

    text, latex, unit = _PARAMETERS.get(own) or Notation(own, rf"\mbox{{{latex_text(own)}}}")
    if own == "sigma_chi" and further.get(owner, model).get("spin") == "gwtc3_default":
        text, latex, unit = _SPIN_VARIANCE
    if own in ("merger_fraction", "detected_fraction") and owner:
        kind = own.removesuffix("_fraction")
        text, latex = f"f({kind})", rf"f(\mathrm{{{kind}}})"
    if own == "fraction" and owner:
        text = latex = "f"
    if trend:
        axis, log = COORDINATES[trend["with"]], bool(trend["log"])
        text = f"d{' ln ' * log}{text}/d{axis.text}"
        latex = r"\mathrm{d}" + r"\ln " * log + rf"{latex}/\mathrm{{d}}{axis.latex}"
        above = "" if log else unit
        unit = "" if above == axis.unit else f"{above} {axis.unit}{'⁻¹' * bool(axis.unit)}".strip()
    if owner:
        text, latex = f"{text} ({owner})", rf"{latex}\ \mbox{{({latex_text(owner)})}}"
    return Notation(text, latex, unit)


def symbol(name: str, model: Mapping[str, Any] | None = None) -> str:
    """The plain text of `notation`."""
    return notation(name, model).text


def latex_text(text: str) -> str:
    """Users' text, with every character that LaTeX would act on made plain."""
    return text.translate(_LATEX_TEXT)


def rounded(values: list[float], width: float, figures: int = 3) -> list[str]:
    """`values` to the decimal place at which an interval of this `width` has so many `figures`."""
    digits = max(0, figures - 1 - math.floor(math.log10(width))) if width > 0 else 3
    if digits > 8:
        return [f"{value:.{figures}g}" for value in values]
    return [f"{value:z.{digits}f}" for value in values]


def interval(low: float, median: float, high: float) -> str:
    """A median and its interval, as in `3.41 [2.90, 4.02]`."""
    return "{} [{}, {}]".format(*rounded([median, low, high], high - low))


def offsets(low: float, median: float, high: float) -> list[str]:
    """A median, and how far its interval reaches above and below it, as papers round them."""
    return rounded([median, high - median, median - low], (high - low) / 2, figures=2)
