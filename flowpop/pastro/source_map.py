"""Unbounded coordinates for the sources in a population's support.

A flow blurs a hard edge, and the draws that it then loses bias the rest. In these coordinates the
support has no edges. The chirp mass comes first, since it is what a search measures best.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from flowpop.cosmology import Array
from flowpop.pastro.sources import Sources, chirp_fraction
from flowpop.population.coordinates import Support

SPIN_RANGES = {"a_1": (0, 1), "a_2": (0, 1)}
SPIN_RANGES |= dict.fromkeys(("cos_tilt_1", "cos_tilt_2", "chi_eff"), (-1, 1))
"""The range of each spin coordinate that a source may have."""

_RATIOS = np.geomspace(1e-4, 1, 2049)
# A source on an edge, or just past it, is moved this share of the range inside.
_MARGIN = 1e-5


@dataclass(frozen=True)
class SourceMap:
    """The map between sources and unbounded points, which are (rows, len(`spins`) + 3).

    A point holds the `spins`, ln of the detector-frame chirp mass, the redshift and the mass ratio.
    Each bounded one is the logit of its place in the range that the earlier ones leave it.
    """

    support: Support
    spins: tuple[str, ...]

    def points(self, sources: Sources) -> Array:
        """The points of these `sources`."""
        ratio, redshift = sources["mass_ratio"], sources["redshift"]
        chirp = sources["mass_1_source"] * chirp_fraction(ratio)
        measured = chirp * (1 + redshift)
        return np.column_stack(
            [
                *(_logit(sources[name], *SPIN_RANGES[name]) for name in self.spins),
                np.log(measured),
                _logit(redshift, *self._redshifts(measured)),
                _logit(ratio, self._least_ratio(chirp), 1),
            ]
        )

    def sources(self, points: Array) -> Sources:
        """The inverse of `points`. Only an impossible chirp mass gives one outside the support."""
        *spins, log_chirp, far, equal = points.T.clip(-30, 30)
        measured = np.exp(log_chirp)
        redshift = _placed(far, *self._redshifts(measured))
        chirp = measured / (1 + redshift)
        ratio = _placed(equal, self._least_ratio(chirp), 1)
        pairs = zip(self.spins, spins, strict=True)
        return {
            "mass_1_source": chirp / chirp_fraction(ratio),
            "mass_ratio": ratio,
            "redshift": redshift,
            **{name: _placed(values, *SPIN_RANGES[name]) for name, values in pairs},
        }

    def _redshifts(self, measured: Array) -> tuple[Array, Array]:
        """The lowest and the highest redshift at this detector-frame chirp mass."""
        support, equal_masses = self.support, measured / chirp_fraction(np.ones(1))
        low, high = (equal_masses / mass - 1 for mass in (support.mass_max, support.mass_min))
        return low.clip(0, support.redshift_max), high.clip(0, support.redshift_max)

    def _least_ratio(self, chirp: Array) -> Array:
        """The lowest mass ratio at this source-frame chirp mass."""
        fractions = chirp_fraction(_RATIOS)
        return np.maximum(
            np.interp(chirp / self.support.mass_max, fractions, _RATIOS),
            np.interp(self.support.mass_min / chirp, _RATIOS / fractions, _RATIOS),
        )


def _logit(values: Array, low: Array | float, high: Array | float) -> Array:
    return logit(((values - low) / np.maximum(high - low, 1e-12)).clip(_MARGIN, 1 - _MARGIN))


def _placed(logits: Array, low: Array | float, high: Array | float) -> Array:
    return low + (high - low) * expit(logits)
