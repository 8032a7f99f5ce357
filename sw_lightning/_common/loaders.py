"""Loaders of whole clouds."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from sw_lightning._common import distributed as group

FLOW_BATCHES_PER_EPOCH = 10


class Repeated:
    """Yields the same batch ``length`` times."""

    def __init__(self, batch: Any, length: int = 1) -> None:
        self._batch = batch
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return (self._batch for _ in range(self._length))

    def state_dict(self) -> dict[str, Any]:
        """There is no position to keep, but without these two methods Lightning warns when it resumes mid-epoch."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def flow_target_loader(target: Tensor, weights: Tensor | None) -> Repeated:
    """This rank's share of a flow's target, as ``(target,)`` or ``(target, weights)``."""
    share = group.own_share(len(target))
    return Repeated((target[share],) if weights is None else (target[share], weights[share]), FLOW_BATCHES_PER_EPOCH)


def nth_loader(loaders: Any, index: int) -> Any:
    """Of the one or several evaluation loaders that a Trainer holds."""
    if isinstance(loaders, Mapping):
        return list(loaders.values())[index]
    return loaders[index] if isinstance(loaders, list | tuple) and isinstance(loaders[0], DataLoader) else loaders


def without_padding(batch: Any, batch_index: int, loaders: Any, loader_index: int) -> Any:
    """The batch, less the row that a ``DistributedSampler`` repeats to give all ranks equally many."""
    loader = nth_loader(loaders, loader_index)
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last or loader.drop_last:
        return batch
    is_padded = sampler.rank >= sampler.num_replicas - (sampler.total_size - len(loader.dataset))
    if is_padded and batch_index == len(loader) - 1 and loader.batch_size is not None:
        return apply_to_collection(batch, Tensor, lambda rows: rows[:-1])
    return batch
