"""Reading a loader's rows for the fitted stages and for validation, without disturbing the loader."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from sw_lightning._common import distributed as group
from sw_lightning._common.loaders import Repeated
from sw_lightning._common.random import derived_generator
from sw_lightning.stages import Batch

_MOST_ROWS = 20_000


def whole_clouds(loader: object, unpack: Callable[[Any], Batch]) -> Batch | None:
    """Up to 20,000 rows of each cloud, alike on every rank. None if the loader cannot be read twice."""
    parts, rows = [], 0
    for one in _batches(loader) or []:
        parts.append(unpack(one))
        if (rows := rows + max(len(parts[-1].source), len(parts[-1].target))) >= _MOST_ROWS:
            break
    return of_all_ranks(Batch.joined(*parts), _MOST_ROWS) if parts else None


def of_all_ranks(batch: Batch, most: int) -> Batch:
    return batch.each(lambda rows: group.global_sample(rows, most)).without_weightless()


def _batches(loader: object) -> Iterable[object] | None:
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        if loader.batch_size is None and loader.batch_sampler is not None:
            return None
        # In an order of its own, so that a sorted set gives a fair sample and the run's order is unchanged.
        shuffled = {"shuffle": True, "generator": derived_generator("rows")}
        return DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn, **shuffled)  # type: ignore[arg-type]
    return loader if isinstance(loader, Repeated) else None
