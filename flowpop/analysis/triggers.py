"""What an analysis takes from a search's triggers: p_astro, and samples for events with none."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flowpop.analysis.config import Configuration
from flowpop.analysis.loading import agreed_reference
from flowpop.data.pycbc_files import holds, is_injection_search
from flowpop.data.samples import Injections
from flowpop.data.sources import Catalog
from flowpop.errors import InputError
from flowpop.pastro.filling import Filling
from flowpop.pastro.section import TriggersSection
from flowpop.pastro.sources import ReferenceRate
from flowpop.population.coordinates import Support
from flowpop.population.reference import Reference

logger = logging.getLogger(__name__)

# The reference population may rule out this share of the found injections, as at its edges.
_MOST_UNCOVERED = 0.01


def with_triggers(
    config: Configuration,
    path: Path,
    catalog: Catalog,
    stated: Reference | None,
    arguments: dict[str, Any],
) -> dict[str, Any]:
    """The arguments of an `Analysis`, completed from the table `[triggers]`.

    Args:
        config: The configuration.
        path: Its file.
        catalog: Its events.
        stated: Its `[reference]`, if it has one.
        arguments: The other arguments, with the injections, the device and the progress.
    """
    section, campaign, seed = (
        _knowing_the_draw(config),
        arguments["injections"],
        config.inference.seed,
    )
    training = {"seed": seed, "device": arguments["device"], "progress": arguments["progress"]}
    asked, population = stated or section.stated_reference(), None
    if asked and any(holds(part.file, is_injection_search) for part in section.foreground):
        population = ReferenceRate.of(asked, campaign, path.parent)
    found = section.evaluate(catalog.table, catalog.source, population=population, **training)
    reference = agreed_reference(stated, found.reference, path)
    fit: dict[str, Any] = {"table": found.table, "densities": found.densities}

    p_astro, samples = found.table["p_astro"].to_numpy(), {}
    lacking = ~found.table["name"].isin([event.name for event in catalog.events]).to_numpy()
    if lacking.any():
        if reference is None:
            raise InputError(
                f"{path}: fill_posteriors needs [reference], the foreground's population."
            )
        population = ReferenceRate.of(reference, campaign, path.parent)
        _require_covered(population, campaign, path)
        logger.info(
            "%d of %d candidates get samples from their triggers.", lacking.sum(), len(lacking)
        )
        foreground = section.read_foreground(population)
        filling = Filling.of(
            *(found.candidates[lacking], catalog.source, foreground, found.coverage),
            population,
            section.fill,
            **training,
        )
        drawn = filling.samples(p_astro[lacking], section.fill.samples, seed)
        samples = dict(zip(filling.names, drawn, strict=True))
        fit |= {"table": found.table.assign(filled=lacking), "filling": filling}
    pairs = zip(catalog.completed(samples), p_astro.tolist(), strict=True)
    events = [replace(event, p_astro=value) for event, value in pairs]
    return arguments | {"events": events, "reference": reference, "trigger_fit": fit}


def _knowing_the_draw(config: Configuration) -> TriggersSection:
    """`[triggers]`, with what `[injections]` says of a PyCBC file that both name."""
    assert config.triggers
    facts = {
        one.file: one.model_dump(include={"total_generated", "draw"}, exclude_none=True)
        for one in config.injections.each_set()
        if holds(one.file, is_injection_search)
    }
    foreground = []
    for part in config.triggers.foreground:
        for key, value in facts.get(part.file, {}).items():
            if getattr(part, key) not in (None, value):
                raise InputError(f"{part.file}: [triggers] and [injections] differ in its {key}.")
        foreground.append(part.model_copy(update=facts.get(part.file)))
    return config.triggers.model_copy(update={"foreground": tuple(foreground)})


def _require_covered(population: ReferenceRate, campaign: Injections, path: Path) -> None:
    """Refuse a reference that rules out sources which the analysis allows.

    No filled sample could lie there, so the inferred rate of such sources would be too low.
    """
    drawn = campaign.in_cosmology(population.cosmology)
    sources = dict(drawn.samples.coordinates)
    inside = Support(drawn.mass_min, drawn.mass_max, drawn.redshift_max).holds(sources)
    if (share := np.mean(population(sources)[inside] == 0)) > _MOST_UNCOVERED:
        raise InputError(
            f"{path}: the reference population rules out {share:.0%} of the found injections. For "
            "fill_posteriors it must cover all of their masses, spins and redshifts."
        )
