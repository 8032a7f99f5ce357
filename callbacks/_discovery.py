"""What the callback's arguments name: a loss in the model, or samples in the batch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning.loss import SlicedWassersteinLoss

Samples = Callable[[Any], Any] | str | int


def held_losses(model: nn.Module, chosen: SlicedWassersteinLoss | str | None) -> list[SlicedWassersteinLoss]:
    if isinstance(chosen, SlicedWassersteinLoss):
        return [chosen]
    found = {name: module for name, module in model.named_modules() if isinstance(module, SlicedWassersteinLoss)}
    if chosen is not None and chosen not in found:
        raise ValueError(f"loss={chosen!r} is no SlicedWassersteinLoss of the model, which holds {list(found)}")
    return list(found.values()) if chosen is None else [found[chosen]]


def find_samples(batch: Any, chosen: Samples | None, width: int | None) -> dict[str, Tensor]:
    """The clouds to estimate k from, flattened, by a description of where each was found.

    There are none if they come from a loader that a ``CombinedLoader`` has spent, and so has replaced by None.
    """
    try:
        return _samples(batch, chosen, width)
    except (ValueError, TypeError, AttributeError):
        parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
        if any(part is None for part in parts):
            return {}
        raise


def _samples(batch: Any, chosen: Samples | None, width: int | None) -> dict[str, Tensor]:
    if callable(chosen):
        found = dict(_tensors(chosen(batch), "samples(batch)"))
    elif chosen is not None:
        try:
            found = dict(_tensors(batch[chosen], f"batch[{chosen!r}]"))
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(f"samples={chosen!r} is not in the batch, which holds {_describe(batch)}") from error
    else:
        # Labels and indices are integers or have one dimension; images may still be bytes.
        found = {
            name: rows
            for name, rows in _tensors(batch, "batch")
            if rows.is_floating_point() or (rows.dtype == torch.uint8 and rows.ndim > 2)
        }
    clouds = {
        name: rows.flatten(1) for name, rows in found.items() if rows.ndim > 1 and not rows.is_sparse and rows.numel()
    }
    clouds = {name: rows for name, rows in clouds.items() if rows.shape[1] == width} or clouds
    if len({rows.shape[1] for rows in clouds.values()}) != 1:
        raise ValueError(
            f"ESSFCallback cannot tell which samples the SW loss compares; the batch holds {_describe(batch)}. "
            "Pass samples=, as a key, an index, or a function from the batch to a (points, features) tensor"
        )
    return clouds


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{name}[{key!r}]")


def _describe(batch: Any) -> str:
    return ", ".join(f"{name} of shape {tuple(rows.shape)}" for name, rows in _tensors(batch, "batch")) or "no tensor"
