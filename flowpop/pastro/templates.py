"""Which columns describe a template, and the part of template space that the triggers cover."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.spatial import KDTree

from flowpop.cosmology import Array
from flowpop.data.triggers import Triggers
from flowpop.errors import InputError

logger = logging.getLogger(__name__)

MAX_COLUMNS = 12
"""The most columns that a template may have."""

_USUAL = ("chirp_mass", "mass_ratio", "chi_eff")
# Words that mark a column as bookkeeping or as a measure of loudness.
_NOT_TEMPLATE = re.compile(
    r"(^|_)(statistic|stat|weight|name|reference|unnamed|id|idx|index|row|number|hash|label|run|"
    r"ifos?|t?gps\w*|(?<!chirp_)time|tc|\w*slides?|lag|shift|i?far|fap|p_?astro|snr\w*|rho\w*|"
    r"chisq|chi2|score|rank\w*|likelihood|lnl|inj\w*|true|distance|redshift)($|_)"
)
# A column whose values all exceed this, a GPS time in 1999, is taken to hold times.
_EARLIEST_GPS = 6e8
# A column whose rank correlation with the statistic exceeds this is a measure of loudness.
_MAX_CORRELATION = 0.9
# The most templates that are kept to mark where the triggers lie.
_ANCHORS = 20_000
# A value is an outlier if it lies this many times the column's range beyond that range, which is
# measured without the fraction `_OUTLIER_QUANTILE` at each end.
_OUTLIER_FACTOR = 5
_OUTLIER_QUANTILE = 1e-3


def template_columns(sets: Sequence[Triggers]) -> tuple[str, ...]:
    """Choose the template columns: the numeric ones that all trigger `sets` share.

    Times, counters and measures of loudness are left out.

    Raises:
        InputError: If there are none, or a set seems to lack or misspell one.
    """
    eligible = [[name for name in s.table if _may_be_template(s.table[name])] for s in sets]
    shared = tuple(name for name in eligible[-1] if all(name in names for names in eligible))
    others = sorted({name for names in eligible for name in names} - set(shared))
    for triggers, names in zip(sets, eligible, strict=True):
        for name in (name for name in others if name not in names):
            close = get_close_matches(name, set(names) - set(shared), n=1, cutoff=0.8)
            if close or name in _USUAL:
                hint = f" Is '{close[0]}' meant?" if close else ""
                raise InputError(
                    f"{triggers.source} lacks the other triggers' column '{name}'.{hint} Give "
                    "every file the same template columns, or name the ones to use."
                )
        _refuse_loudness(triggers, shared)
    if not shared:
        sources = " and ".join(triggers.source for triggers in sets)
        raise InputError(f"{sources} share no template column, such as {', '.join(_USUAL)}.")
    unused = sorted({str(name) for triggers in sets for name in triggers.table} - set(shared))
    unused = [name for name in unused if name not in ("statistic", "weight")]
    ignored = f" Not used: {', '.join(unused)}." if unused else ""
    logger.info("Template columns: %s.%s", ", ".join(shared), ignored)
    return shared


def _may_be_template(column: pd.Series) -> bool:
    if _NOT_TEMPLATE.search(re.sub(r"\W", "_", str(column.name).lower())):
        return False
    if column.name in _USUAL:
        return True
    values = pd.to_numeric(column.iloc[:1000], errors="coerce").dropna().astype(float)
    is_counter = values.is_unique and (values % 1 == 0).all()
    return not is_counter and values.min() < _EARLIEST_GPS


def _refuse_loudness(triggers: Triggers, names: Sequence[str]) -> None:
    rows = triggers.table.iloc[:: max(1, len(triggers) // _ANCHORS)]
    ranks = rows[[*names, "statistic"]].apply(pd.to_numeric, errors="coerce").rank()
    correlation = ranks.corr()["statistic"].abs()
    for name in names:
        if correlation[name] > _MAX_CORRELATION and len(rows) > 20:
            raise InputError(
                f"{triggers.source}: column '{name}' follows the statistic, so it is no template "
                "parameter. Remove it, or name the template columns to use."
            )


@dataclass(frozen=True, eq=False)
class TemplateSpace:
    """The region that the triggers' templates fill, with standardised coordinates on it.

    Its methods take templates as (rows, columns). Its arrays are (columns,) unless stated.

    Attributes:
        logarithmic: Which columns are replaced by their logarithms. The next four refer to the
            values after that.
        low: The lowest value of each column among the triggers.
        high: The highest.
        mean: The mean, which standardising subtracts.
        scale: The standard deviation, which standardising divides by.
        anchors: A sample of the triggers' standardised templates, as (anchors, columns).
        reach: One number. A template farther than this from every anchor lies in a gap.
    """

    logarithmic: NDArray[np.bool_]
    low: Array
    high: Array
    mean: Array
    scale: Array
    anchors: NDArray[np.float32]
    reach: Array

    @classmethod
    def covering(cls, *classes: Array) -> "TemplateSpace":
        """The space that covers the templates of all `classes`, each (rows, columns)."""
        templates = _clip_outliers(np.concatenate(classes))
        positive = templates.min(0) > 0
        logs = np.log(np.where(positive, templates, 1))
        logarithmic = positive & (_skewness(logs) < _skewness(templates))
        values = np.where(logarithmic, logs, templates)
        low, high, mean = values.min(0), values.max(0), values.mean(0)
        scale = np.where(high > low, values.std(0), 1.0)
        rng = np.random.default_rng(0)
        parts = np.split((values - mean) / scale, np.cumsum([len(part) for part in classes])[:-1])
        distinct = [rng.permutation(np.unique(part, axis=0))[: _ANCHORS // 2] for part in parts]
        anchors = np.unique(np.concatenate(distinct).astype(np.float32), axis=0)
        gaps = KDTree(anchors).query(anchors, k=2)[0][:, 1]
        reach = np.array(1.5 * np.quantile(gaps, 0.999) if len(anchors) > 1 else 0.0)
        return cls(logarithmic, low, high, mean, scale, anchors, reach)

    def _values(self, templates: Array) -> Array:
        logs = np.log(np.maximum(templates, np.finfo(float).tiny))
        return np.where(self.logarithmic, logs, templates)

    def features(self, templates: Array) -> Array:
        """Standardise `templates`. One beyond the triggers' range is moved to its edge."""
        return (self._values(templates).clip(self.low, self.high) - self.mean) / self.scale

    def unit_box(self, templates: Array) -> tuple[Array, Array]:
        """Map `templates` to the unit box, leaving out columns that never vary.

        Returns:
            The points, and the log of the map's Jacobian, (rows,), which is −inf outside the box.
        """
        values, varies = self._values(templates), self.high > self.low
        span = np.where(varies, self.high - self.low, 1.0)
        points = ((values - self.low) / span)[:, varies]
        log_jacobian = -(np.log(span) + values * (self.logarithmic & varies)).sum(1)
        inside = ((values >= self.low) & (values <= self.high)).all(1)
        return points.clip(0, 1), np.where(inside, log_jacobian, -np.inf)

    def from_features(self, features: Array) -> Array:
        """The templates that have these standardised `features`."""
        values = features * self.scale + self.mean
        return np.exp(values, out=values, where=self.logarithmic)

    def from_unit_box(self, points: Array) -> Array:
        """The templates at `points` of the unit box: the inverse of `unit_box`."""
        values, varies = np.tile(self.low, (len(points), 1)), self.high > self.low
        values[:, varies] += points * (self.high - self.low)[varies]
        return np.exp(values, out=values, where=self.logarithmic)

    def outside(self, templates: Array) -> NDArray[np.bool_]:
        """Which `templates` lie beyond a column's range or in a gap, as (rows,) booleans."""
        values, margin = self._values(templates), 1e-3 * (self.high - self.low) + 1e-6
        beyond = ((values < self.low - margin) | (values > self.high + margin)).any(1)
        return beyond | (KDTree(self.anchors).query(self.features(templates))[0] > self.reach)


def _clip_outliers(templates: Array) -> Array:
    """Move to the edge of each column the few values that would spoil its scale."""
    low, high = np.quantile(templates, [_OUTLIER_QUANTILE, 1 - _OUTLIER_QUANTILE], axis=0)
    # A positive column may span decades, and an outlying zero must not rule out its logarithm.
    floor = np.where(low > 0, low / _OUTLIER_FACTOR, low - _OUTLIER_FACTOR * (high - low))
    is_usual = (templates >= floor) & (templates <= high + _OUTLIER_FACTOR * (high - low)) | (
        high == low
    )
    lowest, highest = (
        np.where(is_usual, templates, high).min(0),
        np.where(is_usual, templates, low).max(0),
    )
    return templates.clip(lowest, highest)


def _skewness(values: Array) -> Array:
    centred = values - values.mean(0)
    return np.abs((centred**3).mean(0)) / (centred.std(0) ** 3 + 1e-300)
