"""Reading a loader's rows for the closed-form start and for validation, without disturbing the loader."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from sw_lightning import _distributed as group
from sw_lightning._loaders import Repeated
from sw_lightning._random import derived_generator

_MOST_ROWS = 20_000

Unpack = Callable[[Any], list[tuple[Tensor, Tensor | None]]]
"""From a batch to its clouds, each with its weights."""


def whole_clouds(loader: object, unpack: Unpack, batch: object = None) -> list[Tensor] | None:
    """Up to 20,000 rows of each cloud, alike on every rank. A loader that cannot be read twice gives just ``batch``."""
    parts: list[list[tuple[Tensor, Tensor | None]]] = []
    rows = 0
    for one in _batches(loader) or ([] if batch is None else [batch]):
        parts.append(unpack(one))
        if (rows := rows + len(parts[-1][0][0])) >= _MOST_ROWS:
            break
    return [group.global_sample(_joined(cloud), _MOST_ROWS) for cloud in zip(*parts, strict=True)] or None


def _batches(loader: object) -> Iterable[object] | None:
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        if loader.batch_size is None and loader.batch_sampler is not None:
            return None
        # In an order of its own, so that a sorted set gives a fair sample and the run's order is unchanged.
        shuffled = {"shuffle": True, "generator": derived_generator("rows")}
        return DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn, **shuffled)  # type: ignore[arg-type]
    return loader if isinstance(loader, Repeated) else None


def _joined(parts: Iterable[tuple[Tensor, Tensor | None]]) -> Tensor:
    rows, weights = zip(*parts, strict=True)
    if weights[0] is None:
        return torch.cat(rows)
    chances = torch.cat(weights).cpu().float()
    return torch.cat(rows)[torch.multinomial(chances, len(chances), True, generator=derived_generator("rows"))]
