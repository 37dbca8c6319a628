"""The size of the flows that are fitted to triggers, and the length of their training."""

from pydantic import Field

from flowpop.sections import Section


class FlowSettings(Section):
    """The size and training of the ensemble of flows: the table `[triggers.flow]`.

    Attributes:
        members: The number of flows, which must be even. Their spread gives the error of p_astro.
        steps: The number of steps of the optimiser.
        batch: The number of pairs of triggers that a member sees in a step. It is raised
            automatically for more than 100,000 triggers.
        width: The width of each network's hidden layers.
    """

    members: int = Field(default=8, ge=2, le=64, multiple_of=2)
    steps: int = Field(default=600, ge=1, le=1_000_000)
    batch: int = Field(default=512, ge=16, le=65_536)
    width: int = Field(default=16, ge=2, le=512)


class FillSettings(Section):
    """The size and training of the flows behind `fill_posteriors`: the table `[triggers.fill]`.

    Attributes:
        members: The number of flows, which must be even. Their spread gives their error.
        steps: The number of steps of the optimiser.
        batch: The number of injections that a member sees in a step.
        samples: The most samples that a candidate gets. Among many, the faint ones get fewer.
    """

    members: int = Field(default=6, ge=2, le=64, multiple_of=2)
    steps: int = Field(default=600, ge=1, le=1_000_000)
    batch: int = Field(default=384, ge=16, le=65_536)
    samples: int = Field(default=4000, ge=10, le=100_000)


QUICK = FlowSettings(members=4, steps=300, batch=384, width=16)
"""Settings for a smaller, rougher model, which suit tests and first looks."""
