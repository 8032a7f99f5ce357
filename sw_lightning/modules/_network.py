"""Training a network so that its outputs match a target cloud."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sw_lightning import _distributed as group
from sw_lightning._checks import as_tensor, check_count
from sw_lightning.modules._guard import WINDOW
from sw_lightning.modules._sliced import SlicedModule
from sw_lightning.theory._step_size import network_curvature

_WARM_UP_STEPS = 50
# The rate in units of 1 / (slice curvature * network curvature). At 1 a linear model would be on the edge of
# stability; networks flatten themselves during the warm-up, and train about equally well from 1 to 4.
_RATE_FACTOR = 1.5
# Directions that aim at the error meet the whole curvature at every step, which leaves no time to flatten.
_AIMED_RATE_FACTOR = 0.75
_CALIBRATION_ROWS = 2048


class Batch(NamedTuple):
    inputs: Tensor
    target: Tensor
    input_weights: Tensor | None = None
    target_weights: Tensor | None = None


def paper_network(widths: Sequence[int]) -> nn.Sequential:
    """Linear, batch norm and LeakyReLU(0.2) for each hidden width, then a linear layer that starts at zero."""
    for width in widths:
        check_count("each width of the network", width)
    layers: list[nn.Module] = []
    for before, after in pairwise(widths[:-1]):
        layers += [nn.Linear(before, after), nn.BatchNorm1d(after), nn.LeakyReLU(0.2)]
    last = nn.Linear(widths[-2], widths[-1])
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(*layers, last)


class NetworkModule(SlicedModule):
    """The default networks work in the data's own units, so that one rate suits data of any scale."""

    network: nn.Module
    unit: Tensor
    centre: Tensor

    def _adopt(self, network: nn.Module | None, widths: Sequence[int], schedule: bool | None) -> None:
        if network is not None:
            self._own_objects.append("network")
        self._standardises = network is None
        self.network = paper_network(widths) if network is None else network
        self.dim = widths[-1]
        self._schedule = schedule
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("centre", torch.zeros(self.dim if network is None else ()))
        self._progress.update(network_curvature=None, spread=None, batches=0)

    def _unpack(self, batch: Any) -> Batch:
        raise NotImplementedError

    def _network_output(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def _standardise(self, inputs: Tensor, target: Tensor) -> None:
        raise NotImplementedError

    def _rows(self, name: str, rows: Any) -> Tensor:
        """Rows on the module's device, in its dtype. A network of the user's gets them in their own shape."""
        rows = as_tensor(rows).to(self.unit)
        if self._standardises and (rows.ndim < 2 or math.prod(rows.shape[1:]) != self.dim):
            raise ValueError(
                f"{name} has shape {tuple(rows.shape)}, but this {type(self).__name__} was built with dim={self.dim}; "
                f"give rows of shape (points, {self.dim}), or build it with their dim"
            )
        return rows.flatten(1) if self._standardises else rows

    def _loss_on(self, batch: Batch) -> Tensor:
        output = self(batch.inputs).flatten(1)
        return self.loss(output, batch.target.flatten(1), batch.input_weights, batch.target_weights)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._progress["spread"] is not None:
            return
        inputs, target = (group.global_sample(rows, _CALIBRATION_ROWS) for rows in self._unpack(batch)[:2])
        if not (inputs.sum() + target.sum()).isfinite():
            raise ValueError("the first batch holds NaN or infinite values; remove or fill them")
        self._progress["spread"] = mean_variance(target)
        if self._standardises:
            self._standardise(inputs, target)
        if self._is_auto and self._owns_optimizer:
            self._progress["network_curvature"] = self._measure_curvature(self._unpack(batch).inputs)

    def _measure_curvature(self, inputs: Tensor) -> float:
        buffers = [(buffer, buffer.clone()) for buffer in self.network.buffers()]

        def forward() -> Tensor:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):  # the same dropout
                return self._network_output(inputs)

        curvature = network_curvature(forward, [weight for weight in self.parameters() if weight.requires_grad])
        for buffer, saved in buffers:
            buffer.copy_(saved)
        if not 0 < curvature < math.inf:
            raise ValueError(
                f"lr='auto' measured a curvature of {curvature}: the network's output does not respond to its "
                "parameters. Check its initialisation, or give a rate"
            )
        return curvature

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if not self._guard.started:
            untouched = {name: value.clone() for name, value in self._weights().items()}
        loss = self._loss_on(self._unpack(batch))
        self._progress["batches"] += 1
        squared = self._squared(loss)
        if not self._guard.started:
            self._guard.start(squared.item(), self._progress["spread"], untouched)
        self._guard.record(squared)
        if (self.global_step + 1) % max(1, self.trainer.log_every_n_steps) == 0:  # type: ignore[attr-defined]
            self.log("loss", loss, batch_size=1)
        return squared / self.unit**2 if self._is_auto else loss / self.unit**self._degree

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._owns_optimizer or self._rate_is_being_searched():
            return
        automatic = 0.0
        if self._is_auto:
            if self._progress["network_curvature"] is None:
                raise ValueError("this run began with a given rate, and cannot go on with lr='auto'; give a rate")
            slices = self._slice_curvature(refresh=self.global_step % WINDOW == 0)
            factor = _RATE_FACTOR if self._slices_blindly() else _AIMED_RATE_FACTOR
            automatic = factor / (slices * self._progress["network_curvature"])
        scheduled = self._is_auto if self._schedule is None else self._schedule
        self._set_rate(optimizer, automatic, self._schedule_share() if scheduled else 1.0)

    def _slices_blindly(self) -> bool:
        """Whether the slicer states that it loses more, the more dimensions the data leaves empty."""
        on_line, on_plane = (self.loss.slicer.scaling(max(self.dim, 2), k, 2) for k in (1, 2))
        return on_line != on_plane

    def _rate_is_being_searched(self) -> bool:
        """Our optimiser has no scheduler, so one can only come from Lightning's rate finder."""
        return bool(self.trainer.lr_scheduler_configs)

    def on_train_start(self) -> None:
        self._planned_steps = self._total_steps()

    def _schedule_share(self) -> float:
        """A linear warm-up, then a linear decay over the second half of the run."""
        if not 0 < self._planned_steps < math.inf:
            return min(1.0, (self.global_step + 1) / _WARM_UP_STEPS)
        warm_up = min(_WARM_UP_STEPS, self._planned_steps / 4)
        return max(0.0, min(1.0, (self.global_step + 1) / warm_up, 2 * (1 - self.global_step / self._planned_steps)))

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        due = self._guard.window_is_full or self.global_step + 1 == self._planned_steps
        if due and not self._rate_is_being_searched():
            self._guard.check(self._weights(), self.global_step + 1)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_loss", self._loss_on(self._unpack(batch)), batch_size=1, sync_dist=True)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.log("test_loss", self._loss_on(self._unpack(batch)), batch_size=1, sync_dist=True)

    @torch.no_grad()
    def _evaluated(self, inputs: Tensor, batch_size: int = 8192) -> Tensor:
        """Outputs in eval mode, on the inputs' device."""
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        try:
            return torch.cat([self(part.to(self.unit)).to(inputs.device) for part in inputs.split(batch_size)])
        finally:
            for module, training in modes:
                module.training = training


def mean_variance(rows: Tensor) -> float:
    return rows.flatten(1).var(0, correction=0).mean().item()


def named(batch: Mapping[str, Any], key: str) -> Any:
    if key not in batch:
        raise ValueError(f"the batch has the keys {list(batch)}, and needs {key!r}")
    return batch[key]
