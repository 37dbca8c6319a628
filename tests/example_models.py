"""Every built-in model, and one of each kind that a user can write."""

import torch

from flowpop.population.registry import BUILT_IN, DEFAULTS


def log_normal(mass_1_source, median={"uniform": [8, 40]}, width={"uniform": [0.3, 1]}):  # noqa: B006
    return torch.exp(-0.5 * (torch.log(mass_1_source / median) / width) ** 2) / mass_1_source


def falling_pair(mass_1_source, mass_ratio, scale={"uniform": [10, 40]}):  # noqa: B006
    return torch.exp(-mass_1_source / scale) * mass_ratio**2


def near_equal(mass_1_source, mass_2_source, gap={"uniform": [5, 20]}):  # noqa: B006
    return torch.exp((mass_2_source - mass_1_source) / gap) / mass_1_source**2


def aligned(cos_tilt_1, a_1, pull={"uniform": [0, 3]}):  # noqa: B006
    return torch.exp(pull * a_1 * cos_tilt_1)


def exponential(redshift, growth={"uniform": [-2, 2]}):  # noqa: B006
    return 7 * torch.exp(growth * redshift)


def widening(chi_eff, redshift, width={"uniform": [0.1, 0.5]}, growth={"uniform": [-1, 2]}):  # noqa: B006
    return torch.exp(-0.5 * (chi_eff / (width * (1 + redshift) ** growth)) ** 2)


def drifting(mass_1_source, redshift, drift={"uniform": [-0.5, 0.5]}):  # noqa: B006
    return torch.exp(-2 * (torch.log(mass_1_source / 15) - drift * redshift) ** 2)


def similar(mass_1_source, mass_2_source, spread={"uniform": [0.3, 1]}):  # noqa: B006
    return torch.exp(-torch.log(mass_1_source / mass_2_source) / spread)


_SECOND_NAMES = {
    ("spin", "spline"): "spline_chi_eff",
    ("spin", "fullpop"): "fullpop_spins",
    ("redshift", "spline"): "spline_redshift",
}
MODELS = {
    **{
        _SECOND_NAMES.get((role, name), name): {role: name}
        for role, names in BUILT_IN.items()
        for name in names
        if role == "mass" or name != DEFAULTS[role]
    },
    **{
        function.__name__: {"mass": function} for function in (log_normal, falling_pair, near_equal)
    },
    "aligned": {"spin": aligned},
    "exponential": {"redshift": exponential},
    "widening": {"spin": widening},
    "drifting": {"mass": drifting},
    "similar": {"mass": {"name": "power_law_peak", "pairing": similar}},
    "spline_pairing": {"mass": {"name": "spline", "axis": "mass_ratio"}},
    "spline_tilts": {"spin": {"name": "spline", "axis": ["a", "cos_tilt_1"]}},
    "minimum_tilt": {"spin": {"name": "gwtc4_default", "minimum_tilt": True}},
    "two_populations": {"subpopulations": {"heavy": {"mass": log_normal, "spin": "gwtc4_default"}}},
}
