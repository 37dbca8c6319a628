"""The keys of `synthesis`, under [model] or a sub-population."""

from pydantic import Field

from flowpop.data.mergers.star_formation import StarFormation
from flowpop.data.mergers.tables import MergerTable


class SynthesisSettings(MergerTable):
    """A table of simulated mergers, and how its flow is trained. `MergerTable` has the other keys.

    Attributes:
        star_formation: The history that turns delay times into redshifts.
        mass_blur: Each row is smeared by a normal of this width, in the logarithm of each mass.
            By default it is just enough to make the table's narrowest peak 0.03 wide, since no sum
            over samples could follow a narrower one. With N effective rows it is at least
            15/N, up to that width.
        spin_blur: The same in χ_eff.
        resamples: How many further flows are trained on resampled rows, to measure the errors.
        steps: The length of the training. By default it grows with the table, from 200 to 4,000.
        width: The size of the networks' hidden layers.
        pieces: The number of pieces in each spline.
        seed: The seed of the training. It does not follow a run's seed, so runs share their flows.
    """

    star_formation: StarFormation = StarFormation()
    mass_blur: float | None = Field(default=None, ge=0, le=0.3)
    spin_blur: float | None = Field(default=None, ge=0, le=0.3)
    resamples: int = Field(default=4, ge=2, le=32)
    steps: int | None = Field(default=None, ge=1, le=1_000_000)
    width: int = Field(default=32, ge=4, le=512)
    pieces: int = Field(default=12, ge=4, le=64)
    seed: int = Field(default=1, ge=0, lt=2**31)
