"""The SW generator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import Array, check_count
from sw_lightning._common.random import Draws, derived_generator
from sw_lightning.modules._methods import GENERATOR_PRESETS, Adam, Method
from sw_lightning.modules._network import NetworkModule, named
from sw_lightning.modules._plain_coordinates import BareGenerator, ClassGenerator, PlainGenerator
from sw_lightning.stages import Batch

_ADAM = Adam(4e-3, (0.5, 0.99))
_CHECKED_BATCHES = 3
_SAMPLES = {"validation": 2000, "teaching": 30_000, "training": 10_000, "whole": 10_000}


class SWGenerator(NetworkModule):
    """Learns a map from standard normal noise whose samples match the target in SW_p^p.

    A batch is the target, of shape (m, d): alone, first in a tuple, or in a dict with the keys ``target`` and
    ``target_weights``. Each rank draws its own noise, one row for each of its target rows.

    Args:
        dim: d.
        hidden: The default network's hidden widths. None takes the preset's.
        noise_dim: The noise's dimension. None is 8 for the paper's network, d + 1 up to 1,025 for "chain", and d, held
            between 8 and 512, for "standard".
        network: Your own map from noise to samples of any shape. With no preset it is used as it is, and is trained
            with the ``axes`` slicer, 256 slices and Adam. A number for ``lr``, or a ``momentum``, selects SGD.
        num_classes: Generate by class. Batches are then ``(rows, labels)``, with labels from 0, and samples meet only
            rows of their own class. Your network is called as ``network(noise, labels)``.

    ``preset="chain"`` starts from a mixture of Gaussians, and goes on as the translator's does. "standard" adds a
    network to the target's Gaussian, with learned slices and Adam. None is the paper's network, which starts near the
    first batch's mean. It may also be a ``Method`` of your own.

    The other arguments are as for ``ResidualTranslator``.
    """

    presets = GENERATOR_PRESETS

    def __init__(
        self,
        dim: int = 512,
        hidden: Sequence[int] | None = None,
        *,
        noise_dim: int | None = None,
        network: nn.Module | None = None,
        num_classes: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(dim, hidden, network=network, **settings)
        self.noise_dim = self.method.noise_dim(dim) if noise_dim is None else noise_dim
        check_count("noise_dim", self.noise_dim)
        self.num_classes = num_classes
        if num_classes is not None:
            check_count("num_classes", num_classes)
            if self.method.coordinates not in (PlainGenerator, BareGenerator):
                raise ValueError(f"preset={self.method.name!r} cannot generate by class; leave it out, or use 'small'")
            if network is not None:
                self.method = replace(self.method, coordinates=partial(ClassGenerator, self.noise_dim))
            self._keep_settings(num_classes=num_classes)
        self._build(self.noise_dim + (num_classes or 0), network)
        self._keep_settings(noise_dim=self.noise_dim)

    @classmethod
    def _for_own_network(cls, preset: str | Method | None, momentum: float | None, settings: dict[str, Any]) -> Method:
        method = super()._for_own_network(preset, momentum, settings)
        if preset is not None:
            return method
        wants_sgd = momentum or settings.get("lr", "auto") != "auto"
        return replace(method, slicer="axes", num_slices=256, adam=None if wants_sgd else _ADAM)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        states = checkpoint.get("optimizer_states") or [{"param_groups": [{"betas": None}]}]
        if "betas" not in states[0]["param_groups"][0]:  # a run goes on with the optimiser that it began with
            self.method = replace(self.method, adam=None)

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        """Samples from noise (n, noise_dim), and with ``num_classes`` from labels (n,) or their one-hot columns after
        it.
        """
        return super().forward(noise if labels is None else self._with_classes(noise, labels))

    def sample(self, count: int, generator: torch.Generator | None = None, labels: Array | int | None = None) -> Tensor:
        """Draw ``count`` samples in eval mode, without gradients. No generator means the global seed.

        With ``num_classes``, ``labels`` gives each sample's class, or one for all. None takes the classes in turn.
        """
        check_count("count", count)
        noise = self._drawn(count, generator)
        if labels is None and self.num_classes is None:
            return self._evaluated(noise)
        classes = torch.arange(count) % (self.num_classes or 1) if labels is None else torch.as_tensor(labels)
        return self._evaluated(self._with_classes(noise, classes.expand(count) if classes.ndim == 0 else classes))

    def _with_classes(self, noise: Tensor, labels: Tensor) -> Tensor:
        """The classes travel as further columns, so that a generator has one input, in an export too."""
        if self.num_classes is None:
            raise ValueError("this generator has no classes; build it with num_classes=, or leave out labels")
        chosen = labels.to(noise.device).reshape(-1, 1) == torch.arange(self.num_classes, device=noise.device)
        # Reading the labels would wait for a device, so there only the first batches are checked.
        is_checked = labels.is_cpu or not self.training or self._progress.batches < _CHECKED_BATCHES
        if len(chosen) != len(noise) or (is_checked and not chosen.any(1).all()):
            raise ValueError(
                f"{len(noise)} labels from 0 to {self.num_classes - 1} are needed, got {len(chosen)} from "
                f"{labels.min().item()} to {labels.max().item()}; check num_classes="
            )
        return torch.cat([noise, chosen.to(noise)], dim=1)

    def _labels(self, batch: Batch) -> Tensor | None:
        return batch.target_context if self.num_classes else None

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        generator = derived_generator(self.seed, "predict", batch_idx, group.rank())
        given = self._given(batch)
        return self.sample(len(given.target), generator, self._labels(given))

    def _drawn(self, count: int, generator: torch.Generator | None) -> Tensor:
        return Draws(generator, self.coordinates.unit.dtype, self.coordinates.unit.device).normal(count, self.noise_dim)

    def _given(self, batch: Any) -> Batch:
        nothing = torch.empty(0)
        if isinstance(batch, Mapping):
            given = Batch(nothing, named(batch, "target"), None, batch.get("target_weights"), None, batch.get("labels"))
        elif isinstance(batch, Batch):
            given = batch._replace(source=nothing, source_weights=None)
        elif isinstance(batch, list | tuple):
            given = Batch(nothing, batch[0], target_context=batch[1] if len(batch) > 1 else None)
        else:
            given = Batch(nothing, batch)
        if self.num_classes is None:
            return given._replace(target_context=None)
        if given.target_context is None:
            raise ValueError("num_classes needs batches of (rows, labels), or dicts with the keys target and labels")
        return given

    def with_inputs(self, batch: Batch, purpose: str | None = None) -> Batch:
        if purpose is None:
            noise = self.noise(len(batch.target), self.noise_dim)
        else:
            count = len(batch.target) if self.num_classes else _SAMPLES[purpose]
            noise = self._drawn(count, derived_generator(f"{purpose} noise"))
        labels = self._labels(batch)
        return batch._replace(source=noise if labels is None else self._with_classes(noise, labels))
