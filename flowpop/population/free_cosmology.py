"""The model of an analysis whose priors name a cosmological parameter."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flowpop.population.coordinates import Support
from flowpop.population.frame import LIMITS, Frame
from flowpop.population.model import PopulationModel


def with_priors_cosmology(
    build: Callable[..., PopulationModel],
    priors: Mapping[str, Any],
    covered: Support,
    redshift_max: float | None,
) -> PopulationModel:
    """The model that `build` gives, with H0, Om0 and w0 as parameters where `priors` has them.

    Args:
        build: Takes the keywords `support` and `frame` of a `PopulationModel`.
        priors: As under [priors]. A name that the model itself uses stays the model's.
        covered: The region that the injections cover.
        redshift_max: Where the population ends. By default it reaches every covered row, in every
            cosmology of the prior.
    """
    support = replace(covered, redshift_max=redshift_max or covered.redshift_max)
    model = build(support=support)
    names = tuple(name for name in LIMITS if name in priors and name not in model.default_priors)
    if not names:
        return model
    frame = Frame(names, model.cosmology, covered)
    model = build(support=support, frame=frame)
    if redshift_max:
        return model
    # The redshift at a given distance rises with each of the three.
    box = model.prior(priors).box
    farthest = frame.farthest_redshift({name: box[name][1] for name in names})
    return build(support=replace(covered, redshift_max=round(farthest, 6)), frame=frame)
