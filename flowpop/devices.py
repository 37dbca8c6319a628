"""Choosing a torch device, its precision and its memory, and joining a `torchrun` launch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from flowpop.errors import InputError

Device = str | torch.device | None
"""A torch device or its name, such as "cuda:1". None means CUDA if present, or else the CPU."""


# From version 2.9 on, torch has a setting for each backend beside the one for all of them.
_MATMUL_BACKENDS = [
    matmul
    for backend in (torch.backends.cuda, torch.backends.mkldnn)
    if hasattr(matmul := getattr(backend, "matmul", None), "fp32_precision")
]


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
    index = int(os.environ.get("LOCAL_RANK", 0)) if chosen.index is None else chosen.index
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
    if torch.compiler.is_compiling():
        yield
        return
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


def join_ranks(device: torch.device) -> tuple[int, int]:
    """Connect to the other processes of a `torchrun` launch, with the backend that suits `device`.

    Returns:
        This process's rank (its number, from 0) and the number of processes. Without such a launch,
        they are 0 and 1.
    """
    if not dist.is_initialized():
        if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
            return 0, 1
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return dist.get_rank(), dist.get_world_size()


def is_first_rank() -> bool:
    """Whether this process should write files: it is alone, or rank 0 of `torchrun` or MPI."""
    launchers = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    return all(os.environ.get(name, "0") == "0" for name in launchers)
