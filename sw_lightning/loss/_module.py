"""The loss as a module, over the global batch, with its seeded stream of directions."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import as_tensor, check_count, check_order, choose, wants_portable, working_dtype
from sw_lightning._common.modes import is_recomputing
from sw_lightning._common.random import Draws, derived_generator, derived_seed
from sw_lightning.formats import migrate_loss_weights
from sw_lightning.loss._classes import ClassClouds
from sw_lightning.loss._evaluation import evaluate_any, is_batch, local_clouds
from sw_lightning.loss._global_batch import Agreement, sharded_clouds
from sw_lightning.loss._laws import Law, is_law
from sw_lightning.loss._objectives import GreatCircles, Objective, settled_target
from sw_lightning.loss._record import LossRecord, reported
from sw_lightning.slicers import AxesSlicer, Slicer, UniformSlicer, make_slicer

# These have no generator of their own.
_DRAWN_ON_THE_HOST = ("cpu", "meta", "xla")
_DRAW_ALIKE: WeakKeyDictionary[Any, dict[torch.device, bool]] = WeakKeyDictionary()


class SeededStream(nn.Module):
    """One generator for each call. A submodule, so that an unseeded loss adds no key to a user's ``state_dict``."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        check_count("seed", seed, 0)
        self.seed = int(seed)
        self.set_extra_state(torch.zeros(2, device="cpu"))

    def next_generator(self) -> torch.Generator:
        if not torch.compiler.is_compiling() and is_recomputing():
            raise RuntimeError(
                "activation checkpointing would give a loss with seed= other directions in the backward pass; "
                "call the loss outside the checkpointed function, or leave out the seed"
            )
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
    counts = calls.numpy()
    place = int(not training)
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
    if device.type in _DRAWN_ON_THE_HOST or (shared and not _ranks_draw_alike(device)):
        return None
    return torch.Generator(device).manual_seed(derived_seed(generator.initial_seed(), "device"))


def _ranks_draw_alike(device: torch.device) -> bool:
    """A large draw is laid out by the number of a GPU's processors, so one seed gives other models other numbers.

    The answer belongs to the process group, since a later group's new ranks will ask again.
    """
    known = _DRAW_ALIKE.setdefault(torch.distributed.group.WORLD, {})
    if device not in known:
        drawn = torch.randn(2**22, generator=derived_generator("alike", device=device), device=device)[::65_537]
        known[device] = bool((group.gather_rows(drawn[None], [1] * group.world_size()) == drawn).all())
    return known[device]


class SlicedWassersteinLoss(nn.Module):
    """``sliced_wasserstein`` as a module, called as ``loss(x, y)``: SW_p^p, or SW_p if ``root`` is set.

    In a process group it is the loss of the global batch, the ranks' rows taken in rank order. Every rank must call
    it, and shards may be uneven or empty. After DDP's averaging, parameter gradients equal one process's; a tensor
    outside DDP receives world-size times its gradient. The pairs of a batch of clouds stay on their rank.

    Args:
        slicer: A ``Slicer`` or its name.
        num_slices: L.
        p: The cost's order, at least 1.
        root: Take the p-th root.
        seed: Fixes the sequence of directions, on one process or many. A GPU draws its own, which differ from the
            CPU's. The position is part of the ``state_dict``, and calls in eval mode do not move it. None follows
            rank 0's global seed, which on several ranks costs a broadcast at each call.
        sync: False keeps the loss to this rank's own batch.
        backend: "auto" for the device's tuned solver, or "portable" for plain torch.
        reduction: For a batch of pairs: the "mean" of their values, their "sum", or "none" for shape (...).
        lockstep: Promises that a shard's size changes on all ranks or on none, as under a ``DistributedSampler``, and
            that all ranks weight the value alike. Sizes are then exchanged only when they change, and the backward
            pass sends nothing. If the promise is broken, the ranks may hang.
        spherical: Compute ``spherical_sliced_wasserstein``.
        rho: Compute ``unbalanced_sliced_wasserstein``, with this price.

    Attributes:
        record: The ``LossRecord`` of the latest call, detached. None before the first.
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
        reduction: str = "mean",
        lockstep: bool = False,
        spherical: bool = False,
        rho: float | None = None,
    ) -> None:
        super().__init__()
        check_order(p)
        check_count("num_slices", num_slices)
        self._objective = Objective.checked(spherical, rho)
        self.slicer = GreatCircles(slicer) if spherical else make_slicer(slicer)
        self.num_slices = num_slices
        self.p = p
        self.root = root
        self.sync = sync
        self._portable = wants_portable(backend)
        self._stream = None if seed is None else SeededStream(seed)
        self.reduction = choose("reduction", reduction, ("mean", "sum", "none"))
        self.lockstep = lockstep
        self._agreement = Agreement()
        self.record: LossRecord | None = None
        self.register_load_state_dict_pre_hook(_complete_state)

    @torch._jit_internal._drop  # TorchScript cannot compile it, and must still export a model that holds it
    def forward(
        self,
        x: Tensor,
        y: Tensor | Law,
        x_weights: Tensor | None = None,
        y_weights: Tensor | None = None,
        *,
        directions: Tensor | None = None,
        x_labels: Tensor | None = None,
        y_labels: Tensor | None = None,
    ) -> Tensor:
        """Compare ``x`` (..., n, d) with ``y`` (..., m, d) or a distribution. A pair's weights are normalised over all
        ranks.

        With whole-number labels, of shapes (n,) and (m,), rows meet only rows of their own class. SW_p^p is then the
        mean of the classes' values, each weighted by the mean of its two proportions. A class that either cloud lacks
        is left out. Several ranks then exchange the rows themselves.
        """
        has_labels = x_labels is not None or y_labels is not None
        if has_labels and (is_law(y) or not self._objective.is_plain):
            raise ValueError(
                "labels need two clouds and the plain loss; leave out spherical=, rho= or the distribution"
            )
        like_y: Any = x if is_law(y) else y
        is_sharded = self.sync and group.world_size() > 1 and not is_batch(x, like_y)
        stream = self._stream
        if stream is not None and torch.compiler.is_compiling() and self._is_traceable(is_sharded):
            drawn = stream.next_directions(self.num_slices, x, like_y)
            stream = None
            directions = drawn if directions is None else directions
        generator = None if stream is None else stream.next_generator()
        sharing: AbstractContextManager[object] = nullcontext()
        if is_sharded and generator is None:
            # One seed gives different numbers on different GPU models, so ranks draw on the CPU.
            generator = torch.default_generator
            sharing = _first_ranks_numbers(as_tensor(x).device)
        with sharing:
            rows, objective = settled_target(
                x, y, y_weights, self._objective, self.p, self.slicer, generator, is_sharded
            )
            problem = (x, rows, x_weights, y_weights, self.p, self._portable, generator)
            agreement = self._agreement if self.lockstep else None
            clouds = sharded_clouds(*problem, agreement, objective) if is_sharded else local_clouds(*problem, objective)
            if stream is not None and generator is not None:
                clouds.random.on_device = twin_on(clouds.random.device, generator, is_sharded)
            compared = ClassClouds(clouds, x_labels, y_labels, is_sharded) if has_labels else clouds
            record = evaluate_any(compared, self.slicer, self.num_slices, self.root, directions, objective)
            if has_labels:
                record = record._replace(x=clouds._local[0], y=clouds._local[1])
        self.record = record.detached()
        value = reported(record, objective.law)
        if value.ndim == 0 or self.reduction == "none":
            return value
        return value.mean() if self.reduction == "mean" else value.sum()

    def _is_traceable(self, is_sharded: bool) -> bool:
        return type(self.slicer) is UniformSlicer and not is_sharded

    @property
    @torch.jit.unused
    def calls(self) -> int:
        """The position in a seeded loss's sequence, for the present mode."""
        return 0 if self._stream is None else int(self._stream.calls[int(not self.training)])

    def reseed(self, seed: int, restart: bool = False) -> None:
        """Change the seed, and keep the position in the sequence unless told to ``restart``. It needs a seed."""
        self._agreement = Agreement()  # a new fit may have other shards
        if self._stream is not None:
            self._stream.seed = seed
            self._stream.calls *= not restart

    def extra_repr(self) -> str:
        return f"num_slices={self.num_slices}, p={self.p}, root={self.root}"

    def __getstate__(self) -> dict[str, object]:
        """A saved or copied model should not carry the last batch."""
        return {**super().__getstate__(), "record": None, "_agreement": Agreement()}


@contextmanager
def _first_ranks_numbers(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(group.first_ranks_random_state(torch.default_generator, device))
        if device.type == "cuda":  # for a user's slicer that calls torch's own functions
            stack.enter_context(group.first_ranks_random_state(torch.cuda.default_generators[device.index], device))
        yield


def _complete_state(loss: nn.Module, state: dict[str, object], prefix: str, *_: object) -> None:
    """Weights from before the loss was added to a model leave the loss as it is, even when loaded strictly."""
    if not any(key.startswith(prefix) for key in state):
        state.update(loss.state_dict(prefix=prefix))
    for key, value in loss.state_dict(prefix=prefix).items():
        if key == f"{prefix}slicer._extra_state" and isinstance(loss.slicer, AxesSlicer):  # it can start afresh
            state.setdefault(key, value)
    migrate_loss_weights(state, prefix)
