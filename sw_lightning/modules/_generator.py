"""The SW generator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import check_count
from sw_lightning._common.random import Draws, derived_generator
from sw_lightning.modules._methods import GENERATOR_PRESETS
from sw_lightning.modules._network import NetworkModule, named
from sw_lightning.stages import Batch

_SAMPLES = {"validation": 2000, "teaching": 30_000, "training": 10_000, "whole": 10_000}


class SWGenerator(NetworkModule):
    """Learns a map from standard normal noise whose samples match the target in SW_p^p.

    A batch is the target, of shape (m, d): alone, first in a tuple, or in a dict with the keys ``target`` and
    ``target_weights``. Each rank draws its own noise, one row for each of its target rows.

    Args:
        dim: d.
        hidden: The default network's hidden widths. None takes the preset's.
        preset: "chain" starts from a mixture of Gaussians, and goes on as the translator's does. "standard" adds a
            network to the target's Gaussian, with learned slices and Adam. None is the paper's network, which starts
            near the first batch's mean. It may also be a ``Method`` of your own.
        noise_dim: The noise's dimension. None is 8 for the paper's network, d + 1 up to 1,025 for "chain", and d, held
            between 8 and 512, for "standard".
        network: Your own map from noise to samples. With no preset it is used as it is.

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
        **settings: Any,
    ) -> None:
        super().__init__(dim, hidden, network=network, **settings)
        self.noise_dim = self.method.noise_dim(dim) if noise_dim is None else noise_dim
        check_count("noise_dim", self.noise_dim)
        self._build(self.noise_dim, network)
        self._keep_settings(noise_dim=self.noise_dim)

    def forward(self, noise: Tensor) -> Tensor:  # type: ignore[override]
        """Samples (n, d) from noise (n, noise_dim)."""
        return super().forward(noise)

    def sample(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw ``count`` samples in eval mode, without gradients. No generator means the global seed."""
        check_count("count", count)
        return self._evaluated(self._drawn(count, generator))

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        generator = derived_generator(self.seed, "predict", batch_idx, group.rank())
        return self.sample(len(self._given(batch).target), generator)

    def _drawn(self, count: int, generator: torch.Generator | None) -> Tensor:
        return Draws(generator, self.coordinates.unit.dtype, self.coordinates.unit.device).normal(count, self.noise_dim)

    def _given(self, batch: Any) -> Batch:
        if isinstance(batch, Mapping):
            return Batch(torch.empty(0), named(batch, "target"), None, batch.get("target_weights"))
        if isinstance(batch, Batch):
            return batch._replace(source=torch.empty(0), source_weights=None)
        return Batch(torch.empty(0), batch[0] if isinstance(batch, list | tuple) else batch)

    def with_inputs(self, batch: Batch, purpose: str | None = None) -> Batch:
        if purpose is None:
            return batch._replace(source=self.noise(len(batch.target), self.noise_dim))
        count = _SAMPLES[purpose]
        return batch._replace(source=self._drawn(count, derived_generator(f"{purpose} noise")))
