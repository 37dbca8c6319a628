"""Pairing listed events with their posteriors: by exact name, or else by time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import pandas as pd

from flowpop.data.columns import numbers
from flowpop.data.event_lists import event_time
from flowpop.data.posterior_files import Posterior, open_posterior
from flowpop.data.times import NAME_TOLERANCE_S
from flowpop.errors import InputError

_NAMES_SHOWN = 20


def match_posteriors(
    table: pd.DataFrame, posteriors: list[Posterior], labels: Sequence[str], source: str, place: str
) -> list[Posterior]:
    """One posterior for each row. A `posterior` cell names its group or its file."""
    rows = table.to_dict("records")
    matches = _match(rows, posteriors)
    if not all(matches):
        matches = _match(rows, [_with_sampled_time(each, labels) for each in posteriors])
    if absent := [row["name"] for row, found in zip(rows, matches, strict=True) if not found]:
        unused = {each.name for each in posteriors} - {f.name for found in matches for f in found}
        close = get_close_matches(absent[0], unused, n=1, cutoff=0.85)
        more = f" and {len(absent) - _NAMES_SHOWN} more" if len(absent) > _NAMES_SHOWN else ""
        raise InputError(
            f"{place} has no posterior for {len(absent)} of the {len(rows)} events that {source} "
            f"selects: {', '.join(absent[:_NAMES_SHOWN])}{more}."
            + (f" Is {absent[0]} meant to be {close[0]}?" if close else "")
        )
    chosen: dict[Posterior, str] = {}
    for row, found in zip(rows, matches, strict=True):
        # Of a release's two files for an event, the one that was not resampled has more samples.
        if len({each.path.name.replace("nocosmo", "cosmo") for each in found}) == 1:
            found = [each for each in found if "nocosmo" in each.path.name] or found
        if len(found) > 1:
            raise InputError(
                f"{source}: event {row['name']} has {len(found)} posteriors, such as in "
                f"{found[0].path} and {found[1].path}. Name its file in a column 'posterior'."
            )
        if found[0] in chosen:
            raise InputError(
                f"{source}: {chosen[found[0]]} and {row['name']} are one event, listed twice: "
                f"both match {found[0].name} in {found[0].path}."
            )
        chosen[found[0]] = row["name"]
    return list(chosen)


def _match(rows: list[dict], posteriors: list[Posterior]) -> list[list[Posterior]]:
    by_name = defaultdict(list)
    for posterior in posteriors:
        by_name[posterior.name].append(posterior)
    times = np.array([each.gps for each in posteriors], dtype=float)

    def candidates(row: dict) -> list[Posterior]:
        time = event_time(row)
        found = by_name.get(row["name"], [])
        if time is not None:
            near = (posteriors[i] for i in np.flatnonzero(np.abs(times - time) < NAME_TOLERANCE_S))
            # Within one file, a name settles it.
            found = found + [each for each in near if all(each.path != f.path for f in found)]
        alias = row.get("posterior")
        if not isinstance(alias, str) or not alias:
            return found
        in_file = [each for each in posteriors if each.path.as_posix().endswith(f"/{alias}")]
        if len(in_file) > 1:
            return [each for each in found if each in in_file]
        return in_file or by_name.get(alias, [])

    return [candidates(row) for row in rows]


def _with_sampled_time(posterior: Posterior, labels: Sequence[str]) -> Posterior:
    if posterior.gps is not None or posterior.layout in ("flowpop", "CogwheelPop"):
        return posterior
    with open_posterior(posterior, labels) as (columns, _):
        if "geocent_time" not in columns:
            return posterior
        time = np.median(numbers(columns, "geocent_time", str(posterior.path)))
    return replace(posterior, gps=float(time))
