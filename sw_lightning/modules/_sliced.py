"""What the modules that descend an SW loss share: the loss, SGD, and the meaning of a rate."""

import math
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from sw_lightning._checks import check_rate
from sw_lightning._numerics import safe_power
from sw_lightning.loss import SlicedWassersteinLoss
from sw_lightning.modules._base import GuardedModule
from sw_lightning.slicers import Slicer, make_slicer
from sw_lightning.slicers._registry import describe_slicer
from sw_lightning.theory._step_size import slice_curvature


@runtime_checkable
class _Rescaler(Protocol):
    """``ESSFCallback``, as far as the core needs to know it."""

    mode: str
    effective_dim: float | None

    @property
    def multiplier(self) -> float: ...


class SlicedModule(GuardedModule):
    def __init__(
        self,
        slicer: str | Slicer,
        slicer_options: Mapping[str, Any] | None,
        num_slices: int,
        p: float,
        root: bool,
        lr: float | str,
        seed: int | None,
        on_divergence: str,
    ) -> None:
        super().__init__(seed, on_divergence)
        self.lr = check_rate(lr)
        built = make_slicer(slicer, **({} if isinstance(slicer, Slicer) else slicer_options or {}))
        self.loss = SlicedWassersteinLoss(built, num_slices=num_slices, p=p, root=root, seed=self.seed)
        described = (slicer, dict(slicer_options or {})) if isinstance(slicer, str) else describe_slicer(slicer)
        if described is None:
            self._own_objects.append("slicer")
        name, options = described or ("sw", {})
        self._loss_settings = {
            "slicer": name,
            "slicer_options": options,
            "num_slices": num_slices,
            "p": p,
            "root": root,
            "lr": self.lr,
            "on_divergence": on_divergence,
        }
        self._progress.update(slice_curvature=None, base_lr=None, effective_lr=None)
        self._rescaler: _Rescaler | None = None
        self._owns_optimizer = False

    @property
    def base_lr(self) -> float | None:
        """The latest rate before the schedule and the callback's multiplier. None before training."""
        return self._progress["base_lr"]

    @property
    def effective_lr(self) -> float | None:
        """``base_lr`` times the callback's multiplier."""
        return self._progress["effective_lr"]

    @property
    def _is_auto(self) -> bool:
        return self.lr == "auto"

    @property
    def _degree(self) -> float:
        """The power of the data's scale that the loss grows with."""
        return 1 if self.loss.root else self.loss.p

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self._owns_optimizer = True
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.SGD(trained, lr=0.0 if isinstance(self.lr, str) else self.lr)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self.loss._reseed(self.seed)
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        self._rescaler = next((callback for callback in callbacks if isinstance(callback, _Rescaler)), None)
        if self._is_auto and self._rescaler is not None and self._rescaler.mode != "rate":
            raise ValueError("this module's loss has one term, so lr='auto' needs ESSFCallback(mode='rate')")

    def _squared(self, loss: Tensor) -> Tensor:
        """SW_p^2. Its curvature is free of the data's scale for any p and root, so automatic rates descend it."""
        return safe_power(loss, 2 / self._degree)

    def _slice_curvature(self, refresh: bool) -> float:
        old = self._progress["slice_curvature"]
        if (refresh or old is None) and self.loss._last_slices is not None:
            new = slice_curvature(*self.loss._last_slices)
            if 0 < new < math.inf:
                self._progress["slice_curvature"] = new if old is None else (old + new) / 2
        return self._progress["slice_curvature"] or 1.0

    def _set_rate(self, optimizer: torch.optim.Optimizer, automatic: float, schedule: float) -> None:
        """``automatic`` is an effective rate, so the base rate is what the callback's multiplier turns into it."""
        multiplier = 1.0 if self._rescaler is None else self._rescaler.multiplier
        base = (automatic / multiplier if isinstance(self.lr, str) else self.lr) * self._guard.rate_share
        self._progress.update(base_lr=base, effective_lr=base * multiplier)
        for group in optimizer.param_groups:
            group["lr"] = base * schedule
