"""Running a module for a measurement, so that training does not notice."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from sw_lightning._common.numerics import full_precision

HALF_TYPES = (torch.float16, torch.bfloat16)


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training


@contextmanager
def same_randomness(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Put the CPU's and the device's random state back afterwards. Inside, both follow ``seed`` if one is given."""
    backend = None if device.type == "cpu" else getattr(torch, device.type, None)
    state = backend.get_rng_state(device) if backend is not None and hasattr(backend, "set_rng_state") else None
    try:
        with torch.random.fork_rng([]):
            if seed is not None:
                torch.default_generator.manual_seed(seed)
                if backend is not None and state is not None and device.type != "xla":
                    backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
            yield
    finally:
        if backend is not None and state is not None:
            backend.set_rng_state(state, device)


@contextmanager
def in_float32(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Half precision rounds a small probe away. Running statistics are put back afterwards too."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    halves = [(value, value.data) for value in (*module.parameters(), *module.buffers()) if value.dtype in HALF_TYPES]
    for value, data in halves:
        value.data = data.float()
    try:
        with full_precision(device):
            yield
    finally:
        for value, data in halves:
            value.data = data
        for buffer, saved in buffers:
            buffer.copy_(saved)


def is_recomputing() -> bool:
    """Whether a forward pass runs inside a backward one, as under activation checkpointing."""
    return torch._C._current_graph_task_id() != -1


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP has spread the weights over the ranks, so that every pass needs all of them."""
    return any("FSDP" in type(part).__name__ or "FullySharded" in type(part).__name__ for part in model.modules())
