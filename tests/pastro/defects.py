"""What real searches do to their trigger tables. None of it changes a candidate's true p_astro.

Each defect takes and returns (foreground, background, candidates), for triggers cut at 60.
"""

import numpy as np
import pandas as pd


def _with_copies(table, rows, statistic, rng):
    copies = table.iloc[rng.integers(len(table), size=rows)]
    return pd.concat([table, copies.assign(statistic=statistic)], ignore_index=True)


def vetoed(foreground, background, candidates):
    """1% of each class has a statistic near −100,000."""
    rng = np.random.default_rng(1)
    tables = [
        _with_copies(table, len(table) // 100, rng.normal(-1e5, 10, len(table) // 100), rng)
        for table in (foreground, background)
    ]
    return *tables, candidates


def stray(foreground, background, candidates):
    """One row of each class has statistic 0."""
    rng = np.random.default_rng(2)
    return *(_with_copies(table, 1, 0.0, rng) for table in (foreground, background)), candidates


def faded(foreground, background, candidates):
    """No hard cut: each class's density at 60 fades out over some tens below it."""
    rng, tables = np.random.default_rng(3), []
    for table in foreground, background:
        edge = table[table["statistic"].between(60, 60.5)]
        rows = round(len(edge) / 0.5 * 10)
        copies = _with_copies(edge, rows, 60 - rng.exponential(10, rows), rng)[len(edge) :]
        tables.append(pd.concat([table, copies], ignore_index=True))
    return *tables, candidates


def trailing(foreground, background, candidates):
    """No hard cut: a further 30% of each class trails off below 60, with a jump in density."""
    rng, tables = np.random.default_rng(4), []
    for table in foreground, background:
        rows = round(0.3 * len(table))
        tables.append(_with_copies(table, rows, 60 - rng.exponential(15, rows), rng))
    return *tables, candidates


def two_cuts(*tables):
    """The cut is 60 below chirp mass 20, and 66 above."""
    return tuple(t[(t["chirp_mass"] < 20) | ~t["statistic"].between(60, 66)] for t in tables)


def rescaled(*tables):
    """The statistic is ln(ρ̃² − 59.9), continued downwards as a straight line from 60."""
    return tuple(
        table.assign(
            statistic=np.log(np.maximum(table["statistic"], 60) - 59.9)
            + np.minimum(table["statistic"] - 60, 0)
        )
        for table in tables
    )


def all_at_once(*tables):
    """Vetoed and stray rows, a fade, two cuts and another scale."""
    return rescaled(*vetoed(*stray(*faded(*two_cuts(*tables)))))


def sloping_cut(*tables):
    """The cut steps from 60 to 64 along a line that slopes across chirp mass and spin."""
    return tuple(
        t[(np.log(t["chirp_mass"] / 25) < 2 * t["chi_eff"]) | (t["statistic"] > 64)] for t in tables
    )


def soft_cuts(*tables):
    """Triggers fade in over a few units, at 60 for light templates and at 66 for heavy ones."""
    rng = np.random.default_rng(5)
    return tuple(
        t[t["statistic"] > 60 + 1.4 * np.log(t["chirp_mass"] / 3) + rng.normal(0, 1, len(t))]
        for t in tables
    )


def overflowed(foreground, background, candidates):
    """0.5% of each class has the statistic 999,999."""
    rng = np.random.default_rng(6)
    tables = [_with_copies(t, len(t) // 200, 999_999.0, rng) for t in (foreground, background)]
    return *tables, candidates


def rounded(*tables):
    """The statistic is written to the nearest 0.1."""
    return tuple(table.round({"statistic": 1}) for table in tables)


DEFECTS = {
    defect.__name__: defect
    for defect in (
        *(vetoed, stray, faded, trailing, two_cuts, rescaled, all_at_once),
        *(sloping_cut, soft_cuts, overflowed, rounded),
    )
}
