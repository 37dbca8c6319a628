"""NumPy expressions for the torch operations that models commonly use.

Each entry takes the source text of the operation's arguments, and gives that of its result. An
operation without an entry is still correct: it runs in torch, a few microseconds slower.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import special

Spelling = Callable[..., str]
"""From the source text of an operation's arguments to the source text of its result."""


def _form(pattern: str) -> Spelling:
    return lambda *arguments: pattern.format(*arguments)


def _scaled(pattern: str) -> Spelling:
    """For operations whose last term may be multiplied by `alpha` or `value`."""

    def spell(*arguments: str, **factor: str) -> str:
        *first, last = arguments
        return pattern.format(*first, "({})".format(" * ".join([*factor.values(), last])))

    return spell


def _clamp(lower: str, upper: str) -> Spelling:
    def spell(x: str, min: str = "None", max: str = "None") -> str:
        x = x if min == "None" else f"{lower}({x}, {min})"
        return x if max == "None" else f"{upper}({x}, {max})"

    return spell


def _nan_to_num(x: str, nan: str = "0", high: str = "None", low: str = "None") -> str:
    # NumPy's own is slow, even where it has nothing to do.
    if nan == high == low:
        return f"np.where(np.isfinite({x}), {x}, {nan})"
    return f"{x} if np.isfinite({x}).all() else np.nan_to_num({x}, True, {nan} or 0, {high}, {low})"


_OPERATORS = {
    **{"mul": "*", "div": "/", "pow": "**", "bitwise_and": "&", "bitwise_or": "|"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
}
_SAME_NAME = ("abs", "exp", "expm1", "log", "log1p", "sqrt", "floor", "tan", "atan", "tanh")
_SAME_NAME_OF_TWO = ("maximum", "minimum", "logaddexp", "hypot")

ELEMENTWISE: dict[str, Spelling] = {
    **{name: _form(f"{{}} {sign} {{}}") for name, sign in _OPERATORS.items()},
    **{name: _form(f"np.{name}({{}})") for name in _SAME_NAME},
    **{name: _form(f"np.{name}({{}}, {{}})") for name in _SAME_NAME_OF_TWO},
    "add": _scaled("{} + {}"),
    "sub": _scaled("{} - {}"),
    "addcmul": _scaled("{} + {} * {}"),
    "rsub": _form("{1} - {0}"),
    "neg": _form("-{}"),
    "bitwise_not": _form("~{}"),
    "reciprocal": _form("1 / {}"),
    "lerp": _form("{0} + {2} * ({1} - {0})"),
    # NumPy has vector instructions for base e on more processors than for base 2.
    "exp2": _form(f"np.exp({{}} * {math.log(2)})"),
    "log2": _form(f"np.log({{}}) * {1 / math.log(2)}"),
    "sigmoid": _form("1 / (1 + np.exp(-{}))"),
    "silu": _form("{0} / (1 + np.exp(-{0}))"),
    "clamp": _clamp("np.maximum", "np.minimum"),
    "where": _form("np.where({}, {}, {})"),
    "nan_to_num": _nan_to_num,
    "lgamma": _form("special.gammaln({})"),
    "erfc": _form("special.erfc({})"),
    "special_log_ndtr": _form("special.log_ndtr({})"),
    "special_ndtri": _form("special.ndtri({})"),
}
"""Operations that act on each element separately, by their names in torch."""

ON_SCALARS: dict[str, Spelling] = ELEMENTWISE | {
    "maximum": _form("max({}, {})"),
    "minimum": _form("min({}, {})"),
    "clamp": _clamp("max", "min"),
    "where": _form("{1} if {0} else {2}"),
}
"""The same for single numbers, on which Python's own functions are ten times quicker."""


def _along(dim: str, key: str) -> str:
    axis = int(dim)
    return f"[{':, ' * axis}{key}]" if axis >= 0 else f"[..., {key}{', :' * (-1 - axis)}]"


def _slice(x: str, dim: str = "0", start: str = "", end: str = "", step: str = "") -> str:
    return x + _along(dim, f"{start}:{end}:{step}")


STRUCTURAL: dict[str, Spelling] = {
    "slice": _slice,
    "select": lambda x, dim, index: x + _along(dim, index),
    "cat": lambda parts, dim="0": f"np.concatenate({parts}, {dim})",
    "stack": lambda parts, dim="0": (
        f"np.array({parts})" if dim == "0" else f"np.stack({parts}, {dim})"
    ),
    "transpose": _form("{}.swapaxes({}, {})"),
    "sum": lambda x, dims="None", keep="False": f"np.add.reduce({x}, {dims})",
    "sort": lambda x, dim="-1", descending="False": (
        f"[np.sort({x}, {dim}), {x}.argsort({dim})]"
        if descending == "False"
        else f"in_torch('sort.default', {x}, {dim}, True)"
    ),
    "take": _form("{}.take({})"),
    "index_select": _form("{0}.take({2}, {1})"),
    "baddbmm": _form("{} + {} @ {}"),
}
"""Operations that see their arguments' shapes. The result is given its own shape afterwards."""

UNCHANGED = {"alias", "clone", "detach", "expand", "squeeze", "unsqueeze", "view", "_to_copy"}
"""Operations that change only the shape or the type, if they keep the number of elements."""

OF_SHAPE_ALONE = {"full_like", "ones_like", "zeros_like", "new_full", "new_ones", "new_zeros"}
"""Operations that read only their argument's shape, so that their result is a constant."""


def in_torch(name: str, *arguments: Any, **keywords: Any) -> Any:
    """The result of torch's operation `name`, such as "sort.default", for NumPy arguments."""

    def converted(value: Any) -> Any:
        if isinstance(value, tuple):
            return [converted(item) for item in value]
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    packet, overload = name.split(".")
    operation = getattr(getattr(torch.ops.aten, packet), overload)
    result = operation(*converted(arguments), **{k: converted(v) for k, v in keywords.items()})
    return result.numpy() if isinstance(result, torch.Tensor) else [x.numpy() for x in result]


NAMES = {"np": np, "special": special, "in_torch": in_torch}
"""The global names that the expressions use."""
