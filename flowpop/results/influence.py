"""How far each event moves the posterior: leave-one-out by reweighting, or by running again."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from flowpop.cosmology import Array
from flowpop.errors import InputError
from flowpop.progress import Progress, silent
from flowpop.results.cross_validation import without_event
from flowpop.results.result import Result


def leave_one_out(
    result: Result, rerun: Callable[[str], Result] | None = None, progress: Progress = silent
) -> pd.DataFrame:
    """A row for each event, with the shift of each parameter's mean when it is left out.

    Args:
        result: The result with every event.
        rerun: Gives the result without the named event. It is called where reweighting cannot be
            trusted. Without it, the `method` of such a row is "unreliable".
        progress: Is told how far the work is.

    Returns:
        The rows, with the most influential event first. `shift_NAME` is the mean with the event
        minus the mean without it, in posterior standard deviations.
    """
    names = result.single_events["name"]
    if len(names) < 2:
        raise InputError("Leaving an event out needs at least two events.")
    mean, spread = _moments(result, result.weights)
    rows = []
    for index, name in enumerate(names):
        progress("Leaving events out", index / len(names))
        weights, fraction, even = without_event(result, index)
        method, without = "reweighted" if even else "unreliable", _moments(result, weights)[0]
        if rerun and not even:
            other = rerun(name)
            method = "rerun" if other.certificate.passed else f"rerun, {other.certificate.status}"
            without = _moments(other, other.weights)[0]
        # A derived column may be constant, and its spread then only rounding.
        moved = np.where(spread > 1e-9 * np.abs(mean), (mean - without) / spread, 0)
        shifts = pd.Series(moved, index=list(result.draws))
        most = shifts.abs().idxmax()
        head = {"name": name, "influence": abs(shifts[most]), "parameter": most, "method": method}
        rows.append(head | {"ess_fraction": fraction} | shifts.add_prefix("shift_").to_dict())
    progress("Leaving events out", 1.0)
    return pd.DataFrame(rows).sort_values("influence", ascending=False, ignore_index=True)


def _moments(result: Result, weights: Array) -> tuple[Array, Array]:
    draws = np.stack(list(result.draws.values()), axis=1)
    mean = np.average(draws, axis=0, weights=weights)
    return mean, np.sqrt(np.average((draws - mean) ** 2, axis=0, weights=weights)) + 1e-300
