"""A whole mock observing run: its injection campaign, time slides and candidates."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from flowpop.cosmology import Array, Cosmology
from flowpop.data.samples import Event, Injections, Samples
from flowpop.data.triggers import Triggers, injection_weight, timeslide_weight
from flowpop.errors import InputError
from flowpop.population.coordinates import Support
from flowpop.population.model import PopulationModel
from flowpop.population.rates import volume
from flowpop.population.reference import Reference
from flowpop.progress import Progress, silent
from flowpop.sections import Section
from flowpop.simulation import noise
from flowpop.simulation.posteriors import draw_posterior
from flowpop.simulation.signals import FoundSignals
from flowpop.simulation.universe import true_populations

O3_LIKE = {
    **{"rate": 16.0, "alpha": 3.5, "beta": 1.1, "mmin": 5.0, "delta_m": 4.5, "mmax": 87.0},
    **{"lam": 0.035, "mpp": 34.0, "sigpp": 4.0, "lamb": 3.0},
}
"""The default true population."""

_GPS_START = 1_400_000_000.0
_YEAR_S = 31_557_600
_MAX_SAMPLES = 200_000_000


class RunSettings(Section):
    """The size of a mock observing run.

    Attributes:
        years: The observing time.
        injections: About how many injections are found.
        background_triggers: About how many time-slide triggers there are.
        samples: The posterior samples of each candidate.
        least_ifar_yr: The IFAR down to which candidates are kept.
        mass_max: The heaviest injection, in M☉.
        sensitivity: The detector's range over O3's. Every signal is this many times as loud.
    """

    years: float = Field(default=0.91, gt=0, le=100)
    injections: int = Field(default=100_000, ge=1000, le=20_000_000)
    background_triggers: int = Field(default=60_000, ge=1000, le=20_000_000)
    samples: int = Field(default=2000, ge=10, le=100_000)
    least_ifar_yr: float = Field(default=0.02, ge=0.01, le=1000)
    mass_max: float = Field(default=100.0, ge=100, le=1000)
    sensitivity: float = Field(default=1.0, ge=0.1, le=10)

    @property
    def support(self) -> Support:
        """Where sources are placed. It ends as far past the detector's range as O3's injections."""
        cosmology, farthest = Cosmology(), Support().redshift_max
        if self.sensitivity > 1:
            distance = self.sensitivity * cosmology.luminosity_distance(farthest)
            farthest = round(float(cosmology.redshift(distance)), 2)
        return Support(mass_max=self.mass_max, redshift_max=farthest)

    @property
    def reference(self) -> Reference:
        """The injections' draw: LVK's O3 BBH set, at the rate of the paper's Eq. 18."""
        top = {"mmax": self.mass_max, **vars(self.support)}
        return Reference.from_spec({"draw": "o3_bbh", "rate": 220.0, **top})

    def populations(
        self, population: Reference, folder: Path = Path()
    ) -> list[tuple[PopulationModel, dict[str, float]]]:
        """The model and the parameters of each component of `population`, on `support`."""
        return true_populations(population, self.support, folder)


@dataclass(frozen=True, eq=False)
class MockSearch:
    """What a search measures about itself. It serves any number of mock catalogues."""

    injections: Injections
    foreground: Triggers
    background: Triggers


@dataclass(frozen=True, eq=False)
class MockCatalog:
    """`table` is what a search would publish; `truth` says what each candidate was."""

    events: list[Event]
    table: pd.DataFrame
    truth: pd.DataFrame


def simulate_search(settings: RunSettings, seed: int) -> MockSearch:
    """The injections and the time slides of a run with these `settings`."""
    random = np.random.default_rng([seed, 0])
    ((model, values),) = settings.populations(settings.reference)
    signals = FoundSignals(model, values, noise.THRESHOLD, settings.sensitivity)
    whole = volume(model, values).item()
    efficiency = signals.volume / whole
    generated = round(settings.injections / efficiency)
    sources, triggers = signals.draw(random.binomial(generated, efficiency), random)
    samples = Samples(
        sources, _density(model, values, sources) / whole, np.ones_like(triggers["statistic"])
    )
    injections = Injections(
        samples,
        generated,
        settings.years,
        ifar_threshold_yr=0.0,
        ifar_yr=noise.ifar_yr(triggers["statistic"]),
        gps_spans=((_GPS_START, _GPS_START + settings.years * _YEAR_S),),
        source="simulated injections",
        **vars(settings.support),
    )
    weight = injection_weight(values["rate"], whole, settings.years, generated)
    slides = (
        settings.background_triggers
        * noise.ifar_yr(np.array(noise.THRESHOLD)).item()
        / settings.years
    )
    return MockSearch(
        injections.above(settings.least_ifar_yr),
        Triggers.from_columns(triggers, weight=weight, reference=settings.reference.to_json()),
        Triggers.from_columns(
            noise.draw_noise(slides * settings.years, random), weight=timeslide_weight(slides)
        ),
    )


def simulate_catalog(
    population: Mapping[str, Any],
    settings: RunSettings,
    seed: int,
    folder: Path = Path(),
    progress: Progress = silent,
) -> MockCatalog:
    """The candidates of a run. `population` is written as a [reference] table is."""
    random = np.random.default_rng([seed, 1])
    parts = [pd.DataFrame(noise.draw_noise(settings.years, random)).assign(is_signal=False)]
    for model, values in settings.populations(
        Reference.from_spec(population, "the population"), folder
    ):
        signals = FoundSignals(model, values, noise.THRESHOLD, settings.sensitivity)
        expected = values["rate"] * signals.volume * settings.years
        if expected * settings.samples > _MAX_SAMPLES:
            raise InputError(
                f"About {expected:,.0f} signals would need over {_MAX_SAMPLES:,} samples."
            )
        sources, triggers = signals.draw(random.poisson(expected), random)
        true = {f"true_{name}": column for name, column in sources.items()}
        parts.append(pd.DataFrame(triggers | true).assign(is_signal=True))
    rows = pd.concat(parts, ignore_index=True)
    rows["ifar_yr"] = noise.ifar_yr(rows["statistic"].to_numpy())
    rows = rows[rows["ifar_yr"] > settings.least_ifar_yr].sample(
        frac=1, random_state=random, ignore_index=True
    )
    # Times lie on a lattice of whole seconds, so that no two candidates look like one.
    rows["gps"] = _GPS_START + np.sort(
        random.choice(int(settings.years * _YEAR_S), len(rows), replace=False)
    )
    rows["name"] = [f"S{index:05d}" for index in range(len(rows))]

    ((model, values),) = settings.populations(settings.reference)
    events, foreground = [], []
    for row in rows.to_dict("records"):
        samples = draw_posterior(
            row, settings.samples, model.cosmology, settings.sensitivity, random
        )
        events.append(Event(row["name"], samples, ifar_yr=row["ifar_yr"], gps=row["gps"]))
        foreground.append(
            values["rate"] * np.mean(_density(model, values, samples.coordinates) / samples.prior)
        )
        progress("Drawing posteriors", len(events) / len(rows))
    published = ["name", "gps", "ifar_yr", "chirp_mass", "mass_ratio", "chi_eff", "statistic"]
    background = noise.noise_density({name: rows[name].to_numpy() for name in published[3:]})
    rows["p_astro"] = foreground / (foreground + background)
    return MockCatalog(
        events, rows[published], rows.drop(columns=published[1:]).set_index("name").reset_index()
    )


def _density(
    model: PopulationModel, values: Mapping[str, float], sources: Mapping[str, Array]
) -> Array:
    starts = range(0, len(sources["redshift"]), 2**18)
    pieces = (
        {name: column[start : start + 2**18] for name, column in sources.items()}
        for start in starts
    )
    return np.concatenate([model.density(piece, values)[:, 0].numpy() for piece in pieces])
