"""Training a channel's flows on a table. All members of the ensemble take their steps together."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flowpop.cosmology import Array, Cosmology
from flowpop.data.mergers.tables import Mergers
from flowpop.devices import Device, resolve_device
from flowpop.errors import InputError
from flowpop.files import fingerprint
from flowpop.learning.fit import Schedule, fit
from flowpop.learning.flows import CELLS
from flowpop.population.coordinates import Support
from flowpop.population.synthesis.assessment import Draws, assessed
from flowpop.population.synthesis.batches import Batches, emphasis_on_tails
from flowpop.population.synthesis.emulator import (
    CENTRAL,
    FIRST_RESAMPLED,
    HALF_BLUR,
    Card,
    ChannelEmulator,
)
from flowpop.population.synthesis.evolution import EvolutionFit
from flowpop.population.synthesis.grid import Setting, combinations, conditions_of, faces_around
from flowpop.population.synthesis.rows import Rows
from flowpop.population.synthesis.settings import SynthesisSettings
from flowpop.progress import Progress, silent
from flowpop.weights import kish_size

_BATCH, _LEARNING_RATE = 256, 0.012
# By default a training sees each row about this often, within these numbers of steps.
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 40, 200, 4000
# Events lie at low redshift, where a table has few rows, so a dependence that is only noise does
# much harm. Each condition costs a network this many times the noise of the table's mean gradient.
_LASSO = 0.5
# One merger in this many is kept out of the training.
_HELD_OUT = 10
# By default, the blur makes each peak that holds this share of the mergers at least this wide, in
# ln m and in χ_eff.
_PEAK_SHARE, _LEAST_WIDTH = 0.01, 0.03
# A flow would learn a small table by heart, so the blur is at least this over the number of rows.
_BLUR_TIMES_ROWS = 15
# A histogram is made of this many blurred draws.
_HISTOGRAM_DRAWS = 2**18


def train_channel(
    settings: SynthesisSettings,
    support: Support,
    cosmology: Cosmology,
    folder: Path = Path(),
    *,
    device: Device = None,
    state_file: Path | None = None,
    progress: Progress = silent,
) -> ChannelEmulator:
    """Learn a channel from a table.

    Args:
        settings: The table, and how to train.
        support: The masses and redshifts that the channel is to cover.
        cosmology: The cosmology of the table.
        folder: The folder to which the table's path is relative.
        device: Where to train.
        state_file: A file from which an interrupted training can continue.
        progress: Is told how far the training is.
    """
    device, random = resolve_device(device), np.random.default_rng(settings.seed)
    mergers = settings.load(folder)
    rows = Rows.of(mergers, support, settings.star_formation, cosmology, random)
    chances = _equal_across_settings(rows)
    card = _card(settings, mergers, rows, chances, support)
    count, middles = card.rows_inside, _middle_values(card, rows)
    is_held = (random.permutation(count) % _HELD_OUT == 0)[rows.origin]
    # The Bayesian bootstrap: a resampled table gives each merger a random weight.
    resampled = random.exponential(size=(card.resamples, count))[:, rows.origin]
    multiples = np.vstack([np.ones((FIRST_RESAMPLED, len(chances))), resampled])
    seen = np.vstack([multiples, *(~middle for middle in middles.values())]) * chances * ~is_held

    emulator = ChannelEmulator(card, len(middles), settings.seed)
    conditions = conditions_of(card.settings, rows.settings)
    nodes = conditions_of(card.settings, combinations([one.nodes for one in card.settings]))
    evolution = EvolutionFit(rows, conditions, nodes, support.redshift_max)
    for member, multiple in enumerate(multiples):
        emulator.evolution[member] = torch.from_numpy(evolution(rows.weights * multiple))
    redshift = 2 * emulator.redshift_condition(torch.from_numpy(rows.redshift)) - 1
    batches_with = partial(
        Batches, card, rows.values, np.column_stack([redshift, conditions]), seen, device=device
    )
    flow, generator = emulator.flow.to(device), torch.Generator(device).manual_seed(settings.seed)
    points, *_ = batches_with(np.ones_like(chances)).draw(_HISTOGRAM_DRAWS, generator)
    flow.histograms.copy_(_histograms(points, card))
    batches = batches_with(emphasis_on_tails(card, rows.values, chances))
    # With the same start and the same batches, only the blur tells these two members apart.
    for weights in flow.parameters():
        weights.data[HALF_BLUR] = weights.data[CENTRAL]

    def loss(generator: torch.Generator) -> Tensor:
        points, given, weights = batches.draw(_BATCH, generator)
        logs = flow(points, given) * weights
        return _LASSO / card.effective_rows**0.5 * flow.dependence() - logs.mean(1).sum()

    steps = np.clip(_EPOCHS * card.effective_rows // _BATCH, _FEWEST_STEPS, _MOST_STEPS)
    fit(
        flow,
        loss,
        Schedule(settings.steps or int(steps), _LEARNING_RATE),
        seed=settings.seed,
        state_file=state_file,
        data_key=fingerprint(rows.values, rows.redshift, conditions, seen, card.blur),
        stage=f"Training the flow of {card.source}",
        progress=progress,
    )
    draws = Draws(rows, chances, is_held, middles, random)
    return assessed(emulator.cpu(), draws)


def _histograms(points: Tensor, card: Card) -> Tensor:
    """The density of `points` along each axis. Of N rows, it is smoothed over the nearest √N."""
    edges = np.linspace(0, 1, CELLS + 1)
    middles, share = (edges[1:] + edges[:-1]) / 2, card.effective_rows**-0.5

    def smoothed(values: Array) -> Array:
        counts = np.histogram(values, CELLS, (0, 1))[0] / len(values)
        levels = counts.cumsum() - counts / 2
        low, high = np.quantile(values, np.clip([levels - share, levels + share], 0, 1))
        # A logistic kernel has exponential tails, so no place is left with no density at all.
        widths = ((high - low) / 8).clip(min=0.2 / CELLS)
        kernel = 1 / np.cosh(((middles[:, None] - middles) / widths / 2).clip(-12, 12)) ** 2
        return CELLS * kernel @ (counts / kernel.sum(0))

    return torch.from_numpy(np.apply_along_axis(smoothed, 2, points.mT.double().cpu().numpy()))


def _equal_across_settings(rows: Rows) -> Array:
    """The weights, scaled so that each simulation counts by its rows and not by its yield."""
    group = np.unique(rows.settings, axis=0, return_inverse=True)[1].ravel()
    counts, totals = np.bincount(group), np.bincount(group, rows.weights)
    # Where settings were drawn at random, one has too few rows to show its yield.
    is_grid = len(counts) * _HELD_OUT < rows.origin.max()
    return rows.weights * (counts / totals)[group] if is_grid else rows.weights


def _middle_values(card: Card, rows: Rows) -> dict[str, np.ndarray]:
    """For each setting with three values or more, the rows with the middle fifth of its values."""
    middles = {}
    for setting, column in zip(card.settings, rows.settings.T, strict=True):
        if len(values := np.unique(column)) > 2:
            count = max(len(values) // 5, 1)
            middles[setting.name] = np.isin(column, values[(len(values) - count) // 2 :][:count])
    return middles


def _narrowest(values: Array, chances: Array) -> float:
    """The width of a normal density that is as high as that of `values` (rows, columns) gets."""
    weights, levels = np.repeat(chances, values.shape[1]), np.arange(0, 1, _PEAK_SHARE / 4)
    edges = np.quantile(values.ravel(), levels, weights=weights, method="inverted_cdf")
    return (edges[4:] - edges[:-4]).min() / _PEAK_SHARE / math.sqrt(2 * math.pi)


def _blur(
    settings: SynthesisSettings, rows: Rows, chances: Array, size: float
) -> tuple[float, ...]:
    """The blur in each of the rows' values: as stated, or what a table of this `size` needs."""
    least = min(_BLUR_TIMES_ROWS / size, _LEAST_WIDTH)

    def chosen(stated: float | None, width: float) -> float:
        needed = math.sqrt(max(_LEAST_WIDTH**2 - width**2, least**2))
        return round(needed, 3) if stated is None else stated

    masses, spins = np.hsplit(rows.values, [2])
    # Any lowest mass crowds the light binaries towards q = 1, so a peak in ln q counts only if
    # it is ten times as sharp.
    in_ratio = 10 * _narrowest(np.ptp(masses, axis=1, keepdims=True), chances)
    in_mass = chosen(settings.mass_blur, min(_narrowest(masses, chances), in_ratio))
    in_spin = [chosen(settings.spin_blur, _narrowest(spins, chances))] if spins.size else []
    return in_mass, in_mass, *in_spin


def _card(
    settings: SynthesisSettings, mergers: Mergers, rows: Rows, chances: Array, support: Support
) -> Card:
    named = dict(zip(settings.parameters, rows.settings.T, strict=True))
    for name in (name for name, column in named.items() if not np.ptp(column)):
        raise InputError(
            f"{mergers.source}: {name} is {named[name][0]:g} for every merger inside the support, "
            "so it cannot be a parameter."
        )
    grid = tuple(Setting.of(name, column, len(named)) for name, column in named.items())
    history = ", ".join(f"{name} = {value:g}" for name, value in settings.star_formation)
    columns, size = mergers.columns, kish_size(np.bincount(rows.origin, chances))
    assumptions = {
        f"star formation with {history}": rows.per_volume,
        "the same mass of stars was simulated at each metallicity": "metallicity" in columns
        and not mergers.is_absolute,
        f"{settings.tilts} tilts where the table has none": settings.tilts,
    }
    return Card(
        source=Path(mergers.source).name,
        support=support,
        has_spins=rows.values.shape[1] == 3,
        is_absolute=mergers.is_absolute,
        settings=grid,
        faces=faces_around(grid, rows.settings, mergers.source),
        blur=_blur(settings, rows, chances, size),
        rows=len(mergers.settings),
        rows_inside=rows.origin.max() + 1,
        effective_rows=size,
        assumptions=tuple(text for text, holds in assumptions.items() if holds),
        **settings.model_dump(include={"resamples", "width", "pieces"}),
    )
