"""The templates and the range of the statistic for which a model gives p_astro."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from flowpop.cosmology import Array
from flowpop.data.tables import numeric_column
from flowpop.errors import InputError
from flowpop.pastro.templates import TemplateSpace


@dataclass(frozen=True, eq=False)
class Coverage:
    """The range of templates and statistics that a model was fitted to.

    Attributes:
        columns: The names of the template columns.
        space: The part of template space that the triggers fill.
        threshold: The lowest statistic that was fitted.
        slack: How far below `threshold` a candidate may lie. It is then treated as lying on it.
        highest: The highest statistic that was fitted.
        fitted: The numbers of foreground and of background rows that were fitted.
        left_out: The numbers that were not.

    The last three are None for a model saved by flowpop 0.1.0, which did not record them.
    """

    columns: tuple[str, ...]
    space: TemplateSpace
    threshold: float
    slack: float
    highest: float | None = None
    fitted: tuple[int, int] | None = None
    left_out: tuple[int, int] | None = None

    def describe(self) -> str:
        """One sentence on the range that was fitted and the rows that were left out."""
        if self.fitted is None or self.left_out is None:
            return f"p_astro is fitted to statistics from {self.threshold:g}."
        return (
            f"p_astro is fitted to {sum(self.fitted):,} triggers with statistics from "
            f"{self.threshold:g} to {self.highest:g}; {sum(self.left_out):,} rows are left out "
            f"({self.left_out[0]:,} foreground, {self.left_out[1]:,} background)."
        )

    def read(self, candidates: pd.DataFrame, source: str) -> tuple[Array, Array]:
        """Take the templates, (rows, columns), and the statistics, (rows,), from `candidates`.

        Raises:
            InputError: Naming `source`, if a candidate is quieter than the fitted triggers.
        """
        statistic = numeric_column(candidates, "statistic", source)
        templates = np.column_stack(
            [numeric_column(candidates, name, source) for name in self.columns]
        )
        if (quiet := np.flatnonzero(statistic < self.threshold - self.slack)).size:
            name = candidates["name"].iloc[quiet[0]] if "name" in candidates else "a candidate"
            raise InputError(
                f"{source}: {name} has statistic {statistic[quiet[0]]:g}, "
                f"below the triggers' threshold of {self.threshold:g}, where p_astro is unknown "
                f"({len(quiet)} of {len(statistic)} rows are). Quieter triggers are absent, vetoed "
                "or missing from one file. Remove these candidates, or use triggers that reach "
                "lower; least_statistic (--least-statistic) sets the threshold by hand."
            )
        return templates, np.maximum(statistic, self.threshold)
