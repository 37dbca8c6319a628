"""Seeded draws on any device."""

import torch
from torch import Tensor

from flowpop.files import fingerprint


def generator_for(seed: int, stage: object, device: torch.device) -> torch.Generator:
    """A stream of its own for each stage, so that a resumed run needs no generator state."""
    return torch.Generator(device).manual_seed(int(fingerprint(seed, stage)[:15], 16))


def normal(like: Tensor, generator: torch.Generator, *shape: int) -> Tensor:
    """Standard normal draws, with the device and dtype of `like`."""
    # Single precision is five times faster to draw on a CPU.
    return like.new_empty(shape, dtype=torch.float32).normal_(generator=generator).to(like.dtype)


def uniform(like: Tensor, generator: torch.Generator, *shape: int) -> Tensor:
    """Uniform draws on [0, 1), with the device and dtype of `like`."""
    return like.new_empty(shape).uniform_(generator=generator)


def categorical(log_weight: Tensor, generator: torch.Generator) -> Tensor:
    """One index along the last axis for each row."""
    noise = -uniform(log_weight, generator, *log_weight.shape).log()
    return (log_weight - noise.log()).argmax(-1)


def resample(log_weight: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Systematic resampling along the last axis: `count` ascending indices for each row."""
    # On the host, because a cumulative sum on a GPU is not reproducible.
    edges = log_weight.softmax(-1).cpu().cumsum(-1)
    offset = uniform(log_weight, generator, *log_weight.shape[:-1], 1).cpu()
    marks = (offset + torch.arange(count)) / count * edges[..., -1:]
    index = torch.searchsorted(edges, marks, right=True).clamp(max=edges.shape[-1] - 1)
    return index.to(log_weight.device)


def shuffled(rows: Tensor, generator: torch.Generator) -> Tensor:
    """The `rows` in random order."""
    return rows[torch.randperm(len(rows), generator=generator, device=rows.device)]
