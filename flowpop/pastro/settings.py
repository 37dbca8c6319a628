"""How much work goes into training the flows."""

from pydantic import Field

from flowpop.sections import Section


class FlowSettings(Section):
    """The size and training of the ensemble.

    Attributes:
        members: The number of flows. Their spread gives the error.
        steps: The steps of the optimiser.
        batch: Half the triggers that a member sees in a step. It grows past 100,000 triggers.
        width: The width of each network's hidden layers.
    """

    members: int = Field(default=8, ge=2, le=64, multiple_of=2)
    steps: int = Field(default=600, ge=1, le=1_000_000)
    batch: int = Field(default=512, ge=16, le=65_536)
    width: int = Field(default=16, ge=2, le=512)


QUICK = FlowSettings(members=4, steps=300, batch=384, width=16)
"""For tests and first looks."""
