"""Where checkpoints are found: in the package, by name, and in the user's cache."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from flowpop.errors import InputError, suggestion
from flowpop.files import cache_folder

Emulator = TypeVar("Emulator")

_SHIPPED = Path(__file__).parent.parent / "checkpoints"


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.safetensors"))}


def locate(name_or_path: str | Path, folder: Path = Path()) -> Path:
    """The shipped checkpoint of this name, or else the file at this path."""
    path = shipped().get(str(name_or_path), folder / name_or_path)
    if not path.is_file():
        hint = suggestion(str(name_or_path), shipped())
        raise InputError(f"{path} is neither a file nor the name of a shipped checkpoint. {hint}")
    return path


def cache_path(kind: str, campaign: str, key: str) -> Path:
    """`campaign` and `key` are fingerprints: of the injections, and of all else."""
    return cache_folder() / "emulators" / f"{campaign[:16]}_{key[:16]}_{kind}.safetensors"


def candidates(kind: str, campaign: str) -> Iterable[str | Path]:
    """Shipped names, then cached files, that might serve this campaign."""
    yield from (name for name in shipped() if name.endswith(f"_{kind}"))
    pattern = cache_path(kind, campaign, "*")
    yield from sorted(pattern.parent.glob(pattern.name))


def first_match(
    kind: str,
    campaign: str,
    load: Callable[[str | Path], Emulator],
    check: Callable[[Emulator], None],
) -> Emulator | None:
    for candidate in candidates(kind, campaign):
        try:
            emulator = load(candidate)
            check(emulator)
        except InputError:
            continue
        return emulator
    return None
