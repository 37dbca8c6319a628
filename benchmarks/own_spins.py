"""Spin models as a user would write them, for the part `own_functions`."""

import numpy as np
import torch

_HEIGHTS = np.exp(-0.5 * (np.linspace(-0.95, 0.95, 20) / np.linspace(0.12, 0.4, 10)[:, None]) ** 2)


def histogram(chi_eff, mass_1_source):
    """A table of 10 × 20 cells, with no parameter."""
    row = ((mass_1_source - 2) / 98 * 10).long().clamp(0, 9)
    return torch.tensor(_HEIGHTS)[row, ((chi_eff + 1) * 10).long().clamp(0, 19)]


def smooth(chi_eff, mass_1_source, width={"uniform": [0.05, 0.5]}, growth={"uniform": [-1, 1]}):  # noqa: B006
    """The spread of χ_eff is a power of the mass."""
    return torch.exp(-0.5 * (chi_eff / (width * (mass_1_source / 30) ** growth)) ** 2)
