"""How long jobs say where they are, without knowing who listens."""

from collections.abc import Callable
from typing import Self

Progress = Callable[[str, float], None]
"""Called with the name of a stage and the fraction of it that is done."""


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
    """Report to nobody."""
