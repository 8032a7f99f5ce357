"""Batches cut from whole tensors, with no per-row collation."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning.files import Schema
from sw_lightning.stages import Batch, Examples


class RandomBatches:
    """An endless stream of independent batches of several clouds, in epochs of ``length`` batches.

    The global batch depends on the seed and the position alone, and each rank takes its share of it. So any number of
    devices sees the same data, and a checkpoint needs to hold only the position.

    Attributes:
        clouds: All rows.
        validation: The rows that no batch holds, or None.
        examples: Both, as the ``Examples`` that a module fits its stages to.
    """

    def __init__(
        self,
        clouds: Sequence[Tensor],
        batch_size: int,
        length: int,
        seed: int,
        device: torch.device,
        validation: float = 0.0,
        schema: Schema | None = None,
        contexts: Sequence[Tensor] = (),
    ) -> None:
        # Batch norm cannot train on one row.
        if batch_size < 2 * group.world_size():
            raise ValueError(
                f"batch_size={batch_size} is the global batch, too small for {group.world_size()} device(s); "
                f"make it at least {2 * group.world_size()}"
            )
        whole = Batch(clouds[0] if len(clouds) > 1 else torch.empty(0), clouds[-1], None, None, *contexts)
        training, aside = whole.split(validation) if validation else (whole, None)
        self.examples, given = Examples(whole, training, aside, schema), slice(2 - len(clouds), 2)
        self.clouds, self.validation = list(clouds), None if aside is None else list(aside[:2])[given]
        clouds = list(training[:2])[given]
        self._clouds = [cloud.to(device) if _fits(cloud, device) else cloud for cloud in clouds]
        self._contexts = [
            own.to(cloud.device) for own, cloud in zip(training[4:], self._clouds, strict=False) if own is not None
        ]
        self._batch_size, self._length, self._seed = batch_size, length, seed
        self._position = 0
        self._latest: tuple[list[Tensor], list[Tensor]] | None = None

    @property
    def rows(self) -> Batch:
        """A source and a target, as the batches are drawn from them."""
        return Batch(self._clouds[0], self._clouds[-1], None, None, *self._contexts)

    def places_of(self, batch: Any) -> list[Tensor] | None:
        """Which of ``rows`` the batch holds, if it is the latest, and nothing has moved, cast or changed it."""
        if self._latest is None or not isinstance(batch, tuple | list):
            return None
        drawn, places = self._latest
        given = [one for one in batch if one is not None]
        is_same = len(given) == len(drawn) and all(a is b and not b._version for a, b in zip(given, drawn, strict=True))
        return places if is_same else None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        share = group.own_share(self._batch_size)
        for _ in range(self._length):
            rng = np.random.default_rng([self._seed, self._position])
            self._position += 1
            places = [self._places(cloud, rng, share) for cloud in self._clouds]
            rows, contexts = (
                [one.index_select(0, own) for one, own in zip(side, places, strict=False)]
                for side in (self._clouds, self._contexts)
            )
            self._latest = [*rows, *contexts], places
            yield Batch(rows[0], rows[1], None, None, *contexts) if contexts else tuple(rows)

    def _places(self, cloud: Tensor, rng: np.random.Generator, share: slice) -> Tensor:
        index = rng.choice(len(cloud), self._batch_size, replace=self._batch_size > len(cloud))[share]
        return torch.from_numpy(index).to(cloud.device, non_blocking=True)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state["position"]


def _fits(cloud: Tensor, device: torch.device) -> bool:
    return device.type == "cuda" and cloud.nbytes < torch.cuda.mem_get_info(device)[0] // 8
