"""Helpers for saving and loading p_astro models, shared by all versions of the file format."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowpop.pastro.coverage import Coverage
from flowpop.pastro.templates import TemplateSpace
from flowpop.population.reference import Reference


def flatten(**groups: Mapping[str, Tensor | np.ndarray]) -> dict[str, Tensor]:
    """Merge `groups` of named arrays into one dictionary of tensors named "group/name"."""
    return {
        f"{prefix}/{name}": values if isinstance(values, Tensor) else torch.tensor(values.copy())
        for prefix, members in groups.items()
        for name, values in members.items()
    }


def group(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Any]:
    """The arrays of the group `prefix` in `tensors`: the inverse of `flatten` for one group."""
    return {
        name.removeprefix(f"{prefix}/"): values.numpy()
        for name, values in tensors.items()
        if name.startswith(f"{prefix}/")
    }


def read_coverage(tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> Coverage:
    """Rebuild the `Coverage` from a saved model's `tensors` and its description, `about`."""
    return Coverage(
        tuple(about["columns"]),
        TemplateSpace(**group(tensors, "space")),
        about["threshold"],
        about["slack"],
        about.get("highest"),
        *(tuple(about[name]) if name in about else None for name in ("fitted", "left_out")),
    )


def read_reference(about: Mapping[str, Any], source: str) -> Reference | None:
    """The reference population in a saved model's description `about`, or None.

    Errors call the file `source`.
    """
    return None if about["reference"] is None else Reference.from_json(about["reference"], source)
