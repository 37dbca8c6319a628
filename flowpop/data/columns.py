"""Reading HDF5 files by column, and noticing columns that were meant to be read."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from flowpop.errors import InputError, closest

MAX_ROWS = 100_000_000

# Other names for an optional column, as patterns of its letters and digits.
_SYNONYMS = {
    "ifar_yr": r"(.*i|min|combined)?far(y.*|hz|per.*|days?|s|sec.*)?|.*falsealarm.*",
    "p_astro": r"(?!.*(err|lower|upper|pipeline|true|truth)).*(pastro|probastro).*|psignal",
    "hubble_constant": r"h0|hubble.*|cosmology",
    "matter_density": r"om0?|omegam(atter)?0?",
    "weight": r"(ln|log|sample|mixture)?weights?|w",
}


def refuse_lookalikes(present: Collection[str], optional: Collection[str], source: str) -> None:
    """Refuse a column that seems meant as an `optional` one, which would else be left out."""

    def letters(name: str) -> str:
        return re.sub(r"[^a-z0-9]", "", name.lower())

    for wanted in optional:
        for name in () if wanted in present else sorted(set(present) - set(optional)):
            short, target = letters(name), letters(wanted)
            close = SequenceMatcher(None, short, target).ratio() >= 0.8
            if (close and abs(len(short) - len(target)) < 3) or re.fullmatch(
                _SYNONYMS.get(wanted, target), short
            ):
                advice = {
                    "ifar_yr": " It holds the inverse false-alarm rate, in years.",
                    "p_astro": " If these are a search's own values, call it 'p_astro_pipeline'.",
                }.get(wanted, "")
                raise InputError(
                    f"{source}: '{name}' would be ignored. Did you mean '{wanted}'?{advice}"
                )


@contextmanager
def within_memory(source: str | Path) -> Iterator[None]:
    """Report running out of memory as bad input that names `source`."""
    try:
        yield
    except MemoryError:
        raise InputError(f"{source}: too large for the memory that is available.") from None


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    if not path.is_file():
        raise InputError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}.")
    try:
        with within_memory(path), h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} is not HDF5, or is damaged or cut short: {error}") from None


class Columns(Mapping[str, np.ndarray]):
    """A group of datasets or one compound dataset, from which a column is read when asked for."""

    def __init__(self, node: h5py.Group | h5py.Dataset, source: str) -> None:
        self.node, self.source = node, source
        self._names = list(node if isinstance(node, h5py.Group) else node.dtype.names or ())

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> np.ndarray:
        dataset = self._dataset(name)
        return dataset.fields(name)[()] if dataset is self.node else dataset[()]

    def rows(self, name: str) -> int:
        return len(self._dataset(name))

    def _dataset(self, name: str) -> h5py.Dataset:
        if name not in self._names:
            raise missing("column", name, self._names, self.source)
        dataset = self.node[name] if isinstance(self.node, h5py.Group) else self.node
        if not isinstance(dataset, h5py.Dataset) or dataset.ndim != 1:
            raise InputError(f"{self.source}: '{name}' is not a column of one dimension.")
        if dataset.size > MAX_ROWS:
            raise InputError(f"{self.source}: '{name}' has over {MAX_ROWS:,} rows, the limit.")
        return dataset


def numbers(columns: Mapping[str, Any], name: str, source: str) -> np.ndarray:
    if name not in columns:
        raise missing("column", name, columns, source)
    values = columns[name]
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"{source}: column '{name}' does not hold numbers.") from None


def as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def missing(kind: str, name: str, present: Collection[str], source: str) -> InputError:
    hint = f" Is it misspelt as '{match}'?" if (match := closest(name, present)) else ""
    return InputError(f"{source}: {kind} '{name}' is missing.{hint}")


def attribute(attributes: Mapping[str, Any], name: str, source: str) -> float:
    if name not in attributes:
        raise missing("attribute", name, list(attributes), source)
    try:
        return float(np.asarray(attributes[name]).item())
    except (TypeError, ValueError):
        raise InputError(f"{source}: attribute '{name}' is not one number.") from None
