"""Scale an optimiser's rates for the instant of its update, so that nothing else ever sees the scaled values."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


class ScaledSteps:
    """Hooks on ``optimizer.step``. Schedulers, checkpoints and monitors keep seeing the user's own rates."""

    def __init__(self, optimizer: Optimizer, multiplier: Callable[[], float]) -> None:
        self.applied_rate: float | None = None
        self._optimizer, self._multiplier = optimizer, multiplier
        self._saved: list[tuple[dict[str, Any], Any]] = []
        self._depth = 0
        self._handles = [optimizer.register_step_pre_hook(self._before), optimizer.register_step_post_hook(self._after)]

    def remove(self) -> None:
        self.restore()
        for handle in self._handles:
            handle.remove()

    def restore(self) -> None:
        for group, rate in self._saved:
            group["lr"] = rate
        self._saved, self._depth = [], 0

    def _before(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:  # a subclass calling its parent's step fires the hooks again
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._scale()
            return None

        # Lightning runs the forward pass inside the closure, and the multiplier may depend on it.
        def closure_then_scale() -> Any:
            loss = closure()
            self._scale()
            return loss

        if len(args) > 1:
            return (args[0], closure_then_scale, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_scale}

    def _after(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth <= 0:
            self.restore()

    def _scale(self) -> None:
        if self._saved:
            return
        multiplier = self._multiplier()
        # Groups are read afresh, as they may be added or replaced. A tensor rate is not changed in place.
        self._saved = [(group, group["lr"]) for group in self._optimizer.param_groups]
        for group, rate in self._saved:
            group["lr"] = rate * multiplier
        self.applied_rate = self._optimizer.param_groups[0]["lr"]
