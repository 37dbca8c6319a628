"""Events' samples in bins that hold no found injection.

For such a bin the injections give a sensitive volume of exactly zero, with no error. Its rate could
then grow without any cost in expected detections, and raise the likelihood of each event with a
sample there without limit. So those samples get no weight, as in pixelpop.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from flowpop.cosmology import Array
from flowpop.errors import listing
from flowpop.integrals.integrand import Integrand
from flowpop.population.binned import Binned
from flowpop.population.coordinates import as_columns
from flowpop.validation.certificate import Finding

# An event is named if it loses the first share of its samples. If a likely signal loses the second,
# the result is unreliable.
_NAMED_SHARE, _DENYING_SHARE = 0.2, 0.5


def without_empty_bins(events: Integrand, found: Integrand) -> Integrand:
    """The `events`' samples, with no weight in bins that hold none of the `found` injections."""
    empty = _in_empty_bins(events, found)
    return replace(events, weights=events.weights * ~empty) if empty.any() else events


def empty_bin_findings(
    events: Integrand, found: Integrand, names: Sequence[str], p_astro: Array
) -> list[Finding]:
    """A finding that names the events which lose much of their samples in that way, if any do.

    Args:
        events: The events' samples.
        found: The found injections.
        names: The events' names.
        p_astro: Their probabilities of being signals, (events,).
    """
    lost = np.bincount(events.owners, _in_empty_bins(events, found), events.set_count)
    shares = lost / np.diff(events.starts).clip(min=1)
    values = {name: float(x) for name, x in zip(names, shares, strict=True) if x > _NAMED_SHARE}
    if not values:
        return []
    message = (
        f"Up to {shares.max():.0%} of the samples of {listing(list(values))} lie in bins that hold "
        "no found injection, and do not count. Use fewer bins, or more injections."
    )
    denies = bool(((shares > _DENYING_SHARE) & (p_astro > 0.5)).any())
    return [Finding("empty_bins", values, message, denies)]


def _in_empty_bins(events: Integrand, found: Integrand) -> NDArray[np.bool_]:
    components = (part.component for part in events.model.parts)
    empty = np.zeros(len(events), bool)
    for lattice in {own.lattice for own in components if isinstance(own, Binned)}:
        sampled, injected = (
            lattice.locate(as_columns(rows.sources, lattice.axes)).numpy().ravel()
            for rows in (events, found)
        )
        empty |= ~np.isin(sampled, injected)
    return empty
