"""The sources behind a foreground's triggers, and how common they are in its population."""

import re
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from flowpop.cosmology import Array, Cosmology
from flowpop.data.injection_facts import SUPPORT_KEYS, InjectionFacts
from flowpop.data.injection_layouts import open_injections
from flowpop.data.injections.coverage import check_campaign
from flowpop.data.pycbc_files import SearchedInjections, with_templates
from flowpop.data.reading.containers import open_file
from flowpop.data.reading.quantities import Quantities
from flowpop.data.samples import MASS_REDSHIFT, SPINS, Injections, Samples
from flowpop.data.triggers import Triggers
from flowpop.errors import InputError
from flowpop.population.coordinates import EFFECTIVE_SPINS, Support
from flowpop.population.model import PopulationModel
from flowpop.population.priors import as_hyper
from flowpop.population.reference import Reference

Sources = dict[str, Array]
"""The coordinates of some sources by name, each (sources,)."""

_PREFIX = re.compile(r"^(true|injected|inj)_")
# The density is evaluated at this many sources at a time, to bound the memory.
_ROWS_AT_ONCE = 2**17
# With the right bank, the chirp masses of found injections and of their templates have a rank
# correlation near 0.9.
_LEAST_CORRELATION = 0.3


def chirp_fraction(ratio: Array) -> Array:
    """The chirp mass divided by the primary mass, at this mass `ratio`."""
    return ratio**0.6 / (1 + ratio) ** 0.2


@dataclass(frozen=True, eq=False)
class ReferenceRate:
    """The rate density of a reference population. Call it with `Sources` to get its values.

    Attributes:
        reference: The population.
        parts: The model and the parameter values of each of its components.
    """

    reference: Reference
    parts: list[tuple[PopulationModel, dict[str, float]]]

    @classmethod
    def of(
        cls, reference: Reference, campaign: Injections | None = None, folder: Path = Path()
    ) -> "ReferenceRate":
        """The rate of `reference`, which by default has the limits of the injections `campaign`."""
        if campaign is not None:
            drawn = campaign.in_cosmology(campaign.drawn_in or campaign.cosmology)
            support = Support(drawn.mass_min, drawn.mass_max, drawn.redshift_max)
            return cls(reference, reference.populations(support, drawn.cosmology, folder))
        if any(key not in part for part in reference.components for key in SUPPORT_KEYS):
            raise InputError(
                f"{reference.source} must state {', '.join(SUPPORT_KEYS)}, within the limits that "
                "the injections were drawn in."
            )
        return cls(reference, reference.populations(Support(), Cosmology(), folder))

    @property
    def cosmology(self) -> Cosmology:
        """The cosmology of the source frame."""
        return self.parts[0][0].cosmology

    @property
    def support(self) -> Support:
        """The masses and redshifts that hold every component."""
        lightest, heaviest, farthest = zip(
            *(astuple(model.support) for model, _ in self.parts), strict=True
        )
        return Support(min(lightest), max(heaviest), max(farthest))

    def __call__(self, sources: Sources) -> Array:
        """Mergers a year for each unit of the coordinates, as `Samples.prior` counts them."""
        total = np.zeros(len(sources["redshift"]))
        for model, values in self.parts:
            needed = set().union(*model.axes(as_hyper(values))) & {*SPINS, *EFFECTIVE_SPINS}
            if needed and SPINS[0] not in sources:
                raise InputError(
                    f"{self.reference.source} has a model of the spins, so the foreground needs "
                    "each source's a_1, a_2, cos_tilt_1 and cos_tilt_2."
                )
            for start in range(0, len(total), _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                density = model.density({name: x[rows] for name, x in sources.items()}, values)
                total[rows] += values["rate"] * density[:, 0].numpy()
        return total


def sources_of(foreground: Triggers, templates: tuple[str, ...]) -> Sources:
    """The injected source of each row of `foreground`.

    Its columns are those that start with `true_`, `injected_` or `inj_`, and any others that are
    not among the `templates`.
    """
    table, place = foreground.table, f"{foreground.source}, among the injected sources' columns"
    plain = {name: table[name] for name in table if name not in (*templates, "weight")}
    marked = {_PREFIX.sub("", name): table[name] for name in table if _PREFIX.match(name)}
    given = Quantities(marked or plain, place)
    try:
        redshift = given["redshift"]
        first = given.first_mass("_source", redshift), given.ratio, redshift
        spins = given.polar_spins() or {name: given[name] for name in given.among(["chi_eff"])}
    except InputError as error:
        raise InputError(
            f"{error} fill_posteriors needs true_mass_1_source, true_mass_ratio and true_redshift."
        ) from None
    sources = dict(zip(MASS_REDSHIFT, first, strict=True)) | spins
    Samples(sources, np.ones(len(table)), foreground.weight).check(place)
    return sources


def weighed_injections(
    path: Path, facts: InjectionFacts, bank: Path | None, rate: ReferenceRate | None
) -> Triggers:
    """PyCBC's found injections as a foreground, weighted to stand for a reference population.

    Args:
        path: The file of `pycbc_coinc_hdfinjfind`.
        facts: What the user states about its draw.
        bank: The search's template bank.
        rate: The population.
    """
    if rate is None:
        raise InputError(
            f"{path} holds PyCBC's injections, which need a population to stand for. Give one, as "
            "[reference] or as --reference."
        )
    with open_file(path) as file:
        reader = open_injections(file, facts.model_copy(update=vars(rate.support)))[1]
        assert isinstance(reader, SearchedInjections)
        found = reader.load(None)
    check_campaign(found.select(slice(None), wider_draw=True))
    sources = dict(found.samples.coordinates)
    exposure = found.analysis_time_yr / found.total_generated
    table = pd.DataFrame(
        {
            "statistic": reader.statistic,
            "template_id": reader.template_id,
            "weight": exposure * rate(sources) / found.samples.prior,
            **{f"true_{name}": values for name, values in sources.items()},
        }
    )
    table = with_templates(table, bank, str(path))
    chirp = (
        sources["mass_1_source"] * (1 + sources["redshift"]) * chirp_fraction(sources["mass_ratio"])
    )
    if table[["chirp_mass"]].assign(true=chirp).corr("spearman").iloc[0, 1] < _LEAST_CORRELATION:
        raise InputError(
            f"The templates of {bank} do not resemble the injections that they found in {path}. "
            "Give the bank that the search used."
        )
    return Triggers(table, rate.reference.to_json(), str(path))
