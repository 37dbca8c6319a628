"""Drawing random sources from a population model, by rejection sampling from its density."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import lambertw, xlogy

from flowpop.cosmology import Array
from flowpop.data.samples import MASS_REDSHIFT, SPINS
from flowpop.errors import InputError
from flowpop.population.coordinates import EFFECTIVE_SPINS, MAX_SPIN
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, Values, as_hyper

Coordinates = dict[str, Array]
"""Sources, as an array of shape (count,) for each coordinate's name."""


# The number of bins along each axis of a proposal.
_BINS = 128
# The number of trial points from which a proposal is adapted, or the largest weight estimated.
_PILOT = 40_000
# The most points that are proposed at once, which bounds the memory.
_BLOCK = 200_000


@dataclass(frozen=True, eq=False)
class AdaptiveBins:
    """A proposal distribution on the unit cube that can adapt to a density, as in VEGAS.

    Each axis is divided into bins of equal probability. Adapting moves their edges, so that the
    bins become narrow where the density is high.

    Attributes:
        edges: The edges of the bins, of shape (axes, bins + 1).
    """

    edges: Array

    @classmethod
    def even(cls, dimensions: int) -> "AdaptiveBins":
        """The uniform proposal in this many `dimensions`."""
        return cls(np.tile(np.linspace(0, 1, _BINS + 1), (dimensions, 1)))

    @classmethod
    def following(cls, densities: Array) -> "AdaptiveBins":
        """The proposal whose density along each axis is a histogram with cells of equal width.

        `densities` holds the histograms' positive heights, as (axes, cells).
        """
        below = np.pad(densities.cumsum(1), ((0, 0), (1, 0))) / densities.sum(1, keepdims=True)
        shares, cells = (np.linspace(0, 1, n + 1) for n in (_BINS, densities.shape[1]))
        return cls(np.array([np.interp(shares, row, cells) for row in below]))

    def place(self, unit: Array) -> tuple[Array, Array]:
        """Map uniform points `unit`, of shape (axes, count), to points of the proposal.

        Returns:
            The points, (axes, count), and 1 over the proposal's density at each, (count,).
        """
        bins = np.minimum((unit * _BINS).astype(int), _BINS - 1)
        widths = np.take_along_axis(np.diff(self.edges), bins, 1)
        points = np.take_along_axis(self.edges, bins, 1) + widths * (unit * _BINS - bins)
        return points, (widths * _BINS).prod(0)

    def adapted(self, points: Array, weights: Array) -> "AdaptiveBins":
        """A better proposal, from `points` (axes, count) and importance `weights` (count,)."""
        moved = []
        for edges, places in zip(self.edges, points, strict=True):
            sums = np.bincount(np.searchsorted(edges[1:-1], places), weights, _BINS)
            shares = np.pad(sums / weights.sum(), 1, mode="edge")
            shares = np.convolve(shares, [0.25, 0.5, 0.25], mode="valid")
            # The square root damps the step, and the 0.01 keeps some points in empty regions.
            cumulative = np.concatenate([[0], np.cumsum(np.sqrt(shares * _BINS + 0.01))])
            moved.append(np.interp(np.linspace(0, cumulative[-1], _BINS + 1), cumulative, edges))
        return AdaptiveBins(np.array(moved))

    def evened(self, shares: Sequence[float]) -> "AdaptiveBins":
        """The proposal, with each axis mixed with the uniform one in these `shares`."""
        levels = np.linspace(0, 1, _BINS + 1)
        below = levels + np.array(shares)[:, None] * (self.edges - levels)
        pairs = zip(below, self.edges, strict=True)
        return AdaptiveBins(np.array([np.interp(levels, own, edges) for own, edges in pairs]))


@dataclass(frozen=True)
class SpinMap:
    """A map from the four-dimensional unit cube to the spins of both black holes.

    Attributes:
        max_spin: The largest magnitude.
        by_effective_spin: If false, uniform points map to isotropic spins. If true, χ_eff is chosen
            first and then spins that give it. That suits a model of χ_eff, which may favour values
            that isotropic spins almost never have.
        by_precession: With that, spread the points about evenly in χ_p too. Isotropic spins have a
            χ_p below x only about x⁴ of the time, so a model of χ_p would give those huge weights.
    """

    max_spin: float
    by_effective_spin: bool = False
    by_precession: bool = False

    @classmethod
    def of(cls, model: PopulationModel, hyper: Hyper) -> "SpinMap":
        """The map that suits `model`, which is inspected at any valid batch `hyper`."""
        axes = set().union(*model.axes(hyper))
        return cls(
            1.0 if axes & set(SPINS) else MAX_SPIN,
            bool(axes & set(EFFECTIVE_SPINS)),
            "chi_p" in axes,
        )

    def place(self, unit: Array, ratio: Array) -> tuple[Coordinates, Array]:
        """Map points `unit`, (4, count), to spins, for sources with the mass `ratio`, (count,).

        Returns:
            The magnitudes and the tilts' cosines, and 1 over their density, each (count,).
        """
        if not self.by_effective_spin:
            spins = *(self.max_spin * unit[2:]), *(2 * unit[:2] - 1)
            volume = np.full(len(ratio), (2 * self.max_spin) ** 2)
            return dict(zip(SPINS, spins, strict=True)), volume
        # Spins are in units of the largest. χ_eff = 0.4 x + 0.6 x³, for x uniform on [−1, 1], puts
        # more points near 0. `slope` is its derivative with respect to unit[0].
        centred = 2 * unit[0] - 1
        total, slope = (1 + ratio) * (0.4 + 0.6 * centred**2) * centred, 0.8 + 3.6 * centred**2
        low, high = np.maximum((total - 1) / ratio, -1), np.minimum((total + 1) / ratio, 1)
        # An isotropic spin's aligned part x has the density −ln |x|, its "depth".
        start, end = _depth_integral(low), _depth_integral(high)
        second = _with_depth_integral(start + (end - start) * unit[1])
        aligned = np.stack([total - ratio * second, second])
        # Given its aligned part, an isotropic spin's magnitude is uniform in its logarithm.
        depth = -np.log(np.abs(aligned).clip(1e-12, 1))
        power = 3 if self.by_precession else 1
        magnitudes = np.exp(-depth * (1 - unit[2:] ** power))
        spins = *(self.max_spin * magnitudes), *(aligned / magnitudes).clip(-1, 1)
        volume = self.max_spin**2 * (1 + ratio) * slope * (end - start) * depth[0]
        volume *= (power * unit[2:] ** (power - 1)).prod(0)
        return dict(zip(SPINS, spins, strict=True)), volume + 1e-300


def _depth_integral(aligned: Array) -> Array:
    """The integral of −ln |x| from 0 to `aligned`."""
    return aligned - xlogy(aligned, np.abs(aligned))


def _with_depth_integral(values: Array) -> Array:
    """The inverse of `_depth_integral`."""
    branch = lambertw(-np.abs(values).clip(1e-300, 1 - 1e-12) / np.e, -1).real
    return np.sign(values) * np.exp(1 + branch)


def draw_sources(
    model: PopulationModel,
    values: Values,
    count: int,
    seed: int | np.random.Generator = 0,
    *,
    keep: Callable[[Mapping[str, Array]], Array] | None = None,
) -> Coordinates:
    """Draw random mergers from a population.

    Args:
        model: The population model.
        values: One value for each of its hyper-parameters.
        count: The number of mergers.
        seed: A seed, or a NumPy generator.
        keep: A function from sources to the probability of keeping each, such as its detection
            probability. By default all are kept.

    Returns:
        The source-frame primary masses in M☉, mass ratios, redshifts and spins, each (count,).

    Examples:
        >>> model = PopulationModel()
        >>> sources = draw_sources(model, model.prior().sample(1), count=100)
        >>> sources["mass_1_source"].shape
        (100,)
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
    """Draw `count` points by rejection sampling.

    Args:
        propose: A function from a number of points to that many proposals and their importance
            weights.
        count: The number of draws.
        random: The generator of random numbers.
    """
    sources, weights = propose(_PILOT)
    ceiling = np.quantile(weights, 1 - 2 / _PILOT) or weights.max()
    per_draw = ceiling / weights.mean()
    blocks, missing = [np.empty((len(sources), 0))], count
    while missing > 0:
        sources, weights = propose(min(_BLOCK, int(1.1 * per_draw * missing) + 100))
        # The rare point whose weight exceeds the ceiling is repeated, so that there is no bias.
        copies = (weights / ceiling + random.random(len(weights))).astype(int)
        blocks.append(np.repeat(np.stack(list(sources.values())), copies, axis=1))
        missing -= copies.sum()
    drawn = np.concatenate(blocks, axis=1)
    return dict(zip(sources, drawn[:, random.permutation(drawn.shape[1])[:count]], strict=True))
