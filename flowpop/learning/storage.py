"""Tensors with a JSON description in one safetensors file: checkpoints and resumable state."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from flowpop.devices import is_first_rank
from flowpop.errors import DamagedFile, InputError
from flowpop.files import atomic_write, fingerprint

logger = logging.getLogger(__name__)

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
    metadata["checksum"] = _checksum(on_host, metadata)
    with atomic_write(path) as scratch:
        scratch.write_bytes(save(on_host, metadata))


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    """safetensors notices a file that is cut short, but not one whose bytes have changed."""
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    contents = (tensors[name].reshape(-1).numpy().view("uint8") for name in sorted(tensors))
    return fingerprint(metadata, layout, *contents)


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            # Copies are aligned in memory like fresh tensors, so resumed arithmetic rounds alike.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise DamagedFile(f"{path} cannot be read as a checkpoint: {error}") from None
    if not {"format_version", "kind", "description"} <= set(metadata):
        raise InputError(f"{path} is not a flowpop checkpoint.")
    if metadata["format_version"].isdecimal() and int(metadata["format_version"]) > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer flowpop. Upgrade to read it.")
    # The first release stored no checksum.
    if "checksum" in metadata and metadata.pop("checksum") != _checksum(tensors, metadata):
        raise DamagedFile(f"{path} is damaged: its contents do not match their checksum.")
    return tensors, metadata


def stored_kind(path: Path) -> str:
    """The `kind` that the file was saved with."""
    return _read(path)[1]["kind"]


def load_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, on the CPU, and the description of a file of this kind."""
    tensors, metadata = _read(path)
    if metadata["kind"] != kind:
        raise InputError(f"{path} is a '{metadata['kind']}' checkpoint, but '{kind}' is needed.")
    return tensors, json.loads(metadata["description"])


def load_state(path: Path | None, kind: str, key: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """What an interrupted job saved with this `key` in its description, as `load_tensors` gives it.

    Both parts are empty if there is no such state or it is damaged: the job then starts afresh.
    Resuming and damage are each reported in the log.
    """
    if path is None or not path.exists():
        return {}, {}
    say = logger.info if is_first_rank() else logger.debug
    try:
        tensors, description = load_tensors(path, kind)
    except InputError:
        say("The saved state %s cannot be used, so this stage starts again.", path)
        return {}, {}
    if description.get("key") != key:
        return {}, {}
    say("Resuming from the state saved in %s", path)
    return tensors, description
