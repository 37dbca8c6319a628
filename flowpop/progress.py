"""Progress reports from long jobs, to a progress bar or any other function."""

import sys
import time
from collections.abc import Callable
from typing import Self

Progress = Callable[[str, float], None]
"""A function that a job calls with the name of its current stage and the fraction done, 0 to 1."""


# From Python, a job says nothing for this many seconds, and at least as long between two lines.
_QUIET_SECONDS = 15.0


class Stage(str):
    """The name of a stage, with a remark on how it is going.

    It equals the plain name, so a `Progress` function may ignore the remark.

    Attributes:
        detail: The remark, such as "temperature 0.31, 42,000 calls".
    """

    detail: str

    def __new__(cls, name: str, detail: str = "") -> Self:
        """Make the stage called `name`, carrying `detail`."""
        stage = super().__new__(cls, name)
        stage.detail = detail
        return stage


def silent(stage: str, fraction: float) -> None:
    """A `Progress` function that ignores the `stage` and the `fraction`."""


class WhenSlow:
    """The default `Progress` of an analysis: silent for a short job, and a line now and then after.

    Args:
        clock: Gives the time in seconds.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._is_done = clock, True
        self._start = self._last_call = self._last_line = -_QUIET_SECONDS

    def __call__(self, stage: str, fraction: float) -> None:
        """Print the `stage` and its `fraction` to standard error, if a line is due."""
        now = self._clock()
        # A pause after a finished stage is the user's time, so a new job has begun.
        if self._is_done and now - self._last_call >= _QUIET_SECONDS / 3:
            self._start = self._last_line = now
        self._last_call, self._is_done, age = now, fraction >= 1, now - self._start
        if now - self._last_line >= max(_QUIET_SECONDS, age / 8):
            self._last_line = now
            facts = ", ".join(filter(None, [f"{fraction:.0%}", getattr(stage, "detail", "")]))
            print(f"flowpop, after {duration(age)}. {stage}: {facts}", file=sys.stderr)


def duration(seconds: float) -> str:
    """A time in words, such as "40 s" or "3 min"."""
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
