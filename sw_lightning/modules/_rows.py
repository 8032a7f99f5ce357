"""Reading a Trainer's rows before training, just as training will get them."""

import math
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.call import _call_strategy_hook
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.batch import Batch, row_hashes
from sw_lightning._common.loaders import nth_loader

MOST_VALUES = 2**26
"""What is read of both clouds, over all ranks: 256 MiB in float32."""
_MOST_ROWS = 100_000
_VALIDATION_ROWS = 2000


def training_rows(module: LightningModule, unpack: Callable[[Any], Batch], least: int | None = None) -> Batch:
    """One pass of the Trainer's own loaders, or until there are ``least`` rows. Training then starts a new pass."""
    loop = module.trainer.fit_loop
    fetcher: Any = loop._data_fetcher
    loaders = fetcher.combined_loader
    places = loaders._state_dicts()
    limit = module.trainer.num_training_batches
    batches = (batch for batch, *_ in iter(fetcher.__next__, None))
    rows, is_cut = _read(
        module, islice(batches, None if limit == math.inf else int(limit)), unpack, least or _MOST_ROWS
    )
    if is_cut and least is None:
        rank_zero_info(
            f"{type(module).__name__} read only its loader's first {len(rows.target):,} rows before training, as that "
            f"is limited to {_MOST_ROWS:,} rows and 256 MiB. All but the SW steps learn from those, so shuffle them."
        )
    loaders._load_state_dicts(places)
    if iter(fetcher).done:
        raise ValueError(
            "the loader can be read only once, and is needed before training too; give a DataLoader or a list"
        )
    return rows


def validation_rows(module: LightningModule, unpack: Callable[[Any], Batch]) -> Batch | None:
    """The first rows of the first validation loader, if the Trainer has one."""
    loader = _validation_loader(module)
    return None if loader is None else _read(module, loader, unpack, _VALIDATION_ROWS)[0]


def transferred(module: LightningModule, batch: Any) -> Any:
    """A loader's batch as a step gets it, after the precision plugin and the transfer hooks."""
    batch = module._on_before_batch_transfer(module.trainer.precision_plugin.convert_input(batch))
    return _call_strategy_hook(module.trainer, "batch_to_device", batch)


def held_out_batch(module: LightningModule) -> Any:
    """The first batch of the first validation loader. None if the Trainer has none."""
    if (loader := _validation_loader(module)) is None:
        return None
    with torch.random.fork_rng([]):
        return next((transferred(module, batch) for batch in loader), None)


def _validation_loader(module: LightningModule) -> Any:
    if not module.trainer.enable_validation:
        return None
    loop = module.trainer.fit_loop.epoch_loop.val_loop
    if module.trainer.val_dataloaders is None:  # Lightning sets it up only for an epoch that will be validated
        module.trainer.validating = True
        loop.setup_data()
        module.trainer.training = True
    return nth_loader(module.trainer.val_dataloaders, 0)


def _read(
    module: LightningModule, batches: Iterable[Any], unpack: Callable[[Any], Batch], most: int
) -> tuple[Batch, bool]:
    """The rows of all ranks, on the CPU, and whether some were left unread."""
    parts = []
    rows = values = 0
    for batch in batches:
        parts.append(part := unpack(transferred(module, batch)).each(Tensor.cpu))
        rows += max(map(len, part[:2])) * group.world_size()
        values += (part.source.numel() + part.target.numel()) * group.world_size()
        if rows >= most or values >= MOST_VALUES:
            break
    if not parts:
        raise ValueError("a loader gave no batch; check its data set, its sampler and drop_last")
    whole = Batch.joined(*parts)
    if group.world_size() > 1:  # NCCL exchanges only what is on its device
        whole = whole.each(lambda part: group.gather_rows(part.to(module.device)).cpu())
    return whole.without_weightless(), rows >= most or values >= MOST_VALUES


class LeftOut(NamedTuple):
    """The hashes of the source's and the target's rows that training must not see, sorted."""

    hashes: list[Tensor]

    @classmethod
    def of(cls, whole: Batch, training: Batch, device: torch.device) -> "LeftOut":
        found = [
            [row_hashes(cloud) for cloud in clouds if len(cloud)]
            for clouds in zip(whole[:2], training[:2], strict=True)
        ]
        unseen = [both[0][~torch.isin(*both)] if both else torch.zeros(0, dtype=torch.int64) for both in found]
        return cls([hashes.unique().to(device) for hashes in unseen])

    def from_batch(self, batch: Batch) -> Batch:
        """Others of the batch's rows take their places, so its size stays and no value is read from the device."""

        def replaced(cloud: Tensor, hashes: Tensor) -> Callable[[Tensor], Tensor]:
            if not (len(hashes) and len(cloud)):
                return lambda part: part
            own = row_hashes(cloud)
            is_out = hashes[torch.searchsorted(hashes, own).clamp_max(len(hashes) - 1)] == own
            turns = torch.arange(len(cloud), device=cloud.device) % (~is_out).sum().clamp_min(1)
            index = is_out.byte().argsort(stable=True)[turns]
            return lambda part: part.index_select(0, index.to(part.device))

        return batch.each(*map(replaced, batch[:2], self.hashes))
