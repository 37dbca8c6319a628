"""How parameters and numbers are shown to people."""

import math

_SYMBOLS = {
    "alpha": "α",
    "alpha_1": "α₁",
    "alpha_2": "α₂",
    "beta": "β",
    "beta_z": "dβ/dz",
    "mmin": "mₘᵢₙ",
    "mmax": "mₘₐₓ",
    "delta_m": "δₘ",
    "delta_m_1": "δₘ₁",
    "delta_m_2": "δₘ₂",
    "lam": "λₚₑₐₖ",
    "lam_0": "λ₀",
    "lam_1": "λ₁",
    "mpp": "μₘ",
    "mpp_1": "μ₁",
    "mpp_2": "μ₂",
    "sigpp": "σₘ",
    "sigpp_1": "σ₁",
    "sigpp_2": "σ₂",
    "lamb": "κ",
    "gamma": "γ",
    "z_peak": "zₚₑₐₖ",
    "mu_chi": "μᵪ",
    "mu_spin": "μₜ",
    "sigma_spin": "σₜ",
    "xi_spin": "ζ",
    "rate": "R₀",
    "rate_z0p2": "R(z = 0.2)",
}
_MASSES = ("mmin", "mmax", "delta_m", "mpp", "sigpp", "mlow", "break_mass", "m_imbh", "m1_min")


def symbol(name: str) -> str:
    """The symbol that papers use for a parameter, or its name if it has none."""
    return _SYMBOLS.get(name, name)


def unit(name: str) -> str:
    """The unit of a parameter; empty if it has none, or none that is known."""
    if name.removesuffix("_z0p2").rpartition("_")[2] == "rate":
        return "Gpc⁻³ yr⁻¹"
    return "M☉" if name.removesuffix("_1").removesuffix("_2") in _MASSES else ""


def rounded(values: list[float], width: float) -> list[str]:
    """`values` to the precision that an interval of this `width` deserves."""
    digits = max(0, 2 - math.floor(math.log10(width))) if width > 0 else 3
    return [f"{value:.{digits}f}" for value in values]
