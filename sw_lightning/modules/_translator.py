"""The residual translator."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._checks import Array, as_tensor
from sw_lightning._numerics import full_precision, mean_variance
from sw_lightning.modules._frames import PotentialFrame, TranslatorFrame
from sw_lightning.modules._network import Batch, NetworkModule, named
from sw_lightning.modules._networks import Potential
from sw_lightning.modules._optimizers import LRSchedulerCallable, OptimizerCallable
from sw_lightning.modules._presets import TRANSLATOR_PRESETS, find_preset
from sw_lightning.modules._semi_dual import semi_dual
from sw_lightning.slicers import Slicer

# SW does not care which row goes where, so displacement is penalised: firmly while the map forms, and then barely.
_FIRST_PENALTY, _LAST_PENALTY, _ENDLESS_PENALTY_STEPS = 0.01, 0.001, 2000
# The semi-dual finds the optimal map, but is biased by its inexact maximum, so SW gets the last word.
_FIRST_SEMI_DUAL, _LAST_SEMI_DUAL = 10.0, 0.3


class ResidualTranslator(NetworkModule):
    """Learns a map T so that translated source rows match the target in SW_p^p.

    A batch is ``(source, target)`` of shapes (n, d) and (m, d), optionally followed by their weights, or a dict with
    the keys ``source``, ``target``, ``source_weights`` and ``target_weights``.

    Args:
        dim: d.
        hidden: The default network's hidden widths. None takes the preset's.
        preset: "standard" adds a network to the Gaussian map, takes columns in any units, whitens the loss,
            penalises displacement, and predicts with the weights that did best on validation rows. "optimal" does the
            same with the gradient of a potential, trained by Adam to move points least. None is the paper's
            ``T(z) = z + f(z)``, with batch norm and two layers of 1,024.
        network: Your own f. With no preset it is used as it is.
        patience: Stop after this many validations, 100 steps apart, without a gain.

    The other arguments are as for ``SWModule``. Where they are None, "standard" has 128 uniform slices and momentum
    0.9, and no preset has 50 and none. With a preset, a slicer that has features is trained by Adam.

    Raises:
        ValueError: If a batch has another form or width, or is not finite.
    """

    input_unit: Tensor

    def __init__(
        self,
        dim: int = 512,
        hidden: Sequence[int] | None = None,
        *,
        preset: str | None = None,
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
        chosen = find_preset(preset, TRANSLATOR_PRESETS)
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
        if chosen.network is Potential and network is not None:
            raise ValueError("preset='optimal' trains a potential of its own; leave out network=, or use 'standard'")
        frame = None if preset is None else (PotentialFrame if chosen.network is Potential else TranslatorFrame)(dim)
        self._adopt(network, [dim, *hidden, dim], chosen, frame, patience)
        self.register_buffer("input_unit", torch.ones(()))
        self._keep_settings(dim=dim, hidden=hidden)

    def forward(self, source: Tensor) -> Tensor:
        """T of rows (n, d)."""
        if self.frame is not None:
            return self.frame(source, self._network_in_use())
        return torch.addcmul(source, self._plain_output(source, self._network_in_use()), self.unit)

    def predict(self, source: Array) -> Tensor:
        """Translate rows of shape (n, d), a tensor or an array, in eval mode and without gradients."""
        source = as_tensor(source)
        return self._evaluated(self._rows("source", source)).reshape(source.shape).to(source.device)

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        if isinstance(batch, Mapping):
            return self.predict(named(batch, "source"))
        return self.predict(batch[0] if isinstance(batch, list | tuple) else batch)

    def _plain_output(self, inputs: Tensor, network: nn.Module) -> Tensor:
        return network((inputs - self.centre) / self.input_unit if self._checks_width else inputs)

    def _penalty(self, standard: Tensor, moved: Tensor, target: Tensor) -> Tensor:
        steps = self._session.total_steps
        progress = min(1.0, self.global_step / (steps if steps < math.inf else _ENDLESS_PENALTY_STEPS))
        if isinstance(self.frame, PotentialFrame) and isinstance(self.network, Potential):
            weight = _FIRST_SEMI_DUAL * (_LAST_SEMI_DUAL / _FIRST_SEMI_DUAL) ** progress**2
            with full_precision(self.device):
                return weight * semi_dual(self.frame, self.network, standard, target)
        return _FIRST_PENALTY * (_LAST_PENALTY / _FIRST_PENALTY) ** progress * (moved - standard).square().mean()

    def _standardise(self, inputs: Tensor, target: Tensor) -> None:
        shift = (inputs.mean(0) - target.mean(0)).square().mean().item()
        self.unit.fill_(((mean_variance(inputs) + mean_variance(target) + shift) / 2) ** 0.5 or 1.0)
        self.input_unit.fill_(mean_variance(inputs) ** 0.5 or 1.0)
        self.centre.copy_(inputs.mean(0))

    def _given_clouds(self, batch: Any) -> list[tuple[Tensor, Tensor | None]]:
        source, target, *weights = self._unpack(batch)
        return [(source, weights[0]), (target, weights[1])]

    def _unpack(self, batch: Any) -> Batch:
        if isinstance(batch, Mapping):
            weights = (batch.get("source_weights"), batch.get("target_weights"))
            batch = (named(batch, "source"), named(batch, "target"), *weights)
        if not isinstance(batch, list | tuple) or len(batch) not in (2, 4):
            raise ValueError("a batch must be (source, target), or (source, target, source_weights, target_weights)")
        return Batch(self._rows("source", batch[0]), self._rows("target", batch[1]), *batch[2:])
