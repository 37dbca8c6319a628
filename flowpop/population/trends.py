"""Parameters that change with a coordinate of the source."""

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
    """A parameter that is value + slope · (x − pivot), or value · exp(slope · (x − pivot)).

    Attributes:
        axis: The coordinate x.
        slope: The name of the slope, which is a hyper-parameter of its own.
        pivot: The x at which the parameter has its stated value.
        log: Whether the trend is the exponential one.
    """

    axis: str
    slope: str
    pivot: float = 0.0
    log: bool = False

    @classmethod
    def parse(cls, name: str, spec: Any) -> "Trend":
        """The trend of the parameter `name`, from its entry under [model.trends]."""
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
        """The parameter at this `coordinate`."""
        change = slope * (coordinate - self.pivot)
        return value * torch.exp(change) if self.log else value + change

    def to_spec(self) -> dict[str, Any]:
        """The trend as a configuration writes it."""
        return {"with": self.axis, "pivot": self.pivot, "log": self.log}
