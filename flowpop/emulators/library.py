"""Where checkpoints are found: in the package, by name, and in the user's cache."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, Self, TypeVar

from flowpop.devices import is_first_rank
from flowpop.errors import DamagedFile, InputError, suggestion
from flowpop.files import cache_folder
from flowpop.outputs import discard_state, state_beside

logger = logging.getLogger(__name__)


class Stored(Protocol):
    """An emulator that can be kept in a file."""

    def save(self, path: str | Path) -> None:
        """Write the emulator to `path`."""

    @classmethod
    def load(cls, name_or_path: str | Path) -> Self:
        """Read a shipped emulator by its name, or any other from its path."""


Emulator = TypeVar("Emulator", bound=Stored)

_SHIPPED = Path(__file__).parent.parent / "checkpoints"


def shipped() -> dict[str, Path]:
    """The files of the checkpoints that come with the package, by name."""
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.safetensors"))}


def locate(name_or_path: str | Path, folder: Path = Path()) -> Path:
    """The shipped checkpoint of this name, or else the file at this path."""
    path = shipped().get(str(name_or_path), folder / name_or_path)
    if not path.is_file():
        hint = suggestion(str(name_or_path), shipped())
        raise InputError(f"{path} is neither a file nor the name of a shipped checkpoint. {hint}")
    return path


def cache_path(kind: str, campaign: str, key: str) -> Path:
    """Where an emulator is cached. `campaign` fingerprints the injections, and `key` the rest."""
    return cache_folder() / "emulators" / f"{campaign[:16]}_{key[:16]}_{kind}.safetensors"


def find(
    cls: type[Emulator],
    kind: str,
    campaign: str,
    check: Callable[[Emulator], None],
    checkpoint: str | None,
    folder: Path,
) -> Emulator | None:
    """The named `checkpoint`, which must pass `check`; else a shipped or cached one that does."""
    if checkpoint:
        emulator = cls.load(checkpoint if checkpoint in shipped() else folder / checkpoint)
        check(emulator)
        return emulator
    pattern = cache_path(kind, campaign, "*")
    names = [name for name in shipped() if name.endswith(f"_{kind}")]
    for candidate in (*names, *sorted(map(str, pattern.parent.glob(pattern.name)))):
        try:
            return find(cls, kind, campaign, check, candidate, Path())
        except DamagedFile:
            logger.info("The emulator %s is damaged, so it is not used.", candidate)
        except InputError:
            continue
    return None


def train_into(path: Path, train: Callable[[Path], Emulator]) -> Emulator:
    """Save what `train` gives. Its resumable state lies beside `path` until then."""
    state = state_beside(path)
    emulator = train(state)
    if is_first_rank():
        emulator.save(path)
        discard_state(state)
    return emulator
