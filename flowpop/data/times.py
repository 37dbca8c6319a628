"""GPS times of event names and of observing runs."""

import re
from collections.abc import Sequence
from datetime import datetime

import numpy as np
from numpy.typing import NDArray

from flowpop.cosmology import Array

Spans = tuple[tuple[float, float], ...]

SECONDS_PER_YEAR = 31_557_600
GPS_NAMES = ("gps", "gps_time", "gpstime", "gps_s", "geocent_time", "time_geocenter")
# Closer times than this are one event's.
SAME_EVENT_S = 0.15
# A name gives its time only to the second, and catalogues round it either way.
NAME_TOLERANCE_S = 1.5
# A letter after the date, as in GW170817A, marks another event of that day.
EVENT_NAME = re.compile(r"GW\d{6}(?:_\d{6}|[A-Za-z](?![A-Za-z]))?(?!\d)")
OBSERVING_RUNS = {
    "O1": (1126051217.0, 1137254417.0),
    "O2": (1164556817.0, 1187733618.0),
    "O3a": (1238166018.0, 1253977218.0),
    "O3b": (1256655618.0, 1269363618.0),
    "O4a": (1368975618.0, 1389456018.0),
    "O4b": (1396969218.0, 1422118818.0),
}

# Events that also go by their date alone, and their UTC time of day.
_SHORT_NAMES = {
    "GW150914": "095045",
    "GW151012": "095443",
    "GW151226": "033853",
    "GW170104": "101158",
    "GW170608": "020116",
    "GW170729": "185629",
    "GW170809": "082821",
    "GW170814": "103043",
    "GW170817": "124104",
    "GW170818": "022509",
    "GW170823": "131358",
    "GW190412": "053044",
    "GW190425": "081805",
    "GW190521": "030229",
    "GW190814": "211039",
    "GW200105": "162426",
    "GW200115": "042309",
    "GW230529": "181500",
}


def plain_name(name: str) -> str:
    """An event's name in capitals, without a catalogue's version such as `-v4`."""
    return re.sub(r"-V\d+$", "", str(name).strip().upper())


def gps_of_name(name: str) -> float | None:
    """The middle of the second that an event's name stands for, if it stands for one."""
    name = plain_name(name)
    name = f"{name}_{_SHORT_NAMES[name]}" if name in _SHORT_NAMES else name
    if not re.fullmatch(r"GW\d{6}_\d{6}", name):
        return None
    try:
        utc = datetime.strptime(name, "GW%y%m%d_%H%M%S")
    except ValueError:
        return None
    leap_seconds = 17 if utc.year < 2017 else 18
    return (utc - datetime(1980, 1, 6)).total_seconds() + leap_seconds + 0.5


def spans_of_runs(label: str) -> Spans:
    """The runs that a label such as 'O3a', 'O3' or 'O1-O4a' names."""
    named = re.findall(r"o\d[ab]?", label.lower())
    spans = [span for run, span in OBSERVING_RUNS.items() if run.lower().startswith(tuple(named))]
    if spans and re.search(r"o\d[ab]?\s*(-|–|to)\s*o\d", label.lower()):
        spans = [span for span in OBSERVING_RUNS.values() if spans[0] <= span <= spans[-1]]
    return tuple(spans)


def spans_of_times(gps: Array) -> Spans:
    """The periods that injections at these times cover, one for each observing run."""
    runs = np.array(list(OBSERVING_RUNS.values()))
    gps = gps[gps > 1e9]
    nearest = np.searchsorted((runs[1:, 0] + runs[:-1, 1]) / 2, gps)
    spans = []
    for index in np.unique(nearest):
        start, end = runs[index]
        first, last = gps[nearest == index].min(), gps[nearest == index].max()
        # A whole run's injections can start after its first event, as they do for GW150914.
        if min(last, end) - max(first, start) > 0.8 * (end - start):
            first, last = min(first, start), max(last, end)
        if last > first:
            spans.append((float(first), float(last)))
    return tuple(spans)


def duration_yr(spans: Sequence[tuple[float, float]]) -> float:
    """The total length of these (start, end) GPS periods."""
    return sum(end - start for start, end in spans) / SECONDS_PER_YEAR


def in_spans(gps: Array, spans: Sequence[tuple[float, float]]) -> NDArray[np.bool_]:
    """Which times lie in one of these periods."""
    inside = np.zeros(len(gps), dtype=bool)
    for start, end in spans:
        inside |= (gps >= start) & (gps <= end)
    return inside


def in_runs(gps: Array, runs: Sequence[str]) -> NDArray[np.bool_]:
    """Which times belong to these runs, such as 'O3' or 'O4a', or to the weeks around them."""
    return in_spans(gps, _around(runs))


def clip_to_runs(spans: Spans, runs: Sequence[str]) -> Spans:
    """The parts of `spans` that `in_runs` accepts, less any that miss the runs themselves."""
    official = spans_of_runs(" ".join(runs))
    return tuple(
        (max(start, early), min(end, late))
        for (first, last), (early, late) in zip(official, _around(runs), strict=True)
        for start, end in spans
        if start < last and end > first
    )


def runs_of_spans(spans: Spans) -> list[str]:
    """The observing runs that these periods reach into."""
    return [run for run in OBSERVING_RUNS if clip_to_runs(spans, [run])]


def _around(runs: Sequence[str]) -> Spans:
    # Half the break between O3a and O3b, so that no time belongs to two runs.
    margin = (OBSERVING_RUNS["O3b"][0] - OBSERVING_RUNS["O3a"][1]) / 2
    return tuple((start - margin, end + margin) for start, end in spans_of_runs(" ".join(runs)))
