"""Carry an object's results from a spawned or forked worker back to the parent process.

Lightning returns only the weights, the logged values and ``trainer.state``, and calls no hook in the parent. So results
ride on that state, and hand themselves over when the parent unpickles it.
"""

import io
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch

_alive: "WeakValueDictionary[int, ReturnsResults]" = WeakValueDictionary()


class ReturnsResults:
    """A mixin. Call ``_expect_results`` when the object is made or copied, and ``_send_results`` after training."""

    def _expect_results(self) -> None:
        _alive[id(self)] = self

    def _take_results(self, results: dict[str, Any]) -> None:
        raise NotImplementedError

    def _with_origin(self, state: dict[str, Any]) -> dict[str, Any]:
        """For ``__getstate__``: a spawned copy must know which object it was made from."""
        return {**state, "_origin": id(self)}

    def _send_results(self, trainer: Any, results: Callable[[], dict[str, Any]]) -> None:
        if not hasattr(trainer.strategy.launcher, "get_extra_results"):
            return
        origin = getattr(self, "_origin", None)
        forked = getattr(trainer.strategy.launcher, "_start_method", "") == "fork"
        torch.save(results(), packed := io.BytesIO())
        parcel = _Parcel(id(self) if forked or origin is None else origin, packed.getvalue())
        vars(trainer.state).setdefault("sw_lightning_results", []).append(parcel)


class _Parcel:
    def __init__(self, receiver: int, packed: bytes) -> None:
        self._contents = receiver, packed

    def __deepcopy__(self, memo: object) -> "_Parcel":
        return self  # Lightning copies the state in the worker, which must not count as arrival

    def __reduce__(self) -> tuple[Callable[[int, bytes], None], tuple[int, bytes]]:
        return _deliver, self._contents


def _deliver(receiver: int, packed: bytes) -> None:
    if (found := _alive.get(receiver)) is not None:
        found._take_results(torch.load(io.BytesIO(packed), map_location="cpu", weights_only=True))
