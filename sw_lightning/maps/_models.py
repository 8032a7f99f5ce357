"""A whole translator or generator: a map, and what it needs to take users' rows."""

import math
from typing import Any

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_tensor, check_count
from sw_lightning._common.modes import in_eval_mode
from sw_lightning._common.names import ordered_rows
from sw_lightning._common.random import Draws
from sw_lightning.maps._map import Map


class Model(Map):
    """A map with a known width.

    Args:
        dim: The number of columns of its outputs. None leaves rows in their own shape, for a network of the user's.
        num_classes: The number of classes, if every row must bring a label.

    Attributes:
        columns: The features' names, by which a DataFrame's columns are ordered. None if they have none.
        table_schema: Whatever an estimator wants checkpoints to carry. The map never reads it.
    """

    like: Tensor

    def __init__(self, dim: int | None, num_classes: int | None = None) -> None:
        super().__init__()
        self.dim = dim
        self.num_classes = num_classes
        self.columns: list[str] | None = None
        self.table_schema: dict[str, Any] | None = None

    def checked_rows(self, name: str, rows: Array) -> Tensor:
        """Rows on the map's device, in its dtype."""
        rows = ordered_rows(rows, self.columns).to(self.like.dtype).to(self.like.device)
        if self.dim is not None and (rows.ndim < 2 or math.prod(rows.shape[1:]) != self.dim):
            raise ValueError(
                f"{name} has shape {tuple(rows.shape)}, but this model was built with dim={self.dim}; "
                f"give rows of shape (points, {self.dim}), or build it with their dim"
            )
        return rows if self.dim is None else rows.flatten(1)

    def checked_context(self, context: Array | None, count: int, may_wait: bool = True) -> Tensor | None:
        """A context (count, k) on the map's device. Labels on a GPU are read only if it ``may_wait``."""
        if context is None:
            if self.num_classes is not None:
                raise ValueError("this model was built with num_classes; give each row's label, as in (rows, labels)")
            return None
        context = as_tensor(context)
        context = context.expand(count) if context.ndim == 0 else context
        if len(context) != count:
            raise ValueError(f"there are {count:,} rows, and {len(context):,} labels or contexts; give one for each")
        if self.num_classes is not None and (may_wait or context.is_cpu):
            unknown = context[(context < 0) | (context >= self.num_classes) | (context % 1 != 0)]
            if len(unknown):
                raise ValueError(
                    f"the class {unknown[0].item():g} is unknown; labels must be whole numbers from 0 to "
                    f"{self.num_classes - 1}. Check num_classes="
                )
        context = context[:, None] if context.ndim == 1 else context
        return context.to(torch.promote_types(self.like.dtype, torch.float32)).to(self.like.device)

    def example_inputs(self, count: int = 2) -> dict[str, Tensor]:
        """What ``forward`` needs, by name, for tracing and exporting."""
        name, width = ("noise", self.noise_dim) if isinstance(self, Generation) else ("source", self.dim or 1)
        labels = {} if self.num_classes is None else {"labels": self.like.new_zeros(count, dtype=torch.int64)}
        return {name: self.like.new_zeros(count, width)} | labels

    def forward(self, rows: Tensor, context: Tensor | None = None) -> Tensor:
        """The map of rows or noise. ``context`` holds their labels (n,) or their kept columns (n, k)."""
        if context is not None and context.ndim == 1:
            context = context[:, None].to(torch.promote_types(rows.dtype, torch.float32))
        return super().forward(rows, context)

    def _evaluated(self, inputs: Tensor, context: Tensor | None, rows_at_once: int = 4096) -> Tensor:
        parts = zip(*(one.split(rows_at_once) for one in (inputs, context) if one is not None), strict=True)
        with in_eval_mode(self):
            return torch.cat([self(*part) for part in parts])


class Translation(Model):
    """A translator, as ``load`` returns it. Its attributes are ``dim``, ``columns`` and ``num_classes``."""

    def predict(self, source: Array, context: Array | None = None) -> Tensor:
        """Translate rows of shape (n, d), in eval mode and without gradients.

        A DataFrame's columns are found by the names in ``columns``, and the result has them in that order.
        With ``num_classes``, ``context`` (n,) holds the rows' labels. With kept columns it holds those, shape (n, k),
        and what it lacks is predicted from the rows.
        """
        source = ordered_rows(source, self.columns)
        moved = self._evaluated(self.checked_rows("source", source), self.checked_context(context, len(source)))
        return moved.reshape(source.shape).to(source.device)


class Generation(Model):
    """A generator, as ``load`` returns it. It has a translator's attributes, and ``noise_dim``."""

    def __init__(self, dim: int | None, noise_dim: int, num_classes: int | None = None) -> None:
        super().__init__(dim, num_classes)
        self.noise_dim = noise_dim

    def forward(self, rows: Tensor, context: Tensor | None = None) -> Tensor:
        if not self.operations and self.dim is not None:  # until it is fitted, it gives its noise in d columns
            return torch.nn.functional.pad(rows, (0, self.dim - rows.shape[1]))
        return super().forward(rows, context)

    def sample(self, count: int, generator: torch.Generator | None = None, labels: Array | int | None = None) -> Tensor:
        """Draw ``count`` samples in eval mode, without gradients. No generator means the global seed.

        With ``num_classes``, ``labels`` gives each sample's class, or one for all. None takes the classes in turn.
        """
        check_count("count", count)
        if self.num_classes is None and labels is not None:
            raise ValueError("this generator has no classes; build it with num_classes=, or leave out labels")
        if self.num_classes is not None and labels is None:
            labels = torch.arange(count) % self.num_classes
        noise = Draws(generator, self.like.dtype, self.like.device).normal(count, self.noise_dim)
        return self._evaluated(noise, self.checked_context(labels, count))
