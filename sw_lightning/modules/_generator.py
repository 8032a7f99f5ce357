"""The SW generator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning import _distributed as group
from sw_lightning._checks import check_count
from sw_lightning._random import Draws, derived_generator
from sw_lightning.modules._network import Batch, NetworkModule, mean_variance, named
from sw_lightning.slicers import Slicer


class SWGenerator(NetworkModule):
    """Learns a map from standard normal noise whose samples match the target in SW_p^p.

    A batch is the target, of shape (m, d): alone, first in a tuple, or in a dict with the keys ``target`` and
    ``target_weights``. Each rank draws its own noise, one row for each of its target rows.

    Args:
        dim: d, for the default network.
        hidden: The default network's hidden widths. It starts near the first batch's mean, and works in units of its
            spread.
        noise_dim: The noise's dimension.
        network: Your own map from noise to samples, used as it is.

    The other arguments are as for ``ResidualTranslator``. The seed also chooses the training noise.
    """

    def __init__(
        self,
        dim: int = 512,
        hidden: Sequence[int] = (256, 512, 1024),
        *,
        noise_dim: int = 8,
        network: nn.Module | None = None,
        slicer: str | Slicer = "sw",
        slicer_options: Mapping[str, Any] | None = None,
        num_slices: int = 50,
        p: float = 2,
        root: bool = False,
        lr: float | str = "auto",
        schedule: bool | None = None,
        seed: int | None = None,
        on_divergence: str = "back_off",
    ) -> None:
        super().__init__(slicer, slicer_options, num_slices, p, root, lr, seed, on_divergence)
        check_count("noise_dim", noise_dim)
        self.noise_dim = noise_dim
        self._adopt(network, [noise_dim, *hidden, dim], schedule)
        if network is None:
            # Identical samples would be matched by their row numbers, which tells the network nothing.
            last = list(self.network.children())[-1]
            nn.init.normal_(last.weight, std=0.05 / last.weight.shape[1] ** 0.5)  # type: ignore[arg-type, index]
        self._keep_settings(dim=dim, hidden=hidden, noise_dim=noise_dim, schedule=schedule, **self._loss_settings)

    def forward(self, noise: Tensor) -> Tensor:
        return torch.addcmul(self.centre, self.network(noise), self.unit)

    def sample(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw ``count`` samples in eval mode, without gradients. No generator means the global seed."""
        check_count("count", count)
        return self._evaluated(self._noise(count, generator))

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        generator = derived_generator(self.seed, "predict", batch_idx, group.rank())
        return self.sample(len(self._unpack(batch).target), generator)

    def _noise(self, count: int, generator: torch.Generator | None) -> Tensor:
        return Draws(generator, self.unit.dtype, self.unit.device).normal(count, self.noise_dim)

    def _network_output(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def _standardise(self, inputs: Tensor, target: Tensor) -> None:
        self.unit.fill_(mean_variance(target) ** 0.5 or 1.0)
        self.centre.copy_(target.mean(0))

    def _unpack(self, batch: Any) -> Batch:
        weights = None
        if isinstance(batch, Mapping):
            batch, weights = named(batch, "target"), batch.get("target_weights")
        target = self._rows("target", batch[0] if isinstance(batch, list | tuple) else batch)
        keys = (self.seed, "noise", self.training, self._progress["batches"], group.rank())
        return Batch(self._noise(len(target), derived_generator(*keys, device=self.device)), target, None, weights)
