"""The loss as a module, over the global batch."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning import _distributed as group
from sw_lightning._checks import as_tensor, check_count, check_order
from sw_lightning._numerics import safe_power
from sw_lightning._random import derived_generator
from sw_lightning.loss._evaluation import Slices, evaluate, local_clouds
from sw_lightning.loss._global_batch import sharded_clouds
from sw_lightning.slicers import Slicer, make_slicer
from sw_lightning.transport._line import wants_portable


class SlicedWassersteinLoss(nn.Module):
    """``sliced_wasserstein`` as a module, called as ``loss(x, y)``: SW_p^p, or SW_p if ``root`` is set.

    In a process group it is the loss of the global batch, the ranks' rows taken in rank order. Every rank must call
    it, and shards may be uneven or empty. After DDP's averaging, parameter gradients equal one process's; a tensor
    outside DDP receives world-size times its gradient.

    Args:
        slicer: A ``Slicer`` or its name.
        num_slices: L.
        p: The cost's order, at least 1.
        root: Take the p-th root.
        seed: Fixes the sequence of directions, on one process or many. The position in it is part of the
            ``state_dict``, and calls in eval mode do not move it. None follows rank 0's global seed.
        sync: False keeps the loss to this rank's own batch.
        backend: "auto" for the device's tuned solver, or "portable" for plain torch.
    """

    def __init__(
        self,
        slicer: str | Slicer = "sw",
        *,
        num_slices: int = 50,
        p: float = 2,
        root: bool = False,
        seed: int | None = None,
        sync: bool = True,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_order(p)
        check_count("num_slices", num_slices)
        self.slicer = make_slicer(slicer)
        self.num_slices, self.p, self.root, self.sync = num_slices, p, root, sync
        self._portable = wants_portable(backend)
        self._stream = None if seed is None else _SeededStream(seed)
        self._last_slices: Slices | None = None

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        x_weights: Tensor | None = None,
        y_weights: Tensor | None = None,
        *,
        directions: Tensor | None = None,
    ) -> Tensor:
        """Compare ``x`` (n, d) with ``y`` (m, d). Weights are normalised over the global batch."""
        device = as_tensor(x).device
        generator = None if self._stream is None else self._stream.next_generator(device)
        sharded = self.sync and group.world_size() > 1
        make_clouds = sharded_clouds if sharded else local_clouds
        clouds = make_clouds(x, y, x_weights, y_weights, self.p, self._portable, generator)
        with group.first_ranks_random_state(device) if sharded and generator is None else nullcontext():
            value, self._last_slices = evaluate(clouds, self.slicer, self.num_slices, directions)
        return safe_power(value, 1 / self.p) if self.root else value

    def _reseed(self, seed: int) -> None:
        if self._stream is not None:
            self._stream.seed = seed

    def extra_repr(self) -> str:
        return f"num_slices={self.num_slices}, p={self.p}, root={self.root}"


class _SeededStream(nn.Module):
    """One generator for each call. A submodule, so that an unseeded loss adds no key to a user's ``state_dict``."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        check_count("seed", seed, 0)
        self.seed = int(seed)
        self.calls = {"train": 0, "eval": 0}

    def next_generator(self, device: torch.device) -> torch.Generator:
        mode = "train" if self.training else "eval"
        self.calls[mode] += 1
        return derived_generator(self.seed, mode, self.calls[mode], device=device)

    def get_extra_state(self) -> dict[str, Any]:
        return dict(self.calls)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.calls = dict(state)
