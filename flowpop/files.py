"""Writing files so that nothing is lost, and fingerprinting what was read."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_dir

from flowpop.errors import InputError


@contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold the lock file `path`, and remove it afterwards. A killed process loses its lock.

    If another process holds it, raise an `InputError` that says `refusal`, or else wait.
    Nothing is locked on Windows, or on a file system that has no locks.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        yield
        return
    import fcntl

    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if refusal else 0))
            except BlockingIOError:
                raise InputError(refusal) from None
            except OSError:
                pass
            if not _still_names(path, file.fileno()):
                continue  # The last holder removed the file; a lock on that one excludes nobody.
            try:
                yield
                return
            finally:
                path.unlink(missing_ok=True)


def _still_names(path: Path, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds.

    Writers of one path take turns at one scratch file, so each clears what a killed one left.
    """
    scratch = path.with_name(f".{path.stem}.writing{path.suffix}")
    with locked(path.with_name(f".{path.name}.lock")):
        try:
            scratch.unlink(missing_ok=True)
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` in UTF-8, atomically."""
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    """Delete one of flowpop's own files or folders, if it is there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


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
