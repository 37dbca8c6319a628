"""The three classes of merger: two neutron stars, one of each kind, and two black holes."""

from collections.abc import Mapping

import numpy as np

from flowpop.cosmology import Array
from flowpop.population.coordinates import NEUTRON_STAR_MAX, Support
from flowpop.population.fullpop import FullPop
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper
from flowpop.results.integration import summed_rates, total_rate
from flowpop.results.regions import Region, values_of

_LIGHT, _HEAVY = (0.0, NEUTRON_STAR_MAX), (NEUTRON_STAR_MAX, np.inf)
CLASSES = {
    "bns": {"mass_1_source": _LIGHT},
    "nsbh": {"mass_1_source": _HEAVY, "mass_2_source": _LIGHT},
    "bbh": {"mass_2_source": _HEAVY},
}
"""The ranges of masses that make each class."""


def has_classes(model: PopulationModel) -> bool:
    """Whether a result tells the classes apart. The campaigns for black holes begin at 2 M☉."""
    is_fullpop = any(isinstance(part.component, FullPop) for part in model.parts)
    lightest = model.support.mass_min
    return lightest < Support().mass_min or (is_fullpop and lightest < NEUTRON_STAR_MAX)


def class_rates(model: PopulationModel, hyper: Hyper) -> dict[str, Array]:
    """`rate_bns`, `rate_nsbh` and `rate_bbh` at z = 0 in Gpc⁻³ yr⁻¹, if the model `has_classes`."""
    regions = {name: Region(ranges, (0.0, 0.0)) for name, ranges in CLASSES.items()}
    return {
        f"rate_{name}": total_rate(summed_rates(model, region, hyper, (), None), hyper)
        for name, region in (regions.items() if has_classes(model) else ())
    }


def in_class(name: str, sources: Mapping[str, Array]) -> np.ndarray:
    """Which of `sources` belong to the class `name`."""
    values = ((values_of(sources, axis), ends) for axis, ends in CLASSES[name].items())
    return np.all([(low <= x) & (x < high) for x, (low, high) in values], axis=0)
