"""Where the Monte Carlo noise of the exact likelihood comes from."""

from collections.abc import Sequence

from torch import Tensor

from flowpop.likelihood import Terms


def describe_noise(
    terms: Terms, weights: Tensor, noisy_fraction: float, names: Sequence[str], anything_kept: bool
) -> str:
    """Say how much of a posterior is near the variance limit, and what makes the variance.

    Args:
        terms: The parts of the exact likelihood at the draws.
        weights: The draws' weights, (draws,).
        noisy_fraction: The share of the posterior that is near the limit.
        names: The events' names.
        anything_kept: Whether any draw is within the limit.
    """
    by_event = weights @ terms.event_variance
    events = by_event.sum().item()
    # An infinite variance at a draw of no weight would make the mean NaN.
    selection = (weights @ terms.selection_variance.clamp(max=1e12)).item()
    finding = (
        f"{noisy_fraction:.0%} of the posterior is close to the variance limit, so the limit "
        "shapes the answer."
        if anything_kept
        else "No draw is within the variance limit, so the draws shown are not a posterior."
    )
    shares = f"The events add {events:.2g} to the variance and the selection {selection:.2g}."
    if events > selection:
        worst = ", ".join(names[index] for index in by_event.argsort(descending=True)[:3])
        shares += f" The noisiest events are {worst}."
    return f"{finding} {shares}"
