"""Weighted sample sets, laid end to end and ready to be summed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flowpop.cosmology import Array
from flowpop.data.samples import MASS_REDSHIFT, SPINS, Event, Injections, Samples
from flowpop.errors import InputError
from flowpop.population.coordinates import coordinate
from flowpop.population.domain import Domain
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, as_hyper, select

Indices = NDArray[np.intp]

GRAIN = 32
"""Every set is padded with weightless rows to a multiple of this, so that sums vectorise."""

_LIGHT = 14.0  # M☉, above which few models have a taper.


@dataclass(frozen=True, eq=False)
class SampleSet:
    """One Monte Carlo sum: `scale` · Σ weight · n(θ|λ) / prior, over `samples`.

    `draws` is the number of random draws that were made, which for injections counts the missed
    ones too. `label` names the set in messages.
    """

    samples: Samples
    scale: float
    draws: float
    label: str

    @classmethod
    def of_event(cls, event: Event, injections: Injections | None = None) -> "SampleSet":
        """E(λ) of one event. Samples where none of `injections` was drawn get no weight."""
        samples = event.samples
        scale, draws = 1 / samples.weight.sum(), samples.independent_draws
        if injections and (uncovered := injections.uncovered(samples)).any():
            samples = replace(samples, weight=samples.weight * ~uncovered)
        return cls(samples, scale, draws, f"Event {event.name}")

    @classmethod
    def of_injections(cls, injections: Injections) -> "SampleSet":
        """VT(λ) in Gpc³ yr."""
        exposure = injections.analysis_time_yr / injections.total_generated
        return cls(injections.samples, exposure, injections.total_generated, injections.source)


@dataclass(frozen=True, eq=False)
class Integrand:
    """Sample sets with everything that does not depend on λ folded into their weights.

    A set's sum is exp(log_scale) · Σ weight · Σ blend · factors(λ), over its rows and then over the
    model's sub-populations. Within a set, the rows go from light to heavy. If the model has bins,
    they do so for one cell after another.

    Attributes:
        model: The population.
        sources: The masses and redshift of each row, and every other coordinate of the model.
        weights: Those of a set add up to one.
        blend: The share of a row's weight for each sub-population, (rows, sub-populations). The
            shares are unequal where the spin models use different coordinates.
        square_weights: What a row's squared summand counts for in Σw². It is 1 unless the row
            stands for several.
        rows: Each row's index in the `Samples` that it came from.
        starts: The first row of each set, and then the number of rows.
        log_scale: The logarithm of what was divided out of each set's weights.
        draws: The number of draws behind each set.
        bases: For each of the model's factors that has a `Basis`, its functions at the rows, as
            (rows, size) on the CPU.
    """

    model: PopulationModel
    sources: dict[str, Array]
    weights: Array
    blend: Array
    square_weights: Array
    rows: Indices
    starts: Indices
    log_scale: Array
    draws: Array
    bases: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, model: PopulationModel, sets: Sequence[SampleSet], hyper: Hyper) -> "Integrand":
        """`hyper` is any valid batch, which shows the coordinates that the model needs."""
        axes = model.axes(hyper)
        names = sorted({*MASS_REDSHIFT}.union(*axes))
        columns: dict[str, list[Array]] = {name: [] for name in names}
        parts, rows, totals = [], [], []
        for one in sets:
            _require_coordinates(one, names)
            samples = one.samples
            weights = model.measure(samples.coordinates, axes, model.covered)
            weights *= (samples.weight / samples.prior)[:, None]
            kept = np.flatnonzero(weights.any(1))
            cells = (lattice.cells(samples.coordinates)[kept] for lattice in model.lattices)
            kept = kept[np.lexsort([sort_key(samples.coordinates)[kept], *cells])]
            padded = np.concatenate([kept, kept[-1:].repeat(-len(kept) % GRAIN)])
            totals.append(weights.sum())
            parts.append(weights[padded] / (totals[-1] or 1))
            parts[-1][len(kept) :] = 0
            rows.append(padded)
            for name in names:
                columns[name].append(coordinate(samples.coordinates, name)[padded])
        blend = np.concatenate(parts)
        weights = blend.sum(1)
        blend /= np.where(weights > 0, weights, 1)[:, None]
        with np.errstate(divide="ignore"):
            log_scale = np.log(np.array(totals) * [one.scale for one in sets])
        return cls(
            model,
            {name: np.concatenate(columns.pop(name)) for name in names},
            weights,
            blend,
            np.ones_like(weights),
            np.concatenate(rows),
            np.cumsum([0, *map(len, rows)]),
            log_scale,
            np.array([one.draws for one in sets], dtype=float),
        ).with_model(model, hyper)

    @torch.no_grad()
    def with_model(self, model: PopulationModel, hyper: Hyper) -> "Integrand":
        """These rows for a `model` in the same coordinates. `hyper` is any valid batch."""
        if not model.channels:
            return replace(self, model=model)
        domain, bases = Domain(model.support, device=model.device), {}
        for factors in model.factors(as_hyper(select(hyper, slice(1)), domain.device), domain):
            for factor in factors:
                if factor.basis and factor.basis.key not in bases:
                    columns = (domain.tensor(self.sources[axis]) for axis in factor.axes)
                    bases[factor.basis.key] = factor.basis.functions(*columns).cpu()
        return replace(self, model=model, bases=bases)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def set_count(self) -> int:
        """The number of sets."""
        return len(self.starts) - 1

    @property
    def owners(self) -> Indices:
        """The set of each row."""
        return np.repeat(np.arange(self.set_count), np.diff(self.starts))

    def take(self, rows: Indices, chance: Array, starts: Indices) -> "Integrand":
        """The same sums estimated from some `rows`, each of which was kept with this `chance`."""
        return replace(
            self,
            sources={name: values[rows] for name, values in self.sources.items()},
            weights=self.weights[rows] / chance,
            blend=self.blend[rows],
            square_weights=self.square_weights[rows] * chance.clip(max=1),
            rows=self.rows[rows],
            starts=starts,
            bases={key: values[rows] for key, values in self.bases.items()},
        )

    def rows_of(self, sets: Indices) -> Indices:
        """The rows of these `sets`, end to end."""
        sizes = np.diff(self.starts)[sets]
        shifts = self.starts[sets] - (sizes.cumsum() - sizes)
        return np.repeat(shifts, sizes) + np.arange(sizes.sum())

    def of_sets(self, sets: Indices) -> "Integrand":
        """The sums of only these `sets`."""
        rows, starts = self.rows_of(sets), np.r_[0, np.diff(self.starts)[sets].cumsum()]
        own = self.take(rows, np.ones(len(rows)), starts)
        return replace(own, log_scale=self.log_scale[sets], draws=self.draws[sets])

    def on_its_own(self) -> "Integrand":
        """Thinned rows with the variance that they would have if there had never been others."""
        return replace(self, square_weights=np.ones_like(self.square_weights))

    def only(self, subpopulation: int) -> "Integrand":
        """The sums over one sub-population's part of the density."""
        return replace(self, blend=self.blend * (np.arange(self.blend.shape[1]) == subpopulation))


def sort_key(sources: Mapping[str, Array]) -> Array:
    """An order in which thinning keeps a fair share of the rows on each side of a sharp edge.

    Such edges lie at low secondary masses and at high primary masses.
    """
    second = sources["mass_1_source"] * sources["mass_ratio"]
    return np.where(second < _LIGHT, second, _LIGHT + sources["mass_1_source"])


def _require_coordinates(one: SampleSet, names: Sequence[str]) -> None:
    needed = {*SPINS, "chi_eff", "chi_p"}.intersection(names) - set(one.samples.coordinates)
    if needed and not one.samples.has_spins:
        serves = "isotropic spins"
        if "chi_eff" in one.samples.coordinates:
            serves += " and models of chi_eff alone"
        raise InputError(
            f"{one.label} has no spin columns for {', '.join(sorted(needed))}, which the spin "
            f"model needs. It serves only {serves}."
        )
