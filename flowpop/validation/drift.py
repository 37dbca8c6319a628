"""A test of whether given draws come from a posterior.

Metropolis steps leave the distribution of true posterior draws unchanged. So if their means or
widths drift under such steps, the draws came from something else.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# This many of the draws each take this many Metropolis steps.
_CHAINS, _STEPS = 512, 60
# The draws are refused at once if the posterior is zero at a larger share of them.
_MOST_EXCLUDED = 0.25
# A mean may move by this many standard deviations, and the logarithm of a width by as much, beyond
# the noise of the chains. Draws that are worth a few hundred independent ones stay within it.
_ALLOWED = 0.25


def drift(
    log_density: Callable[[Tensor], Tensor],
    points: Tensor,
    names: Sequence[str],
    generator: torch.Generator,
) -> str | None:
    """A sentence that says how the draws change when they are moved, or None if they do not.

    It finds chains that have not settled, forgotten weights and a wrong prior or likelihood. It
    cannot find a mode that no draw is in.

    Args:
        log_density: The posterior, from points (batch, dimension) to (batch,).
        points: Equally weighted draws, in random order.
        names: The name of each column of `points`.
        generator: The source of random numbers, on the CPU.
    """
    moved = start = points[:_CHAINS]
    values = first_values = log_density(start)
    if (share := 1 - values.isfinite().double().mean().item()) > _MOST_EXCLUDED:
        return f"The likelihood is zero, or past its variance limit, at {share:.0%} of the draws."
    count, dimension = start.shape
    for step in range(_STEPS):
        # A step is a scaled difference between two given draws, as in differential evolution, for
        # which 2.38/√(2 dimension) is the best scale. Three sizes around that one also suit draws
        # that are too narrow or too wide.
        pairs = torch.randint(len(points), (2, count), generator=generator).to(points.device)
        size = 2.38 / math.sqrt(2 * dimension) * (0.35, 0.7, 1.2)[step % 3]
        proposed = moved + size * (points[pairs[0]] - points[pairs[1]])
        offered = log_density(proposed)
        chance = torch.rand(count, generator=generator, dtype=values.dtype).to(values.device)
        accepted = chance.log() < offered - values
        moved = torch.where(accepted[:, None], proposed, moved)
        values = torch.where(accepted, offered, values)

    # The log posterior is tested like a further parameter, with its lowest values cut off.
    floor = first_values[first_values.isfinite()].quantile(0.01)
    before, after = (
        torch.cat([own, density.maximum(floor)[:, None]], dim=1).cpu()
        for own, density in ((start, first_values), (moved, values))
    )
    shifts = (after.mean(0) - before.mean(0)) / after.std(0)
    # The log posterior has a long tail, which makes its width too noisy to test.
    stretches = (after.std(0) / before.std(0)).log()[:-1]
    for what, changes in (("width", stretches), ("mean", shifts)):
        # A coordinate in which all draws are equal gives NaN.
        largest, index = changes.abs().nan_to_num(torch.inf, torch.inf).max(0)
        if largest > _ALLOWED + 3 / math.sqrt(count):
            return (
                f"The draws are not from this posterior: {_STEPS} Metropolis steps change the "
                f"{what} of {[*names, 'the log posterior'][index]}. Sample for longer, drop the "
                "burn-in, and pass any weights."
            )
    return None
