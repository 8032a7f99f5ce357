"""What a loss saw, and a way to be told of each evaluation."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from sw_lightning._common.numerics import safe_power
from sw_lightning.loss._laws import Law
from sw_lightning.loss._objectives import stand_in
from sw_lightning.slicers import Slicer


class LossRecord(NamedTuple):
    """One evaluation of an SW loss.

    Attributes:
        x: This rank's rows of the first cloud, shape (n, d), or (pairs, n, d) for a batch.
        y: The same for the second cloud. For a distribution in closed form, watchers get a sample, and others one row
            of zeros.
        directions: Shape (L, d). If a batch was sliced pair by pair, they are the last pair's. Each great
            circle gives two.
        slice_weights: Shape (L,), or None for equal ones.
        p: The cost's order.
        root: Whether ``value`` is SW_p rather than SW_p^p.
        value: A scalar, or one value for each pair.
        slicer: What chose the directions. None if the loss is not ours.
        adaptive: Whether the slicer looked at the points, to choose or weight the directions or to make features.
    """

    x: Tensor
    y: Tensor
    directions: Tensor
    slice_weights: Tensor | None
    p: float
    root: bool
    value: Tensor
    slicer: Slicer | None = None
    adaptive: bool = False

    @property
    def degree(self) -> float:
        """The power of the data's scale that the value grows with."""
        return 1 if self.root else self.p

    @property
    def squared(self) -> Tensor:
        """SW_p^2, as the mean over any pairs. Its curvature is free of the data's scale for any p and root."""
        squared = safe_power(self.value, 2 / self.degree)
        return squared.mean() if squared.ndim else squared

    def detached(self) -> "LossRecord":
        """The same, with no hold on the autograd graph."""
        x, y, directions, weights, p, root, value, slicer, adaptive = self
        return LossRecord(x.detach(), y.detach(), directions, weights, p, root, value.detach(), slicer, adaptive)


Watcher = Callable[[LossRecord], Tensor | None]
_watchers: list[tuple[int, Watcher]] = []


@contextmanager
def watch_losses(watcher: Watcher) -> Iterator[None]:
    """Inside the block, hand the ``LossRecord`` of each of this thread's SW losses to ``watcher``.

    The record's tensors are still part of the graph. If the watcher returns a tensor, that replaces the loss's value.
    Nothing is attached to any model, so a model that is saved or copied meanwhile is unaffected.
    """
    _watchers.append(entry := (threading.get_ident(), watcher))
    try:
        yield
    finally:
        _watchers.remove(entry)


def reported(record: LossRecord, law: Law | None = None) -> Tensor:
    return _tell_watchers(record, law) if _watchers else record.value


def _tell_watchers(record: LossRecord, law: Law | None) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_tell_watchers)(record, law)
    if law is not None:
        record = record._replace(y=stand_in(law, record.x))
    for thread, watcher in list(_watchers):
        if thread == threading.get_ident() and (replaced := watcher(record)) is not None:
            record = record._replace(value=replaced)
    return record.value
