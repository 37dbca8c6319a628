"""Opening a file of any supported format as a set of tables with named columns.

This module knows formats, such as HDF5 and CSV. What the columns mean is the file's layout, which
the `*_layouts` modules recognise.
"""

import gzip
import json
import re
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from flowpop.data.reading.columns import NamedColumns, as_text, within_memory
from flowpop.data.reading.hdf5 import Attributes, Columns, open_hdf5
from flowpop.data.tables import read_header, read_table
from flowpop.errors import InputError, listing
from flowpop.files import require_file

MAX_JSON_BYTES = 2_000_000_000
"""The largest JSON file that is read, after unpacking."""

HDF5_ENDINGS = (".h5", ".hdf5", ".hdf")
"""The usual endings of an HDF5 file's name."""

# The first bytes of a file, and its format.
_SIGNATURES = {b"ARROW1": "feather", b"PAR1": "parquet"}
_UNSUPPORTED = {
    b"\x93NUMPY": "a NumPy .npy file",
    b"PK\x03\x04": "a zip archive, such as a .npz or .xlsx file",
    b"CDF": "a NetCDF-3 file",
    **{bytes([0x80, protocol]): "a pickle, which could run any code" for protocol in range(2, 6)},
}
_GZIP = b"\x1f\x8b"
# In a table that holds several events' samples, the columns that may name each row's event.
_EVENT_COLUMNS = ("event", "event_name", "name")
# How many levels of HDF5 groups are searched for tables.
_MAX_DEPTH = 10


class Unrecognised(InputError):
    """A file is not in a format or layout that flowpop reads, though it may be undamaged."""


@dataclass(frozen=True, eq=False)
class Table:
    """One table of a file. `name in table` tests for a column.

    Attributes:
        columns: The columns by name. Each may be read from disk only when it is asked for.
        attributes: The HDF5 attributes of the table and of its file.
    """

    columns: Mapping[str, Any]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def has_any(self, *names: str) -> bool:
        """Whether the table has a column with any of these `names`."""
        return any(name in self.columns for name in names)


class _LazyColumns(NamedColumns):
    """Columns whose names are known, and which are all read when the first is asked for."""

    def __init__(self, names: Iterable[str], read: Callable[[], pd.DataFrame]) -> None:
        super().__init__(names)
        self._read = read

    @cached_property
    def _frame(self) -> pd.DataFrame:
        return self._read()

    def __getitem__(self, name: str) -> np.ndarray:
        return self._frame[name].to_numpy()


@dataclass(frozen=True, eq=False)
class DataFile:
    """An open data file. Get one from `open_file`.

    Attributes:
        path: Where it is.
        format: "HDF5", "JSON", "feather", "parquet" or "text".
        hdf5: The open h5py file, if the format is HDF5.
    """

    path: Path
    format: str
    hdf5: h5py.File | None = None

    @property
    def root(self) -> Mapping[str, Any]:
        """The top-level groups and datasets of an HDF5 file. Other formats have none."""
        return {} if self.hdf5 is None else self.hdf5

    @cached_property
    def attributes(self) -> Mapping[str, Any]:
        """The attributes of an HDF5 file's root."""
        return {} if self.hdf5 is None else Attributes(self.hdf5)

    def table_at(self, key: str) -> Table:
        """The HDF5 group or compound dataset at the path `key`. The root's key is ""."""
        return self._table(self.root[key or "/"], key)

    def _table(self, node: h5py.Group | h5py.Dataset, key: str) -> Table:
        columns: Mapping[str, Any] = Columns(node, f"{self.path}, {key}" if key else str(self.path))
        if "block0_items" in columns:
            columns = _pandas_blocks(node)
        elif "values_block_0" in columns:
            raise Unrecognised(
                f"{self.path} was written by pandas with format='table', which keeps the columns' "
                "names in a pickle. Write it with format='fixed', or with to_parquet."
            )
        attributes: list[Any] = [Attributes(node), self.attributes]
        return Table(columns, ChainMap(*attributes))

    @cached_property
    def tables(self) -> dict[str, Table]:
        """Every table in the file, by its HDF5 path or by the event that its rows name.

        The key "" stands for the whole file.
        """
        if self.hdf5 is not None:
            return dict(self._walk(self.hdf5, ""))
        if self.format == "JSON":
            return {}
        columns = self._text_columns() if self.format == "text" else self._arrow_columns()
        label = next((name for name in _EVENT_COLUMNS if name in columns), None)
        # Only posterior samples are split by event. Injections and event lists stay whole.
        if label is None or "prior" not in columns or "total_generated" in columns:
            return {"": Table(columns)}
        frame = pd.DataFrame(dict(columns))
        return {str(name): Table(rows) for name, rows in frame.groupby(label, sort=False)}

    def _walk(self, group: h5py.Group, key: str) -> Iterator[tuple[str, Table]]:
        table = self._table(group, key)
        yield key, table
        if (key and table.has_any("mass_ratio", "redshift")) or key.count("/") >= _MAX_DEPTH:
            return
        for name, node in group.items():
            inner = f"{key}/{name}" if key else name
            if isinstance(node, h5py.Group):
                yield from self._walk(node, inner)
            elif isinstance(node, h5py.Dataset) and node.dtype.names:
                yield inner, self._table(node, inner)

    def _text_columns(self) -> Mapping[str, Any]:
        try:
            names = read_header(self.path)
        except InputError as error:
            raise Unrecognised(str(error)) from None
        return _LazyColumns(names, lambda: read_table(self.path, text=_EVENT_COLUMNS))

    def _arrow_columns(self) -> Mapping[str, Any]:
        import pyarrow
        from pyarrow import feather, parquet

        def read(function: Callable[[Path], Any]) -> Any:
            try:
                return function(self.path)
            except MemoryError:
                raise
            except (pyarrow.ArrowException, OSError) as error:
                raise InputError(f"{self.path} is damaged or cut short: {error}") from None

        if self.format == "parquet":
            module, schema = parquet, read(parquet.read_schema)
        else:
            module, schema = feather, read(lambda path: pyarrow.ipc.open_file(path).schema)

        def frame(path: Path) -> pd.DataFrame:
            return module.read_table(path).to_pandas(ignore_metadata=True)

        return _LazyColumns(schema.names, lambda: read(frame))

    def mentions(self, key: str) -> bool:
        """Whether this is JSON that has an object under `key`, found without parsing the file."""
        pattern = rb'"%s"\s*:\s*\{' % key.encode()
        return self.format == "JSON" and bool(re.search(pattern, self._json_bytes))

    @cached_property
    def json(self) -> dict[str, Any]:
        """The content of a JSON file."""
        try:
            return dict(json.loads(self._json_bytes))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.path} is damaged or cut short: {error}") from None

    @cached_property
    def _json_bytes(self) -> bytes:
        content = _start(self.path, MAX_JSON_BYTES + 1)
        if len(content) > MAX_JSON_BYTES:
            raise InputError(f"{self.path} is over {MAX_JSON_BYTES:,} bytes, the limit for JSON.")
        return content


def _pandas_blocks(group: h5py.Group) -> dict[str, np.ndarray]:
    """The numeric columns of `DataFrame.to_hdf`, which keeps a matrix for each type."""
    columns: dict[str, np.ndarray] = {}
    for key in [name for name in group if name.endswith("_items")]:
        values = group[key.replace("_items", "_values")]
        if values.dtype.kind in "fiu" and values.ndim == 2:
            columns |= dict(zip(map(as_text, group[key][()]), values[()].T, strict=False))
    return columns


def _is_gzip(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(len(_GZIP)) == _GZIP


def _start(path: Path, size: int) -> bytes:
    """The first bytes of a file, unpacked if it is compressed with gzip."""
    try:
        if not _is_gzip(path):
            with path.open("rb") as stream:
                return stream.read(min(size, path.stat().st_size))
        content = bytearray()
        with gzip.open(path) as unpacked:
            while len(content) < size and (block := unpacked.read(min(size, 2**24))):
                content += block
        return bytes(content)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _format_of(path: Path) -> str:
    require_file(path)
    start = _start(path, 1024)
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        return "JSON"
    if _is_gzip(path):
        raise Unrecognised(f"{path} is compressed with gzip. Unpack it first.")
    for signature, name in _SIGNATURES.items():
        if start.startswith(signature):
            return name
    for signature, kind in _UNSUPPORTED.items():
        if start.startswith(signature):
            raise Unrecognised(
                f"{path} is {kind}. That format is not supported: save the columns, with their "
                "names, as HDF5, feather, parquet or CSV."
            )
    if start.startswith(b"version https://git-lfs"):
        raise Unrecognised(f"{path} is only a Git LFS pointer. Run 'git lfs pull' to get the data.")
    return "HDF5" if h5py.is_hdf5(path) or path.suffix.lower() in HDF5_ENDINGS else "text"


@contextmanager
def open_file(path: Path) -> Iterator[DataFile]:
    """Open the data file at `path` for a `with` block. Its first bytes decide its format.

    Raises:
        InputError: If it is missing or damaged, or its format is not supported.
    """
    with within_memory(path):
        if (name := _format_of(path)) == "HDF5":
            with open_hdf5(path) as file:
                yield DataFile(path, name, file)
        else:
            yield DataFile(path, name)


def bilby_posterior(file: DataFile) -> Mapping[str, Any]:
    """The columns of the posterior in `file`, which is a bilby result in JSON or HDF5."""
    if file.hdf5 is not None:
        return file.table_at("posterior").columns
    content = file.json
    try:
        return dict(content["posterior"]["content"])
    except (KeyError, TypeError, ValueError):
        raise Unrecognised(
            f"{file.path} is JSON, but not a bilby result with a posterior."
        ) from None


def contents_hint(file: DataFile) -> str:
    """A sentence that lists what `file` holds, to add to an error that it is not recognised."""
    tables, names = file.tables, list(file.json if file.format == "JSON" else file.root)
    if file.format not in ("JSON", "HDF5"):
        names = list(next(iter(tables.values()), Table({})).columns)
    shown = listing((name[:40] for name in names), 15)
    return f"It is {file.format} with: {shown or 'nothing'}."
