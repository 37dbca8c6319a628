"""Writing files so that nothing is lost, and fingerprinting what was read."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from platformdirs import user_cache_dir

from flowpop.errors import InputError


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.stem}.{os.getpid()}.partial{path.suffix}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def require_writable(*paths: Path, overwrite: bool) -> None:
    """Refuse, before long work starts, outputs that exist already or could not be written."""
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path} is a folder, so a file cannot be written there.")
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. Choose another place, or pass --overwrite.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"{path} cannot be written: {folder} is not a writable folder.")


def fingerprint(*parts: object) -> str:
    """SHA-256 of arrays and JSON values."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(json.dumps(part, sort_keys=True).encode())
    return digest.hexdigest()


def cache_folder() -> Path:
    """Where downloads and emulators trained on the spot are kept: `FLOWPOP_CACHE`, if set."""
    return Path(os.environ.get("FLOWPOP_CACHE") or user_cache_dir("flowpop"))
