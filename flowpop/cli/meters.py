"""Two ways to show progress: bars in a terminal, and a line now and then in a log file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console

from flowpop.progress import Progress, duration

# The pause between a stage's lines is a quarter of the time that it has run, but within these
# bounds in seconds. That gives about 10 lines in the first minute, and 30 in the first hour.
_SHORTEST_PAUSE = 5.0
_LONGEST_PAUSE = 300.0


def _detail(stage: str) -> str:
    return getattr(stage, "detail", "")


@contextmanager
def bars(terminal: Console) -> Iterator[Progress]:
    """Yield a `Progress` function that draws a bar on `terminal` for each running stage."""
    from rich import progress as rich

    display = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn(elapsed_when_finished=True),
        rich.TextColumn("{task.fields[detail]}", markup=False),
        console=terminal,
        refresh_per_second=4,
        redirect_stdout=False,
        transient=True,
    )
    tasks: dict[str, rich.TaskID] = {}

    def advance(stage: str, fraction: float) -> None:
        display.start()
        if stage not in tasks:
            tasks[stage] = display.add_task(str(stage), total=1.0, detail="")
        display.update(tasks[stage], completed=fraction, detail=_detail(stage))
        if fraction >= 1:
            # Clear the bars, so that whatever is printed next does not run into them.
            display.stop()

    try:
        yield advance
    finally:
        display.stop()


@dataclass
class _Pass:
    """One pass through a stage. A resumed one starts at a fraction above zero."""

    start_time: float
    start_fraction: float
    last_line_time: float
    fraction: float


@contextmanager
def log_lines(terminal: Console, clock: Callable[[], float] = time.monotonic) -> Iterator[Progress]:
    """Yield a `Progress` function that prints plain lines on `terminal`, as suits a log file.

    It prints a line when a stage starts, and then lines with the time left, at growing intervals.
    `clock` gives the time in seconds.
    """
    passes: dict[str, _Pass] = {}
    latest = ""

    def advance(stage: str, fraction: float) -> None:
        nonlocal latest
        now, this, previous, latest = clock(), passes.get(stage), latest, stage
        # A stage can come round again, as sampling does at each threshold of a sweep.
        if this is None or (fraction < this.fraction and (this.fraction >= 1 or stage != previous)):
            passes[stage] = _Pass(now, fraction, now, fraction)
            terminal.print(f"{stage} ... {_detail(stage)}".rstrip(), soft_wrap=True)
            return
        this.fraction, age = fraction, now - this.start_time
        pause = min(max(age / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if fraction >= 1 or now - this.last_line_time < pause:
            return
        this.last_line_time, gained = now, fraction - this.start_fraction
        left = f"about {duration(age * (1 - fraction) / gained)} left" if gained > 0 else ""
        facts = filter(None, [f"{fraction:.0%}", _detail(stage), left])
        terminal.print(f"{stage}: {', '.join(facts)}", soft_wrap=True)

    yield advance
