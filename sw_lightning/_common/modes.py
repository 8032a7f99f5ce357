"""Running a module for a measurement, so that training does not notice."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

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


def placed(module: nn.Module, like: torch.Tensor) -> nn.Module:
    """``module.to(like)``, without touching parameters that are there already, since DDP may hold on to them."""
    if all((weight.device, weight.dtype) != (like.device, like.dtype) for weight in module.parameters()):
        return module.to(like)
    for name, buffer in module.named_buffers(recurse=False):
        setattr(module, name, buffer.to(like) if buffer.is_floating_point() else buffer.to(like.device))
    for child in module.children():
        placed(child, like)
    return module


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


def in_fast_precision(
    device: torch.device, width: int, dtype: torch.dtype = torch.float32
) -> AbstractContextManager[object]:
    """Autocast a float32 network to bfloat16, where the hardware has it and layers of that ``width`` gain by it."""
    if width < 128 or dtype != torch.float32 or not _has_bfloat16(device.type):
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16)


@cache
def _has_bfloat16(kind: str) -> bool:
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return kind == "cpu" and torch.cpu._is_avx512_bf16_supported()


def is_recomputing() -> bool:
    """Whether a forward pass runs inside a backward one, as under activation checkpointing."""
    return torch._C._current_graph_task_id() != -1


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP has spread the weights over the ranks, so that every pass needs all of them."""
    return any("FSDP" in type(part).__name__ or "FullySharded" in type(part).__name__ for part in model.modules())
