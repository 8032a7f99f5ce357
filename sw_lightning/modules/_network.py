"""Training a network so that its outputs match a target cloud."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sw_lightning import _distributed as group
from sw_lightning._checks import Array, as_tensor, check_count
from sw_lightning._modes import in_eval_mode
from sw_lightning._numerics import full_precision, mean_variance
from sw_lightning._random import derived_generator, sample_rows
from sw_lightning.loss import LossRecord, sliced_wasserstein
from sw_lightning.modules._base import CloudPair, SWModule
from sw_lightning.modules._frames import Frame
from sw_lightning.modules._kept import KeptWeights
from sw_lightning.modules._networks import Potential, smooth_network, unnormalised_network
from sw_lightning.modules._optimizers import UNIT_RATE
from sw_lightning.modules._presets import Preset
from sw_lightning.modules._rows import whole_clouds
from sw_lightning.rates import ConstantRate, RateRule

_CALIBRATION_ROWS = 2048
_VALIDATION_SHARE, _VALIDATION_GAP, _VALIDATION_ROWS, _VALIDATION_SLICES = 0.1, 100, 2000, 500
# The shares by which a later score may be worse than the best, and must be better than the start's. Learned features
# and potentials improve a map in ways that linear slices do not see.
_SEEN_GAINS, _UNSEEN_GAINS = (0.02, 0.05), (0.2, 0.0)


class Batch(NamedTuple):
    inputs: Tensor
    target: Tensor
    input_weights: Tensor | None = None
    target_weights: Tensor | None = None


class NetworkModule(SWModule):
    """With a preset, the network corrects a closed-form map inside a ``frame``, and the best weights are ``kept``.

    Without one, the default network works in units of the first batch's spread.
    """

    network: nn.Module
    frame: Frame | None
    kept: KeptWeights | None
    unit: Tensor
    centre: Tensor

    def _adopt(
        self,
        network: nn.Module | None,
        widths: Sequence[int],
        preset: Preset,
        frame: Frame | None,
        patience: int | None,
    ) -> None:
        if patience is not None:
            check_count("patience", patience)
        if network is not None:
            self._own_objects.append("network")
        self.dim, self._preset, self._patience = widths[-1], preset, patience
        self._checks_width = network is None or frame is not None
        build = (
            unnormalised_network
            if preset.network is smooth_network and self.loss.slicer.has_features
            else preset.network
        )
        self.network, self.frame = build(widths) if network is None else network, frame
        self.kept = None if frame is None and patience is None else KeptWeights(self.network)
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("centre", torch.zeros(self.dim if self._checks_width else ()))
        if self._checks_width:
            self.loss.slicer.prepare(self.dim)
        self._keep_settings(preset=preset.name, patience=patience)

    @property
    def validation_share(self) -> float:
        """The share of its training rows that this module asks a ``CloudsDataModule`` to set aside."""
        return 0.0 if self.kept is None else _VALIDATION_SHARE

    @property
    def kept_step(self) -> int | None:
        """The step whose weights validation chose, and which eval mode uses. None if those are simply the last."""
        return None if self.kept is None else self.kept.step

    def _unpack(self, batch: Any) -> Batch:
        raise NotImplementedError

    def _given_clouds(self, batch: Any) -> list[tuple[Tensor, Tensor | None]]:
        """The clouds that come from the data, with their weights."""
        raise NotImplementedError

    def _plain_output(self, inputs: Tensor, network: nn.Module) -> Tensor:
        """With no frame: the network's own output."""
        raise NotImplementedError

    def _standardise(self, inputs: Tensor, target: Tensor) -> None:
        raise NotImplementedError

    def _validation_inputs(self, clouds: list[Tensor]) -> Tensor:
        return clouds[0]

    def _penalty(self, standard: Tensor, moved: Tensor, target: Tensor) -> Tensor | None:
        return None

    def _network_in_use(self) -> nn.Module:
        live = self.training or self._session.is_measuring
        return self.network if live or self.kept is None or self.kept.step is None else self.kept.network

    def _rows(self, name: str, rows: Array) -> Tensor:
        """Rows on the module's device, in its dtype. A network of the user's gets them in their own shape."""
        rows = as_tensor(rows).to(self.unit.dtype).to(self.unit.device)
        if self._checks_width and (rows.ndim < 2 or math.prod(rows.shape[1:]) != self.dim):
            raise ValueError(
                f"{name} has shape {tuple(rows.shape)}, but this {type(self).__name__} was built with dim={self.dim}; "
                f"give rows of shape (points, {self.dim}), or build it with their dim"
            )
        return rows.flatten(1) if self._checks_width else rows

    def clouds(self, batch: Any) -> CloudPair:
        """The outputs and the target. With a preset, both are centred, scaled and whitened."""
        inputs, target, *weights = self._unpack(batch)
        if self.frame is None:
            return CloudPair(self(inputs).flatten(1), target.flatten(1), *weights)
        standard, target = self.frame.standard_inputs(inputs), self.frame.standard_target(target)
        moved = self.frame.moved(standard, self._network_in_use())
        penalty = self._penalty(standard, moved, target) if self.training and not self._session.is_measuring else None
        return CloudPair(self.frame.view(moved), self.frame.view(target), weights[0], weights[1], penalty)

    def _uses_adam(self) -> bool:
        """Learned features and potentials move under the network's feet, which SGD's measured rate cannot follow."""
        return self.frame is not None and self._learns_beyond_sw() and self._make_optimizer is None

    def _learns_beyond_sw(self) -> bool:
        return self._preset.network is Potential or self.loss.slicer.has_features

    def _own_optimizer(self, parameters: list[Tensor]) -> Optimizer:
        if not self._uses_adam():
            return super()._own_optimizer(parameters)
        # In float16 the usual epsilon is 0.
        epsilon = 1e-4 if self.unit.dtype == torch.float16 else 1e-8
        rate = UNIT_RATE if isinstance(self.lr, str) else self.lr
        return torch.optim.Adam(parameters, rate, self._preset.adam_betas, epsilon)

    def _automatic_rule(self, optimizer: Optimizer) -> RateRule:
        if self._uses_adam():
            return ConstantRate(self._preset.adam_rate, is_effective=True)
        return super()._automatic_rule(optimizer)

    def _prepare(self, batch: Any) -> None:
        if self._session.prepared_at < 0:
            self._read_data(batch)
        super()._prepare(batch)

    def _read_data(self, batch: Any) -> None:
        loader, progress = self.trainer.train_dataloader, self._progress
        if self.kept is not None:
            self._session.validation = self._validation_rows(loader)
        if self.frame is not None and not self.frame.fitted:
            given = getattr(loader, "clouds", None) or whole_clouds(loader, self._given_clouds, batch)
            assert given is not None
            self.start_from(*given)
        elif self.frame is None and progress.spread is None:
            inputs, target = (group.global_sample(rows, _CALIBRATION_ROWS) for rows in self._unpack(batch)[:2])
            _check_finite(inputs, target)
            progress.spread = mean_variance(target)
            if self._checks_width:
                self._standardise(inputs.float(), target.float())
        if self.global_step == 0 and self.kept is not None:
            self.kept.forget()
            self._validate(0)

    def start_from(self, *clouds: Array) -> None:
        """Fit a preset's closed-form start to the source and the target, or to a generator's target, each (rows, d).

        ``fit`` does this by itself from the training loader, unless it has been done.
        """
        if self.frame is None:
            raise ValueError("only a preset has a closed-form start; build the module with preset='standard'")
        rows = [as_tensor(cloud).flatten(1) for cloud in clouds]
        for cloud in rows:
            self._rows("a cloud", cloud[:1])
        _check_finite(*rows)
        self.frame.fit(*rows)
        for buffer in self.frame.buffers() if group.world_size() > 1 and self._trainer is not None else []:
            torch.distributed.broadcast(buffer, 0)  # eigenvectors may differ between machines

    def _validation_rows(self, loader: object) -> list[Tensor] | None:
        if hasattr(loader, "validation"):
            clouds = loader.validation
        else:
            clouds = whole_clouds(self.trainer.val_dataloaders, self._given_clouds)
        if clouds is None and self._patience is not None:
            raise ValueError("patience needs validation rows; give fit a validation loader, or more rows")
        picked = [sample_rows(rows, _VALIDATION_ROWS, derived_generator("validation")) for rows in clouds or []]
        return [self._rows("validation", rows) for rows in picked] or None

    def _weights(self) -> dict[str, Tensor]:
        return {name: value for name, value in super()._weights().items() if not name.startswith(("frame.", "kept."))}

    def _validate(self, step: int) -> None:
        """Keep the present weights if their SW2 on the validation rows is the best so far, or within noise of it."""
        clouds = self._session.validation
        if clouds is None or self.kept is None:
            return
        with self._measuring(), full_precision(self.device):
            pair = [self(self._validation_inputs(clouds)).flatten(1), clouds[-1].flatten(1)]
            x, y = (rows if self.frame is None else self.frame.view(self.frame.standard_target(rows)) for rows in pair)
            slices = derived_generator("validation")
            score = sliced_wasserstein(x, y, num_slices=_VALIDATION_SLICES, root=True, generator=slices).item()
        score = group.agreed(score, self.device)
        self.kept.offer(self.network, step, score, *_UNSEEN_GAINS if self._learns_beyond_sw() else _SEEN_GAINS)
        self._log_now("val_sw2", torch.tensor(score), step)
        self.trainer.should_stop |= self.kept.stalled >= (self._patience or math.inf)

    def _after_update(self, step: int, last: bool) -> None:
        super()._after_update(step, last)
        if last or step % _VALIDATION_GAP == 0:
            self._validate(step)

    def _curvature_is_due(self) -> bool:
        """Batch norm keeps the paper's network as sharp as it starts."""
        return self.frame is not None and super()._curvature_is_due()

    def _trained_rows(self, batch: Any) -> Tensor:
        if self.frame is None:
            return self._plain_output(self._unpack(batch).inputs, self.network)
        return self.clouds(batch).x

    def _objective(self, record: LossRecord) -> Tensor:
        return super()._objective(record) / self.unit.float() ** (2 if self._session.is_auto else record.degree)

    def _watch_order(self, batch: Any, pair: CloudPair) -> None:
        for name, (rows, _) in zip(("target", "source"), reversed(self._given_clouds(batch)), strict=False):
            self._session.watches[name].add(rows, self._progress.batches)

    def _evaluated(self, inputs: Tensor, batch_size: int = 8192) -> Tensor:
        """Outputs in eval mode, on the inputs' device."""
        with in_eval_mode(self):
            return torch.cat([self(part.to(self.unit)).to(inputs.device) for part in inputs.split(batch_size)])

    def example_inputs(self, count: int = 2) -> Tensor:
        """Rows of the shape that ``forward`` takes, for tracing and exporting."""
        return self.unit.new_zeros(count, self.dim)

    def to_torchscript(
        self, file_path: str | Path | None = None, method: str | None = None, example_inputs: Any = None, **kwargs: Any
    ) -> Any:
        """Trace the map that eval mode uses. ``method`` is ignored, since the loss cannot be scripted."""
        inputs = self.example_inputs() if example_inputs is None else example_inputs
        return super().to_torchscript(file_path, "trace", inputs, **kwargs)


def _check_finite(*clouds: Tensor) -> None:
    if not all(cloud.isfinite().all() for cloud in clouds):
        raise ValueError("the training rows hold NaN or infinite values; remove or fill them")


def named(batch: Mapping[str, Any], key: str) -> Any:
    if key not in batch:
        raise ValueError(f"the batch has the keys {list(batch)}, and needs {key!r}")
    return batch[key]
