"""The parts of a saved p_astro model that all its formats share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowpop.pastro.coverage import Coverage
from flowpop.pastro.templates import TemplateSpace
from flowpop.population.reference import Reference


def flatten(**groups: Mapping[str, Tensor | np.ndarray]) -> dict[str, Tensor]:
    """Groups of arrays as tensors named 'group/name'."""
    return {
        f"{prefix}/{name}": values if isinstance(values, Tensor) else torch.tensor(values.copy())
        for prefix, members in groups.items()
        for name, values in members.items()
    }


def group(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Any]:
    """One of the groups that `flatten` made, as arrays."""
    return {
        name.removeprefix(f"{prefix}/"): values.numpy()
        for name, values in tensors.items()
        if name.startswith(f"{prefix}/")
    }


def read_coverage(tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> Coverage:
    """The coverage, from a saved model's tensors and description."""
    return Coverage(
        tuple(about["columns"]),
        TemplateSpace(**group(tensors, "space")),
        about["threshold"],
        about["slack"],
        about.get("highest"),
        *(tuple(about[name]) if name in about else None for name in ("fitted", "left_out")),
    )


def read_reference(about: Mapping[str, Any], source: str) -> Reference | None:
    """The reference population in a saved model's description, if it has one."""
    return None if about["reference"] is None else Reference.from_json(about["reference"], source)
