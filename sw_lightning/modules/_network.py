"""Training a network, between stages that are fitted, so that the outputs match a target cloud."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import Array, as_tensor, check_count
from sw_lightning._common.modes import in_eval_mode
from sw_lightning._common.numerics import full_precision, tame_padding
from sw_lightning._common.random import seeded
from sw_lightning.files import Schema, limited
from sw_lightning.formats import migrate_network_weights
from sw_lightning.loss import LossRecord
from sw_lightning.modules._base import CloudPair, SWModule
from sw_lightning.modules._framed_rows import FramedRows
from sw_lightning.modules._frames import FramedNetwork
from sw_lightning.modules._kept import KeptWeights
from sw_lightning.modules._methods import Method, find_method
from sw_lightning.modules._optimizers import UNIT_RATE
from sw_lightning.modules._rows import of_all_ranks, whole_clouds
from sw_lightning.rates import ConstantRate, RateRule
from sw_lightning.slicers import Slicer
from sw_lightning.stages import Batch, Chain, Examples, LimitsStage, Stage

_CALIBRATION_ROWS, _MOST_FITTED_ROWS, _ENDLESS_STEPS = 2048, 50_000, 2000
_VALIDATION_SHARE, _VALIDATION_GAP, _VALIDATION_ROWS = 0.1, 100, 2000


class NetworkModule(SWModule):
    """What the translator and the generator share. Its ``Method`` decides all that is not an argument."""

    presets: Mapping[str, Method]

    def __init__(
        self,
        dim: int,
        hidden: Sequence[int] | None,
        input_dim: int,
        preset: str | Method | None,
        network: nn.Module | None,
        patience: int | None,
        matching: Sequence[Stage] = (),
        **settings: Any,
    ) -> None:
        method = self.method_for(preset)
        defaults: dict[str, Any] = {"slicer": method.slicer, "num_slices": method.num_slices}
        defaults["momentum"] = method.momentum if settings["optimizer"] is None else 0.0
        super().__init__(**settings | {name: value for name, value in defaults.items() if settings[name] is None})
        self.method = method = method.for_slicer(self.loss.slicer)
        if patience is not None:
            check_count("patience", patience)
        if (make_frame := method.frame if network is None else method.frame_for_own_network) is None:
            raise ValueError(
                f"preset={method.name!r} trains a network of its own; leave out network=, or use 'standard'"
            )
        own = {"network": network is not None, "preset": self.presets.get(method.name) != self.method_for(preset)}
        self._own_objects += [name for name, given in own.items() if given]
        hidden = method.hidden if hidden is None else hidden
        self.dim, self._input_dim, self._patience, self.schema = dim, input_dim, patience, Schema(dim)
        self.before = Chain([*matching, *(make() for make in method.before)])
        self.after = Chain(make() for make in method.after)
        self.frame = make_frame(input_dim, dim)
        self.network = (
            method.network([self.frame.widths[0], *hidden, self.frame.widths[1]]) if network is None else network
        )
        self.kept = KeptWeights(self.network, method.stopping) if method.validation or patience is not None else None
        if self.frame.checks_width:
            self.loss.slicer.prepare(self.frame.widths[1])
        self.register_load_state_dict_pre_hook(migrate_network_weights)
        name = None if preset is None or own["preset"] else method.name
        self._keep_settings(dim=dim, hidden=hidden, preset=name, patience=patience)

    @classmethod
    def method_for(cls, preset: str | Method | None, slicer: Slicer | None = None) -> Method:
        """The ``Method`` that a value of ``preset`` stands for, with this slicer if one is given."""
        method = find_method(preset, cls.presets)
        return method if slicer is None else method.for_slicer(slicer)

    @property
    def validation_share(self) -> float:
        """The share of its training rows that this module asks a ``CloudsDataModule`` to set aside."""
        return 0.0 if self.kept is None else self.method.validation or _VALIDATION_SHARE

    @property
    def kept_step(self) -> int | None:
        """The step whose weights validation chose, and which eval mode uses. None if those are simply the last."""
        return None if self.kept is None else self.kept.step

    @property
    def stage_seconds(self) -> dict[str, float]:
        """How long each stage took to fit, by its name. A stage that validation turned down is listed too."""
        return dict(self._progress.seconds)

    def chain(self) -> Chain:
        """The whole map as plain stages, with the weights that this mode uses. It shares them with the module."""
        limits = [] if self.training or self.schema.limits is None else [LimitsStage(self.schema.limits)]
        return Chain([*self.before, self._framed_network(), *self.after, *limits], fitted=True)

    def _framed_network(self) -> FramedNetwork:
        return FramedNetwork(self.frame, self._network_in_use())

    def _network_in_use(self) -> nn.Module:
        live = self.training or self._session.is_measuring
        return self.network if live or self.kept is None or self.kept.step is None else self.kept.network

    def forward(self, inputs: Tensor, context: Tensor | None = None) -> Tensor:
        outputs = self.after(self.frame(self.before(inputs, context), self._network_in_use()))
        return outputs if self.training else limited(outputs, self.schema.limits)

    def _given(self, batch: Any) -> Batch:
        """What a loader's batch holds, unchecked."""
        raise NotImplementedError

    def _with_inputs(self, batch: Batch, purpose: str | None = None) -> Batch:
        """A generator draws its noise: for one update, or the same each time for a ``purpose``."""
        return batch

    def _checked(self, batch: Any) -> Batch:
        given = self._given(batch)
        source, target = (
            self._here(rows) if rows.shape == (0,) else _tamed(self._rows(name, rows), weights)
            for name, rows, weights in zip(("source", "target"), map(as_tensor, given[:2]), given[2:], strict=False)
        )
        return given._replace(source=source, target=target)

    def _rows(self, name: str, rows: Array) -> Tensor:
        """Rows on the module's device, in its dtype. A network of the user's gets them in their own shape."""
        rows = self.schema.rows(rows).to(self.frame.unit.dtype).to(self.frame.unit.device)
        if self.frame.checks_width and (rows.ndim < 2 or math.prod(rows.shape[1:]) != self.dim):
            raise ValueError(
                f"{name} has shape {tuple(rows.shape)}, but this {type(self).__name__} was built with dim={self.dim}; "
                f"give rows of shape (points, {self.dim}), or build it with their dim"
            )
        return rows.flatten(1) if self.frame.checks_width else rows

    def _framed(self, batch: Any) -> Batch:
        framed = self._session.framed and self._session.framed.of(batch)
        return framed or self._framed_afresh(batch)

    def _framed_afresh(self, batch: Any) -> Batch:
        return self.frame.standard(self.before.advance(self._with_inputs(self._checked(batch))))

    def clouds(self, batch: Any) -> CloudPair:
        """The outputs and the target, as the method's frame shows them to the loss."""
        standard, frame, session = self._framed(batch), self.frame, self._session
        moved, penalty = frame.moved(standard.source, self._network_in_use()), None
        if self.method.penalty is not None and self.training and not session.is_measuring:
            progress = self.global_step / (session.total_steps if session.total_steps < math.inf else _ENDLESS_STEPS)
            penalty = self.method.penalty(frame, self.network, standard, moved, min(1.0, progress))
        weights = standard.source_weights, standard.target_weights
        return CloudPair(frame.seen(moved), frame.seen(standard.target), *weights, penalty)

    def in_data_units(self, batch: Any, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if not self.frame.needs_all_rows:
            return x, y
        rows = self._with_inputs(self._checked(batch).without_weightless())
        return self._evaluated(rows.source, rows.source_context), rows.target

    def _own_optimizer(self, parameters: list[Tensor]) -> Optimizer:
        if self.method.adam is None:
            return super()._own_optimizer(parameters)
        # In float16 the usual epsilon is 0.
        epsilon = 1e-4 if self.frame.unit.dtype == torch.float16 else 1e-8
        rate = UNIT_RATE if isinstance(self.lr, str) else self.lr
        return torch.optim.Adam(parameters, rate, self.method.adam.betas, epsilon)

    def _automatic_rule(self, optimizer: Optimizer) -> RateRule:
        if self.method.adam is None or self._make_optimizer is not None:
            return super()._automatic_rule(optimizer)
        return ConstantRate(self.method.adam.rate, is_effective=True)

    def _prepare(self, batch: Any) -> None:
        if self._session.prepared_at < 0:
            self._begin(batch)
        super()._prepare(batch)

    def _begin(self, batch: Any) -> None:
        session = self._session
        session.framed = None
        session.examples = examples = self._examples(batch)
        if examples.schema is not None:
            self.schema = replace(examples.schema, kept=self.schema.kept)
        self.after.forget()
        names = list(self._progress.seconds)
        for name in names[names.index(FramedNetwork.name) + 1 :] if FramedNetwork.name in names else []:
            del self._progress.seconds[name]
        if not self.frame.fitted:
            self._start(examples)
        self.frame.settle()
        loader = self.trainer.train_dataloader
        is_ours = hasattr(loader, "places_of")
        session.in_lockstep = is_ours and type(self).clouds is NetworkModule.clouds
        if is_ours and self.before.stages and len(examples.whole.source):
            session.framed = FramedRows(loader, self._framed_afresh)
        session.validation = examples.validation if self.kept is not None else None
        if session.validation is not None:
            rows = self._checked(session.validation.sample(_VALIDATION_ROWS, "validation"))
            session.validation = self.before.advance(self._with_inputs(rows.each(self._here), "validation"))
            session.measure = self.method.stopping.measure(
                self.frame,
                self._left_by(self.before, examples.training, "training") if self.before.stages else examples.training,
            )
        elif self._patience is not None:
            raise ValueError("patience needs validation rows; give fit a validation loader, or more rows")
        session.timed_at = time.perf_counter()
        if self.global_step == 0 and self.kept is not None:
            self.kept.forget()
            self.kept.restart_mean(self.network)
            self._validate(0)

    def _here(self, rows: Tensor) -> Tensor:
        return rows.to(self.device)

    def _examples(self, batch: Any) -> Examples:
        loader = self.trainer.train_dataloader
        given: Examples | None = getattr(loader, "examples", None)
        if self.frame.needs_all_rows or self.before.stages or self.after.stages:
            whole = given.whole if given else whole_clouds(loader, self._checked)
        else:
            whole = None
        whole = whole or of_all_ranks(self._checked(batch), _CALIBRATION_ROWS)
        if given is not None:
            return given._replace(whole=whole)
        return Examples(whole, whole, whole_clouds(self.trainer.val_dataloaders, self._checked) if self.kept else None)

    def start_from(self, *clouds: Array) -> None:
        """Fit all that comes before the network to a source and a target, or to a generator's target, each (rows, d).

        ``fit`` does this by itself from the training loader, unless it has been done.
        """
        whole = self._given([self.schema.rows(cloud).flatten(1) for cloud in clouds])
        whole = whole._replace(
            source_context=self.schema.context(clouds[0]), target_context=self.schema.context(clouds[-1])
        )
        self._start(Examples(whole, whole))

    def _start(self, examples: Examples) -> None:
        self._checked(examples.whole.each(lambda rows: rows[:1]))
        if not all(cloud.isfinite().all() for cloud in examples.whole[:2]):
            raise ValueError("the training rows hold NaN or infinite values; remove or fill them")
        whole = examples.whole
        if self.before.stages:
            self._fit_chain(self.before, examples)
            whole = self._left_by(self.before, whole, "whole")
        started = time.perf_counter()
        self.frame.fit(whole)
        self._count_seconds({self.frame.start_name: time.perf_counter() - started} if self.frame.start_name else {})
        for buffer in self.frame.buffers() if self._has_ranks() else []:
            torch.distributed.broadcast(buffer, 0)  # eigenvectors may differ between machines

    def _finish(self, examples: Examples) -> None:
        """Fit the later stages. The validation rows have then done their work, so every stage may learn from them."""
        self.after.forget()
        self._session.framed = None
        self._fit_chain(self.after, examples)
        self._fit_chain(self.before, examples, again=True)
        self._fit_chain(self.after, examples, again=True)

    def _left_by(self, chain: Chain, rows: Batch, purpose: str) -> Batch:
        """What ``chain`` leaves of rows, as float32 on the CPU."""
        rows = self._with_inputs(rows.sample(_MOST_FITTED_ROWS), purpose)
        with in_eval_mode(self):
            return chain.advance(rows.each(lambda part: part.to(self.frame.unit))).each(lambda part: part.cpu().float())

    def _fit_chain(self, chain: Chain, examples: Examples, again: bool = False) -> None:
        """The first rank fits it, so that all have the very same stages."""
        shared: list[Any] = [None]
        if not (self._has_ranks() and group.rank()):
            with in_eval_mode(self), seeded(self.seed, "stages"), full_precision(torch.device("cpu")):
                earlier = (
                    Chain() if chain is self.before else Chain([*self.before, self._framed_network()], fitted=True)
                )
                if again:
                    seconds = chain.refit(self._left_by(earlier, examples.whole, "whole"))
                else:
                    training, validation = examples.training, examples.validation
                    training, validation = (training, validation) if validation else training.split()
                    seconds = chain.fit(
                        self._left_by(earlier, training, "training"),
                        validation and self._left_by(earlier, validation, "validation"),
                    )
            shared = [(seconds, chain.state_dict())]
        if self._has_ranks():
            torch.distributed.broadcast_object_list(shared, 0)
            chain.load_state_dict(shared[0][1])
        self._count_seconds(shared[0][0])
        chain.to(self.frame.unit)

    def _has_ranks(self) -> bool:
        return group.world_size() > 1 and self._trainer is not None

    def _count_seconds(self, seconds: Mapping[str, float]) -> None:
        for name, taken in seconds.items():
            self._progress.seconds[name] = self._progress.seconds.get(name, 0.0) + taken

    def _weights(self) -> dict[str, Tensor]:
        fitted = ("before.", "frame.", "kept.", "after.")
        return {name: value for name, value in super()._weights().items() if not name.startswith(fitted)}

    def _validate(self, step: int) -> None:
        """Keep the present weights if their score on the validation rows is the best so far, or within noise of it."""
        rows, stopping = self._session.validation, self.method.stopping
        if rows is None or self.kept is None or self._session.measure is None:
            return
        with self._measuring(), full_precision(self.device):
            score = self._session.measure(
                rows._replace(source=self.frame(rows.source, self.kept.candidate(self.network)))
            )
        score = group.agreed(score, self.device)
        self.kept.offer(self.kept.candidate(self.network), step, score, stopping)
        self._log_now(stopping.logged_as, torch.tensor(score), step)
        self.trainer.should_stop |= self.kept.stalled >= (self._patience or math.inf)

    def _after_update(self, step: int, last: bool) -> None:
        back_offs = self.back_offs
        super()._after_update(step, last)
        if self.kept is not None and self.back_offs > back_offs:
            self.kept.restart_mean(self.network)
        elif self.kept is not None:
            self.kept.follow(self.network, step)
        if last or step % _VALIDATION_GAP == 0:
            self._validate(step)
        if self.trainer.should_stop and not last:
            super()._after_update(step, last := True)
        session, now = self._session, time.perf_counter()
        self._count_seconds({FramedNetwork.name: now - session.timed_at})
        self._progress.finished_within = self.trainer.max_steps if last else None
        if last and (self.before.stages or self.after.stages) and session.examples is not None:
            self._finish(session.examples)
        session.timed_at = time.perf_counter()

    def on_train_end(self) -> None:
        super().on_train_end()
        self._session.examples = self._session.validation = self._session.measure = self._session.framed = None

    def _curvature_is_due(self) -> bool:
        return self.frame.sharpens and super()._curvature_is_due()

    def _trained_rows(self, batch: Any) -> Tensor:
        self._session.draws = 0
        return self.frame.trained_rows(self._framed(batch).source, self.network)

    def _objective(self, record: LossRecord) -> Tensor:
        if not self.frame.has_unit:
            return super()._objective(record)
        return super()._objective(record) / self.frame.unit.float() ** (2 if self._session.is_auto else record.degree)

    def _watch_order(self, batch: Any, pair: CloudPair) -> None:
        for name, rows in zip(("source", "target"), self._checked(batch)[:2], strict=True):
            self._session.watches[name].add(rows, self._progress.batches)

    def _evaluated(self, inputs: Tensor, context: Tensor | None = None, batch_size: int = 8192) -> Tensor:
        """Outputs in eval mode, on the inputs' device."""
        with in_eval_mode(self):
            parts = zip(*(one.split(batch_size) for one in (inputs, context) if one is not None), strict=True)
            return torch.cat(
                [self(rows.to(self.frame.unit), *map(self._here, rest)).to(inputs.device) for rows, *rest in parts]
            )

    def _stored(self) -> dict[str, Any]:
        return super()._stored() | {"schema": asdict(self.schema)}

    def _take_results(self, results: dict[str, Any]) -> None:
        super()._take_results(results)
        self.schema = Schema(**results["schema"]) if "schema" in results else self.schema

    def example_inputs(self, count: int = 2) -> Tensor:
        """Rows of the shape that ``forward`` takes, for tracing and exporting."""
        return self.frame.unit.new_zeros(count, self._input_dim)

    def to_torchscript(
        self, file_path: str | Path | None = None, method: str | None = None, example_inputs: Any = None, **kwargs: Any
    ) -> Any:
        """Trace the map that eval mode uses. ``method`` is ignored, since the loss cannot be scripted."""
        inputs = self.example_inputs() if example_inputs is None else example_inputs
        return super().to_torchscript(file_path, "trace", inputs, **kwargs)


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
