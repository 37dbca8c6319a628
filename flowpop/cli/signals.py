"""Ending a command on Ctrl-C or SIGTERM, with the status that shells and schedulers expect."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# A shell reports death by signal n as status 128 + n: 130 for Ctrl-C, 143 for SIGTERM.
_SIGNAL_STATUS = 128


@contextmanager
def stoppable() -> Iterator[None]:
    """Make Ctrl-C and SIGTERM stop the `with` block cleanly, and exit with status 130 or 143.

    A second signal exits at once. That is safe, because files are written so as to survive a kill.
    """
    status = 0

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal status
        if status:
            os._exit(status)
        status = _SIGNAL_STATUS + number
        raise KeyboardInterrupt

    def unraisable(details: "sys.UnraisableHookArgs") -> None:
        # Python drops an exception that is raised in a finaliser or a callback from C.
        if status:
            os._exit(status)
        sys.__unraisablehook__(details)

    sys.unraisablehook = unraisable
    numbers = (signal.SIGINT, signal.SIGTERM)
    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        # A library may have turned the interrupt into another error, so set the status here.
        if status:
            print("Stopped. Repeat the command to continue.", file=sys.stderr)
            raise SystemExit(status)
