"""The flow of one labelled data set into another."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import as_tensor, working_dtype
from sw_lightning._common.loaders import FLOW_BATCHES_PER_EPOCH, Repeated
from sw_lightning._common.random import derived_generator
from sw_lightning.labelled import DatasetObjective, OwnDistance
from sw_lightning.modules._flow import Flow
from sw_lightning.modules._optimizers import LRSchedulerCallable, OptimizerCallable, momentum_of
from sw_lightning.rates import ConstantRate, PolyakRate, RateRule, Schedule, WarmUpDecay

# The orders that Bonet et al. flow with. Higher ones make the steps erratic.
_FLOW_MOMENT_RATES = (0, 1, 2, 3, 4)


class DatasetFlow(Flow):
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
        slicer: "sw", "qmc" or "classes", as for ``dataset_distance``.
        distance_options: ``projection``, ``reduced_dim`` or ``moment_rates``, as for ``dataset_distance``.
        num_slices: L, over all devices.
        lr: "auto" takes Polyak's step, up to the limit that L slices allow, and decays it at the end.
        momentum: From 0 to below 1.
        pair_by_name: Send a class that both sets name to its namesake. False lets the distance pair all classes, as
            suits two sets whose class numbers mean different things.

    The other arguments are as for ``SWModule``.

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
        distance: str | OwnDistance = "swb1dg",
        slicer: str = "sw",
        distance_options: Mapping[str, Any] | None = None,
        num_slices: int = 500,
        lr: float | str = "auto",
        momentum: float = 0.0,
        pair_by_name: bool = True,
        optimizer: OptimizerCallable | None = None,
        scheduler: LRSchedulerCallable | None = None,
        seed: int | None = None,
        on_divergence: str = "back_off",
    ) -> None:
        super().__init__(
            num_slices=num_slices,
            lr=lr,
            momentum=momentum,
            optimizer=optimizer,
            scheduler=scheduler,
            seed=seed,
            on_divergence=on_divergence,
        )
        # The data-set distance takes the place of the SW loss.
        del self.loss
        for name in ("slicer", "slicer_options", "p", "root"):
            del self.hparams[name]
        if callable(distance):
            self._own_objects.append("distance")
        options = {"moment_rates": _FLOW_MOMENT_RATES, **(distance_options or {})}
        self._distance = DatasetObjective(
            source,
            source_labels,
            target,
            target_labels,
            distance,
            {**options, "num_slices": num_slices, "slicer": slicer},
        )
        self._distance.pair_by_name(pair_by_name)
        self._start_at(self._distance.start)
        self._keep_settings(
            source=self._distance.start.clone(),
            source_labels=self._distance.labels,
            distance="swb1dg" if callable(distance) else distance,
            slicer=self._distance.slicer,
            distance_options=options,
            pair_by_name=pair_by_name,
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._keep_settings(pair_by_name=checkpoint["hyper_parameters"]["pair_by_name"])
        self._distance.pair_by_name(self.hparams["pair_by_name"])

    def matched_labels(self, max_per_class: int | None = 500) -> list[Hashable]:
        """A target label for each particle, by name, or else as ``match_classes`` pairs the classes."""
        return self._distance.matched_labels(self.particles.detach().cpu(), max_per_class)

    def train_dataloader(self) -> Repeated:
        return Repeated(self._distance.target_points, FLOW_BATCHES_PER_EPOCH)

    def _automatic_rule(self, optimizer: Optimizer) -> RateRule:
        return PolyakRate(ConstantRate(self._distance.largest_step()), momentum_of(optimizer))

    def _automatic_schedule(self) -> Schedule:
        return WarmUpDecay(warm_up=0, decay=0.1)

    def training_step(self, batch: Tensor, batch_idx: int) -> None:
        for step in self._updates(batch):
            squared = self._update(batch, step)
            self._after_update(step + 1, step + 1 == self._session.total_steps)
        self._log_now("loss", squared, self.global_step)

    def _curve_clouds(self, batch: Any) -> tuple[Tensor, Tensor]:
        return self.particles.flatten(1), batch.flatten(1)

    def _own_estimate(self, target: Tensor, step: int) -> tuple[Tensor, Tensor]:
        points = self.particles.detach().flatten(1).to(working_dtype(self.particles)).requires_grad_()
        generator = derived_generator(self.seed, step, group.rank(), device=self.device)
        return points, self._distance.squared(points, target.to(points), generator, group.world_size())

    def _update(self, target: Tensor, step: int) -> Tensor:
        points, squared = self._own_estimate(target, step)
        gradient = group.mean_over_ranks(torch.autograd.grad(squared, points)[0])
        squared = group.mean_over_ranks(squared.detach())
        if not self._guard.started:
            self._guard.start(squared.item(), target.float().var(0, correction=0).sum().item(), self._weights())
        self._guard.record(squared, self._weights)
        self._descend(len(points) * gradient, squared, len(points) * gradient.square().sum())
        return squared

    def _final_squared(self, batch: Any) -> Tensor:
        if not self.particles.isfinite().all():
            return self.particles.new_tensor(torch.nan)
        return self._own_estimate(as_tensor(batch), self.global_step)[1]
