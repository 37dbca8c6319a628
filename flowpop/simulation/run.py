"""A simulated observing run: its injections, its noise triggers and its candidates."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from flowpop.cosmology import Array, Cosmology
from flowpop.data.injections.draws import PRIMARY_SLOPE
from flowpop.data.samples import Event, Injections, Samples
from flowpop.data.triggers import Triggers, injection_weight, timeslide_weight
from flowpop.errors import InputError
from flowpop.population.coordinates import Support
from flowpop.population.model import PopulationModel
from flowpop.population.reference import Reference
from flowpop.population.summaries.rates import volume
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
"""The default true population: Power Law + Peak, near what LVK inferred from O3."""

FULLPOP_GWTC4: dict[str, Any] = {
    **{"mass": "fullpop", "spin": "fullpop", "rate": 136.7, "lamb": 3.0},
    **{"alpha_1": -4.96, "alpha_dip": -1.83, "alpha_2": -0.70},
    **{"beta_pair_1": 0.91, "beta_pair_2": 2.42, "n5": 6.37},
    **{"NSmin": 1.18, "NSmax": 3.51, "BHmin": 7.51, "BHmax": 145.0},
    **{"A": 0.35, "A2": 0.53, "UPPERmin": 40.2, "UPPERmax": 99.3},
    **{"mu1": 26.9, "sig1": 16.4, "mix1": 487.0, "mu2": 9.02, "sig2": 1.05, "mix2": 291.0},
    **{"mu_chi": 0.1, "sigma_chi": 0.3, "xi_spin": 0.6, "mu_spin": 0.4, "sigma_spin": 1.0},
}
"""FullPop with the masses at GWTC-4.0's medians. Its spins and its `lamb` are round guesses."""

ANALYSED_IFAR_YR = 0.2
"""The threshold of the analysis that is written with a simulated run, in years."""

# An arbitrary GPS time after the end of O3.
_GPS_START = 1_400_000_000.0
_YEAR_S = 31_557_600
# A catalogue with more posterior samples than this would need over 10 GB of memory.
_MAX_SAMPLES = 200_000_000


class RunSettings(Section):
    """The size of a simulated observing run.

    Attributes:
        years: The observing time, in years.
        injections: About how many injections are found.
        background_triggers: About how many noise triggers the time slides give.
        samples: The number of posterior samples of each candidate.
        least_ifar_yr: The IFAR in years down to which candidates are kept.
        mass_min: The lowest mass of the injections, in M☉. Neutron stars need 1.
        mass_max: The largest primary mass of the injections, in M☉.
        sensitivity: The detector's range as a multiple of O3's. Every signal's SNR is multiplied
            by it.
    """

    years: float = Field(default=0.91, gt=0, le=100)
    injections: int = Field(default=100_000, ge=1000, le=20_000_000)
    background_triggers: int = Field(default=60_000, ge=1000, le=20_000_000)
    samples: int = Field(default=2000, ge=10, le=100_000)
    least_ifar_yr: float = Field(default=0.02, ge=0.01, le=1000)
    mass_min: float = Field(default=2.0, ge=1, le=2)
    mass_max: float = Field(default=100.0, ge=100, le=1000)
    sensitivity: float = Field(default=1.0, ge=0.1, le=10)

    @property
    def support(self) -> Support:
        """The masses and redshifts of the sources.

        They reach z = 1.9, as LVK's O3 injections do. For a more sensitive detector, they reach
        `sensitivity` times that luminosity distance.
        """
        cosmology, farthest = Cosmology(), Support().redshift_max
        if self.sensitivity > 1:
            distance = self.sensitivity * cosmology.luminosity_distance(farthest)
            farthest = round(float(cosmology.redshift(distance)), 2)
        return Support(self.mass_min, self.mass_max, farthest)

    @property
    def reference(self) -> Reference:
        """The population of the injections, which is also the reference for p_astro.

        It has the shape of LVK's O3 black-hole injections, and the rate of 220 Gpc⁻³ yr⁻¹ that
        Eq. 18 of arXiv:2508.15350 gives them. Lighter sources add to that rate.
        """
        ends = {"mmin": self.mass_min, "mmax": self.mass_max, **vars(self.support)}
        rate = 220.0 * (Support().mass_min / self.mass_min) ** (PRIMARY_SLOPE - 1)
        return Reference.from_spec({"draw": "o3_bbh", "rate": rate, **ends})

    def populations(
        self, population: Reference, folder: Path = Path()
    ) -> list[tuple[PopulationModel, dict[str, float]]]:
        """The model and the parameter values of each component of `population`, on `support`.

        Args:
            population: The true population.
            folder: Where the files of the user's model functions are.
        """
        return true_populations(population, self.support, folder)


@dataclass(frozen=True, eq=False)
class MockSearch:
    """A simulated search's measurements of its own sensitivity and noise.

    They do not depend on the true population, so one serves any number of catalogues.

    Attributes:
        injections: The injections that are found above `least_ifar_yr`.
        foreground: The triggers of the injections.
        background: The noise triggers of the time slides.
    """

    injections: Injections
    foreground: Triggers
    background: Triggers


@dataclass(frozen=True, eq=False)
class MockCatalog:
    """The candidates of a simulated run.

    Attributes:
        events: The candidates, with posterior samples and without p_astro.
        table: What a search would publish: names, GPS times, IFARs, templates and statistics.
        truth: Whether each candidate is a signal, its true coordinates if so, and its exact
            `p_astro` under the reference population.
    """

    events: list[Event]
    table: pd.DataFrame
    truth: pd.DataFrame


def simulate_search(settings: RunSettings, seed: int) -> MockSearch:
    """Simulate the injections and the time slides of a run. Equal seeds give equal results."""
    random = np.random.default_rng([seed, 0])
    ((model, values),) = settings.populations(settings.reference)
    signals = FoundSignals(model, values, noise.THRESHOLD, settings.sensitivity)
    whole = volume(model, values).item()
    efficiency = signals.volume / whole
    generated = round(settings.injections / efficiency)
    sources, triggers = signals.draw(random.binomial(generated, efficiency), random)
    prior = density(model, values, sources) / whole
    samples = Samples(sources, prior, np.ones_like(prior), is_stated=True)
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
    true = {f"true_{name}": column for name, column in sources.items()}
    # The number of time slides that gives the wanted number of noise triggers.
    slides = (
        settings.background_triggers
        * noise.ifar_yr(np.array(noise.THRESHOLD)).item()
        / settings.years
    )
    return MockSearch(
        injections.above(settings.least_ifar_yr),
        Triggers.from_columns(
            triggers | true, weight=weight, reference=settings.reference.to_json()
        ),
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
    """Simulate the candidates of a run: signals from `population`, mixed with noise.

    Args:
        population: The true models and parameter values, written as a [reference] table is.
        settings: The size of the run.
        seed: The seed of the random numbers.
        folder: Where the files of the user's model functions are.
        progress: Is told how far the simulation has got.

    Examples:
        >>> catalog = simulate_catalog(O3_LIKE, RunSettings(years=0.1, samples=10), seed=1)
        >>> len(catalog.events[0].samples)
        10
    """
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
    # The times are distinct whole seconds, so that no two candidates are taken for duplicates.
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
            values["rate"] * np.mean(density(model, values, samples.coordinates) / samples.prior)
        )
        progress("Drawing posteriors", len(events) / len(rows))
    published = ["name", "gps", "ifar_yr", "chirp_mass", "mass_ratio", "chi_eff", "statistic"]
    background = noise.noise_density({name: rows[name].to_numpy() for name in published[3:]})
    rows["p_astro"] = foreground / (foreground + background)
    return MockCatalog(
        events, rows[published], rows.drop(columns=published[1:]).set_index("name").reset_index()
    )


def density(
    model: PopulationModel, values: Mapping[str, float], sources: Mapping[str, Array]
) -> Array:
    """The model's density at `sources`, computed in pieces to limit the memory."""
    starts = range(0, len(sources["redshift"]), 2**18)
    pieces = (
        {name: column[start : start + 2**18] for name, column in sources.items()}
        for start in starts
    )
    return np.concatenate([model.density(piece, values)[:, 0].numpy() for piece in pieces])
