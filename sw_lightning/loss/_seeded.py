"""A sequence of directions that a seed fixes, and that a checkpoint can resume."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import check_count, working_dtype
from sw_lightning._common.random import Draws, derived_generator, derived_seed

# These have no generator of their own.
_DRAWN_ON_THE_HOST = ("cpu", "meta", "xla")


class SeededStream(nn.Module):
    """One generator for each call. A submodule, so that an unseeded loss adds no key to a user's ``state_dict``."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        check_count("seed", seed, 0)
        self.seed = int(seed)
        self.set_extra_state(torch.zeros(2, device="cpu"))

    def next_generator(self) -> torch.Generator:
        return _next_generator(self.calls, self.seed, self.training)

    def next_directions(self, count: int, x: Tensor, y: Tensor) -> Tensor:
        """The uniform directions of the next call, in a form that ``torch.compile`` can trace."""
        return _next_directions(self.calls, self.seed, self.training, count, x.shape[-1], working_dtype(x, y), x.device)

    def get_extra_state(self) -> Tensor:
        return self.calls.clone()

    def set_extra_state(self, state: Tensor) -> None:
        # The calls in training and in eval mode. As a buffer it would follow the model to a device.
        with torch.inference_mode(False):
            self.calls = state.to("cpu", torch.int64, copy=True)

    def __getstate__(self) -> dict[str, object]:
        """Plain numbers, since spawned ranks would share a tensor's memory."""
        return super().__getstate__() | {"calls": dict(zip(("train", "eval"), self.calls.tolist(), strict=True))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.set_extra_state(torch.tensor([state["calls"]["train"], state["calls"]["eval"]], device="cpu"))


def _next_generator(calls: Tensor, seed: int, training: bool) -> torch.Generator:
    counts, place = calls.numpy(), int(not training)
    counts[place] += 1
    return derived_generator(seed, "train" if training else "eval", int(counts[place]))


@torch.library.custom_op("sw_lightning::next_directions", mutates_args=("calls",))
def _next_directions(
    calls: Tensor, seed: int, training: bool, count: int, dim: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    generator = _next_generator(calls, seed, training)
    return Draws(generator, dtype, device, twin_on(device, generator, shared=False)).sphere(count, dim)


@_next_directions.register_fake
def _(
    calls: Tensor, seed: int, training: bool, count: int, dim: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.empty(count, dim, dtype=dtype, device=device)


def twin_on(device: torch.device, generator: torch.Generator, shared: bool) -> torch.Generator | None:
    """A generator on the device that ``generator``'s seed fixes. If it is ``shared``, all ranks must ask."""
    if device.type in _DRAWN_ON_THE_HOST or (shared and not _ranks_draw_alike(device, group.world_size())):
        return None
    return torch.Generator(device).manual_seed(derived_seed(generator.initial_seed(), "device"))


@cache
def _ranks_draw_alike(device: torch.device, ranks: int) -> bool:
    """A large draw is laid out by the number of a GPU's processors, so one seed gives other models other numbers."""
    drawn = torch.randn(2**22, generator=derived_generator("alike", device=device), device=device)[::65_537]
    return bool((group.gather_rows(drawn[None], [1] * ranks) == drawn).all())
