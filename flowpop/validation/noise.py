"""Where the Monte Carlo noise of the exact likelihood comes from."""

from collections.abc import Sequence

from torch import Tensor

from flowpop.likelihood import Terms


def describe_noise(
    terms: Terms, weights: Tensor, noisy_fraction: float, names: Sequence[str], anything_kept: bool
) -> str:
    """Sentences on a posterior, of which `noisy_fraction` is near the variance limit."""
    by_event = weights @ terms.event_variance
    events, selection = (
        by_event.sum().item(),
        (weights @ terms.selection_variance.clamp(max=1e12)).item(),
    )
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
