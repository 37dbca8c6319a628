"""The [triggers] table of a configuration, and computing the events' p_astro from it."""

import logging
import os
from dataclasses import dataclass, replace
from functools import reduce
from importlib.metadata import version
from operator import add
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pandas as pd
from pydantic import BeforeValidator, FiniteFloat, PositiveFloat, model_validator

from flowpop.cosmology import Array
from flowpop.data.injection_facts import InjectionFacts
from flowpop.data.injections.draws import DrawName
from flowpop.data.pycbc_files import holds, is_injection_search, is_statmap, with_templates
from flowpop.data.tables import numeric_column, require_columns, require_unique
from flowpop.data.triggers import (
    Triggers,
    injection_weight,
    read_trigger_table,
    read_triggers,
    timeslide_weight,
)
from flowpop.devices import Device, resolve_device
from flowpop.errors import InputError
from flowpop.files import cache_folder, fingerprint
from flowpop.pastro.campaign import Campaign
from flowpop.pastro.coverage import Coverage
from flowpop.pastro.estimator import RESULT_COLUMNS, Estimator
from flowpop.pastro.settings import FillSettings, FlowSettings
from flowpop.pastro.sources import ReferenceRate, weighed_injections
from flowpop.population.reference import Reference
from flowpop.progress import Progress, silent
from flowpop.sections import RelativePath, Section, read_toml

if TYPE_CHECKING:
    from flowpop.pastro.first_format import FirstFormatModel
    from flowpop.pastro.model import FlowModel

logger = logging.getLogger(__name__)

_OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


@dataclass(frozen=True, eq=False)
class Assessment:
    """The result of `TriggersSection.evaluate`.

    Attributes:
        table: A row for each event, with `name`, `p_astro`, `p_astro_error`, `outside_training` and
            `past_background`.
        reference: The population that those p_astro assume, if it is known.
        densities: For plots: `Estimator.densities`, and the events' statistics as `candidates`.
        candidates: Each event's statistic and template.
        coverage: The triggers that p_astro was fitted to.
    """

    table: pd.DataFrame
    reference: Reference | None
    densities: dict[str, Array]
    candidates: pd.DataFrame
    coverage: Coverage


class ForegroundSet(Section):
    """One file of injection triggers.

    If it has no `weight` column, the four numbers must be given, and the weight is rate · volume ·
    time / total_generated (Eq. 13). The injections in a file from `pycbc_coinc_hdfinjfind` are
    instead weighted to the reference population. Their `total_generated` and `draw` are as under
    `[injections]`, and are taken from there if that names the same file.

    Attributes:
        file: The file, as CSV or HDF5.
        rate: The merger rate of the injected population, in Gpc⁻³ yr⁻¹.
        volume_gpc3: The volume that the injections fill, in Gpc³.
        time_yr: The observing time, in years.
        total_generated: The number of injections, whether found or missed.
        draw: For PyCBC's injections with no column `sampling_pdf`, what they were drawn from.
    """

    file: RelativePath
    rate: PositiveFloat | None = None
    volume_gpc3: PositiveFloat | None = None
    time_yr: PositiveFloat | None = None
    total_generated: PositiveFloat | None = None
    draw: DrawName | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, values: Any) -> Any:
        return {"file": values} if isinstance(values, str | Path) else values

    def read(self, bank: Path | None = None, population: ReferenceRate | None = None) -> Triggers:
        """The file's triggers, with their weights. PyCBC's need a `bank` and a `population`."""
        terms = self.model_dump(exclude={"file"}, exclude_none=True)
        is_pycbc = holds(self.file, is_injection_search)
        for key in terms.keys() & ({"rate", "volume_gpc3", "time_yr"} if is_pycbc else {"draw"}):
            raise InputError(
                f"{self.file} is {'not ' * (not is_pycbc)}PyCBC's, so it takes no {key}."
            )
        if is_pycbc:
            return weighed_injections(self.file, InjectionFacts(**terms), bank, population)
        if holds(self.file, is_statmap):
            raise InputError(
                f"{self.file} holds PyCBC's candidates and time slides. In flowpop the foreground "
                "is the injections, which pycbc_coinc_hdfinjfind writes."
            )
        if not terms:
            return read_triggers(self.file)
        if len(terms) < 4:
            raise InputError(
                f"{self.file}: a weight needs rate, volume_gpc3, time_yr and total_generated, but "
                f"there is only {', '.join(terms)}."
            )
        triggers = read_triggers(self.file, weight=injection_weight(**terms))
        if terms["total_generated"] < len(triggers):
            raise InputError(
                f"{self.file}: total_generated is less than its {len(triggers)} triggers. It "
                "counts every injection, found or missed."
            )
        return triggers


class TriggersSection(Section):
    """The table `[triggers]`: a search's trigger files, and how p_astro is computed from them.

    Attributes:
        foreground: Files of injection triggers.
        background: The file of time-slide triggers.
        bank: For PyCBC's files, the search's template bank.
        timeslides: Their number, for a background without weights.
        candidates: A file with each event's statistic and template. By default, the event table.
        reference: TOML files whose populations, summed, are the one behind the foreground.
        templates: The template columns. By default, those that the triggers share.
        least_statistic: The lowest statistic to fit. By default it is found from the triggers.
        method: "flow" or "kde".
        checkpoint: A saved flow model.
        noise_curve: A noise curve, with which the KDE picks neighbours by waveform match.
        flow: The size and training of the flows.
        fill_posteriors: Whether a candidate with no posterior gets samples from its template and
            statistic. The foreground must then have each row's injected source.
        fill: The size and training of the flows that give those.
    """

    foreground: Annotated[tuple[ForegroundSet, ...], _OneOrMore] = ()
    background: RelativePath | None = None
    bank: RelativePath | None = None
    timeslides: PositiveFloat | None = None
    candidates: RelativePath | None = None
    reference: Annotated[tuple[RelativePath, ...], _OneOrMore] = ()
    templates: Annotated[tuple[str, ...], _OneOrMore] = ()
    least_statistic: FiniteFloat | None = None
    method: Literal["flow", "kde"] = "flow"
    checkpoint: RelativePath | None = None
    noise_curve: RelativePath | None = None
    flow: FlowSettings = FlowSettings()
    fill_posteriors: bool = False
    fill: FillSettings = FillSettings()

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if bool(self.foreground) != bool(self.background) or not (
            self.background or self.checkpoint
        ):
            raise ValueError("give both foreground and background triggers, or a trained model.")
        if self.method == "kde" and self.checkpoint:
            raise ValueError("a trained model is a flow, so it does not go with method 'kde'.")
        if self.checkpoint and self.least_statistic is not None:
            raise ValueError("a trained model has its threshold already: remove least_statistic.")
        if self.method == "flow" and self.noise_curve:
            raise ValueError("only method 'kde' uses a noise curve.")
        if self.fill_posteriors and not self.foreground:
            raise ValueError("fill_posteriors needs the foreground, even with a trained model.")
        return self

    def files(self) -> list[Path]:
        """Every file that is read."""
        optional = self.background, self.bank, self.candidates, self.checkpoint, self.noise_curve
        return [*(part.file for part in self.foreground), *self.reference, *filter(None, optional)]

    def evaluate(
        self,
        table: pd.DataFrame,
        source: str,
        *,
        seed: int = 0,
        device: Device = None,
        population: ReferenceRate | None = None,
        progress: Progress = silent,
    ) -> Assessment:
        """Compute p_astro for the events of an analysis.

        Args:
            table: The events, with a column `name`. Unless `candidates` is set, it must also have
                `statistic` and the template columns.
            source: What error messages call the table.
            seed: The seed of the training.
            device: Where to train. By default CUDA, if present.
            population: What PyCBC's injections are weighted to. By default, `reference`.
            progress: A function that is told how far the work is.
        """
        if self.candidates:
            table, source = _look_up(table["name"], self.candidates), str(self.candidates)
        table = self.with_templates(table, source)
        model = self.estimator(
            table, source, seed=seed, device=device, population=population, progress=progress
        )
        values = model.predict(table, source).reset_index(drop=True)
        return Assessment(
            values[["name", *RESULT_COLUMNS]],
            model.reference,
            model.densities | {"candidates": numeric_column(table, "statistic", source)},
            table,
            model.coverage,
        )

    def with_templates(self, candidates: pd.DataFrame, source: str) -> pd.DataFrame:
        """The table `candidates`, called `source`, with the templates that it names in `bank`."""
        is_named = self.bank and "template_id" in candidates
        return with_templates(candidates, self.bank, source) if is_named else candidates

    def read_foreground(self, population: ReferenceRate | None = None) -> list[Triggers]:
        """The triggers of each foreground file. `population` is as for `evaluate`."""
        weighed = [part.file for part in self.foreground if holds(part.file, is_injection_search)]
        if weighed and len(self.foreground) > 1:
            raise InputError(
                f"{weighed[0]} is weighted to the whole reference population, so it must be the "
                "only foreground."
            )
        if weighed and population is None and (stated := self.stated_reference()):
            population = ReferenceRate.of(stated)
        return [part.read(self.bank, population) for part in self.foreground]

    def estimator(
        self,
        candidates: pd.DataFrame | None = None,
        source: str = "candidates",
        *,
        seed: int = 0,
        device: Device = None,
        rates: bool = False,
        population: ReferenceRate | None = None,
        progress: Progress = silent,
    ) -> Estimator:
        """Load the model, or train it and cache it, and log what it was fitted to.

        Args:
            candidates: If given, they are checked before any training, so that errors come early.
            source: What error messages call them.
            seed: The seed of the training.
            device: Where to train. By default CUDA, if present.
            rates: Whether a flow that is trained here should also give `rate_densities`.
            population: As for `evaluate`.
            progress: A function that is told how far the work is.
        """
        device, stated = resolve_device(device), self.stated_reference()
        foreground = self.read_foreground(population)
        if self.checkpoint:
            model = self._load(self.checkpoint, foreground, stated, device)
            logger.info(model.coverage.describe())
            return model
        campaign = self._campaign(foreground, stated, self.least_statistic)
        logger.info(campaign.coverage.describe())
        if candidates is not None:
            campaign.coverage.read(candidates, source)
        if self.method == "kde":
            from flowpop.pastro.kde import KdeModel

            return KdeModel(campaign, self.noise_curve, progress)
        return _cached_flow(campaign, self.flow, seed, device, rates, progress)

    def _campaign(
        self, foreground: list[Triggers], stated: Reference | None, least_statistic: float | None
    ) -> Campaign:
        assert self.background is not None
        weight = None if self.timeslides is None else timeslide_weight(self.timeslides)
        campaign = Campaign.of(
            foreground,
            read_triggers(self.background, weight=weight, bank=self.bank),
            [name.lower() for name in self.templates],
            least_statistic,
        )
        return replace(campaign, reference=self._agreed(stated, campaign.reference))

    def _load(
        self, path: Path, foreground: list[Triggers], stated: Reference | None, device: Device
    ) -> "FlowModel | FirstFormatModel":
        from flowpop.pastro.model import FlowModel

        model = FlowModel.load(path, device)
        if self.background:
            campaign = self._campaign(foreground, stated, model.coverage.threshold)
            if model.fingerprint != campaign.fingerprint():
                raise InputError(f"{path} was trained on other triggers than those given.")
            stated = campaign.reference
        model.reference = self._agreed(stated, model.reference)
        return model

    def stated_reference(self) -> Reference | None:
        """The sum of the populations in the files `reference`, or None."""
        specs = {path: read_toml(path) for path in self.reference}
        parts = [Reference.from_spec(s.get("reference", s), str(path)) for path, s in specs.items()]
        return reduce(add, parts) if parts else None

    def _agreed(self, stated: Reference | None, stored: Reference | None) -> Reference | None:
        if stated is not None and stored is not None and not stated.matches(stored):
            holder = self.checkpoint or self.foreground[0].file
            raise InputError(f"{holder} was made for another reference population than is given.")
        return stated if stored is None else stored


def _look_up(names: pd.Series, path: Path) -> pd.DataFrame:
    candidates, _ = read_trigger_table(path)
    require_columns(candidates, ["name"], path)
    listed = candidates[candidates["name"].isin(names)]
    require_unique(listed["name"], path)
    rows = pd.Index(listed["name"]).get_indexer(names)
    if len(missing := names[rows < 0]):
        raise InputError(f"{path} lacks {missing.iloc[0]} ({len(missing)} events are missing).")
    return listed.iloc[rows]


def _cached_flow(
    campaign: Campaign,
    settings: FlowSettings,
    seed: int,
    device: Device,
    rates: bool,
    progress: Progress,
) -> "FlowModel":
    """The flows for these triggers, from the cache or else trained and put there."""
    from flowpop.learning.storage import train_into_cache
    from flowpop.pastro.model import FORMAT, FlowModel

    key = fingerprint(
        campaign.fingerprint(), settings.model_dump(), seed, version("flowpop"), FORMAT
    )
    path = cache_folder() / "pastro" / f"{key[:24]}.safetensors"
    model = None
    if os.access(path, os.R_OK):
        try:
            model = FlowModel.load(path, device)
            logger.info("Using the p_astro model trained earlier on these triggers: %s", path)
        except InputError:
            logger.info("The cached p_astro model %s is damaged, so it is trained again.", path)
    if isinstance(model, FlowModel):
        # Files that differ only in the rows that are left out share a model.
        model.reference, model.coverage = campaign.reference, campaign.coverage
        if model.has_rates or not rates:
            return model

    def train(state: Path | None) -> FlowModel:
        options: dict[str, Any] = {"seed": seed, "state_folder": state, "progress": progress}
        if not isinstance(model, FlowModel):
            return FlowModel.train(campaign, settings, device=device, rates=rates, **options)
        model.train_rates(campaign, **options)
        return model

    return train_into_cache(path, train)
