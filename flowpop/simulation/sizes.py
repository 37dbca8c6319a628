"""How many injections and samples a simulated run needs, to keep its likelihood's noise low."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from flowpop.cosmology import Array
from flowpop.data.samples import Samples
from flowpop.population.reference import Reference
from flowpop.simulation.run import (
    ANALYSED_IFAR_YR,
    RunSettings,
    density,
    simulate_catalog,
    simulate_search,
)

logger = logging.getLogger(__name__)

# At the true population, the injections and the samples may each add this to the variance of ln L.
# Together that is LVK's limit.
_VARIANCE = 0.5
# The variance is measured on this many injections, and on this many samples of each event.
_PILOT_INJECTIONS, _PILOT_SAMPLES = 30_000, 500
# More than these would not fit in a laptop's memory.
_MOST_INJECTIONS, _MOST_SAMPLES, _MOST_OF_ONE_EVENT = 5_000_000, 30_000_000, 100_000


def enough(settings: RunSettings, population: Mapping[str, Any], seed: int) -> RunSettings:
    """`settings`, with more injections and samples wherever the defaults are too few.

    A number that `settings` states is kept. The others come from a small run of the same
    candidates, since each part of the variance of ln L falls as one over its number.

    Args:
        settings: The size of the run.
        population: The true models and parameter values, written as a [reference] table is.
        seed: The seed of the run.
    """
    if not (unstated := {"injections", "samples"} - settings.model_fields_set):
        return settings
    small = {"injections": _PILOT_INJECTIONS, "samples": _PILOT_SAMPLES}
    pilot = settings.model_copy(update=small)
    parts = settings.populations(Reference.from_spec(population, "the population"))

    def variance(samples: Samples) -> float:
        """That of the logarithm of the population's sum over `samples`."""
        terms: Array = np.zeros(len(samples))
        for model, values in parts:
            own = samples.in_cosmology(model.cosmology)
            terms += values["rate"] * density(model, values, own.coordinates) / own.prior
        return float(terms @ terms / terms.sum() ** 2) if terms.any() else 1.0

    threshold = max(ANALYSED_IFAR_YR, settings.least_ifar_yr)
    catalog = simulate_catalog(population, pilot, seed)
    is_counted = catalog.truth["is_signal"] & (catalog.table["ifar_yr"] > threshold)
    signals = [catalog.events[index] for index in np.flatnonzero(is_counted)]
    found = simulate_search(pilot, seed).injections.above(threshold)
    variances = {
        "injections": len(signals) ** 2 * variance(found.samples),
        "samples": sum(variance(event.samples) - 1 / _PILOT_SAMPLES for event in signals),
    }
    each = min(_MOST_SAMPLES // max(len(catalog.events), 1), _MOST_OF_ONE_EVENT)
    sizes = {}
    for name, most in (("injections", _MOST_INJECTIONS), ("samples", each)):
        if name in unstated:
            needed = 1000 * math.ceil(small[name] * variances[name] / _VARIANCE / 1000)
            sizes[name] = max(getattr(settings, name), min(needed, most))
            if needed > sizes[name]:
                logger.warning(
                    "This run needs about %s %s, but gets %s to save memory. Its analysis may be "
                    "limited by Monte Carlo noise.",
                    *(f"{needed:,}", name, f"{sizes[name]:,}"),
                )
    return settings.model_copy(update=sizes)
