"""The residual translator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._checks import as_tensor
from sw_lightning.modules._network import Batch, NetworkModule, mean_variance, named
from sw_lightning.slicers import Slicer


class ResidualTranslator(NetworkModule):
    """Learns ``T(z) = z + f(z)`` so that translated source rows match the target in SW_p^p.

    A batch is ``(source, target)`` of shapes (n, d) and (m, d), optionally followed by their weights, or a dict with
    the keys ``source``, ``target``, ``source_weights`` and ``target_weights``.

    Args:
        dim: d, for the default network.
        hidden: The default network's hidden widths. It starts as the identity, and works in units of the first
            batch's spread, so that a rate means the same at any data scale.
        network: Your own f, used as it is.
        slicer: A ``Slicer`` or its name.
        slicer_options: Arguments for a slicer given by name.
        num_slices: L.
        p: The cost's order.
        root: Use the rooted loss.
        lr: "auto", or a number. A number is a base rate under ``ESSFCallback``, and the raw rate without it.
        schedule: Warm up for 50 steps and decay over the second half. None does so for "auto" only.
        seed: Chooses the slices. None draws it from the global seed.
        on_divergence: "back_off" to the last good weights and a lower rate, or "stop" with a ``DivergenceError``.
    """

    input_unit: Tensor

    def __init__(
        self,
        dim: int = 512,
        hidden: Sequence[int] = (1024, 1024),
        *,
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
        self._adopt(network, [dim, *hidden, dim], schedule)
        self.register_buffer("input_unit", torch.ones(()))
        self._keep_settings(dim=dim, hidden=hidden, schedule=schedule, **self._loss_settings)

    def forward(self, source: Tensor) -> Tensor:
        return torch.addcmul(source, self._network_output(source), self.unit)

    def predict(self, source: Any) -> Tensor:
        """Translate rows of shape (n, d), a tensor or an array, in eval mode and without gradients."""
        source = as_tensor(source)
        return self._evaluated(self._rows("source", source)).reshape(source.shape).to(source.device)

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        if isinstance(batch, Mapping):
            return self.predict(named(batch, "source"))
        return self.predict(batch[0] if isinstance(batch, list | tuple) else batch)

    def _network_output(self, inputs: Tensor) -> Tensor:
        return self.network((inputs - self.centre).div_(self.input_unit) if self._standardises else inputs)

    def _standardise(self, inputs: Tensor, target: Tensor) -> None:
        shift = (inputs.mean(0) - target.mean(0)).square().mean().item()
        self.unit.fill_(((mean_variance(inputs) + mean_variance(target) + shift) / 2) ** 0.5 or 1.0)
        self.input_unit.fill_(mean_variance(inputs) ** 0.5 or 1.0)
        self.centre.copy_(inputs.mean(0))

    def _unpack(self, batch: Any) -> Batch:
        if isinstance(batch, Mapping):
            weights = (batch.get("source_weights"), batch.get("target_weights"))
            batch = (named(batch, "source"), named(batch, "target"), *weights)
        if not isinstance(batch, list | tuple) or len(batch) not in (2, 4):
            raise ValueError("a batch must be (source, target), or (source, target, source_weights, target_weights)")
        return Batch(self._rows("source", batch[0]), self._rows("target", batch[1]), *batch[2:])
