"""What would free a run from Monte Carlo noise, worked out from its draws under the ceiling.

Taking k times as many samples or injections divides their part of the variance by k. So those draws
show, for any such change, what the limit would still remove and how much noise would be left.
"""

from collections.abc import Callable
from dataclasses import replace

from flowpop.sums.neural_pdet import could_use_pdet
from flowpop.validation.certificate import LEAST_DRAWS, MAX_REMOVED_FRACTION, Remedy
from flowpop.validation.survey import ROUND_NUMBERS, Survey

# Advice aims at this share of what the certificate allows, since other data scatter about it.
_MARGIN = 0.5
_MOST_TIMES = 1000
# The share of the injection sum's variance that a p_det emulator is taken to leave, where spins are
# modelled. It is less on O3 and on simulations, so this has a margin.
_PDET_SHARE = 0.5
# Below this many standard deviations, a shift of a median is within the noise of the draws.
_NOTABLE_SHIFT = 0.25
_MOST_NAMED = 3


def find_remedy(survey: Survey, wide: Survey, medians: dict[str, float]) -> Remedy:
    """What would free a run that is noise-limited.

    Args:
        survey: Its draws under the ceiling, or under a limit that removes little.
        wide: Its draws under the ceiling. Only these show what a limit removes.
        medians: Its own medians.
    """
    study, ceiling, free = wide.sums.study, wide.sums.limit, wide.free_limit
    if survey.worth(ceiling) < LEAST_DRAWS:
        return Remedy(ceiling, None, None, None, None, False)

    def clears(samples: float, injections: float) -> bool:
        """Whether so many times the samples and the injections would be enough."""
        removed = wide.removed(study.stated_limit or ceiling, samples, injections)
        excess = survey.noise(ceiling, samples, injections).excess
        return removed <= _MARGIN * MAX_REMOVED_FRACTION and excess <= _MARGIN

    noise, (freed, widths) = survey.noise(free), survey.medians(free)
    is_pressed = wide.removed(ceiling) > MAX_REMOVED_FRACTION
    may_use_pdet = study.selection != "auto" and wide.sums.selection != "neural_pdet"
    may_use_pdet &= could_use_pdet(study) and not study.model.has_isotropic_spins
    remedy = Remedy(
        searched_up_to=ceiling,
        max_variance=free if noise.excess <= 1 and not is_pressed else None,
        more_of_both=_least(lambda times: clears(times, times)),
        more_injections=_least(lambda times: clears(1, times)),
        more_samples=_least(lambda times: clears(times, 1)),
        neural_pdet=may_use_pdet and clears(1, 1 / _PDET_SHARE),
        is_lower_bound=is_pressed,
    )
    return replace(
        remedy,
        medians=freed,
        shifts={
            name: (freed[name] - medians[name]) / widths[name] for name in medians if widths[name]
        },
        log_evidence_error=noise.log_evidence,
        median_errors=noise.shifts,
    )


def _least(clears: Callable[[float], bool]) -> float | None:
    """The least round number of times the data from which on every larger one `clears`."""
    least = None
    for times in reversed([times for times in ROUND_NUMBERS if 1 < times <= _MOST_TIMES]):
        if not clears(times):
            break
        least = float(times)
    return least


def in_words(remedy: Remedy) -> str:
    """`remedy` as sentences for a verdict, in which σ is a posterior standard deviation."""
    if remedy.more_of_both is None:
        return (
            f"Too few draws are within a limit of {remedy.searched_up_to:g} to tell how much more "
            "data would do."
        )
    ways = ['selection = "neural_pdet"'] * remedy.neural_pdet
    if remedy.more_injections:
        ways.append(f"{remedy.more_injections:g} times the injections")
    if remedy.more_samples:
        ways.append(f"{remedy.more_samples:g} times each event's samples")
    if remedy.more_of_both not in (remedy.more_injections, remedy.more_samples):
        ways.append(f"{remedy.more_of_both:g} times both the samples and the injections")
    listed = ", or ".join(ways)
    if remedy.max_variance:
        advice = f'Set max_variance = "auto", which would take {remedy.max_variance:g}.'
        return f"{advice} {_shifts_in_words(remedy)} Or keep this limit, and use {listed}."
    if remedy.is_lower_bound:
        return (
            f"No limit will do: the posterior presses against any up to {remedy.searched_up_to:g}. "
            f"It needs at least {listed}. Or try a model or priors without very narrow features."
        )
    return f"No limit will do with these data. Use {listed}."


def _shifts_in_words(remedy: Remedy) -> str:
    ranked = sorted(remedy.shifts.items(), key=lambda item: -abs(item[1]))
    moved = [
        f"{name} by {shift:+.1f}σ to {remedy.medians[name]:.3g}"
        for name, shift in ranked[:_MOST_NAMED]
        if abs(shift) > _NOTABLE_SHIFT
    ]
    if not moved:
        return f"No median would move by more than {_NOTABLE_SHIFT}σ."
    return f"The medians would move most for {', '.join(moved)}."
