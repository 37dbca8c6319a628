"""The number of signals that a campaign expects to find in the inferred population."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from flowpop.cosmology import Array, Cosmology
from flowpop.data.injections.coverage import check_campaign
from flowpop.data.samples import Injections
from flowpop.data.sources import InjectionsSection
from flowpop.emulators.pdet import PDetEmulator
from flowpop.errors import InputError
from flowpop.integrals.direct import Direct
from flowpop.integrals.integrand import Integrand, SampleSet
from flowpop.integrals.integrator import batches, integrate
from flowpop.integrals.reduction import thinned
from flowpop.population.coordinates import Support
from flowpop.population.model import PopulationModel
from flowpop.population.priors import Hyper, select
from flowpop.population.summaries.extension import Extended
from flowpop.population.summaries.spanning import ROUGH_POINTS, corrected
from flowpop.results.integration import LEFT_OVER, region_rates, spread_draws, total_rate
from flowpop.results.regions import Region

logger = logging.getLogger(__name__)

# Heavy mergers are seen in some hundred times the usual volume, so even this share of the rate
# could be 1% of the signals.
_MOST_UNCOVERED = 1e-4
# The rough sum's rows are picked by their share at this many draws, and this part of them evenly.
_PICKING_DRAWS, _EVEN_SHARE = 16, 0.15
_NOTABLE_ERROR = 0.05
# A p_det emulator is summed over at least this many points, for an error of about 0.3%.
_FEWEST_POINTS = 2**17


@dataclass(frozen=True)
class Campaign:
    """What a search finds above one threshold.

    Attributes:
        found: Its found injections, or a p_det emulator of them.
        support: The masses and redshifts that it covers.
        years: Its observing time.
        threshold_yr: The inverse false-alarm rate above which a source counts as found.
    """

    found: Injections | PDetEmulator
    support: Support
    years: float
    threshold_yr: float

    @classmethod
    def of(
        cls,
        given: str | Path | Injections | PDetEmulator,
        cosmology: Cosmology,
        threshold_yr: float | None,
        usual_yr: float,
    ) -> "Campaign":
        """Read a campaign, and cut it at `threshold_yr` or else as near to `usual_yr` as it can be.

        Injections are converted to `cosmology`.
        """
        if isinstance(given, str | Path):
            path = Path(given)
            if path.suffix == ".safetensors" or not (path.suffix or path.exists()):
                given = PDetEmulator.load(given)
            else:
                given = InjectionsSection(file=path).load(cosmology, threshold_yr)
        if isinstance(given, PDetEmulator):
            served = given.card["thresholds_yr"]
            threshold_yr = threshold_yr or min(max(usual_yr, served[0]), served[-1])
            return cls(given, given.support, given.card["analysis_time_yr"], threshold_yr)
        if not isinstance(given, Injections):
            raise InputError(f"A campaign is a p_det checkpoint or injections, not {given!r}.")
        check_campaign(given)
        lowest = given.ifar_threshold_yr
        threshold_yr = threshold_yr or (lowest if given.ifar_yr is None else max(usual_yr, lowest))
        found = given.in_cosmology(cosmology).above(threshold_yr)
        support = Support(found.mass_min, found.mass_max, found.redshift_max)
        return cls(found, support, found.analysis_time_yr, threshold_yr)

    def require_masses(
        self, model: PopulationModel, hyper: Hyper, known_floors: Sequence[Sequence[float]]
    ) -> None:
        """Refuse a population with mergers at masses that this campaign has not tried.

        The gaps `known_floors` were in the result's own injections too, so they count for nothing.
        """
        low, high, own = self.support.mass_min, self.support.mass_max, model.support
        gaps = [{"mass_1_source": (high, np.inf)}] * (high < own.mass_max)
        gaps += [{"mass_2_source": (0.0, low)}] * (low > own.mass_min)
        for first, second in getattr(self.found, "secondary_floors", ()):
            if [first, second] not in known_floors:
                gaps.append({"mass_1_source": (first, np.inf), "mass_2_source": (0.0, second)})

        def rate(region: Region) -> float:
            return total_rate(region_rates(model, region, hyper), hyper, ROUGH_POINTS).mean()

        for gap in gaps:
            if (share := rate(Region(gap)) / rate(Region())) > _MOST_UNCOVERED:
                where = " and ".join(f"{n} from {a:g} to {b:g}" for n, (a, b) in gap.items())
                raise InputError(
                    f"{self.found.source} has no sources with {where}, where {share:.2%} of the "
                    "inferred mergers are. It cannot say how many of those are found."
                )

    def seeing(self, model: PopulationModel, hyper: Hyper, last: float) -> PopulationModel:
        """`model` on what this campaign covers, and continued to the redshift `last` if need be."""
        covered, frame = self.support, model.frame
        if frame:
            # The campaign covers distances, whose redshifts depend on the cosmology.
            last = min(last, covered.redshift_max)
            frame = replace(frame, covered=replace(covered, redshift_max=last))
            is_further = last > model.covered.redshift_max
            seen = (
                Extended(model, frame.farthest_redshift(hyper)) if is_further else copy.copy(model)
            )
            seen.frame, seen.covered = frame, frame.covered
            return seen
        own, seen = model.support, Extended(model, min(last, covered.redshift_max))
        masses = max(own.mass_min, covered.mass_min), min(own.mass_max, covered.mass_max)
        seen.covered = Support(*masses, seen.support.redshift_max)
        return seen

    def integrand(self, model: PopulationModel, hyper: Hyper) -> Integrand:
        """The weighted sources whose sum is VT, in one set."""
        if isinstance(self.found, Injections):
            return Integrand.of(model, [SampleSet.of_injections(self.found)], hyper)
        count = max(2 * self.found.quadrature_points, _FEWEST_POINTS)
        return self.found.quadrature(model, hyper, self.threshold_yr, count, sets=1).integrand


class FoundSignals:
    """The signals that are expected among the found sources `integrand`, for the draws `hyper`.

    Attributes:
        shares: Each source's share of them, averaged over a few draws.
    """

    def __init__(self, integrand: Integrand, hyper: Hyper) -> None:
        if not len(integrand):
            raise InputError("No source that the campaign found lies inside the population.")
        self._whole = Direct(integrand, torch.device("cpu"))
        self._guide = spread_draws(hyper, _PICKING_DRAWS)
        terms = _terms(self._whole, self._guide)
        self.shares = (terms / (terms.sum(0) + 1e-300)).mean(1)
        importance = self.shares + _EVEN_SHARE * (integrand.weights > 0) / len(integrand)
        self._rough = self._whole.on(thinned(integrand, ROUGH_POINTS, importance))

    def with_member(self, member: int) -> "FoundSignals":
        """The rough sum, under another `member` of each channel's ensemble of flows."""
        other, rows = copy.copy(self), self._rough.integrand
        model = rows.model.with_member(member)
        other._rough = self._rough.on(rows.with_model(model, self._guide))
        return other

    def rough(self, hyper: Hyper) -> Array:
        """Their number at each draw, from a few of the sources."""
        return (integrate(self._rough, hyper).log_value[:, 0].exp() * hyper["rate"]).numpy()

    def precise(self, hyper: Hyper) -> Array:
        """Their number at each draw, from all of the sources."""
        terms = _terms(self._rough, hyper) * np.exp(self._rough.integrand.log_scale)
        rough = terms.sum(0) + 1e-300

        def ratios(rows: np.ndarray) -> Array:
            whole = integrate(self._whole, select(hyper, torch.from_numpy(rows)))
            return whole.log_value[:, 0].exp().numpy() / rough[rows]

        found = corrected(np.ones_like(rough), terms / rough, ratios, LEFT_OVER)
        return found * rough * hyper["rate"].numpy()

    def warn_if_noisy(self, source: str) -> None:
        """Say so if few of the sources of the file `source` lie where the population does."""
        if (error := np.linalg.norm(self.shares)) > _NOTABLE_ERROR:
            logger.warning(
                "%s has so few sources that this is good only to %.0f%%.", source, 100 * error
            )


@torch.no_grad()
def _terms(sums: Direct, hyper: Hyper) -> Array:
    """Each row's summand at each draw, (rows, draws)."""
    parts = [sums.all_summands(batch) for batch in batches(hyper, sums.most_points)]
    return torch.cat(parts, 1).numpy()
