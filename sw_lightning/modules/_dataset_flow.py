"""The flow of one labelled data set into another."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning import _distributed as group
from sw_lightning._checks import check_rate, choose
from sw_lightning._loaders import FLOW_BATCHES_PER_EPOCH, Repeated
from sw_lightning._random import derived_generator
from sw_lightning.labelled import METHODS, match_classes
from sw_lightning.labelled._distance import check_feasible, squared_samples
from sw_lightning.labelled._sets import LabelledSet, comparable
from sw_lightning.labelled._sliced import SLICED_METHODS, Slicing
from sw_lightning.modules._base import GuardedModule
from sw_lightning.modules._flow import final_decay, log_now, updates_of_batch

Distance = Callable[[Tensor, Tensor, Tensor, Tensor, torch.Generator], Tensor]

# The orders that Bonet et al. flow with. Higher ones make the steps erratic.
_FLOW_MOMENT_RATES = (0, 1, 2, 3, 4)
# OTDD^2 counts a particle's error twice, once as a feature and once in its class, so this step lands on the target.
_OTDD_STEP = 0.25


class DatasetFlow(GuardedModule):
    """Wasserstein-over-Wasserstein descent (Bonet, Vauthier and Korba, 2025) on the square F of a data-set distance.

    Each update is ``v = n grad F + momentum v`` and ``x = x - lr v``. Particles keep their class. As in
    ``ParticleFlow``, ``Trainer(max_steps=...)`` counts updates. Several devices share out the slices.

    Args:
        source: The starting points, shape (n, d), or images.
        source_labels: One label of any kind for each.
        target: Shape (m, d). It may be left out to read a checkpoint.
        target_labels: Likewise.
        distance: A method of ``dataset_distance``, or your own rooted distance, called with the points, their class
            numbers, the target, its class numbers and a generator.
        distance_options: ``projection``, ``reduced_dim`` or ``moment_rates``, as for ``dataset_distance``.
        num_slices: L, over all devices.
        lr: "auto" takes Polyak's step, up to the limit that L slices allow, and decays it at the end.
        momentum: From 0 to below 1.
        seed: Chooses the slices. None draws it from the global seed.
        on_divergence: As for ``ResidualTranslator``.

    Attributes:
        particles: The current points, in the shape and order of ``source``.
    """

    def __init__(
        self,
        source: Any,
        source_labels: Any,
        target: Any = None,
        target_labels: Any = None,
        *,
        distance: str | Distance = "swb1dg",
        distance_options: Mapping[str, Any] | None = None,
        num_slices: int = 500,
        lr: float | str = "auto",
        momentum: float = 0.0,
        seed: int | None = None,
        on_divergence: str = "back_off",
    ) -> None:
        super().__init__(seed, on_divergence)
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be at least 0 and below 1, got {momentum!r}")
        self.automatic_optimization = False
        self.lr, self.momentum = check_rate(lr), momentum
        self._distance = distance if callable(distance) else choose("distance", distance, METHODS)
        if callable(distance):
            self._own_objects.append("distance")
        self._options: dict[str, Any] = {"moment_rates": _FLOW_MOMENT_RATES, **(distance_options or {})}
        self._num_slices, slicing = num_slices, Slicing(num_slices, **self._options)
        self._source = LabelledSet(source, source_labels, ("source", "source_labels"))
        self._target = None if target is None else LabelledSet(target, target_labels, ("target", "target_labels"))
        if self._target is not None:
            sets = comparable([self._source, self._target])
            if isinstance(self._distance, str):
                check_feasible(sets, self._distance, slicing)
        start = self._source.points.detach().cpu().reshape(-1, *self._source.row_shape)
        self.particles = nn.Parameter(start.clone())
        self._progress["effective_lr"] = None
        self._keep_settings(
            source=start.clone(),
            source_labels=self._source.labels(),
            distance="swb1dg" if callable(distance) else distance,
            distance_options=self._options,
            num_slices=num_slices,
            lr=self.lr,
            momentum=momentum,
            on_divergence=on_divergence,
        )

    @property
    def effective_lr(self) -> float | None:
        """The latest rate, before the final decay. None before training."""
        return self._progress["effective_lr"]

    def matched_labels(self, max_per_class: int | None = 500) -> list[Any]:
        """A target label for each particle, with classes paired one to one by ``match_classes``."""
        target, labels = self._given_target(), self._source.labels()
        match = match_classes(
            self.particles.detach().cpu(), labels, target.points.cpu(), target.labels(), max_per_class=max_per_class
        )
        return [match.labels[label] for label in labels]

    def _given_target(self) -> LabelledSet:
        if self._target is None:
            raise ValueError("this flow has no target; pass target and target_labels, to load_from_checkpoint too")
        return self._target

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self.particles], lr=0.0, momentum=self.momentum)

    def train_dataloader(self) -> Repeated:
        return Repeated(self._given_target().points.detach(), FLOW_BATCHES_PER_EPOCH)

    def training_step(self, batch: Tensor, batch_idx: int) -> None:
        target = self._given_target().moved_to(batch.to(self.particles))
        optimizer: Any = self.optimizers()
        for step in updates_of_batch(self.trainer):
            squared, rate = self._update(target, optimizer, step)
            due = self._guard.window_is_full or step + 1 == self.trainer.max_steps
            if due and not self._guard.check(self._weights(), step + 1):
                optimizer.state.clear()
        self._progress["effective_lr"] = rate.item()
        log_now(self, "loss", squared)

    def _update(self, target: LabelledSet, optimizer: Any, step: int) -> tuple[Tensor, Tensor]:
        points = self.particles.detach().flatten(1).requires_grad_()
        squared = self._share_of_squared_distance(self._source.moved_to(points), target, step)
        gradient = group.sum_over_ranks(torch.autograd.grad(squared, points)[0]) * len(points)
        squared = group.sum_over_ranks(squared.detach())
        if not self._guard.started:
            self._guard.start(squared.item(), target.points.var(0, correction=0).sum().item(), self._weights())
        self._guard.record(squared)
        if isinstance(self.lr, str):
            polyak = (2 * len(points) * squared / gradient.square().sum()).nan_to_num(0.0)
            rate = polyak.clamp_max(self._largest_step(points.shape[1])).to(gradient) * (1 - self.momentum)
            gradient *= rate
            share = final_decay(step, self.trainer.max_steps)
        else:
            rate, share = torch.tensor(self.lr), self.lr
        self.particles.grad = gradient.view_as(self.particles)
        optimizer.param_groups[0]["lr"] = share * self._guard.rate_share
        optimizer.step()
        return squared, rate * self._guard.rate_share

    def _largest_step(self, dim: int) -> float:
        if self._distance in METHODS and self._distance not in SLICED_METHODS:
            return _OTDD_STEP
        # Features carry 1/2 of a slice's squared length, or 1/(K + 1) beside K moments.
        parts = len(self._options["moment_rates"]) + 1 if self._distance == "sotdd" else 2
        return parts / 2 * dim * self._num_slices / (self._num_slices + dim - 1)

    def _share_of_squared_distance(self, source: LabelledSet, target: LabelledSet, step: int) -> Tensor:
        generator = derived_generator(self.seed, step, group.rank(), device=self.device)
        if callable(self._distance):
            x, y = (one.points.view(-1, *one.row_shape) for one in (source, target))
            return self._distance(x, source.codes, y, target.codes, generator).square() / group.world_size()
        slicing = Slicing(-(-self._num_slices // group.world_size()), **self._options)
        return squared_samples([source, target], self._distance, slicing, generator).mean() / group.world_size()
