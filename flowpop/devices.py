"""Choosing a torch device, its precision and its memory, and joining a `torchrun` launch."""

import atexit
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from flowpop.errors import InputError
from flowpop.files import fingerprint

Device = str | torch.device | None
"""A torch device or its name, such as "cuda:1". None means CUDA if present, or else the CPU."""


# From version 2.9 on, torch has a setting for each backend beside the one for all of them.
_MATMUL_BACKENDS = [
    matmul
    for backend in (torch.backends.cuda, torch.backends.mkldnn)
    if hasattr(matmul := getattr(backend, "matmul", None), "fp32_precision")
]
# The precision is one setting for all threads. So the first block to need it raises it, and the
# last to end restores it.
_precision_lock, _raised_precision, _blocks_in_full_precision = threading.Lock(), ExitStack(), 0
if sys.platform != "win32":  # A fork must not copy the lock while another thread holds it.
    _free = _precision_lock.release
    os.register_at_fork(before=_precision_lock.acquire, after_in_parent=_free, after_in_child=_free)

# A pool's workers fill the cores. Their threads would spin while they wait for each other, which
# makes a run many times slower.
if multiprocessing.current_process().name != "MainProcess" and "OMP_NUM_THREADS" not in os.environ:
    torch.set_num_threads(1)

_TORCHRUN_VARIABLES = {"TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
_follows_under_mpi = threading.Event()


def resolve_device(device: Device = None) -> torch.device:
    """Turn `device` into a `torch.device` that is known to exist.

    None means CUDA if present, or else the CPU. Any backend that is registered with torch is
    accepted. If no index is given, each process of a `torchrun` launch gets its own GPU.

    Raises:
        InputError: If the device is unknown, is absent, or has no double precision.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise InputError(f"'{device}' is not a device. Use cpu, cuda or cuda:N.") from None
    if chosen.type == "cpu":
        return chosen
    if chosen.type == "mps":
        raise InputError("Device 'mps' has no double precision, which is needed. Use --device cpu.")
    backend = getattr(torch, chosen.type, None)
    own = int(os.environ.get("LOCAL_RANK", 0)) if under_torchrun() or dist.is_initialized() else 0
    index = own if chosen.index is None else chosen.index
    if backend is None or not hasattr(backend, "device_count") or index >= backend.device_count():
        raise InputError(f"Device '{device}' is not available here. Use --device cpu.")
    return torch.device(chosen.type, index)


@contextmanager
def full_precision() -> Iterator[None]:
    """Make float32 matrix products use their full precision, and restore the settings afterwards.

    torch can be told to use the faster TF32 or bfloat16 formats, which keep about three digits.
    That is too few here, because the error of ln L is that of ln VT times the number of events. Use
    this in a `with` statement, or as the decorator `@full_precision()`.
    """
    global _blocks_in_full_precision
    if torch.compiler.is_compiling():
        yield
        return
    with _precision_lock:
        if not _blocks_in_full_precision:
            _raised_precision.enter_context(_highest_precision())
        _blocks_in_full_precision += 1
    try:
        yield
    finally:
        with _precision_lock:
            _blocks_in_full_precision -= 1
            if not _blocks_in_full_precision:
                _raised_precision.close()


@contextmanager
def _highest_precision() -> Iterator[None]:
    backends: list[Any] = _MATMUL_BACKENDS
    before, overall = [backend.fp32_precision for backend in backends], "highest"
    # torch will not read the overall setting if those of the backends differ.
    with suppress(RuntimeError):
        overall = torch.get_float32_matmul_precision()
    if overall == "highest" and all(precision in ("none", "ieee") for precision in before):
        yield
        return
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, before, strict=True):
            # "none" makes a backend follow the overall setting. Try that first, since reading
            # the setting does not tell whether it was the backend's own or inherited.
            backend.fp32_precision = "none"
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


def free_memory(device: torch.device) -> int:
    """The number of bytes that are free for new tensors on `device`.

    For the CPU, and for a backend that does not report its memory, it is the available system
    memory.
    """
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        import psutil

        return psutil.virtual_memory().available
    # The driver counts as used the blocks that torch has freed but keeps for new tensors.
    kept = backend.memory_reserved(device) - backend.memory_allocated(device)
    return backend.mem_get_info(device)[0] + kept


def under_torchrun() -> bool:
    """Whether `torchrun` started this process, and others with it."""
    return os.environ.keys() >= _TORCHRUN_VARIABLES and os.environ["WORLD_SIZE"] != "1"


def join_ranks() -> tuple[int, int]:
    """Connect to the other processes of a `torchrun` launch.

    Returns:
        This process's rank (its number, from 0) and the number of processes. Without such a launch,
        they are 0 and 1.
    """
    if not dist.is_initialized():
        if not under_torchrun():
            return 0, 1
        # Training imports this module, whose default arguments would then hold the group for ever.
        import torch.distributed.nn

        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(_leave_ranks)
    return dist.get_rank(), dist.get_world_size()


def _leave_ranks() -> None:
    """If the group's threads outlive Python, they can abort a process that has done its work."""
    if dist.is_initialized():
        dist.destroy_process_group()


def same_on_all_ranks(value: object) -> bool:
    """Whether all processes of a `torchrun` launch give this `value`, which JSON must hold."""
    if (ranks := join_ranks()[1]) == 1:
        return True
    device = resolve_device("cuda" if dist.get_backend() == "nccl" else "cpu")
    own = torch.tensor([int(fingerprint(value)[:15], 16)], device=device)
    given = [torch.empty_like(own) for _ in range(ranks)]
    dist.all_gather(given, own)
    return all(other == own for other in given)


def follow() -> None:
    """Leave all writing to the first of the MPI processes that share this one's job."""
    _follows_under_mpi.set()


def is_first_rank() -> bool:
    """Whether this process should write files: it is alone, or first in a group that it joined."""
    return not (_follows_under_mpi.is_set() or (dist.is_initialized() and dist.get_rank()))
