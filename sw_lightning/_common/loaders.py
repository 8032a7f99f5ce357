"""Loaders of whole clouds."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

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
