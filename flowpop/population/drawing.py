"""Drawing sources from any population, using nothing but its density."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from flowpop.cosmology import Array
from flowpop.data.samples import MASS_REDSHIFT, SPINS
from flowpop.errors import InputError
from flowpop.population.coordinates import EFFECTIVE_SPINS, MAX_SPIN
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, Values, as_hyper

Coordinates = dict[str, Array]

_BINS = 128
_PILOT = 40_000
_BLOCK = 200_000


@dataclass(frozen=True, eq=False)
class AdaptiveBins:
    """A proposal on the unit cube, as in the VEGAS algorithm.

    Along each axis it has bins of equal probability, whose `edges` (axes, bins + 1) move until
    they crowd where a density is high.
    """

    edges: Array

    @classmethod
    def even(cls, dimensions: int) -> "AdaptiveBins":
        """The uniform proposal."""
        return cls(np.tile(np.linspace(0, 1, _BINS + 1), (dimensions, 1)))

    @classmethod
    def following(cls, densities: Array) -> "AdaptiveBins":
        """The proposal with these positive `densities` (axes, cells), on even cells."""
        below = np.pad(densities.cumsum(1), ((0, 0), (1, 0))) / densities.sum(1, keepdims=True)
        shares, cells = (np.linspace(0, 1, n + 1) for n in (_BINS, densities.shape[1]))
        return cls(np.array([np.interp(shares, row, cells) for row in below]))

    def place(self, unit: Array) -> tuple[Array, Array]:
        """Points (axes, count) of the proposal for uniform `unit`, and 1/density at each."""
        bins = np.minimum((unit * _BINS).astype(int), _BINS - 1)
        widths = np.take_along_axis(np.diff(self.edges), bins, 1)
        points = np.take_along_axis(self.edges, bins, 1) + widths * (unit * _BINS - bins)
        return points, (widths * _BINS).prod(0)

    def adapted(self, points: Array, weights: Array) -> "AdaptiveBins":
        """The bins moved towards equal shares of `weights`, leaving no region unvisited."""
        moved = []
        for edges, places in zip(self.edges, points, strict=True):
            sums = np.bincount(np.searchsorted(edges[1:-1], places), weights, _BINS)
            shares = np.pad(sums / weights.sum(), 1, mode="edge")
            shares = np.convolve(shares, [0.25, 0.5, 0.25], mode="valid")
            cumulative = np.concatenate([[0], np.cumsum(np.sqrt(shares * _BINS + 0.01))])
            moved.append(np.interp(np.linspace(0, cumulative[-1], _BINS + 1), cumulative, edges))
        return AdaptiveBins(np.array(moved))


@dataclass(frozen=True)
class SpinMap:
    """A map from the unit cube to both spins, with magnitudes up to `max_spin`.

    It is isotropic, unless `by_effective_spin`. A model in χ_eff may favour values that isotropic
    spins almost never have, so χ_eff is then placed first and the spins are fitted to it.
    """

    max_spin: float
    by_effective_spin: bool = False

    @classmethod
    def of(cls, model: PopulationModel, hyper: Hyper) -> "SpinMap":
        """The map that suits `model`. `hyper` is any valid batch."""
        axes = set().union(*model.axes(hyper))
        return cls(1.0 if axes & set(SPINS) else MAX_SPIN, bool(axes & set(EFFECTIVE_SPINS)))

    def place(self, unit: Array, ratio: Array) -> tuple[Coordinates, Array]:
        """The spins at these (4, count) points and mass ratios, and 1/density at each."""
        if not self.by_effective_spin:
            spins = *(self.max_spin * unit[2:]), *(2 * unit[:2] - 1)
            volume = np.full(len(ratio), (2 * self.max_spin) ** 2)
            return dict(zip(SPINS, spins, strict=True)), volume
        # In units of the largest spin. The cubic keeps more of the points near χ_eff = 0.
        centred = 2 * unit[0] - 1
        total, slope = (1 + ratio) * (0.4 + 0.6 * centred**2) * centred, 0.8 + 3.6 * centred**2
        low, high = np.maximum((total - 1) / ratio, -1), np.minimum((total + 1) / ratio, 1)
        second = low + (high - low) * unit[1]
        aligned = np.stack([total - ratio * second, second])
        # Given its aligned part, an isotropic spin's magnitude is uniform in its logarithm.
        depth = -np.log(np.abs(aligned).clip(1e-12, 1))
        magnitudes = np.exp(-depth * (1 - unit[2:]))
        spins = *(self.max_spin * magnitudes), *(aligned / magnitudes).clip(-1, 1)
        volume = self.max_spin**2 * (1 + ratio) * slope * (high - low) * depth.prod(0)
        return dict(zip(SPINS, spins, strict=True)), volume + 1e-300


def draw_sources(
    model: PopulationModel,
    values: Values,
    count: int,
    seed: int | np.random.Generator = 0,
    *,
    keep: Callable[[Mapping[str, Array]], Array] | None = None,
) -> Coordinates:
    """Masses, redshifts and spins of `count` mergers, at one point `values`.

    `keep` gives each source's chance of being kept, such as its detection probability.
    """
    random = np.random.default_rng(seed)
    support = model.support
    low, high = np.transpose([support.ends(name) for name in MASS_REDSHIFT])[..., None]
    proposal, spin_map = AdaptiveBins.even(7), SpinMap.of(model, as_hyper(values))

    def propose(size: int) -> tuple[Coordinates, Array, Array]:
        unit, volume = proposal.place(random.random((7, size)))
        points = low + (high - low) * unit[:3]
        points[0] = low[0] * (high[0] / low[0]) ** unit[0]
        spins, spin_volume = spin_map.place(unit[3:], points[1])
        sources = dict(zip(MASS_REDSHIFT, points, strict=True)) | spins
        weights = model.density(sources, values)[:, 0].detach().numpy()
        weights = weights * volume * spin_volume * points[0]
        return sources, weights * keep(sources) if keep else weights, unit

    for _ in range(4):
        _, weights, unit = propose(_PILOT)
        if not weights.sum() > 0:
            raise InputError("The population has no sources to draw at these parameters.")
        proposal = proposal.adapted(unit, weights)
    return accept(lambda size: propose(size)[:2], count, random)


def accept(
    propose: Callable[[int], tuple[Coordinates, Array]], count: int, random: np.random.Generator
) -> Coordinates:
    """`count` independent draws, by rejection from proposals and their importance weights."""
    sources, weights = propose(_PILOT)
    ceiling = np.quantile(weights, 1 - 2 / _PILOT) or weights.max()
    per_draw = ceiling / weights.mean()
    blocks, missing = [np.empty((len(sources), 0))], count
    while missing > 0:
        sources, weights = propose(min(_BLOCK, int(1.1 * per_draw * missing) + 100))
        # The rare point above the ceiling repeats, so that there is no bias.
        copies = (weights / ceiling + random.random(len(weights))).astype(int)
        blocks.append(np.repeat(np.stack(list(sources.values())), copies, axis=1))
        missing -= copies.sum()
    drawn = np.concatenate(blocks, axis=1)
    return dict(zip(sources, drawn[:, random.permutation(drawn.shape[1])[:count]], strict=True))
