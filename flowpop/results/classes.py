"""The three classes of merger: two neutron stars, one of each kind, and two black holes."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from flowpop.cosmology import Array
from flowpop.population.coordinates import NEUTRON_STAR_MAX, Support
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
    return model.support.mass_min < Support().mass_min


def class_rates(model: PopulationModel, hyper: Hyper) -> dict[str, Array]:
    """`rate_bns`, `rate_nsbh` and `rate_bbh` at z = 0 in Gpc⁻³ yr⁻¹, if the model `has_classes`."""
    regions = {name: Region(ranges, (0.0, 0.0)) for name, ranges in CLASSES.items()}
    return {
        f"rate_{name}": total_rate(summed_rates(model, region, hyper, (), None), hyper)
        for name, region in (regions.items() if has_classes(model) else ())
    }


def class_shares(
    model: PopulationModel, sources: Mapping[str, Array], weights: Array
) -> dict[str, float]:
    """The share of the weighted `sources` in each class, if the model `has_classes`."""

    def is_in(name: str) -> np.ndarray:
        values = ((values_of(sources, axis), ends) for axis, ends in CLASSES[name].items())
        return np.all([(low <= x) & (x < high) for x, (low, high) in values], axis=0)

    names = CLASSES if has_classes(model) else ()
    return {f"p_{name}": weights[is_in(name)].sum() / weights.sum() for name in names}


def with_class_probabilities(events: pd.DataFrame) -> pd.DataFrame:
    """`events`, with any `class_shares` scaled to add up to each one's p_astro."""
    columns = [f"p_{name}" for name in CLASSES if f"p_{name}" in events]
    return events.assign(**{name: events[name].fillna(0) * events["p_astro"] for name in columns})
