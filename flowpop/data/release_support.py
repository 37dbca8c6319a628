"""The support of a released injection set. No release records it, so it is told from the rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flowpop.cosmology import Array
from flowpop.data.coverage import abrupt_end
from flowpop.data.draws import DRAWS
from flowpop.data.injection_facts import SUPPORT_KEYS, InjectionFacts
from flowpop.errors import InputError

SEAM = DRAWS["o3_bbh"].mass_max
"""The primary mass (M☉) above which O3's mixtures have only the IMBH draw."""

# A release keeps its missed rows too, so they come within this factor of each bound of the draw.
_SLACK = 1.15


class Extent(NamedTuple):
    """How far a release's rows reach, found or missed: three masses (M☉) and a redshift."""

    lightest_primary: float
    lightest: float
    heaviest: float
    farthest: float

    @classmethod
    def of(cls, primary: Array, secondary: Array, redshift: Array) -> "Extent":
        """The extent of these rows."""
        return cls(
            np.nanmin(primary), np.nanmin(secondary), np.nanmax(primary), np.nanmax(redshift)
        )

    def __str__(self) -> str:
        masses = f"{self.lightest:.3g} to {self.heaviest:.3g} M☉"
        return f"masses of {masses} and z up to {self.farthest:.3g}"

    def _usual(self, facts: InjectionFacts) -> tuple[float, float, float]:
        """The support of the stated draw, or of one that reaches as far as the rows. Else zeros."""
        draw = DRAWS[facts.draw] if facts.draw else None
        if draw is None and self.farthest > 1.5:
            if self.lightest < 2.5 and self.heaviest > 95:
                # Every LVK campaign for black holes covers this, whatever else it adds.
                draw = DRAWS["o3_bbh"]
            elif 89.9 < self.lightest_primary < 95 and 550 < self.heaviest < 600.1:
                draw = DRAWS["o3_imbh"]
        return (draw.primary_min, draw.mass_max, draw.redshift_max) if draw else (0.0, 0.0, 0.0)

    def support(self, facts: InjectionFacts) -> list[float]:
        """The values of `SUPPORT_KEYS`, as stated or else as usual. One that is unknown is 0."""
        pairs = zip(SUPPORT_KEYS, self._usual(facts), strict=True)
        return [getattr(facts, key) or usual for key, usual in pairs]

    def checked_support(self, facts: InjectionFacts, source: str) -> list[float]:
        """`support`, or an `InputError` if it is unknown or the rows stay well short of it."""
        mass_min, mass_max, redshift_max = support = self.support(facts)
        if not all(support):
            raise InputError(
                f"{source} holds {self}, which is no draw that flowpop knows. State the draw's "
                "mass_min, mass_max and redshift_max."
            )
        too_far = redshift_max > max(_SLACK * self.farthest, self._usual(facts)[2])
        if mass_min < self.lightest / _SLACK or mass_max > _SLACK * self.heaviest or too_far:
            stated = ", ".join(f"{n} = {v:g}" for n, v in zip(SUPPORT_KEYS, support, strict=True))
            raise InputError(f"{source} holds {self}, so its rows do not fill {stated}.")
        return support

    def exceeds(self, mass_min: float, mass_max: float, redshift_max: float) -> bool:
        """Whether rows lie past this support by more than rounding and cosmology explain."""
        in_mass = self.lightest < 0.999 * mass_min or self.heaviest > 1.001 * mass_max
        return bool(in_mass or self.farthest > 1.01 * redshift_max)


def secondary_floors(runs: Sequence[Array], mass_min: float) -> tuple[tuple[float, float], ...]:
    """The corner of heavy primaries and light secondaries, if some run drew nothing there.

    `runs` holds, for each run, the secondary masses of its rows whose primaries are above `SEAM`.
    """
    ends = [end for masses in runs if (end := abrupt_end(masses, mass_min, upper=False))]
    return ((SEAM, float(f"{max(ends):.3g}")),) if ends else ()
