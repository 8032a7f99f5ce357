"""The particle flow."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning import _distributed as group
from sw_lightning._checks import as_points, as_tensor, check_clouds, check_count, choose, normalised_weights
from sw_lightning._loaders import Repeated, flow_target_loader
from sw_lightning._random import derived_generator
from sw_lightning.modules._flow import log_now, updates_of_batch
from sw_lightning.modules._flow_pace import FlowPace
from sw_lightning.modules._guard import WINDOW
from sw_lightning.modules._sliced import SlicedModule
from sw_lightning.slicers import Slicer


class ParticleFlow(SlicedModule):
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

    The other arguments are as for ``ResidualTranslator``.

    Attributes:
        particles: The current positions, shape (n, d), the same on every rank.
    """

    source_weights: Tensor | None

    def __init__(
        self,
        source: Any,
        target: Any = None,
        *,
        source_weights: Any = None,
        target_weights: Any = None,
        target_batch_size: int | None = None,
        convention: str = "mean",
        tolerance: float = 0.0,
        slicer: str | Slicer = "sw",
        slicer_options: Mapping[str, Any] | None = None,
        num_slices: int = 50,
        p: float = 2,
        root: bool = False,
        lr: float | str = "auto",
        seed: int | None = None,
        on_divergence: str = "back_off",
    ) -> None:
        self._paper = choose("convention", convention, ("mean", "paper")) == "paper"
        super().__init__(slicer, slicer_options, num_slices, p, root or self._paper, lr, seed, on_divergence)
        if target_batch_size is not None:
            check_count("target_batch_size", target_batch_size)
        if not tolerance >= 0:
            raise ValueError(f"tolerance must be at least 0, got {tolerance!r}")
        self.automatic_optimization = False
        source = as_points("source", source).detach().cpu()
        self.particles = nn.Parameter(source.clone())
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
        self._target_batch_size, self._tolerance = target_batch_size, tolerance
        self._progress.update(FlowPace.fresh_state())
        self._keep_settings(
            source=source.clone(),
            source_weights=weights,
            target_batch_size=target_batch_size,
            convention=convention,
            tolerance=tolerance,
            **self._loss_settings,
        )

    @property
    def converged(self) -> bool:
        """Whether the flow stopped by itself."""
        return self._progress["converged"]

    def train_dataloader(self) -> Repeated:
        if self._target is None:
            raise ValueError("this flow has no target; give it one, or pass a datamodule or loader to fit")
        return flow_target_loader(self._target, self._target_weights)

    def training_step(self, batch: Any, batch_idx: int) -> None:
        target, weights = (*batch, None)[:2] if isinstance(batch, list | tuple) else (batch, None)
        target = as_tensor(target).flatten(1).to(self.particles)
        sizes = [size for (size,) in group.gather_integers([len(target)], self.device)]
        drawn = self._target_batch_size if (self._target_batch_size or math.inf) < sum(sizes) else None
        can_match = weights is None and self.source_weights is None and not drawn and sum(sizes) == len(self.particles)
        pace = FlowPace(self._progress, can_match, self.trainer.max_steps)
        if drawn:
            whole = group.gather_rows(target, sizes), None if weights is None else group.gather_rows(weights, sizes)
        loss = None
        for step in updates_of_batch(self.trainer):
            if not self.converged:
                loss = self._update(*(self._minibatch(*whole, drawn, step) if drawn else (target, weights)), pace)
                if self._guard.window_is_full or step + 1 == self.trainer.max_steps:
                    self._review(pace)
        if loss is not None:
            log_now(self, "loss", loss)
        self._share_particles()
        self.trainer.should_stop |= self.converged

    def _minibatch(self, target: Tensor, weights: Tensor | None, size: int, step: int) -> tuple[Tensor, None]:
        generator = derived_generator(self.seed, "rows", step, device=self.device)
        if weights is None:
            rows = torch.randperm(len(target), generator=generator, device=self.device)[:size]
        else:
            rows = torch.multinomial(weights, size, replacement=True, generator=generator)
        return target[rows[group.own_share(size)]], None

    def _update(self, target: Tensor, target_weights: Tensor | None, pace: FlowPace) -> Tensor:
        count, share = len(self.particles), group.own_share(len(self.particles))
        own = self.particles.detach()[share].requires_grad_()
        masses = None if self.source_weights is None else self.source_weights[share]
        loss = self.loss(own, target, masses, target_weights)
        squared = self._squared(loss)
        if not self._guard.started:
            spread = group.global_sample(target, 1024).var(0, correction=0).mean().item()
            self._guard.start(squared.item(), spread, self._weights())
            self._progress["start"] = squared.item()
        self._guard.record(squared)
        objective = squared if self._is_auto else loss * count ** (1 / self.loss.p) if self._paper else loss
        (gradient,) = torch.autograd.grad(objective, own)
        if group.world_size() > 1:
            gradient /= group.world_size()
        direction = gradient if masses is None else gradient / (count * masses[:, None]).clamp_min(1e-30)

        automatic = 0.0
        if self._is_auto:
            automatic = count / (2 * self._slice_curvature(refresh=self.global_step % WINDOW == 0))
            # Polyak's step is the best one for a fixed matching. It binds when a slicer aims at the error.
            polyak = 2 * squared.detach() / group.sum_over_ranks(torch.vdot(direction.flatten(), gradient.flatten()))
            direction = pace.heated(direction * (polyak / automatic).nan_to_num(1.0).clamp_max(1.0), squared.detach())
        if group.world_size() == 1:
            self.particles.grad = direction
        else:
            self.particles.grad = torch.zeros_like(self.particles)
            self.particles.grad[share] = direction
        optimizer: Any = self.optimizers()
        self._set_rate(optimizer, automatic, pace.share(self.global_step) if self._is_auto else 1.0)
        optimizer.step()
        return loss

    def _review(self, pace: FlowPace) -> None:
        self._share_particles()
        if not self._guard.check(self._weights(), self.global_step) or self._guard.level is None:
            return
        if self._guard.level <= self._tolerance**2:
            self._progress["converged"] = True
        elif self._is_auto:
            rounding = torch.finfo(self.particles.dtype).eps ** 2 * self.particles.detach().square().mean().item()
            pace.observe(self.global_step, self._guard.level, rounding)

    def _share_particles(self) -> None:
        if group.world_size() > 1:
            particles = self.particles.detach()
            sizes = group.even_shares(len(particles), group.world_size())
            particles.copy_(group.gather_rows(particles[group.own_share(len(particles))], sizes))
