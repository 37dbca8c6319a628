"""The effective size of a set of weighted samples."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


def kish_size(weights: "NDArray | Tensor") -> float:
    """Kish's effective sample size, (Σw)² / Σw²: how many equal weights would be as informative.

    Args:
        weights: Not negative, of any shape and scale, and not all zero. For log weights, pass
            `log_weights.softmax(0)`.
    """
    return float(weights.sum() ** 2 / (weights**2).sum())
