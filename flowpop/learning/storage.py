"""Tensors with a JSON description in one safetensors file: checkpoints and resumable state."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from flowpop.errors import InputError
from flowpop.files import atomic_write

FORMAT_VERSION = 1


def save_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], description: Mapping[str, Any]
) -> None:
    """Write atomically. `kind` says what the file holds, such as 'vt', 'pdet' or 'pastro'."""
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "kind": kind,
        "description": json.dumps(description),
    }
    on_host = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with atomic_write(path) as scratch:
        scratch.write_bytes(save(on_host, metadata))


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            # Copies are aligned in memory like fresh tensors, so resumed arithmetic rounds alike.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read as a checkpoint: {error}") from None
    if "format_version" not in metadata or "kind" not in metadata:
        raise InputError(f"{path} is not a flowpop checkpoint.")
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer flowpop. Upgrade to read it.")
    return tensors, metadata


def stored_kind(path: Path) -> str:
    return _read(path)[1]["kind"]


def load_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, on the CPU, and the description of a file of this kind."""
    tensors, metadata = _read(path)
    if metadata["kind"] != kind:
        raise InputError(f"{path} is a '{metadata['kind']}' checkpoint, but '{kind}' is needed.")
    return tensors, json.loads(metadata["description"])


def load_state(path: Path | None, kind: str, key: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """State left by an interrupted job whose description has this `key`; otherwise empty."""
    if path is None or not path.exists():
        return {}, {}
    tensors, description = load_tensors(path, kind)
    return (tensors, description) if description["key"] == key else ({}, {})
