"""Progress reports from long jobs, to a progress bar or any other function."""

from collections.abc import Callable
from typing import Self

Progress = Callable[[str, float], None]
"""A function that a job calls with the name of its current stage and the fraction done, 0 to 1."""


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
