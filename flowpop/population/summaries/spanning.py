"""Sums over many points at every posterior draw, for the cost of a few draws.

The densities of a posterior's draws are much alike, so each is nearly a linear mixture of a few of
them. Only those few are summed over all the points. What the mixture leaves over is small, so a
rough sum over a few points is enough for it.
"""

from collections.abc import Callable

import numpy as np
import torch

from flowpop.cosmology import Array

ROUGH_POINTS = 2**12
"""The number of points in a rough sum."""

# The draws are chosen this many at a time.
_BLOCK = 24
# A direction in which the chosen draws differ by less than this share of the tolerance is rounding.
_ROUNDING = 1e-2


def corrected(
    rough: Array, terms: Array, precise: Callable[[np.ndarray], Array], tolerance: float
) -> Array:
    """Precise sums at every draw, in the shape of `rough`.

    Args:
        rough: Sums over a few points, (..., draws).
        terms: What each of those points, or of fewer like them, adds, (points, draws). They are
            scaled so that the length of a column is the relative Monte Carlo error of its sum.
        precise: Gives the same sums over many points, for the draws at some indices. It and `rough`
            must be divided by the same number for each draw as `terms` was.
        tolerance: The Monte Carlo error that what is left over may have, at the worst draw.
    """
    if not np.isfinite(rough).all():
        return rough
    whole = torch.from_numpy(terms).float().T.contiguous()
    left, chosen = whole.clone(), torch.zeros(len(whole), dtype=torch.bool)
    errors, points = left.norm(dim=1), int(whole.any(0).sum())
    while not chosen.any() or errors.max() > tolerance:
        count = int(chosen.sum()) + _BLOCK
        # With too few points, any draw would look like a mixture of the chosen ones.
        if count >= min(len(whole), points / 2):
            return precise(np.arange(len(whole)))
        worst = _most_unlike(left, ~chosen)
        chosen[worst] = True
        directions = _orthonormal(left[worst], tolerance)[0]
        left.addmm_(left @ directions.T, directions, alpha=-1)
        # A fit looks better on its own points than on others. This is the usual allowance.
        errors = (left.norm(dim=1) / (1 - count / points)).masked_fill(chosen, -1)
    rows = chosen.nonzero()[:, 0].numpy()
    directions, mixing = _orthonormal(whole[rows], tolerance)
    exact = precise(rows)
    sums = rough + ((exact - rough[..., rows]) @ mixing.T) @ (directions @ whole.T).double().numpy()
    sums[..., rows] = exact
    return sums


def _most_unlike(rows: torch.Tensor, free: torch.Tensor) -> torch.Tensor:
    """The indices of long `rows`, among the `free` ones, that differ most from each other.

    Rows that were alike would need large weights to mix the others, which would magnify errors.
    """
    # Random projections keep the rows' lengths and angles, and make the search quick.
    projection = torch.randn(
        rows.shape[1], 3 * _BLOCK, generator=torch.Generator().manual_seed(int(free.sum()))
    )
    left, picked = rows @ projection, []
    # SciPy has a pivoted QR, but its threads would then compete with torch's.
    for _ in range(_BLOCK):
        picked.append(longest := left.norm(dim=1).masked_fill(~free, -1).argmax())
        direction = torch.nn.functional.normalize(left[longest], dim=0)
        left, free = (
            left.addr(left @ direction, direction, alpha=-1),
            free.index_fill(0, longest, 0),
        )
    return torch.stack(picked)


def _orthonormal(rows: torch.Tensor, tolerance: float) -> tuple[torch.Tensor, Array]:
    """Orthonormal rows that span `rows`, and the matrix that makes them from those."""
    rows = rows.double()
    squares, vectors = torch.linalg.eigh(rows @ rows.T)
    kept = squares > (_ROUNDING * tolerance) ** 2
    mixing = (vectors[:, kept] / squares[kept].sqrt()).T
    return (mixing @ rows).float(), mixing.numpy()
