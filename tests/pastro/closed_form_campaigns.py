"""Mock searches whose p_astro is known exactly, each awkward in its own way."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats


@dataclass(frozen=True)
class Process:
    """`shape` is an unnormalised density on the unit box; `law` lists (share, ρ̃² distribution)."""

    count: float
    shape: Callable
    law: Callable


@dataclass(frozen=True)
class Search:
    """`templates` maps the unit box to named columns. Draws come from the points of `bank`."""

    bank: np.ndarray
    templates: Callable
    threshold: float
    foreground: Process
    background: Process
    rows: tuple[int, int]
    thinning: Callable = lambda u: np.ones(len(u))

    def draw(self, process, rows, rng, thinning=lambda u: 1.0):
        """Triggers, and their points in the unit box."""
        chance = process.shape(self.bank) / process.shape(self.bank).sum()
        kept = (chance * thinning(self.bank)).sum()
        points = rng.choice(self.bank, rows, p=chance * thinning(self.bank) / kept)
        statistic, lot = np.zeros(rows), rng.random(rows)
        for share, law in process.law(points):
            values = law.isf(rng.random(rows) * law.sf(self.threshold))
            statistic = np.where((lot >= 0) & (lot < share), values, statistic)
            lot = lot - share
        weight = process.count * kept / rows / thinning(points)
        columns = {**self.templates(points), "statistic": statistic, "weight": weight}
        return pd.DataFrame(columns), points

    def rate(self, process, points, statistic):
        density = sum(
            share * law.pdf(statistic) / law.sf(self.threshold)
            for share, law in process.law(points)
        )
        return process.count * process.shape(points) / process.shape(self.bank).mean() * density

    def triggers(self, seed=0, size=1.0):
        rng = np.random.default_rng(seed)
        return (
            self.draw(self.foreground, int(self.rows[0] * size), rng, self.thinning)[0],
            self.draw(self.background, int(self.rows[1] * size), rng)[0],
        )

    def candidates(self, rows=4000, seed=1000):
        """Candidates in their natural mix, and their true p_astro."""
        rng = np.random.default_rng(seed)
        signals = round(rows / (1 + self.background.count / self.foreground.count))
        tables, points = zip(
            self.draw(self.foreground, signals, rng),
            self.draw(self.background, rows - signals, rng),
            strict=True,
        )
        table = pd.concat(tables, ignore_index=True).drop(columns="weight")
        table.insert(0, "name", [f"C{row}" for row in range(rows)])
        signal, noise = (
            self.rate(process, np.concatenate(points), table["statistic"].to_numpy())
            for process in (self.foreground, self.background)
        )
        return table, signal / (signal + noise)


def _box(points, dimensions):
    return np.random.default_rng(7).random((points, dimensions))


def _bump(x, centre, width):
    return np.exp(-0.5 * ((x - centre) / width) ** 2)


def edges():
    """A triangular bank, a cut-off in the signals' mass, unequal weights, power-law glitches."""

    def noise(u):
        glitches = 0.002 + 0.1 * u[:, 0] ** 3
        core = stats.chi2(4 + 6 * u[:, 1])
        return [(1 - glitches, core), (glitches, stats.pareto(7, scale=36))]

    box = _box(400_000, 2)
    return Search(
        box[box[:, 1] < box[:, 0]],
        lambda u: {"mass_1": 4 * 60 ** u[:, 0], "mass_2": 4 * 60 ** u[:, 1]},
        36.0,
        Process(
            60,
            lambda u: (
                (np.exp(-3 * (u[:, 0] - u[:, 1])) + 3 * _bump(u[:, 0], 0.5, 0.04))
                * np.where(u[:, 0] < 0.75, 1, 0.05)
            ),
            lambda u: [(1, stats.pareto(1.1 + 1.2 * u[:, 0], scale=36))],
        ),
        Process(400, lambda u: np.exp(-2 * u[:, 0]) + _bump(u[:, 0], 1, 0.15), noise),
        (20_000, 70_000),
        thinning=lambda u: np.where(u[:, 0] < 0.6, 1.0, 6.0),
    )


def bank():
    """300 discrete templates in four columns, each with its own noise rate; a Gaussian tail."""

    def noise(u):
        glitches = 0.15 * _bump(u[:, 0], 0, 0.2)
        return [(1 - glitches, stats.rayleigh(scale=1.5)), (glitches, stats.expon(scale=1.5))]

    return Search(
        _box(300, 4),
        lambda u: {
            "duration": 0.1 * 500 ** u[:, 0],
            "eta": 0.05 + 0.2 * u[:, 1],
            "spin1z": 2 * u[:, 2] - 1,
            "spin2z": 2 * u[:, 3] - 1,
        },
        7.0,
        Process(
            50,
            lambda u: (
                _bump(u[:, 0], 0.3, 0.3) * (0.2 + u[:, 1]) * _bump(u[:, 2:].mean(1), 0.5, 0.2)
            ),
            lambda u: [(1, stats.pareto(3, scale=7))],
        ),
        Process(50, lambda u: np.exp(0.5 * np.sin(1e4 * u[:, 0])), noise),
        (15_000, 25_000),
    )


def turnover():
    """One column and few triggers; signals peak above the threshold; a bump of loud glitches."""
    return Search(
        _box(200_000, 1),
        lambda u: {"chi_eff": 2 * u[:, 0] - 1},
        20.0,
        Process(
            30,
            lambda u: 0.05 + _bump(u[:, 0], 0.55, 0.12),
            lambda u: [(1, stats.invgamma(2.5, scale=90))],
        ),
        Process(
            100,
            lambda u: 1 + 4 * (u[:, 0] - 0.5) ** 2,
            lambda u: [(0.97, stats.expon(scale=2 + u[:, 0])), (0.03, stats.norm(40, 8))],
        ),
        (5_000, 15_000),
    )


SEARCHES = {"edges": edges, "bank": bank, "turnover": turnover}


def _sums_over_a_bank(model, steps=200):
    templates = model.coverage.space.from_features(model.bank.templates)
    low, high = model.coverage.threshold, model.coverage.highest
    edges = low + (high - low) * np.r_[0, np.geomspace(1e-4, 1, steps)]
    table = pd.DataFrame(np.repeat(templates, steps, axis=0), columns=model.coverage.columns)
    table["statistic"] = np.tile((edges[1:] + edges[:-1]) / 2, len(templates))
    return np.array(
        [r.reshape(-1, steps).sum(0) @ np.diff(edges) for r in model.rate_densities(table)]
    )


def integrals(model, points=2**16):
    """A model's two rate densities, integrated over template and ρ̃² by quasi-Monte Carlo."""
    space, threshold = model.coverage.space, model.coverage.threshold
    if model.bank is not None:
        return _sums_over_a_bank(model)
    u = stats.qmc.Sobol(len(space.low) + 1, seed=0).random(points)
    values = space.low + u[:, 1:] * (space.high - space.low)
    templates = np.where(space.logarithmic, np.exp(values), values)
    volume = np.prod((space.high - space.low) * np.where(space.logarithmic, templates, 1), axis=1)
    volume *= 0.1 * threshold / (1 - u[:, 0]) ** 2
    table = pd.DataFrame(templates, columns=model.coverage.columns)
    table["statistic"] = threshold * (1 + 0.1 * u[:, 0] / (1 - u[:, 0]))
    return np.array([(rate * volume).mean() for rate in model.rate_densities(table)])
