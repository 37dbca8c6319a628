"""Trends, which make a hyper-parameter depend on a source's redshift or masses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flowpop.errors import InputError, suggestion
from flowpop.population.coordinates import EARLIER_AXES
from flowpop.population.priors import is_number

_KEYS = ("with", "pivot", "log")


@dataclass(frozen=True)
class Trend:
    r"""A rule by which a hyper-parameter $\theta$ changes with a coordinate $x$ of the source.

    $$
    \theta(x) = \theta_0 + s \, (x - x_0) \qquad \text{or} \qquad
    \theta(x) = \theta_0 \exp[s \, (x - x_0)]
    $$

    $\theta_0$ keeps the hyper-parameter's own name.

    Attributes:
        axis: The name of the coordinate $x$, such as "redshift".
        slope: The name of the hyper-parameter that holds the slope $s$.
        pivot: $x_0$, in the units of $x$.
        log: Whether to use the exponential form, which keeps $\theta$ positive.
    """

    axis: str
    slope: str
    pivot: float = 0.0
    log: bool = False

    @classmethod
    def parse(cls, name: str, spec: Any) -> "Trend":
        """Read the trend of the hyper-parameter `name` from `spec`, its entry in [model.trends].

        Raises:
            InputError: If `spec` is not a table of `with` and, optionally, `pivot` and `log`.
        """
        if not isinstance(spec, Mapping) or "with" not in spec:
            raise InputError(
                f'The trend of {name} must be like {{ with = "redshift", pivot = 0.5 }}, '
                f"not {spec!r}."
            )
        for key in spec.keys() - _KEYS:
            raise InputError(f"The trend of {name} has no key '{key}'. {suggestion(key, _KEYS)}")
        axis, pivot, log = str(spec["with"]), spec.get("pivot", 0.0), spec.get("log", False)
        if axis not in EARLIER_AXES["spin"]:
            choices = ", ".join(EARLIER_AXES["spin"])
            raise InputError(f"{name} cannot change with '{axis}', only with one of {choices}.")
        if not (is_number(pivot) and isinstance(log, bool)):
            raise InputError(f"In the trend of {name}, pivot is a number and log is true or false.")
        return cls(axis, f"{name}_slope", float(pivot), log)

    def at(self, value: Tensor, slope: Tensor, coordinate: Tensor | float) -> Tensor:
        r"""$\theta(x)$ for $\theta_0$ = `value`, $s$ = `slope` and $x$ = `coordinate`.

        The three arguments broadcast against each other.
        """
        change = slope * (coordinate - self.pivot)
        return value * torch.exp(change) if self.log else value + change

    def to_spec(self) -> dict[str, Any]:
        """The trend as an entry of [model.trends]: the inverse of `parse`."""
        return {"with": self.axis, "pivot": self.pivot, "log": self.log}
