"""What the translator and the generator share: Lightning's side of ``begin``, the SW steps, and ``finish``."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer

from sw_lightning._common.batch import Batch
from sw_lightning._common.checks import as_tensor, check_count, choose
from sw_lightning._common.modes import in_eval_mode
from sw_lightning._common.numerics import full_precision, tame_padding
from sw_lightning._common.progress import showing_progress
from sw_lightning._common.random import derived_generator
from sw_lightning.fitting import Begun, CloudPair, Learner, Method, begin, find_method, finish, resumed, set_aside
from sw_lightning.formats import below, migrate_model
from sw_lightning.maps import Body, Model
from sw_lightning.modules._base import SWModule
from sw_lightning.modules._optimizers import UNIT_RATE
from sw_lightning.modules._rows import LeftOut, training_rows, validation_rows
from sw_lightning.rates import ConstantRate, RateRule
from sw_lightning.slicers import Slicer, slicer_names

# Over which a penalty's weight falls, if the run's length is not known.
_ENDLESS_STEPS = 2000
_VALIDATION_GAP = 100


@dataclass
class _Fit:
    """What lasts for one call of ``fit``. ``rows`` are the training and validation rows."""

    rows: tuple[Batch, Batch | None] | None = None
    left_out: LeftOut | None = None
    begun: Begun | None = None
    timed_at: float = 0.0


class NetworkModule(SWModule):
    """Its ``Method`` decides all that is not an argument.

    Attributes:
        learner: Holds the map, and the training state beside it.
    """

    presets: Mapping[str, Method]
    _reads_all = False

    def __init__(
        self,
        dim: int = 512,
        hidden: Sequence[int] | None = None,
        *,
        preset: str | Method | None = None,
        network: nn.Module | None = None,
        num_classes: int | None = None,
        effort: float | None = None,
        patience: int | None = None,
        slicer: str | Slicer | None = None,
        slicer_options: Mapping[str, Any] | None = None,
        num_slices: int | None = None,
        momentum: float | None = None,
        **settings: Any,
    ) -> None:
        preset_method = self.method_for(preset)
        method = preset_method if network is None else self._for_own_network(preset, momentum, settings)
        if momentum is None:
            momentum = method.momentum if settings.get("optimizer") is None else 0.0
        slicer = method.slicer if slicer is None else slicer
        if isinstance(slicer, str):
            defaults = method.slicer_options.get(choose("slicer", slicer, slicer_names()), {})
            slicer_options = {**defaults, **(slicer_options or {})}
        super().__init__(
            slicer=slicer,
            slicer_options=slicer_options,
            num_slices=method.num_slices if num_slices is None else num_slices,
            momentum=momentum,
            **settings,
        )
        for name, count in (("patience", patience), ("num_classes", num_classes)):
            if count is not None:
                check_count(name, count)
        own = {"network": network is not None, "preset": self.presets.get(method.name) != preset_method}
        self._own_objects += [name for name, is_own in own.items() if is_own]
        method = method.for_slicer(self.loss.slicer)
        self._method = method if patience is None else replace(method, validation=method.validation or 0.1)
        self.dim = dim
        self.num_classes = num_classes
        self._patience = patience
        self._hidden, self._effort = hidden, effort
        self._unprepared_slicer = [deepcopy(self.loss.slicer)]  # in a list, so that it is no submodule
        self._fit = _Fit()
        preset_name = None if preset is None or own["preset"] else method.name
        self._keep_settings(dim=dim, preset=preset_name, patience=patience, num_classes=num_classes)
        self._keep_settings(effort=1 if effort is None else effort)
        self.register_load_state_dict_pre_hook(_take_stored_learner)

    @classmethod
    def _for_own_network(cls, preset: str | Method | None, momentum: float | None, settings: dict[str, Any]) -> Method:
        return cls.method_for(preset).for_own_network()

    @classmethod
    def method_for(cls, preset: str | Method | None, slicer: Slicer | None = None) -> Method:
        """The ``Method`` that a value of ``preset`` stands for, with this slicer if one is given."""
        method = find_method(preset, cls.presets)
        return method if slicer is None else method.for_slicer(slicer)

    def _build(self, model: Model, network: nn.Module | None, levels: Sequence[int], free: bool = False) -> None:
        effort = self.hparams["effort"]
        method = self._method.with_effort(effort)
        hidden = self._hidden or method.hidden_widths(self.dim)
        self.learner = Learner(method, model, hidden, network, levels, free)
        self._keep_settings(hidden=hidden)
        if model.dim is not None:
            self.loss.slicer.prepare(self.learner.seen_width)

    @property
    def method(self) -> Method:
        """The ``Method`` in use."""
        return self.learner.method

    @property
    def map(self) -> Model:
        """The model as it stands, which needs no Lightning."""
        return self.learner.map

    @property
    def network(self) -> nn.Module:
        """What SW trains. After ``fit`` it has the weights that validation chose."""
        return self.learner.body.network

    def forward(self, inputs: Tensor, context: Tensor | None = None) -> Tensor:
        """The map of rows or noise. ``context`` holds their labels (n,) or their kept columns (n, k)."""
        return self.map(inputs, context)

    # The fit, in Lightning's order

    def setup(self, stage: str) -> None:
        learner, trainer = self.learner, self.trainer
        if stage != "fit":
            return
        if _averagers(self) and (self.method.before or self.method.after):
            raise ValueError(
                f"weight averaging cannot follow preset={self.method.name!r}, whose operations are chosen during the "
                "fit; leave out that callback, or use 'standard'"
            )
        effort = self._effort or self.method.default_effort(trainer.strategy.root_device.type, trainer.world_size)
        if learner.choices.start_length is None and effort != self.hparams["effort"]:
            self.loss.slicer = deepcopy(self._unprepared_slicer[0])
            self._keep_settings(effort=effort)
            self._build(learner.map, None, learner.levels, learner.free)

    @property
    def is_network_left_out(self) -> bool:
        """Whether the finished fit preferred a map without the network."""
        return self.learner.is_network_left_out

    def use_rows(self, rows: Batch, validation: float | None = None, columns: list[str] | None = None) -> Batch:
        """Take all rows of the coming fit, and return those that its batches should be drawn from.

        ``CloudsDataModule`` calls this. Otherwise the module reads its rows from the Trainer's loaders.

        Args:
            rows: The same on every rank. A generator's source is empty. Every rank's batches must be equally many.
            validation: The fraction of them that is set aside to choose the weights. None takes the method's.
            columns: The features' names.
        """
        checked = self._checked(rows.each(lambda part: part[:1]))
        contexts = [
            None if like is None else self.map.checked_context(context, len(cloud)).cpu()  # type: ignore[union-attr]
            for like, context, cloud in zip(checked[4:], rows[4:], rows[:2], strict=True)
        ]
        share = self.method.validation if validation is None else validation
        self._fit.rows = set_aside(Batch(*rows[:4], *contexts), share)
        self.map.columns = columns or self.map.columns
        return self._fit.rows[0]

    def on_train_start(self) -> None:
        fit, learner = self._fit, self.learner
        self._session.in_lockstep = fit.rows is not None and type(self).clouds is NetworkModule.clouds
        training, validation = fit.rows or self._read_rows()
        if validation is None and self._patience is not None:
            raise ValueError("patience needs validation rows; give fit a validation loader, or more rows")
        if len(training.target):  # the curve starts before any fitting
            self._start_curve(training.sample(1000), validation)
        with self._working():
            if learner.choices.start_length is None:
                fit.begun = begin(learner, training, validation, self.seed, self._planned_steps())
                self._log_score(None if validation is None else learner.choices.best, 0)
                for callback in _averagers(self):  # its copy of the module is from before the start was fitted
                    callback.setup(self.trainer, self, "fit")
            else:
                fit.begun = resumed(learner, training, validation, self.seed)
        self._on_begun(training)

    def _on_begun(self, training: Batch) -> None:
        """For what a subclass must learn from the training rows."""

    def _read_rows(self) -> tuple[Batch, Batch | None]:
        method = self.method
        if not (method.coordinates or method.validation or method.after or self.learner.first_steps or self._reads_all):
            return Batch(torch.empty(0), torch.empty(0)), None
        is_brief = not (
            self._reads_all or method.validation or method.after or self.learner.levels or self.learner.first_steps
        )
        rows = training_rows(self, self._checked, method.least_rows if is_brief else None)
        given = validation_rows(self, self._checked) if method.validation else None
        training, validation = set_aside(rows, 0.0 if given else method.validation)
        if given:
            training, validation = training.without_far_values(), given.without_far_values()
        self._fit.left_out = LeftOut.of(rows, training, self.device)
        return training, validation

    def _prepare(self, batch: Any) -> None:
        if self._fit.begun is None:  # a subclass's on_train_start skipped this one's
            NetworkModule.on_train_start(self)
        if self.learner.choices.is_finished:
            self.learner.reopen()
        if self._progress.batches == 0 and self.hparams["preset"] == "paper":
            self._mention_batch_size(len(self._given(batch).target) * self.trainer.world_size)
        super()._prepare(batch)

    def _mention_batch_size(self, size: int) -> None:
        if size != self.method.batch_size:
            rank_zero_info(f"The paper trains on batches of {self.method.batch_size:,} rows, and these have {size:,}.")

    def clouds(self, batch: Any) -> CloudPair:
        """The outputs and the target, as the network's operation shows them to the loss."""
        learner, fit = self.learner, self._fit
        rows = self._checked(batch)
        if fit.begun is None or not (self.training or self._session.is_measuring):
            return learner.clouds_of_map(self._with_inputs(rows))
        rows = self._with_inputs(rows if fit.left_out is None else fit.left_out.from_batch(rows))
        total = self._session.total_steps
        progress = min(1.0, self.global_step / (total if total < math.inf else _ENDLESS_STEPS))
        return fit.begun.clouds(rows, self._progress.batches, None if self._session.is_measuring else progress)

    def _after_update(self, step: int, last: bool) -> None:
        choices = self.learner.choices
        super()._after_update(step, last)
        if step % _VALIDATION_GAP == 0 and not last and self._fit.begun is not None:
            with self._working():
                self._log_score(self._fit.begun.validate(step), step)
        self.trainer.should_stop |= self._patience is not None and (
            choices.stalled >= self._patience or choices.is_hopeless
        )
        if not last and self._is_told_to_stop():
            super()._after_update(step, last := True)
        if last:  # callbacks then measure, and checkpoints hold, the map that ``fit`` leaves
            self._finish(step)

    def _finish(self, step: int) -> None:
        if self._fit.begun is None or self.learner.choices.is_finished or self._session.is_searching:
            return
        with self._working():
            finish(self._fit.begun, step)
        self._progress.finished_within = self.trainer.max_steps
        if (verdict := self.learner.verdict()) is not None:
            rank_zero_info(f"{type(self).__name__}: {verdict}")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._fit.begun is not None and not self.learner.choices.is_finished:
            self._progress.finished_within = None
            if self._is_told_to_stop():
                self._after_update(self.global_step, last=True)
                checkpoint["state_dict"] = self.trainer.strategy.lightning_module_state_dict()
        super().on_save_checkpoint(checkpoint)

    def on_train_end(self) -> None:
        was_finished = self.learner.choices.is_finished
        super().on_train_end()
        self._finish(self.global_step)
        # The run may have been ended after its last checkpoint was written.
        for saver in () if was_finished else self.trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint) and saver._last_global_step_saved == self.global_step:
                for path in {saver._last_checkpoint_saved, saver.last_model_path} - {""}:
                    self.trainer.save_checkpoint(path, saver.save_weights_only)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._fit = _Fit()

    @contextmanager
    def _working(self) -> Iterator[None]:
        """For what is no SW step. The time since the last such block was the network's."""
        fit, seconds = self._fit, self.learner.seconds
        if fit.begun is not None:
            seconds[Body.name] = seconds.get(Body.name, 0.0) + time.perf_counter() - fit.timed_at
        is_shown = getattr(self.trainer.progress_bar_callback, "is_enabled", False) and self.trainer.is_global_zero
        with showing_progress(is_shown), torch.inference_mode(False), full_precision(self.device):
            yield
        fit.timed_at = time.perf_counter()

    def _log_score(self, score: float | None, step: int) -> None:
        if score is not None:
            self._log_now(self.method.stopping.logged_as, torch.tensor(score), step)

    # Batches

    def _given(self, batch: Any) -> Batch:
        """What a loader's batch holds, unchecked."""
        raise NotImplementedError

    def _with_inputs(self, batch: Batch) -> Batch:
        """A generator draws its noise."""
        return batch

    def _checked(self, batch: Any) -> Batch:
        given, model = self._given(batch), self.map
        # Reading labels would wait for a device. Those of training batches were all read before training.
        may_wait = self._fit.begun is None or not self.training
        parts: list[Any] = list(given)
        for side, (name, rows) in enumerate(zip(("source", "target"), map(as_tensor, given[:2]), strict=True)):
            parts[side] = rows.to(model.like)
            if rows.shape != (0,):
                parts[side] = _tamed(model.checked_rows(name, rows), given[2 + side])
                parts[4 + side] = model.checked_context(given[4 + side], len(rows), may_wait)
        return Batch._make(parts)

    def in_data_units(self, batch: Any, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        rows = self._with_inputs(self._checked(batch).without_weightless())
        with in_eval_mode(self.map):
            return self.map(rows.source, rows.source_context), rows.target

    def _curve_clouds(self, batch: Any) -> tuple[Tensor, Tensor]:
        made, target = self.in_data_units(batch, torch.empty(0), torch.empty(0))
        return made.flatten(1), target.flatten(1)

    def untranslated(self, batch: Any, outputs: Tensor) -> Tensor:
        """What doing nothing gives in the place of this batch's ``outputs``: its source, or standard normal noise."""
        source = self._checked(batch).without_weightless().source
        noise = torch.randn(outputs.shape, generator=derived_generator("untranslated"))
        return source.flatten(1) if len(source) else noise.to(outputs)

    def _watch_order(self, batch: Any, pair: CloudPair) -> None:
        for name, rows in zip(("source", "target"), self._given(batch)[:2], strict=True):
            self._session.watches[name].add(as_tensor(rows), self._progress.batches)

    # The rate

    def _own_optimizer(self, parameters: list[Tensor]) -> Optimizer:
        if self.method.adam is None:
            return super()._own_optimizer(parameters)
        epsilon = 1e-4 if self.dtype == torch.float16 else 1e-8  # in float16 the usual one is 0
        rate = UNIT_RATE if isinstance(self.lr, str) else self.lr
        return torch.optim.Adam(parameters, rate, self.method.adam.betas, epsilon)

    def _automatic_rule(self, optimizer: Optimizer) -> RateRule:
        if self.method.adam is not None and self._make_optimizer is None:
            return ConstantRate(self.method.adam.rate, is_effective=True)
        return super()._automatic_rule(optimizer) if self.method.rate is None else ConstantRate(self.method.rate)

    def _curvature_is_due(self) -> bool:
        return self.method.sharpens and super()._curvature_is_due()

    def _weights(self) -> dict[str, Tensor]:
        trained = (*self.network.named_parameters("network"), *self.network.named_buffers("network"))
        others = {name: value for name, value in super()._weights().items() if not name.startswith("learner.")}
        return others | {name: value.detach() for name, value in trained}

    # Storing

    def _stored(self) -> dict[str, Any]:
        own = {"columns": self.map.columns, "schema": self.map.table_schema, "seconds": dict(self.learner.seconds)}
        return super()._stored() | own

    def _take_results(self, results: dict[str, Any]) -> None:
        super()._take_results(results)
        self.map.columns = results["columns"] or self.map.columns
        self.map.table_schema = results["schema"] or self.map.table_schema
        self.learner.seconds = dict(results["seconds"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        stored = checkpoint.get("hyper_parameters", {})
        self._keep_settings(**{name: stored[name] for name in ("hidden", "effort") if name in stored})

    def to_torchscript(
        self, file_path: str | Path | None = None, method: str | None = None, example_inputs: Any = None, **kwargs: Any
    ) -> Any:
        """Trace the map. ``method`` is ignored, since the loss cannot be scripted."""
        inputs = tuple(self.map.example_inputs().values()) if example_inputs is None else example_inputs
        return super().to_torchscript(file_path, "trace", inputs, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_fit": _Fit()}


def _averagers(module: NetworkModule) -> list[Any]:
    """Lightning's ``WeightAveraging`` callbacks, which its earlier versions lack."""
    callbacks = module.trainer.callbacks  # type: ignore[attr-defined]
    return [one for one in callbacks if any(kind.__name__ == "WeightAveraging" for kind in type(one).__mro__)]


def _take_stored_learner(module: NetworkModule, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A slicer's state has the width of the clouds that it saw, so that must be known before it is loaded."""
    migrate_model(state, prefix, module.hparams, "network" in module._own_objects)
    width = module.learner.seen_width
    module.learner.load_state_dict(below(state, f"{prefix}learner."), strict=False)
    if module.learner.seen_width != width:
        module.loss.slicer = deepcopy(module._unprepared_slicer[0])
        module.loss.slicer.prepare(module.learner.seen_width)
        module.loss.slicer.to(module.device).train(module.training)


def _tamed(rows: Tensor, weights: Tensor | None) -> Tensor:
    """What a row of weight zero holds must not reach the network, where it could overflow."""
    if weights is None or (weights := as_tensor(weights)).shape != rows.shape[:1]:
        return rows
    shares = weights.to(rows.device) / weights.sum().clamp_min(1e-30)
    return tame_padding(rows.flatten(1), shares).view_as(rows)


def named(batch: Mapping[str, Any], key: str) -> Any:
    if key not in batch:
        raise ValueError(f"the batch has the keys {list(batch)}, and needs {key!r}")
    return batch[key]
