"""Drawing sources from any population, using nothing but its density."""

from collections.abc import Callable, Mapping

import numpy as np

from flowpop.cosmology import Array
from flowpop.data.samples import MASS_REDSHIFT, SPINS
from flowpop.errors import InputError
from flowpop.population.model import PopulationModel, Values
from flowpop.population.spins import MAX_SPIN

Coordinates = dict[str, Array]

_BINS = 64
_PILOT = 40_000
_BLOCK = 200_000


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
    ends = [(support.mass_min, support.mass_max), (support.mass_min / support.mass_max, 1)]
    top = MAX_SPIN if model.has_isotropic_spins else 1
    ends += [(0, support.redshift_max), (0, top), (0, top), (-1, 1), (-1, 1)]
    edges = np.array([np.linspace(low, high, _BINS + 1) for low, high in ends])
    edges[0] = np.geomspace(*ends[0], _BINS + 1)

    def propose(size: int) -> tuple[Coordinates, Array, np.ndarray]:
        bins = random.integers(_BINS, size=(len(edges), size))
        widths = np.take_along_axis(np.diff(edges), bins, 1)
        points = np.take_along_axis(edges, bins, 1) + widths * random.random(bins.shape)
        sources = dict(zip((*MASS_REDSHIFT, *SPINS), points, strict=True))
        weights = model.density(sources, values)[:, 0].detach().numpy() * widths.prod(0)
        return sources, weights * keep(sources) if keep else weights, bins

    for _ in range(4):
        _, weights, bins = propose(_PILOT)
        if not weights.sum() > 0:
            raise InputError("The population has no sources to draw at these parameters.")
        edges = np.array([adapt_edges(*axis, weights) for axis in zip(edges, bins, strict=True)])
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


def adapt_edges(edges: Array, bins: np.ndarray, weights: Array) -> Array:
    """Move the edges towards equal shares of the weight, leaving no region unvisited."""
    count = len(edges) - 1
    shares = np.bincount(bins, weights, count) / weights.sum()
    shares = np.convolve(np.pad(shares, 1, mode="edge"), [0.25, 0.5, 0.25], mode="valid")
    cumulative = np.concatenate([[0], np.cumsum(np.sqrt(shares * count + 0.01))])
    return np.interp(np.linspace(0, cumulative[-1], count + 1), cumulative, edges)
