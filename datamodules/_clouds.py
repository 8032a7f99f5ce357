"""A source and a target cloud, each split for training and evaluation, and random batches of them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.batch import Batch
from sw_lightning._common.checks import as_tensor, check_count, check_share
from sw_lightning._common.loaders import Repeated
from sw_lightning._common.random import derived_generator
from sw_lightning.files import ColumnChoice, Points, described, read_matched

_LEAST_ROWS = 4


class Split(NamedTuple):
    """A cloud's training and held-out rows."""

    train: Tensor
    held_out: Tensor

    @classmethod
    def by_mask(cls, rows: Tensor, is_held_out: Tensor) -> "Split":
        return cls(rows[~is_held_out], rows[is_held_out])


def held_out_mask(count: int, fraction: float, name: str) -> Tensor:
    """Always the same random rows of a cloud of this size. ``name`` is for errors."""
    if not 0 < fraction < 1:
        raise ValueError(f"held_out must be a fraction between 0 and 1, got {fraction!r}")
    if count < _LEAST_ROWS:
        raise ValueError(f"the {name} has {count} rows; training and evaluation need at least {_LEAST_ROWS}")
    held_out = min(max(2, round(fraction * count)), count - 2)
    return torch.randperm(count, generator=derived_generator("held out")) < held_out


class CloudsDataModule(LightningDataModule):
    """Independent random batches of the user's own clouds: ``(source, target)``, or ``(target,)`` with no source.

    Args:
        source: A file or an array of shape (n, d), or a ``Split`` of one. None for a generator.
        target: The same, of shape (m, d).
        batch_size: The global batch, which the ranks share out.
        held_out: The fraction of each cloud kept for evaluation. It is a fixed random subset, in the original order.
        steps_per_epoch: None makes an epoch as many rows as the larger cloud.
        seed: Chooses the batches.
        validation: The fraction of the training rows that no batch holds, so that a translator or a generator can
            choose its weights on them. None gives what its preset asks for.
        choice: Which columns of tables to read. The target's are matched to the source's by name.
        contexts: The labels (n,) or the kept columns (n, k) of each cloud that is given, as tensors or as ``Split``s.
            Batches are then ``Batch`` values.

    Attributes:
        name: What the data is, for reports.
        source: After ``setup``, the source's ``train`` and ``held_out`` rows, or None.
        target: The same for the target.
        columns: After ``setup``, the features' names, or None if they have none.
        held_out_rows: For "source" and "target", which rows of the file were held out, counted from 0.
    """

    name: str
    source: Split | None
    target: Split

    def __init__(
        self,
        source: Points | Split | None = None,
        target: Points | Split | None = None,
        *,
        batch_size: int = 256,
        held_out: float = 1 / 7,
        steps_per_epoch: int | None = None,
        seed: int = 0,
        validation: float | None = None,
        choice: ColumnChoice | None = None,
        contexts: Sequence[Tensor | Split] = (),
    ) -> None:
        super().__init__()
        check_count("batch_size", batch_size, 2)
        check_count("seed", seed, 0)
        if steps_per_epoch is not None:
            check_count("steps_per_epoch", steps_per_epoch)
        if not 0 < held_out < 1:
            raise ValueError(f"held_out must be a fraction between 0 and 1, got {held_out!r}")
        if validation is not None:
            check_share("validation", validation)
        self.batch_size = batch_size
        self.held_out = held_out
        self.steps_per_epoch = steps_per_epoch
        self.seed = seed
        self.validation = validation
        self.columns: list[str] | None = None
        self.held_out_rows: dict[str, Tensor] = {}
        self._clouds: dict[str, Any] = {"source": source, "target": target}
        self._choice = choice
        self._contexts = contexts
        self.name = described(*self._clouds.values())

    def setup(self, stage: str | None = None) -> None:
        if not hasattr(self, "target"):
            self.source, self.target = self._load()

    def annotations(self, side: str, names: Sequence[str]) -> dict[str, list[str]]:
        """Those of the named columns that the "source" or the "target" has, as text, with the training rows first."""
        return {}

    def _load(self) -> tuple[Split | None, Split]:
        if self._clouds["target"] is None:
            raise ValueError("a target is needed; give it as a file or an array")
        splits = {side: cloud for side, cloud in self._clouds.items() if cloud is not None}
        if not isinstance(splits["target"], Split):
            read = read_matched(list(splits.values()), self._choice, roles=[f"the {side}" for side in splits])
            self.columns = read[0].columns
            for side, rows in zip(splits, read, strict=True):
                is_held_out = held_out_mask(len(rows.points), self.held_out, side)
                self.held_out_rows[side] = is_held_out.nonzero()[:, 0]
                splits[side] = Split.by_mask(rows.points.flatten(1), is_held_out)
        return splits.get("source"), splits["target"]

    def _splits(self) -> list[Split]:
        self.setup()
        return [split for split in (self.source, self.target) if split is not None]

    def _rows(self, part: int) -> Batch:
        """The training rows, which are part 0, or the held-out ones, with their contexts."""
        splits = dict(zip(("target", "source"), reversed(self._splits()), strict=False))
        rows: dict[str, Any] = {"source": torch.empty(0)} | {side: split[part] for side, split in splits.items()}
        if self._contexts and len(self._contexts) != len(splits):
            raise ValueError(f"there are {len(splits)} cloud(s), and {len(self._contexts)} contexts; give one for each")
        for (side, split), context in zip(splits.items(), reversed(self._contexts), strict=False):
            if not isinstance(context, Split):
                if side not in self.held_out_rows or len(context) != sum(map(len, split)):
                    raise ValueError(
                        f"the {side} has {sum(map(len, split)):,} rows, and its contexts {len(context):,}; give one "
                        "for each row, and give a Split of contexts for a Split of rows"
                    )
                context = Split.by_mask(
                    as_tensor(context), torch.isin(torch.arange(len(context)), self.held_out_rows[side])
                )
            rows[f"{side}_context"] = context[part]
        return Batch(**rows)

    def train_dataloader(self) -> "RandomBatches":
        longest = max(len(split.train) for split in self._splits())
        rows = self._rows(0)
        module: Any = self.trainer and self.trainer.lightning_module
        # A hook may change the rows on their way, and the module must then read them as it gets them.
        hooks = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
        if hasattr(module, "use_rows") and not any(
            is_overridden(hook, one) for hook in hooks for one in (self, module)
        ):
            rows = module.use_rows(rows, self.validation, self.columns)
        device = torch.device("cpu") if self.trainer is None else self.trainer.strategy.root_device
        length = self.steps_per_epoch or -(-longest // self.batch_size)
        return RandomBatches(rows, self.batch_size, length, self.seed, device)

    def val_dataloader(self) -> Repeated:
        """This rank's share of all held-out rows, as one batch."""
        return Repeated(_plain(self._rows(1).each(lambda rows: rows[group.own_share(len(rows))])))

    def test_dataloader(self) -> Repeated:
        return self.val_dataloader()

    def predict_dataloader(self) -> Repeated:
        return self.val_dataloader()


class RandomBatches:
    """An endless stream of independent batches of one or two clouds, in epochs of ``length`` batches.

    The global batch depends on the seed and the position alone, and each rank takes its share of it. So any number of
    devices sees the same data, and a checkpoint needs to hold only the position. Clouds that fit stay on the device.
    """

    def __init__(self, dataset: Batch, batch_size: int, length: int, seed: int, device: torch.device) -> None:
        # Batch norm cannot train on one row.
        if batch_size < 2 * group.world_size():
            raise ValueError(
                f"batch_size={batch_size} is the global batch, too small for {group.world_size()} device(s); "
                f"make it at least {2 * group.world_size()}"
            )
        self.dataset = dataset
        self._rows = dataset.each(lambda rows: rows.to(device)) if _fits(dataset, device) else dataset
        self._batch_size = batch_size
        self._length = length
        self._seed = seed
        self._position = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for _ in range(self._length):
            rng = np.random.default_rng([self._seed, self._position])
            self._position += 1
            clouds = [cloud for cloud in self._rows[:2] if len(cloud)]
            picks = [partial(torch.index_select, dim=0, index=self._indices(cloud, rng)) for cloud in clouds]
            yield _plain(self._rows.each(picks[0] if len(picks) == 2 else torch.clone, picks[-1]))

    def _indices(self, cloud: Tensor, rng: np.random.Generator) -> Tensor:
        drawn = rng.choice(len(cloud), self._batch_size, replace=self._batch_size > len(cloud))
        return torch.from_numpy(drawn[group.own_share(self._batch_size)]).to(cloud.device, non_blocking=True)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state["position"]


def _plain(batch: Batch) -> tuple[Any, ...]:
    if batch.target_context is not None:
        return batch
    return batch[1:2] if batch.source.ndim == 1 else batch[:2]


def _fits(rows: Batch, device: torch.device) -> bool:
    return device.type == "cuda" and rows.source.nbytes + rows.target.nbytes < torch.cuda.mem_get_info(device)[0] // 4
