"""A run, from top to bottom.

The particles move from one target to the next, and the sums are fitted on the particles. They start
from the prior, on rough sums and under a high limit on the variance of ln L, the ceiling. Where
they arrive shows whether VT needs a p_det emulator, and which limit the run should have.

At each of the sampler's milestones, the sums are checked against independent ones. If they fail,
finer sums are fitted, and the particles anneal on to those. The last check is the certificate.

A stopped run is resumed by going through the loop again, since each long stage finds what it saved.
"""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor

from flowpop.analysis.config import Inference
from flowpop.analysis.forecast import warn_if_slow
from flowpop.analysis.reported import reported_quantities
from flowpop.samplers.base import Chains, ChainSampler, Draws, NoSupport, Problem
from flowpop.sums.base import Sums
from flowpop.sums.choice import first_sums, may_take_pdet, with_pdet
from flowpop.sums.exact import explain_no_support
from flowpop.sums.pools import needs_pools, pooled
from flowpop.sums.problem import problem_of
from flowpop.sums.rough import RoughSums
from flowpop.sums.study import Study
from flowpop.validation.certificate import LEAST_DRAWS
from flowpop.validation.judging import Judged, certify
from flowpop.validation.limits import sampling_limit, wants_pdet
from flowpop.validation.survey import Survey, surveyed

logger = logging.getLogger(__name__)

# Under a lower limit, the chains go on only if this share of them is within it.
_LEAST_KEPT = 0.2


@dataclass(frozen=True, eq=False)
class Position:
    """Where a run stands.

    Attributes:
        sums: Its latest sums, with the limit that it samples under.
        chains: The sampler's chains, or None for the prior.
        survey: Its first draws under the ceiling, once it has used them to set that limit.
        final_limit: The limit that its certificate applied, once it has one.
    """

    sums: Sums
    chains: Chains | None = None
    survey: Survey | None = None
    final_limit: float | None = None

    @cached_property
    def offered(self) -> Sums:
        """The sums as users get them: under the stated limit, the chosen one, or the ceiling."""
        study = self.sums.study
        return self.sums.with_limit(study.stated_limit or self.final_limit or study.ceiling)


def begin(study: Study, settings: Inference) -> tuple[Study, Chains | None]:
    """The study with any faint candidates pooled, and its chains, or None for the prior.

    Which are faint depends on the population. So a first pass locates the posterior, with those
    pooled that are faint under the reference.
    """
    if not needs_pools(study.exact):
        return study, None
    sums = first_sums(pooled(study))
    points, chains = locate(Position(sums), settings, None)
    return pooled(study, sums, points), chains


def start(
    study: Study, chains: Chains | None, settings: Inference, state_dir: Path | None
) -> Position:
    """The first pass: take the `chains` to the posterior on rough sums, and fit good ones there."""
    sums = first_sums(study)
    warn_if_slow(sums, settings)
    if not isinstance(sums, RoughSums):
        return Position(sums)
    points, chains = locate(Position(sums, chains), settings, state_dir)
    fitted = with_pdet(sums, points) if wants_pdet(sums, points) else sums.fitted(points)
    return Position(fitted, chains)


def set_limit(position: Position, settings: Inference, state_dir: Path | None) -> Position:
    """Survey the posterior under the ceiling, and set the limit for the final draws."""
    while not position.survey:
        sums = position.sums
        if sums.limit == math.inf and not may_take_pdet(sums.study):
            break
        points, chains = locate(position, settings, state_dir)
        # The rough sums may have kept the particles from where the injections are noisy. Now they
        # may sit on peaks of that noise, so the run goes on from any earlier place.
        if wants_pdet(sums, points):
            position = Position(with_pdet(sums, points), position.chains or chains)
            continue
        check = sums.check(points)
        survey = surveyed(sums, check.fast, check.true)
        is_telling = survey.worth(sums.limit) >= LEAST_DRAWS or check.good or sums.finest
        limit = sampling_limit(survey) if is_telling else sums.limit
        if limit == sums.limit and not (check.good or sums.finest):
            sums = sums.refined(points, check)
        if limit < sums.limit and survey.removed(limit) > 1 - _LEAST_KEPT:
            chains = None
        position = Position(sums.with_limit(limit), chains, survey if is_telling else None)
    return position


def finish(
    position: Position, settings: Inference, state_dir: Path | None
) -> tuple[Position, Judged]:
    """Go on to the final draws and their certificate."""
    while True:
        position = set_limit(position, settings, state_dir)
        sums, survey = position.sums, position.survey
        folder = _folder(state_dir, sums)
        draws, chains = _advance(sums, position.chains, settings, folder)
        is_final = chains is None or chains.finished
        judged = certify(sums, draws, folder, wide=survey) if is_final else None
        check = judged.check if judged else sums.check(draws.points)
        position = Position(sums, chains, survey)
        if not (check.good or sums.finest):
            logger.info("The sums (%s) are not accurate enough, so finer ones are fitted.", sums)
            # No particle is in a region that the sums wrongly ruled out. It takes new ones.
            if judged and judged.certificate.has_missed_a_region:
                chains = None
            finer = sums.refined(draws.points, check)
            # The limit was set for the emulator's variance, and the injections have their own.
            if check.refutes_pdet:
                position = Position(finer, chains)
            else:
                position = Position(finer.with_limit(sums.limit), chains, survey)
        elif judged:
            return replace(position, final_limit=judged.certificate.max_variance), judged


def _advance(
    sums: Sums, chains: Chains | None, settings: Inference, folder: Path | None
) -> tuple[Draws, Chains | None]:
    """Take the chains to their next milestone. Any other sampler makes a whole run, with none."""
    mover, sampler = _mover(sums.study, settings), getattr(settings, settings.sampler)
    try:
        if sampler is not mover:
            return sampler.sample(problem(sums, folder)), None
        chains = mover.advance(problem(sums, folder), chains)
    except NoSupport:
        raise explain_no_support(sums.study) from None
    return chains.draws, chains


def locate(
    position: Position, settings: Inference, state_dir: Path | None
) -> tuple[Tensor, Chains | None]:
    """Points of the unit cube that cover the posterior of a run's sums, and the chains there."""
    sums, study = position.sums, position.sums.study
    folder = _folder(state_dir, sums)
    try:
        if study.prior.dimension:
            chains = _mover(study, settings).advance(problem(sums, folder), position.chains)
            return chains.draws.points, chains
    except NoSupport:
        pass  # Thinning may have dropped the only samples that the population reaches.
    return study.prior.sample_cube(settings.smc.particles).to(study.device), None


def _mover(study: Study, settings: Inference) -> ChainSampler:
    return settings.nuts if study.is_moved_by_nuts else settings.smc


def problem(sums: Sums, folder: Path | None = None) -> Problem:
    """The posterior of `sums` as samplers take it, with their state in `folder`."""
    return replace(problem_of(sums, folder), reported=partial(reported_quantities, sums.posterior))


def _folder(state_dir: Path | None, sums: Sums) -> Path | None:
    return state_dir and state_dir / f"{sums.selection}_{sums.level}_{sums.limit:g}"
