"""What a user can state about an injection file, and what every reader of one offers."""

from typing import Protocol, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from flowpop.data.draws import DrawName
from flowpop.data.samples import Injections
from flowpop.sections import Section

SUPPORT_KEYS = ("mass_min", "mass_max", "redshift_max")


class InjectionFacts(Section):
    """The keys of `[injections]` that supply what a file leaves open. See docs/data.md."""

    draw: DrawName | None = None
    mass_min: PositiveFloat | None = None
    mass_max: PositiveFloat | None = None
    redshift_max: PositiveFloat | None = None
    wider_draw: bool | None = None
    ifar_threshold_yr: NonNegativeFloat | None = None
    total_generated: PositiveFloat | None = None
    analysis_time_yr: PositiveFloat | None = None
    searches: tuple[str, ...] | None = None
    snr_threshold: PositiveFloat | None = None
    catalog: str | None = None
    gps_start: float | None = None
    gps_end: float | None = None

    @model_validator(mode="after")
    def _whole_span(self) -> Self:
        start, end = self.gps_start, self.gps_end
        if (start, end) != (None, None) and (start is None or end is None or start >= end):
            raise ValueError("gps_start needs a later gps_end.")
        return self


class InjectionReader(Protocol):
    """An open injection file, with the facts that the user stated about it."""

    def open_keys(self) -> list[str]:
        """The keys of `[injections]` that must still be stated."""

    def describe(self) -> dict[str, str]:
        """What the file shows by itself, in words, for `flowpop inspect`."""

    def load(self, threshold_yr: float | None) -> Injections:
        """The campaign in the file's own cosmology. Rows below the threshold may be left out."""
