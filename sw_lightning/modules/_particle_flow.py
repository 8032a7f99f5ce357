"""The particle flow."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import (
    as_points,
    as_tensor,
    check_clouds,
    check_count,
    choose,
    normalised_weights,
    working_dtype,
)
from sw_lightning._common.loaders import Repeated, flow_target_loader
from sw_lightning._common.random import derived_generator
from sw_lightning.modules._base import CloudPair
from sw_lightning.modules._flow import Flow
from sw_lightning.modules._optimizers import LRSchedulerCallable, OptimizerCallable, momentum_of
from sw_lightning.rates import CurvatureRate, HalveOnStall, Observation, PolyakRate, RateRule, ReheatOnStall, Schedule
from sw_lightning.slicers import Slicer


class ParticleFlow(Flow):
    """Moves particles down the gradient of SW_p^p to a target cloud, and stops when they have arrived.

    ``Trainer(max_steps=...)`` counts updates. One Lightning batch runs up to 50 of them. A batch is this rank's share
    of the target, alone or as ``(target, weights)``. Gradients are divided by each particle's weight relative to the
    mean, so that light and heavy particles move alike.

    Args:
        source: The starting positions, shape (n, d). Images are flattened.
        target: Shape (m, d). None takes it from the datamodule or loader given to ``fit``.
        source_weights: Shape (n,). None means equal weights.
        target_weights: Shape (m,), for ``target``.
        target_batch_size: Draw this many target rows for each update. None uses all.
        convention: "mean" descends the loss as it is. "paper" descends ``(n SW_p^p)^(1/p)``, which matters only for a
            given rate.
        tolerance: Stop once SW_p (rooted) is this small. With "auto" the flow also stops when it no longer improves.
        column_units: Divisors of shape (d,), such as ``column_units(source, target)`` gives. The loss, the tolerance
            and the slicer then see the columns in those units, so that small ones count. The particles stay in their
            own.

    The other arguments are as for ``SWModule``. Momentum is the plain kind, not Nesterov's.

    Attributes:
        particles: The current positions, shape (n, d), the same on every rank.
    """

    source_weights: Tensor | None
    column_units: Tensor | None
    _centre: Tensor

    def __init__(
        self,
        source: Any,
        target: Any = None,
        *,
        source_weights: Any = None,
        target_weights: Any = None,
        column_units: Any = None,
        target_batch_size: int | None = None,
        convention: str = "mean",
        tolerance: float = 0.0,
        slicer: str | Slicer = "sw",
        slicer_options: Mapping[str, Any] | None = None,
        num_slices: int = 50,
        p: float = 2,
        root: bool = False,
        lr: float | str = "auto",
        momentum: float = 0.0,
        optimizer: OptimizerCallable | None = None,
        scheduler: LRSchedulerCallable | None = None,
        seed: int | None = None,
        on_divergence: str = "back_off",
    ) -> None:
        self._paper = choose("convention", convention, ("mean", "paper")) == "paper"
        super().__init__(
            slicer=slicer,
            slicer_options=slicer_options,
            num_slices=num_slices,
            p=p,
            root=root or self._paper,
            lr=lr,
            momentum=momentum,
            optimizer=optimizer,
            scheduler=scheduler,
            seed=seed,
            on_divergence=on_divergence,
        )
        if target_batch_size is not None:
            check_count("target_batch_size", target_batch_size)
        if not tolerance >= 0:
            raise ValueError(f"tolerance must be at least 0, got {tolerance!r}")
        source = as_points("source", source).detach().cpu()
        self._start_at(source)
        self.loss.slicer.prepare(source.shape[1])
        units = None if column_units is None else as_tensor(column_units).to(source)
        if units is not None and (units.shape != source.shape[1:] or not ((units > 0) & units.isfinite()).all()):
            raise ValueError(f"column_units must be {source.shape[1]} finite numbers above 0, got {column_units!r}")
        self.register_buffer("column_units", units, persistent=False)
        self.register_buffer("_centre", source.mean(0), persistent=False)
        weights = normalised_weights("source_weights", source_weights, len(source), source.device)
        self.register_buffer("source_weights", None if weights is None else weights.to(source), persistent=False)
        self._target = None if target is None else as_points("target", target).detach()
        self._target_weights = None
        if self._target is not None:
            check_clouds(source, self._target.cpu())
            self._target_weights = normalised_weights(
                "target_weights", target_weights, len(self._target), source.device
            )
        elif target_weights is not None:
            raise ValueError("target_weights needs target; a loader gives its weights in the batch")
        self._target_batch_size = target_batch_size
        self._tolerance = tolerance
        self._can_match = False
        self._keep_settings(
            source=source.clone(),
            source_weights=weights,
            target_batch_size=target_batch_size,
            convention=convention,
            tolerance=tolerance,
            column_units=units,
        )

    @property
    def converged(self) -> bool:
        """Whether the flow stopped by itself."""
        return self._progress.converged

    @property
    def stuck(self) -> bool:
        """Whether clouds that could match exactly have stopped coming closer, as in a local minimum."""
        return self._progress.stuck and not self.converged

    def train_dataloader(self) -> Repeated:
        if self._target is None:
            raise ValueError("this flow has no target; give it one, or pass a datamodule or loader to fit")
        return flow_target_loader(self._target, self._target_weights)

    def _automatic_rule(self, optimizer: Optimizer) -> RateRule:
        # Polyak's step is the best one for a fixed matching. It binds when a slicer chooses directions from the error.
        return PolyakRate(CurvatureRate(0.5, 1 / len(self.particles)), momentum_of(optimizer))

    def _automatic_schedule(self) -> Schedule:
        return ReheatOnStall() if self._can_match else HalveOnStall()

    def training_step(self, batch: Any, batch_idx: int) -> None:
        target, weights = self._target_of(batch)
        sizes = [size for (size,) in group.gather_integers([len(target)], self.device)]
        drawn = self._target_batch_size if (self._target_batch_size or math.inf) < sum(sizes) else None
        equal = weights is None and self.source_weights is None
        self._can_match = equal and not drawn and sum(sizes) == len(self.particles)
        if drawn:
            whole = group.gather_rows(target, sizes), None if weights is None else group.gather_rows(weights, sizes)
        loss = None
        for step in self._updates(batch):
            if not self.converged:
                loss = self._update(*(self._minibatch(*whole, drawn, step) if drawn else (target, weights)))
                self._after_update(step + 1, step + 1 == self._session.total_steps)
        if loss is not None:
            self._log_now("loss", loss, self.global_step)
        self._share_particles()
        self.trainer.should_stop |= self.converged

    def _target_of(self, batch: Any) -> tuple[Tensor, Tensor | None]:
        target, *rest = batch if isinstance(batch, list | tuple) else [batch]
        weights = rest[0] if rest else None
        return self._in_units(as_tensor(target).flatten(1).to(self.particles)), weights

    def in_data_units(self, batch: Any, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        units = self.column_units
        if units is None:
            return (x, y)
        return (x * units + self._centre, y * units + self._centre)

    def _in_units(self, points: Tensor) -> Tensor:
        if self.column_units is None:
            return points
        return (points - self._centre) / self.column_units

    def _minibatch(self, target: Tensor, weights: Tensor | None, size: int, step: int) -> tuple[Tensor, None]:
        generator = derived_generator(self.seed, "rows", step)
        if weights is None:
            rows = torch.randperm(len(target), generator=generator)[:size]
        else:
            rows = torch.multinomial(weights.cpu(), size, replacement=True, generator=generator)
        return target[rows[group.own_share(size)].to(self.device)], None

    def _own_particles(self) -> tuple[Tensor, Tensor | None]:
        share = group.own_share(len(self.particles))
        masses = None if self.source_weights is None else self.source_weights[share]
        own = self._in_units(self.particles.detach()[share])
        return own.to(working_dtype(own)), masses

    def clouds(self, batch: Any) -> CloudPair:
        (own, masses) = self._own_particles()
        (target, weights) = self._target_of(batch)
        return CloudPair(own, target, masses, weights)

    def _update(self, target: Tensor, target_weights: Tensor | None) -> Tensor:
        count = len(self.particles)
        (own, masses) = self._own_particles()
        loss = self.loss(own.requires_grad_(), target, masses, target_weights)
        squared = self._record()._replace(value=loss).squared
        if not self._guard.started:
            self._guard.start(squared.item(), self._spread(target), self._weights())
        self._guard.record(squared, self._shared_weights)
        objective = squared if self._session.is_auto else loss * count ** (1 / self.loss.p) if self._paper else loss
        gradient = torch.autograd.grad(objective, own)[0] / group.world_size()
        direction = gradient if masses is None else gradient / (count * masses[:, None].to(own)).clamp_min(1e-30)
        descent = group.sum_over_ranks((direction * gradient).sum())
        if self.column_units is not None:
            direction = direction * self.column_units
        if group.world_size() > 1:
            direction, own_rows = direction.new_zeros(self.particles.shape), direction
            direction[group.own_share(count)] = own_rows
        self._descend(direction, squared, descent, self.loss.record)
        return loss

    def _after_update(self, step: int, last: bool) -> None:
        if not (last or self._guard.window_is_full):
            return
        self._share_particles()
        full = self._guard.window_is_full
        schedule = self.controller.schedule
        super()._after_update(step, last)
        if (level := self._guard.level) is None:
            return
        if level <= self._tolerance**2:
            self._progress.converged = True
        elif full and isinstance(schedule, HalveOnStall):
            points = self.particles.detach() if self.column_units is None else self.particles / self.column_units
            rounding = torch.finfo(points.dtype).eps ** 2 * points.float().square().mean().item()
            schedule.review(Observation(step, self._session.total_steps), level, self._guard.state.start, rounding)
            self._progress.converged = schedule.state.converged
            self._progress.stuck = isinstance(schedule, ReheatOnStall) and schedule.stuck
        if self.converged:
            self._session.checked_at = step

    def on_train_end(self) -> None:
        super().on_train_end()
        if self.stuck:
            rank_zero_info(
                "The flow is stuck: its clouds could match exactly, but it has stopped improving, probably in a local "
                "minimum. Try another seed, more steps or more slices."
            )

    def _shared_weights(self) -> dict[str, Tensor]:
        self._share_particles()
        return self._weights()

    def _share_particles(self) -> None:
        if group.world_size() > 1:
            particles = self.particles.detach()
            sizes = group.even_shares(len(particles), group.world_size())
            particles.copy_(group.gather_rows(particles[group.own_share(len(particles))], sizes))
