"""Calls around an optimiser's update, after any closure has run."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimiser that makes the update: ``optimizer`` itself, or the one inside a wrapper such as Lookahead."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer) and value is not optimizer]
    return innermost(inner[0]) if len(inner) == 1 else optimizer


def leading_group(optimizer: Optimizer) -> dict[str, Any]:
    """The first group of parameters that is not frozen by a rate of 0. The others' rates keep their ratio to its."""
    groups = optimizer.param_groups
    return next((group for group in groups if group["lr"] or group.get("initial_lr")), groups[0])


class UpdateHooks:
    def __init__(self, optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._before, self._after = before, after
        self._depth, self._is_open = 0, False
        self._handles = [optimizer.register_step_pre_hook(self._enter), optimizer.register_step_post_hook(self._leave)]

    def remove(self) -> None:
        self.close()
        for handle in self._handles:
            handle.remove()

    def close(self) -> None:
        if self._is_open:
            self._after()
        self._depth, self._is_open = 0, False

    def _open(self) -> None:
        if not self._is_open:
            self._is_open = True
            self._before()

    def _enter(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:  # a subclass calling its parent's step fires the hooks again
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._open()
            return None

        # Lightning runs the forward pass inside the closure, and the rate may depend on it.
        def closure_then_open() -> object:
            loss = closure()
            self._open()
            return loss

        if len(args) > 1:
            return (args[0], closure_then_open, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_open}

    def _leave(self, *_: object) -> None:
        self._depth -= 1
        if self._depth <= 0:
            self.close()
