"""How much work goes into training the flows."""

from pydantic import Field

from flowpop.sections import Section


class FlowSettings(Section):
    """`batch` is the triggers of each class that a member sees in a step; it grows past 100,000."""

    members: int = Field(default=8, ge=2, le=64, multiple_of=2)
    steps: int = Field(default=800, ge=1, le=1_000_000)
    batch: int = Field(default=512, ge=16, le=65_536)
    width: int = Field(default=32, ge=2, le=512)


QUICK = FlowSettings(members=4, steps=200, batch=256, width=16)
"""For tests and first looks."""
