"""Which role owns a name, and the one check that no name stands for two things."""

from collections.abc import Iterator, Mapping, Sequence

from flowpop.errors import InputError
from flowpop.population.assembly.copula import KAPPA, Coupled
from flowpop.population.assembly.part import Part
from flowpop.population.assembly.trends import Step, Trend
from flowpop.population.component import Component
from flowpop.population.coordinates import Support

_RESERVED = {
    "rate": "the merger rate",
    "rate_z0p2": "the merger rate at z = 0.2",
    **{f"rate_{name}": "the rate of a class of mergers" for name in ("bns", "nsbh", "bbh")},
    "log_likelihood": "a column of the posterior",
    "H0": "the Hubble constant",
    "Om0": "the density of matter",
}


def borrowed_names(
    components: Mapping[str, Component], prefix: str, shared: Sequence[Part], support: Support
) -> dict[str, dict[str, str]]:
    """For each role, the parameters that it reads from another role, with their full names.

    Those are the ones to which it gives no prior. If no role gives one, the first owns it.

    Args:
        components: The models that a population has of its own, by role.
        prefix: What it puts before the names of their parameters.
        shared: Its other parts, which are the main population's.
        support: The masses and redshifts that it may occupy.
    """
    priors = {role: component.priors(support) for role, component in components.items()}
    owners = {name: role for role in reversed(priors) for name in priors[role]}
    owners |= {name: role for role, own in priors.items() for name in own if own[name]}
    borrowed: dict[str, dict[str, str]] = {role: {} for role in priors}
    for role, own in priors.items():
        for name in (name for name, prior in own.items() if prior is None):
            if not priors[owners[name]][name] and any(name in part.names for part in shared):
                borrowed[role][name] = name
            elif components[owners[name]] is not components[role]:
                borrowed[role][name] = prefix + name
    return borrowed


def require_distinct_names(
    parts: Sequence[Part],
    subpopulations: Sequence[str],
    trends: Mapping[str, Trend],
    has_free_cosmology: bool,
) -> None:
    """Refuse a model in which a parameter, or a quantity derived from them, shares its name.

    Args:
        parts: Every mass, spin and redshift model.
        subpopulations: The names of the sub-populations, the main one first.
        trends: The trends, by the full name of the parameter that changes.
        has_free_cosmology: Whether `w0`, a common name for a weight or a width, is taken.
    """
    seen = _RESERVED | ({"w0": "a parameter of the cosmology"} if has_free_cosmology else {})
    for name, meaning in _meanings(parts, subpopulations, trends):
        if name in seen:
            raise InputError(
                f"Two things are called '{name}', a name in use as {seen[name]} and as {meaning}. "
                "Rename the parameter or the sub-population."
            )
        seen[name] = meaning
    # A step may be at any parameter's value, but not at that of a derived quantity.
    owned = {part.prefix + name for part in parts for name in part.names}
    for name, step in trends.items():
        if isinstance(step, Step) and step.edge in seen.keys() - owned:
            raise InputError(f"{name} cannot step at '{step.edge}', which is {seen[step.edge]}.")


def _meanings(
    parts: Sequence[Part], subpopulations: Sequence[str], trends: Mapping[str, Trend]
) -> Iterator[tuple[str, str]]:
    for name in subpopulations[1:]:
        yield f"{name}_fraction", f"the share of the sub-population {name}"
    for name in subpopulations if len(subpopulations) > 1 else ():
        yield f"{name}_rate", f"the merger rate of the sub-population {name}"
        yield f"{name}_rate_z0p2", f"the merger rate of the sub-population {name} at z = 0.2"
        for kind in ("merger", "detected"):
            yield f"{name}_{kind}_fraction", f"a branching fraction of the sub-population {name}"
    for name, trend in trends.items():
        if trend.slope:
            yield trend.slope, f"the slope of the trend in {name}"
        for level in trend.levels:
            yield level, f"a value of the trend in {name}"
    for prefix in (part.prefix for part in parts if isinstance(part, Coupled)):
        yield prefix + KAPPA, "the parameter of a copula"
    for part in (part for part in parts if part.role == part.owner):
        owner = str(part).replace("The", "the", 1)
        for name in part.names:
            yield part.prefix + name, f"a parameter of {owner}"
            if name in part.component.conditions:
                yield part.prefix + name, "a coordinate that it depends on"
