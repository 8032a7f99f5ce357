"""The SW generator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning import _distributed as group
from sw_lightning._checks import check_count
from sw_lightning._numerics import mean_variance
from sw_lightning._random import Draws, derived_generator
from sw_lightning.modules._frames import GeneratorFrame
from sw_lightning.modules._network import Batch, NetworkModule, named
from sw_lightning.modules._optimizers import LRSchedulerCallable, OptimizerCallable
from sw_lightning.modules._presets import GENERATOR_PRESETS, find_preset
from sw_lightning.slicers import Slicer

_LEAST_NOISE, _MOST_NOISE = 8, 512
_VALIDATION_SAMPLES = 2000


class SWGenerator(NetworkModule):
    """Learns a map from standard normal noise whose samples match the target in SW_p^p.

    A batch is the target, of shape (m, d): alone, first in a tuple, or in a dict with the keys ``target`` and
    ``target_weights``. Each rank draws its own noise, one row for each of its target rows.

    Args:
        dim: d.
        hidden: The default network's hidden widths. None takes the preset's.
        preset: "standard" adds a network to the target's Gaussian, takes columns in any units, whitens the loss,
            uses learned slices and Adam, and samples with the weights that did best on validation rows. None is the
            paper's network, which starts near the first batch's mean.
        noise_dim: The noise's dimension. None is 8, or with a preset d, held between 8 and 512.
        network: Your own map from noise to samples. With no preset it is used as it is.

    The other arguments are as for ``ResidualTranslator``.
    """

    def __init__(
        self,
        dim: int = 512,
        hidden: Sequence[int] | None = None,
        *,
        preset: str | None = None,
        noise_dim: int | None = None,
        network: nn.Module | None = None,
        slicer: str | Slicer | None = None,
        slicer_options: Mapping[str, Any] | None = None,
        num_slices: int | None = None,
        p: float = 2,
        root: bool = False,
        lr: float | str = "auto",
        schedule: bool | None = None,
        momentum: float | None = None,
        optimizer: OptimizerCallable | None = None,
        scheduler: LRSchedulerCallable | None = None,
        patience: int | None = None,
        seed: int | None = None,
        on_divergence: str = "back_off",
    ) -> None:
        chosen = find_preset(preset, GENERATOR_PRESETS)
        super().__init__(
            **chosen.filling_in(slicer, num_slices, momentum, optimizer),
            slicer_options=slicer_options,
            p=p,
            root=root,
            lr=lr,
            schedule=schedule,
            scheduler=scheduler,
            seed=seed,
            on_divergence=on_divergence,
        )
        hidden = chosen.hidden if hidden is None else hidden
        if noise_dim is None:
            noise_dim = _LEAST_NOISE if preset is None else min(max(dim, _LEAST_NOISE), _MOST_NOISE)
        check_count("noise_dim", noise_dim)
        self.noise_dim = noise_dim
        frame = None if preset is None else GeneratorFrame(dim, noise_dim)
        self._adopt(network, [noise_dim, *hidden, dim], chosen, frame, patience)
        if network is None and frame is None:
            # Identical samples would be matched by their row numbers, which tells the network nothing.
            last = list(self.network.children())[-1]
            nn.init.normal_(last.weight, std=0.05 / last.weight.shape[1] ** 0.5)  # type: ignore[arg-type, index]
        self._keep_settings(dim=dim, hidden=hidden, noise_dim=noise_dim)

    def forward(self, noise: Tensor) -> Tensor:
        """Samples (n, d) from noise (n, noise_dim)."""
        if self.frame is not None:
            return self.frame(noise, self._network_in_use())
        return torch.addcmul(self.centre, self._network_in_use()(noise), self.unit)

    def sample(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw ``count`` samples in eval mode, without gradients. No generator means the global seed."""
        check_count("count", count)
        return self._evaluated(self._drawn(count, generator))

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        generator = derived_generator(self.seed, "predict", batch_idx, group.rank())
        return self.sample(len(self._given_clouds(batch)[0][0]), generator)

    def example_inputs(self, count: int = 2) -> Tensor:
        return self.unit.new_zeros(count, self.noise_dim)

    def _drawn(self, count: int, generator: torch.Generator | None) -> Tensor:
        return Draws(generator, self.unit.dtype, self.unit.device).normal(count, self.noise_dim)

    def _validation_inputs(self, clouds: list[Tensor]) -> Tensor:
        return self._drawn(_VALIDATION_SAMPLES, derived_generator("validation noise"))

    def _plain_output(self, inputs: Tensor, network: nn.Module) -> Tensor:
        return network(inputs)

    def _standardise(self, inputs: Tensor, target: Tensor) -> None:
        self.unit.fill_(mean_variance(target) ** 0.5 or 1.0)
        self.centre.copy_(target.mean(0))

    def _given_clouds(self, batch: Any) -> list[tuple[Tensor, Tensor | None]]:
        weights = None
        if isinstance(batch, Mapping):
            batch, weights = named(batch, "target"), batch.get("target_weights")
        return [(self._rows("target", batch[0] if isinstance(batch, list | tuple) else batch), weights)]

    def _unpack(self, batch: Any) -> Batch:
        ((target, weights),) = self._given_clouds(batch)
        self._session.draws = 0
        return Batch(self.noise(len(target), self.noise_dim), target, None, weights)
