"""Events' samples in bins that hold no found injection.

For such a bin the injections give a sensitive volume of exactly zero, with no error. Its rate could
then grow without any cost in expected detections, and raise the likelihood of each event with a
sample there without limit. So those samples get no weight, as in pixelpop.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from flowpop.integrals.integrand import Integrand


def without_empty_bins(events: Integrand, found: Integrand) -> Integrand:
    """The `events`' samples, with no weight in bins that hold none of the `found` injections."""
    empty = in_empty_bins(events, found)
    return replace(events, weights=events.weights * ~empty) if empty.any() else events


def in_empty_bins(events: Integrand, found: Integrand) -> NDArray[np.bool_]:
    """Which of the `events`' samples lie in a bin that holds none of the `found` injections."""
    empty = np.zeros(len(events), bool)
    for lattice in events.model.lattices:
        empty |= ~np.isin(lattice.cells(events.sources), lattice.cells(found.sources))
    return empty
