"""The rows that a module's stages are fitted to, and fitting them alike on every rank."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from sw_lightning._common import distributed as group
from sw_lightning._common.loaders import Repeated
from sw_lightning._common.modes import in_eval_mode, in_float32
from sw_lightning._common.numerics import full_precision
from sw_lightning._common.random import derived_generator, seeded
from sw_lightning.modules._coordinates import FLOW_MATCHING, NetworkStage
from sw_lightning.modules._networks import FlowNetwork
from sw_lightning.modules._teaching import Pool, drawn_rows, teach
from sw_lightning.stages import Batch, Chain, TailStage

if TYPE_CHECKING:
    from sw_lightning.modules._network import NetworkModule

_MOST_READ_ROWS = 20_000
_MOST_FITTED_ROWS = 50_000
_LEAST_VOUCHING_ROWS = 30
# Two equally good maps' discrepancies differ by about this factor, and the simpler map then does better on new rows.
_CLEAR_GAIN = 0.8
_POOL_ROWS = 32_768
# The target needs no pass through the network, so a larger batch of it is cheap, and lowers the loss's floor.
_TARGET_BATCHES = 4


class Examples(NamedTuple):
    """All rows that may be fitted to, those that batches are drawn from, and the others, if there are any."""

    whole: Batch
    training: Batch
    validation: Batch | None = None


def read_loader(loader: object, unpack: Callable[[Any], Batch], device: torch.device) -> Batch | None:
    """Up to 20,000 rows of each cloud, alike on every rank. None if the loader cannot be read twice."""
    if isinstance(rows := getattr(loader, "dataset", None), Batch):
        return rows
    loaders = list(loader.values()) if isinstance(loader, Mapping) else loader
    if isinstance(loaders, list | tuple) and all(isinstance(one, DataLoader) for one in loaders):
        clouds = [read_loader(one, lambda batch: Batch(torch.empty(0), first_part(batch)), device) for one in loaders]
        if not all(clouds):
            return None
        parts = [cloud.target for cloud in clouds if cloud]
        return unpack(dict(zip(loader, parts, strict=True)) if isinstance(loader, Mapping) else parts)
    return _read_batches(loader, unpack, device)


def first_part(batch: Any) -> Any:
    """The rows of a batch that may be ``(rows,)`` or ``(rows, labels)``."""
    return batch[0] if isinstance(batch, list | tuple) and isinstance(batch[0], Tensor) and batch[0].ndim > 1 else batch


def _read_batches(loader: object, unpack: Callable[[Any], Batch], device: torch.device) -> Batch | None:
    parts = []
    count = 0
    for batch in _batches(loader):
        parts.append(unpack(batch))
        count += max(len(parts[-1].source), len(parts[-1].target))
        if count >= _MOST_READ_ROWS:
            break
    return of_all_ranks(Batch.joined(*parts), _MOST_READ_ROWS, device) if parts else None


def of_all_ranks(batch: Batch, most: int, device: torch.device) -> Batch:
    """The ranks exchange rows on their ``device``, since NCCL takes no others."""
    if group.world_size() > 1:
        batch = batch.each(lambda rows: rows.to(device))
    return batch.each(lambda rows: group.global_sample(rows, most)).without_weightless()


def _batches(loader: object) -> Iterable[object]:
    if isinstance(loader, Repeated):
        return loader
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return []
    if loader.batch_size is None and loader.batch_sampler is not None:
        return []
    # In an order of its own, so that a sorted set gives a fair sample and the run's order is unchanged.
    order = derived_generator("rows")
    return DataLoader(loader.dataset, loader.batch_size, shuffle=True, collate_fn=loader.collate_fn, generator=order)


class StageFitter:
    """Fits what comes before and after a module's network. The first rank does it, so that all have the same stages."""

    def __init__(self, module: "NetworkModule", examples: Examples) -> None:
        self.module = module
        self.examples = examples

    def fit_start(self) -> None:
        module = self.module
        whole = self.examples.whole
        if not all(cloud.isfinite().all() for cloud in whole[:2]):
            raise ValueError("the training rows hold NaN or infinite values; remove or fill them")
        if module.before.plan:
            self._fit(module.before, Chain())
            whole = self.left_by(module.before, whole, "whole")
        started = time.perf_counter()
        module.coordinates.fit(whole)
        if module.coordinates.start_name:
            self.count_seconds({module.coordinates.start_name: time.perf_counter() - started})
        for buffer in module.coordinates.buffers() if self._has_ranks else []:
            torch.distributed.broadcast(buffer, 0)  # eigenvectors may differ between machines

    def teach(self, batch_size: int) -> Pool | None:
        """Teach the network, unless it has been taught. Returns the rows for its SW steps, if it needs its own."""
        module = self.module
        teaching = module.method.teaching
        assert teaching is not None and module.teacher is not None
        started = time.perf_counter()
        like = module.coordinates.unit
        rows = self.left_by(module.before, self.examples.training, "teaching").without_far_values()
        with in_float32(module, like.device), full_precision(like.device):
            rows = module.coordinates.standard(rows.each(lambda part: part.to(like.device)))
        rows = rows.each(lambda part: part.cpu().float())
        if not module.teacher.has_taught:
            network = deepcopy(module.network).float().requires_grad_()
            coordinates = deepcopy(module.coordinates).float()
            with seeded(module.seed, "teaching"), full_precision(like.device):
                teach(network, coordinates, rows, teaching, module._planned_steps())
            for holder in (module, module.teacher):
                holder.network.load_state_dict(network.state_dict())
            module.teacher.has_taught = True
            self.count_seconds({FLOW_MATCHING: time.perf_counter() - started})
        if not isinstance(module.network, FlowNetwork):
            return None
        sizes = batch_size, max(batch_size, min(_TARGET_BATCHES * batch_size, len(rows.target)))
        with seeded(module.seed, "pool"), full_precision(like.device):
            drawn = drawn_rows(rows, max(_POOL_ROWS, 2 * sizes[1]), teaching.keep, like.device)
            return Pool(drawn.each(lambda cloud: cloud.to(like)), sizes, module.seed)

    def forget_end(self) -> None:
        """The network will change, so what was fitted after it no longer holds."""
        module = self.module
        module.after.forget()
        if module.teacher is not None:
            module.teacher.is_left_out = False
        names = list(module._progress.seconds)
        for name in names[names.index(NetworkStage.name) + 1 :] if NetworkStage.name in names else []:
            del module._progress.seconds[name]

    def fit_end(self) -> None:
        """The validation rows have then done their work, so every stage may learn from them."""
        module = self.module
        if not (module.before.plan or module.after.plan):
            return
        self.forget_end()
        stand_in = Chain(module.method.stand_in)
        if module.teacher is not None and stand_in.plan:
            self._fit(stand_in, module.before)
            module.teacher.is_left_out = self._is_better(Chain(fitted=[*module.before, *stand_in]))
        kept = list(stand_in) if module.is_network_left_out else []
        self._fit(module.after, Chain(fitted=[*self._up_to_network(), *kept]))
        self._refit(module.before, Chain())
        if module.teacher is not None and stand_in.plan:
            self._refit(stand_in, module.before)
            module._session.without_network = Chain(fitted=[*module.before, *stand_in])
        kept = list(stand_in) if module.is_network_left_out else []
        self._refit(module.after, Chain(fitted=[*self._up_to_network(), *kept]))
        if module.is_network_left_out:
            module.after.prepend(stand_in)
        if module.before.plan and len(self.examples.whole.source):
            self._draw_in_tails()

    def _draw_in_tails(self) -> None:
        """``Chain.fit`` would leave out the very rows that this is for."""
        after = self.module.after
        with self._on_first_rank(after) as seconds:
            if seconds is not None:
                whole = Chain(fitted=[*self._up_to_network(), *after.to(self.module.coordinates.unit)])
                rows = self.left_by(whole, self.examples.whole.without_weightless().without_far_values(), "whole")
                if (tails := TailStage()).fit(rows, None):
                    after.append(tails)

    def _up_to_network(self) -> Chain:
        with in_eval_mode(self.module):
            return self.module.up_to_network()

    def _is_better(self, rival: Chain) -> bool:
        """Or about as good as the network. Too few validation rows cannot vouch for one, but with none it stays."""
        validation = self.module._session.validation
        if validation is None or self.examples.validation is None:
            return False
        if validation.rows.effective_rows() < _LEAST_VOUCHING_ROWS:
            return True
        with full_precision(torch.device("cpu")):
            ours, theirs = (
                validation.measure(self.left_by(chain, self.examples.validation, "validation"))
                for chain in (self._up_to_network(), rival)
            )
        return group.agreed(_CLEAR_GAIN * theirs - ours, self.module.device) < 0

    def left_by(self, chain: Chain, rows: Batch, purpose: str) -> Batch:
        """What ``chain`` leaves of rows, as float32 on the CPU."""
        rows = self.module.with_inputs(rows.sample(_MOST_FITTED_ROWS), purpose)
        with in_eval_mode(self.module):
            moved = chain.advance(rows.each(lambda part: part.to(self.module.coordinates.unit)))
        return moved.each(lambda part: part.cpu().float())

    def count_seconds(self, seconds: dict[str, float]) -> None:
        total = self.module._progress.seconds
        for name, taken in seconds.items():
            total[name] = total.get(name, 0.0) + taken

    def _fit(self, chain: Chain, earlier: Chain) -> None:
        with self._on_first_rank(chain) as seconds:
            if seconds is not None:
                _, training, validation = self.examples
                if validation is None:
                    training, validation = training.split()
                training = self.left_by(earlier, training, "training")
                seconds |= chain.fit(training, validation and self.left_by(earlier, validation, "validation"))

    def _refit(self, chain: Chain, earlier: Chain) -> None:
        with self._on_first_rank(chain) as seconds:
            if seconds is not None:
                seconds |= chain.refit(self.left_by(earlier, self.examples.whole, "whole"))

    @property
    def _has_ranks(self) -> bool:
        return group.world_size() > 1 and self.module._trainer is not None

    @contextmanager
    def _on_first_rank(self, chain: Chain) -> Iterator[dict[str, float] | None]:
        """Yields a dict for the seconds on the first rank, and None on the others, which then get its ``chain``."""
        seconds: dict[str, float] = {}
        with (
            in_eval_mode(self.module),
            seeded(self.module.seed, "stages"),
            full_precision(torch.device("cpu")),
            group.with_waiting_ranks_threads(),
        ):
            yield None if self._has_ranks and group.rank() else seconds
        if self._has_ranks:
            shared: list[Any] = [seconds, chain.cpu().state_dict()]
            torch.distributed.broadcast_object_list(shared, 0)
            seconds = shared[0]
            chain.load_state_dict(shared[1])
        self.count_seconds(seconds)
        chain.to(self.module.coordinates.unit).train(self.module.training)
