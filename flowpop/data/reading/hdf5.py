"""Opening and creating HDF5 files, and reading their tables by column."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from flowpop.data.reading.columns import NamedColumns, missing, within_memory
from flowpop.errors import InputError
from flowpop.files import require_file, write_bytes

MAX_ROWS = 100_000_000
"""The most rows that a column may have."""

# Records are read in blocks, so that a second copy of a large table is never held.
_BLOCK_ROWS = 50_000


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open the HDF5 file at `path` for reading, in a `with` block.

    Raises:
        InputError: If it is missing or damaged, even if the damage shows only inside the block.
    """
    require_file(path)
    try:
        with within_memory(path), _open(path) as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} is not HDF5, or is damaged or cut short: {error}") from None


@contextmanager
def create_hdf5(path: Path, *, track_order: bool = False) -> Iterator[h5py.File]:
    """A new HDF5 file to fill in a `with` block. It then goes to `path`, completely or not at all.

    It is built in memory, because the HDF5 library can crash when a disk fills.
    """
    content = io.BytesIO()
    with h5py.File(content, "w", track_order=track_order) as file:
        yield file
    write_bytes(path, content.getbuffer())


def _open(path: Path) -> h5py.File:
    # Try without locking first, since many cluster file systems have no locks. If the file is open
    # already, HDF5 requires the same setting as then, and trying each is the only way to find it.
    for locking in (False, "best-effort"):
        try:
            return h5py.File(path, "r", locking=locking)
        except OSError as error:
            if "locking" not in str(error):
                raise
    return h5py.File(path, "r", locking=True)


class Attributes(NamedColumns):
    """The attributes of an HDF5 `node`. Each is read when asked for, as h5py cannot read all."""

    def __init__(self, node: h5py.Group | h5py.Dataset) -> None:
        self._stored = node.attrs
        super().__init__(self._stored)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise KeyError(name)
        return self._stored[name]


class Columns(NamedColumns):
    """The columns of an HDF5 table, each read from disk when it is asked for.

    Args:
        node: A group with a dataset for each column, or one compound dataset.
        source: What error messages call it.
    """

    def __init__(self, node: h5py.Group | h5py.Dataset, source: str) -> None:
        super().__init__(node if isinstance(node, h5py.Group) else node.dtype.names or ())
        self.node, self.source = node, source
        self._fields: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if (values := self._doubles(name)) is not None:
            return values
        dataset = self._dataset(name)
        self.preload([name])
        return self._fields[name] if dataset is self.node else dataset[()]

    def _doubles(self, name: str) -> np.ndarray | None:
        """A group's column of doubles, or else None. For a short one this is far quicker."""
        if not isinstance(self.node, h5py.Group) or name not in self._names:
            return None
        stored = h5py.h5o.open(self.node.id, name.encode())
        if not isinstance(stored, h5py.h5d.DatasetID):
            return None
        shape, is_double = stored.shape, stored.get_type() == h5py.h5t.NATIVE_DOUBLE
        if not (is_double and shape and len(shape) == 1 and shape[0] <= MAX_ROWS):
            return None
        values = np.empty(shape)
        stored.read(h5py.h5s.ALL, h5py.h5s.ALL, values, h5py.h5t.NATIVE_DOUBLE)
        return values

    def preload(self, names: Iterable[str]) -> None:
        """Read the columns with these `names` in one pass. Names that are absent are ignored.

        A compound dataset is stored row by row, so reading columns one at a time would pass over
        all of it for each. For a group this does nothing.
        """
        wanted = [name for name in names if name in self._names and name not in self._fields]
        if isinstance(self.node, h5py.Group) or not wanted:
            return
        records = self._dataset(wanted[0])
        types, selection = records.dtype, records.fields(wanted)
        fields = {name: np.empty(len(records), types[name]) for name in wanted}
        # Blocks end where compressed chunks do, or those would be unpacked twice.
        chunk = records.chunks[0] if records.chunks else 1
        step = chunk * (1 + _BLOCK_ROWS // chunk)
        for start in range(0, len(records), step):
            block = selection[start : start + step]
            for name, values in fields.items():
                values[start : start + step] = block[name]
        self._fields |= fields

    def rows(self, name: str) -> int:
        """The length of the column `name`, found without reading it."""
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
