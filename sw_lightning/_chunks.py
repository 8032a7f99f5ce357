"""Working through slices in chunks, so that memory does not grow with their number."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Projected values held at once. A GPU needs larger chunks to stay busy.
_CPU_CHUNK_VALUES = 2**22
_ACCELERATOR_CHUNK_VALUES = 2**26
# Each chunk reads the clouds once, so very thin chunks would be bound by that read.
_LEAST_CHUNK_SLICES = 8


def slices_per_chunk(points: int, device: torch.device) -> int:
    budget = _CPU_CHUNK_VALUES if device.type == "cpu" else _ACCELERATOR_CHUNK_VALUES
    return max(_LEAST_CHUNK_SLICES, budget // points)


def in_chunks(costs_of: Callable[[Tensor], Tensor], directions: Tensor, chunk: int) -> Tensor:
    """Concatenate ``costs_of`` over chunks of directions, recomputing each in the backward pass."""
    if len(directions) <= chunk:
        return costs_of(directions)
    if not torch.is_grad_enabled():
        return torch.cat([costs_of(part) for part in directions.split(chunk)], dim=-1)
    return torch.cat([checkpoint(costs_of, part, use_reentrant=False) for part in directions.split(chunk)], dim=-1)
