"""Loading the MultiNest library, quietly, alone or under MPI."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from flowpop.errors import InputError

_INSTALL = (
    "Install it with `conda install -c conda-forge multinest` and add that environment's lib "
    'folder to LD_LIBRARY_PATH, or use sampler = "smc", which needs no library.'
)


def load() -> tuple[ModuleType, Any]:
    """PyMultiNest's `run` module, and the MPI communicator if `mpiexec` started several ranks."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["WORLD_SIZE"] != "1":
        raise InputError("MultiNest shares its work through MPI. Use mpiexec, not torchrun.")
    world = _join_mpi()
    # PyMultiNest would start MPI for a lone process too, and fail where MPI is not installed.
    hide_mpi = world is None and "mpi4py" not in sys.modules
    if hide_mpi:
        sys.modules["mpi4py"] = None  # type: ignore[assignment]
    try:
        with redirect_stdout(io.StringIO()) as complaints:
            return import_module("pymultinest.run"), world
    except SystemExit:
        cause = complaints.getvalue().rpartition("problem:")[2].strip()
        raise InputError(f"The MultiNest library cannot be loaded ({cause}). {_INSTALL}") from None
    finally:
        if hide_mpi:
            del sys.modules["mpi4py"]


def _join_mpi() -> Any:
    ranks = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or 1)
    if ranks == 1:
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"MultiNest on {ranks} ranks needs mpi4py and an MPI library ({error}). "
            "Install flowpop[mpi], or run without mpiexec."
        ) from None
    if MPI.COMM_WORLD.size != ranks:
        raise InputError("mpi4py and mpiexec belong to different MPI libraries. Use one for both.")
    return MPI.COMM_WORLD


@contextmanager
def silenced(library: ModuleType) -> Iterator[None]:
    """Discard the banner and summary that the Fortran code always writes to standard output."""
    sys.stdout.flush()
    original = os.dup(1)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        if flush_all := getattr(library.lib, "_gfortran_flush_i4", None):
            flush_all(None)
        os.dup2(original, 1)
        os.close(original)
