"""Choosing a torch device, and joining the other processes of a `torchrun` launch."""

import os

import torch
import torch.distributed as dist

from flowpop.errors import InputError

Device = str | torch.device | None


def resolve_device(device: Device = None) -> torch.device:
    """The named device; by default CUDA when present. Each rank of a launch gets its own card."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise InputError(f"'{device}' is not a device. Use cpu, cuda or cuda:N.") from None
    if chosen.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if chosen.index is None else chosen.index
        if index >= torch.cuda.device_count():
            raise InputError(f"Device '{device}' is not available here. Use --device cpu.")
        return torch.device("cuda", index)
    if chosen.type != "cpu":
        raise InputError(f"Device '{device}' is not supported. Use cpu, cuda or cuda:N.")
    return chosen


def join_ranks(device: torch.device) -> tuple[int, int]:
    """This process's rank and the number of ranks: (0, 1) unless `torchrun` started several."""
    if not dist.is_initialized():
        if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
            return 0, 1
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return dist.get_rank(), dist.get_world_size()


def is_first_rank() -> bool:
    """Whether this is the process that writes files, under `torchrun`, `mpiexec` or neither."""
    launchers = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    return all(os.environ.get(name, "0") == "0" for name in launchers)
