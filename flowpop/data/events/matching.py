"""Pairing listed events with their posteriors: by exact name, or else by time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from unicodedata import normalize

import numpy as np
import pandas as pd

from flowpop.data.conversions.times import NAME_TOLERANCE_S
from flowpop.data.events.event_lists import event_time
from flowpop.data.events.posterior_files import (
    FoundPosteriors,
    PosteriorPlace,
    name_of_path,
    sampled_time,
)
from flowpop.data.posterior_layouts import LABELLED, PLAIN_TABLE, UnclearLabel
from flowpop.data.reading.containers import Unrecognised, open_file
from flowpop.errors import InputError, listing

_NAMES_SHOWN = 20


def have_posteriors(
    table: pd.DataFrame, offered: FoundPosteriors, labels: Sequence[str], source: str
) -> np.ndarray:
    """Which events of `table` have a posterior, as booleans. See `match_posteriors`."""
    timed = [_with_sampled_time(each, labels) for each in offered.places]
    return np.array([bool(found) for found in _match(table.to_dict("records"), timed, source)])


def match_posteriors(
    table: pd.DataFrame, offered: FoundPosteriors, labels: Sequence[str], source: str, place: str
) -> list[PosteriorPlace]:
    """Find the posterior of each event in a table.

    Args:
        table: The events. A column `posterior` may name an event's group, file or analysis, and
            a column `label` its analysis.
        offered: The posteriors to choose from.
        labels: The preferred analyses, for reading an event's time from its samples.
        source: What error messages call the table.
        place: What they call the posteriors' files or folders.

    Returns:
        One posterior for each row, in order.

    Raises:
        InputError: If an event has no posterior or several, or two events match the same one.
    """
    rows, posteriors = table.to_dict("records"), offered.places
    matches = _match(rows, posteriors, source)
    if not all(matches):
        matches = _match(rows, [_with_sampled_time(each, labels) for each in posteriors], source)
    if absent := [row["name"] for row, found in zip(rows, matches, strict=True) if not found]:
        unused = {each.name for each in posteriors} - {f.name for found in matches for f in found}
        close = get_close_matches(absent[0], unused, n=1, cutoff=0.85)
        unread = [why for path, why in offered.passed_over.items() if name_of_path(path) in absent]
        raise InputError(
            f"{place} has no posterior for {len(absent)} of the {len(rows)} events that {source} "
            f"selects: {listing(absent, _NAMES_SHOWN)}."
            + (f" Is {absent[0]} meant to be {close[0]}?" if close else "")
            + (f" {unread[0]}" if unread else "")
        )
    chosen: dict[PosteriorPlace, str] = {}
    for row, found in zip(rows, matches, strict=True):
        # bilby and PESummary also write their samples as bare tables, beside the full result.
        found = [each for each in found if each.layout != PLAIN_TABLE] or found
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
        label = found[0].label if pd.isna(row.get("label")) or not row["label"] else row["label"]
        chosen[replace(found[0], label=str(label))] = row["name"]
    return list(chosen)


def _match(
    rows: list[dict], posteriors: list[PosteriorPlace], source: str
) -> list[list[PosteriorPlace]]:
    by_name = defaultdict(list)
    for posterior in posteriors:
        for name in {posterior.name, posterior.key}:
            # macOS stores an accent in a file's name as a character of its own.
            by_name[normalize("NFC", name)].append(posterior)
    times = np.array([each.gps for each in posteriors], dtype=float)
    by_time = np.argsort(times)
    times = times[by_time]

    def candidates(row: dict) -> list[PosteriorPlace]:
        time = event_time(row)
        found = by_name.get(normalize("NFC", row["name"]), [])
        if time is not None:
            first = times.searchsorted(time - NAME_TOLERANCE_S, "right")
            last = times.searchsorted(time + NAME_TOLERANCE_S)
            near = [posteriors[index] for index in sorted(by_time[first:last])]
            if near and found and found[0].gps and not set(near) & set(found):
                raise InputError(
                    f"{source}: event {row['name']} is listed at GPS {time:.1f}, which is the time "
                    f"of {near[0].name}. Correct its name or its gps."
                )
            # A match by time counts only in files where no name matches.
            found = found + [each for each in near if all(each.path != f.path for f in found)]
        alias = row.get("posterior")
        if not isinstance(alias, str) or not alias:
            return found
        in_file = [each for each in posteriors if each.path.as_posix().endswith(f"/{alias}")]
        if len(in_file) > 1:
            return [each for each in found if each in in_file]
        analyses = [replace(each, label=alias) for each in found if each.layout in LABELLED]
        return in_file or by_name.get(alias) or analyses

    return [candidates(row) for row in rows]


def _with_sampled_time(place: PosteriorPlace, labels: Sequence[str]) -> PosteriorPlace:
    """A file of one event, with the median of its sampled times if its name tells none."""
    if place.gps is not None or place.key:
        return place
    with open_file(place.path) as file:
        try:
            return replace(place, gps=sampled_time(place.read(file, labels), place.source))
        except UnclearLabel as error:
            # The event's row may yet name an analysis, and all have the same time.
            return _with_sampled_time(place, error.labels)
        except Unrecognised:
            return place
