"""Running a module for a measurement, so that training does not notice."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn

from sw_lightning._numerics import full_precision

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


def same_randomness(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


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
