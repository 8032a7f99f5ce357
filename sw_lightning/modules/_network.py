"""Training a network, between stages that are fitted, so that the outputs match a target cloud."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import Array, as_tensor, check_count
from sw_lightning._common.loaders import nth_loader
from sw_lightning._common.modes import in_eval_mode
from sw_lightning._common.names import ordered_rows
from sw_lightning._common.numerics import clipped, full_precision, tame_padding
from sw_lightning._common.paths import first_line
from sw_lightning._common.progress import showing_progress
from sw_lightning.formats import migrate_network_weights, widths_of_untaught_chain
from sw_lightning.loss import LossRecord
from sw_lightning.modules._base import CloudPair, SWModule
from sw_lightning.modules._best_weights import BestWeights, Validation
from sw_lightning.modules._coordinates import FLOW_MATCHING, NetworkStage
from sw_lightning.modules._fitting import Examples, StageFitter, of_all_ranks, read_loader
from sw_lightning.modules._methods import UNTAUGHT, Method, find_method
from sw_lightning.modules._optimizers import UNIT_RATE
from sw_lightning.modules._teaching import Teacher
from sw_lightning.rates import ConstantRate, RateRule
from sw_lightning.slicers import Slicer
from sw_lightning.stages import Batch, Chain, LimitsStage, Step

_CALIBRATION_ROWS = 2048
# Over which a penalty's weight falls, if the run's length is not known.
_ENDLESS_STEPS = 2000
_VALIDATION_FRACTION = 0.1
_VALIDATION_GAP = 100
_VALIDATION_ROWS = 2000


class NetworkModule(SWModule):
    """What the translator and the generator share. Its ``Method`` decides all that is not an argument.

    Attributes:
        method: The ``Method`` in use.
        columns: The features' names, by which a DataFrame's columns are ordered. None if they have none.
        limits: What outputs are rounded and held to in eval mode, shape (3, d), or None.
        table_schema: Whatever an estimator wants checkpoints to carry. The module never reads it.
    """

    presets: Mapping[str, Method]

    def __init__(
        self,
        dim: int = 512,
        hidden: Sequence[int] | None = None,
        *,
        preset: str | Method | None = None,
        network: nn.Module | None = None,
        patience: int | None = None,
        slicer: str | Slicer | None = None,
        num_slices: int | None = None,
        momentum: float | None = None,
        **settings: Any,
    ) -> None:
        preset_method = self.method_for(preset)
        method = preset_method if network is None else self._for_own_network(preset, momentum, settings)
        if momentum is None:
            momentum = method.momentum if settings.get("optimizer") is None else 0.0
        super().__init__(
            slicer=method.slicer if slicer is None else slicer,
            num_slices=method.num_slices if num_slices is None else num_slices,
            momentum=momentum,
            **settings,
        )
        if patience is not None:
            check_count("patience", patience)
        if network is not None:
            self._own_objects.append("network")
        if self.presets.get(method.name) != preset_method:
            self._own_objects.append("preset")
        self._preset = preset_method
        self.method = method.for_slicer(self.loss.slicer)
        self.dim = dim
        self.columns: list[str] | None = None
        self.limits: Tensor | None = None
        self.table_schema: dict[str, Any] | None = None
        self._patience = patience
        hidden = self.method.hidden_widths(dim) if hidden is None else hidden
        name = None if preset is None or "preset" in self._own_objects else method.name
        self._keep_settings(dim=dim, hidden=hidden, preset=name, patience=patience)
        self.register_load_state_dict_pre_hook(_migrate)
        self.register_load_state_dict_post_hook(_place_stages)

    @classmethod
    def _for_own_network(cls, preset: str | Method | None, momentum: float | None, settings: dict[str, Any]) -> Method:
        return cls.method_for(preset).for_own_network()

    def _build(self, input_dim: int, network: nn.Module | None, first_steps: Sequence[Step] = ()) -> None:
        self._input_dim = input_dim
        self.before = Chain([*first_steps, *self.method.before])
        self.after = Chain(self.method.after)
        self._build_network(network)
        if self.coordinates.checks_width:
            self.loss.slicer.prepare(self.coordinates.widths[1])

    def _build_network(self, network: nn.Module | None) -> None:
        method = self.method
        self.coordinates = method.coordinates(self._input_dim, self.dim)
        inputs, outputs = self.coordinates.widths
        self.network = method.network([inputs, *self.hparams["hidden"], outputs]) if network is None else network
        is_validated = method.validation or self._patience is not None
        self.best_weights = BestWeights(self.network, method.stopping) if is_validated else None
        if network is not None and self.coordinates.checks_width:
            _check_own_network(network, inputs, outputs, method.name)
        self.teacher = None if method.teaching is None else Teacher(self.network)

    @classmethod
    def method_for(cls, preset: str | Method | None, slicer: Slicer | None = None) -> Method:
        """The ``Method`` that a value of ``preset`` stands for, with this slicer if one is given."""
        method = find_method(preset, cls.presets)
        return method if slicer is None else method.for_slicer(slicer)

    def use_rows(self, rows: Batch, validation: float | None = None, columns: list[str] | None = None) -> Batch:
        """Take all rows of the coming fit, and return those that its batches should be drawn from.

        ``CloudsDataModule`` calls this. Otherwise the module reads its rows from the Trainer's loaders.

        Args:
            rows: The same on every rank. A generator's source is empty. Every rank's batches must be equally many.
            validation: The fraction of them that is set aside to choose the weights. None takes the method's.
            columns: The features' names.
        """
        if validation is None:
            validation = 0.0 if self.best_weights is None else self.method.validation or _VALIDATION_FRACTION
        examples = Examples(rows, *rows.split(validation)) if validation else Examples(rows, rows)
        self._session.examples = examples
        self.columns = columns or self.columns
        return examples.training

    @property
    def kept_step(self) -> int | None:
        """The step whose weights validation chose, and which eval mode uses. None if those are simply the last."""
        return None if self.best_weights is None else self.best_weights.step

    @property
    def stage_seconds(self) -> dict[str, float]:
        """How long each stage took to fit, by its name. A stage that validation turned down is listed too."""
        return dict(self._progress.seconds)

    def chain(self) -> Chain:
        """The whole map as plain stages, with the weights that this mode uses. It shares them with the module."""
        limits = [] if self.training or self.limits is None else [LimitsStage(self.limits)]
        return Chain(fitted=[*self.up_to_network(), *self.after, *limits])

    def up_to_network(self) -> Chain:
        """The stages before the network, and the network unless it was left out."""
        if self.is_network_left_out:
            return Chain(fitted=self.before)
        taught = self.teacher.network if self.teacher and FLOW_MATCHING in self._progress.seconds else None
        return Chain(fitted=[*self.before, NetworkStage(self.coordinates, self._network_in_use(), taught)])

    @property
    def is_network_left_out(self) -> bool:
        """Whether validation rows preferred the method's ``stand_in``, which then begins the stages ``after``."""
        return self.teacher is not None and self.teacher.is_left_out

    @property
    def without_network(self) -> Chain | None:
        """After a fit in this process, the map that the method's ``stand_in`` gave. It is a baseline."""
        return self._session.without_network

    def _network_in_use(self) -> nn.Module:
        live = self.training or self._session.is_measuring
        if live or self.best_weights is None or self.best_weights.step is None:
            return self.network
        return self.best_weights.network

    @contextmanager
    def following_training(self) -> Iterator[None]:
        """Until training ends, eval mode uses the latest weights inside the block, and not those last chosen."""
        session = self._session
        session.is_measuring = session.validation is not None and self._progress.finished_within is None
        try:
            yield
        finally:
            session.is_measuring = False

    def forward(self, inputs: Tensor, context: Tensor | None = None) -> Tensor:
        rows = self.before(inputs, context)
        outputs = self.after(rows if self.is_network_left_out else self.coordinates(rows, self._network_in_use()))
        return outputs if self.training else clipped(outputs, self.limits)

    def _given(self, batch: Any) -> Batch:
        """What a loader's batch holds, unchecked."""
        raise NotImplementedError

    def with_inputs(self, batch: Batch, purpose: str | None = None) -> Batch:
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
        rows = ordered_rows(rows, self.columns).to(self.coordinates.unit.dtype).to(self.coordinates.unit.device)
        if self.coordinates.checks_width and (rows.ndim < 2 or math.prod(rows.shape[1:]) != self.dim):
            raise ValueError(
                f"{name} has shape {tuple(rows.shape)}, but this {type(self).__name__} was built with dim={self.dim}; "
                f"give rows of shape (points, {self.dim}), or build it with their dim"
            )
        return rows.flatten(1) if self.coordinates.checks_width else rows

    def _standard(self, batch: Any) -> Batch:
        if self._session.pool is not None and batch is self._session.batch:
            return self._session.pool.batch(self._session.prepared_at)
        return self.coordinates.standard(self.before.advance(self.with_inputs(self._checked(batch))))

    def clouds(self, batch: Any) -> CloudPair:
        """The outputs and the target, as the method's coordinates shows them to the loss."""
        standard = self._standard(batch)
        coordinates = self.coordinates
        session = self._session
        moved = coordinates.moved(standard.source, self._network_in_use())
        penalty = None
        if self.method.penalty is not None and self.training and not session.is_measuring:
            progress = self.global_step / (session.total_steps if session.total_steps < math.inf else _ENDLESS_STEPS)
            penalty = self.method.penalty(coordinates, self.network, standard, moved, min(1.0, progress))
        weights = standard.source_weights, standard.target_weights
        labels = self._labels(standard)
        return CloudPair(coordinates.seen(moved), coordinates.seen(standard.target), *weights, penalty, labels, labels)

    def _labels(self, batch: Batch) -> Tensor | None:
        return None

    def in_data_units(self, batch: Any, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if not self.coordinates.needs_all_rows:
            return x, y
        rows = self.with_inputs(self._checked(batch).without_weightless())
        return self._evaluated(rows.source, rows.source_context), rows.target

    def _own_optimizer(self, parameters: list[Tensor]) -> Optimizer:
        if self.method.adam is None:
            return super()._own_optimizer(parameters)
        # In float16 the usual epsilon is 0.
        epsilon = 1e-4 if self.coordinates.unit.dtype == torch.float16 else 1e-8
        rate = UNIT_RATE if isinstance(self.lr, str) else self.lr
        return torch.optim.Adam(parameters, rate, self.method.adam.betas, epsilon)

    def _automatic_rule(self, optimizer: Optimizer) -> RateRule:
        if self.method.adam is None or self._make_optimizer is not None:
            return super()._automatic_rule(optimizer)
        return ConstantRate(self.method.adam.rate, is_effective=True)

    def _prepare(self, batch: Any) -> None:
        if self._session.prepared_at < 0:
            with self._showing_progress():
                self._begin(batch)
        super()._prepare(batch)

    def _showing_progress(self) -> AbstractContextManager[None]:
        bar = self.trainer.progress_bar_callback
        return showing_progress(getattr(bar, "is_enabled", False) and self.trainer.is_global_zero)

    def _begin(self, batch: Any) -> None:
        session = self._session
        session.in_lockstep = session.examples is not None and type(self).clouds is NetworkModule.clouds
        session.examples = self._examples(batch)
        self._checked(session.examples.whole.each(lambda rows: rows[:1]))
        fitter = StageFitter(self, session.examples)
        fitter.forget_end()
        if not self.coordinates.fitted:
            fitter.fit_start()
        self.coordinates.read_buffers()
        if self.teacher is not None:
            own_rows = len(self._given(batch).target)
            session.pool = fitter.teach(sum(size for (size,) in group.gather_integers([own_rows], self.device)))
        session.validation = self._validation(fitter)
        session.timed_at = time.perf_counter()
        if self.global_step == 0 and self.best_weights is not None:
            self.best_weights.forget()
            self.best_weights.restart_mean(self.network)
            self._validate(0)

    def _examples(self, batch: Any) -> Examples:
        given = self._session.examples
        whole = None
        if self.coordinates.needs_all_rows or self.before.plan or self.after.plan:
            whole = given.whole if given else read_loader(self.trainer.train_dataloader, self._checked, self.device)
        whole = whole or of_all_ranks(self._checked(batch), _CALIBRATION_ROWS, self.device)
        if given is not None:
            return given._replace(whole=whole)
        if self.best_weights is None:
            return Examples(whole, whole)
        return Examples(
            whole, whole, read_loader(nth_loader(self.trainer.val_dataloaders, 0), self._checked, self.device)
        )

    def _validation(self, fitter: StageFitter) -> Validation | None:
        _, training, rows = fitter.examples
        if rows is None or self.best_weights is None:
            if self._patience is not None:
                raise ValueError("patience needs validation rows; give fit a validation loader, or more rows")
            return None
        rows = self._checked(rows.sample(_VALIDATION_ROWS, "validation")).each(self._here)
        rows = self.before.advance(self.with_inputs(rows, "validation"))
        if self.before.plan:
            training = fitter.left_by(self.before, training, "training")
        return Validation(rows, self.method.stopping.measure(self.coordinates, training))

    def _here(self, rows: Tensor) -> Tensor:
        return rows.to(self.device)

    def start_from(self, *clouds: Array) -> None:
        """Fit all that comes before the network to a source and a target, or to a generator's target, each (rows, d).

        ``fit`` does this by itself from the training rows, unless it has been done.
        """
        whole = self._checked([ordered_rows(cloud, self.columns).flatten(1) for cloud in clouds])
        StageFitter(self, Examples(whole, whole)).fit_start()

    def _weights(self) -> dict[str, Tensor]:
        fitted = ("before.", "coordinates.", "best_weights.", "teacher.", "after.")
        return {name: value for name, value in super()._weights().items() if not name.startswith(fitted)}

    def _validate(self, step: int) -> None:
        if (validation := self._session.validation) is None or self.best_weights is None:
            return
        candidate = self.best_weights.candidate(self.network)
        with self._measuring(), full_precision(self.device):
            score = group.agreed(validation.score(self.coordinates, candidate), self.device)
        self.best_weights.offer(candidate, step, score)
        self._log_now(self.method.stopping.logged_as, torch.tensor(score), step)
        self.trainer.should_stop |= self.best_weights.stalled >= (self._patience or math.inf)

    def _after_update(self, step: int, last: bool) -> None:
        back_offs = self.back_offs
        super()._after_update(step, last)
        if self.best_weights is not None and self.back_offs > back_offs:
            self.best_weights.restart_mean(self.network)
        elif self.best_weights is not None:
            self.best_weights.follow(self.network, step)
        if last or step % _VALIDATION_GAP == 0:
            self._validate(step)
        if self.trainer.should_stop and not last:
            super()._after_update(step, last := True)
        session = self._session
        assert session.examples is not None
        fitter = StageFitter(self, session.examples)
        fitter.count_seconds({NetworkStage.name: time.perf_counter() - session.timed_at})
        self._progress.finished_within = self.trainer.max_steps if last else None
        if last:  # and not at the end of training, since Lightning writes the last checkpoint before that
            with self._showing_progress():
                fitter.fit_end()
        session.timed_at = time.perf_counter()

    def on_train_end(self) -> None:
        super().on_train_end()
        self._session.validation = self._session.pool = None

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._session.examples = None

    def _curvature_is_due(self) -> bool:
        return self.coordinates.sharpens and super()._curvature_is_due()

    def _trained_rows(self, batch: Any) -> Tensor:
        self._session.draws = []
        return self.coordinates.trained_rows(self._standard(batch).source, self.network)

    def _objective(self, record: LossRecord) -> Tensor:
        if not self.coordinates.has_unit:
            return super()._objective(record)
        return super()._objective(record) / self.coordinates.unit.float() ** (
            2 if self._session.is_auto else record.degree
        )

    def _watch_order(self, batch: Any, pair: CloudPair) -> None:
        for name, rows in zip(("source", "target"), self._checked(batch)[:2], strict=True):
            self._session.watches[name].add(rows, self._progress.batches)

    def _evaluated(self, inputs: Tensor, context: Tensor | None = None, batch_size: int = 8192) -> Tensor:
        """Outputs in eval mode, on the inputs' device."""
        with in_eval_mode(self):
            parts = zip(*(one.split(batch_size) for one in (inputs, context) if one is not None), strict=True)
            return torch.cat(
                [
                    self(rows.to(self.coordinates.unit), *map(self._here, rest)).to(inputs.device)
                    for rows, *rest in parts
                ]
            )

    def _stored(self) -> dict[str, Any]:
        return super()._stored() | {"columns": self.columns, "limits": self.limits, "schema": self.table_schema}

    def _take_results(self, results: dict[str, Any]) -> None:
        super()._take_results(results)
        self.columns = results["columns"] or self.columns
        self.limits = results["limits"]
        self.table_schema = results["schema"] or self.table_schema

    def example_inputs(self, count: int = 2) -> Tensor:
        """Rows of the shape that ``forward`` takes, for tracing and exporting."""
        return self.coordinates.unit.new_zeros(count, self._input_dim)

    def to_torchscript(
        self, file_path: str | Path | None = None, method: str | None = None, example_inputs: Any = None, **kwargs: Any
    ) -> Any:
        """Trace the map that eval mode uses. ``method`` is ignored, since the loss cannot be scripted."""
        inputs = self.example_inputs() if example_inputs is None else example_inputs
        return super().to_torchscript(file_path, "trace", inputs, **kwargs)


def _check_own_network(network: nn.Module, inputs: int, outputs: int, preset: str) -> None:
    like = next(network.parameters(), torch.zeros(0))
    try:
        with in_eval_mode(network), torch.random.fork_rng([]):
            found = f"gives shape {tuple(network(like.new_zeros(2, inputs)).shape)}"
    except RuntimeError as error:
        found = f"fails ({first_line(error)})"
    if found != f"gives shape {(2, outputs)}":
        raise ValueError(
            f"preset={preset!r} needs a network from shape {(2, inputs)} to {(2, outputs)}, and yours {found}; "
            "check dim=, or leave out the preset, which takes a network of any output shape"
        )


def _migrate(module: NetworkModule, state: dict[str, Any], prefix: str, *_: object) -> None:
    if module.teacher is not None and (hidden := widths_of_untaught_chain(state, prefix)):
        module.method = replace(module._preset, **UNTAUGHT).for_slicer(module.loss.slicer)
        module.hparams["hidden"] = hidden
        module.after = Chain(module.method.after)
        module._build_network(None)
        module.to(module.device, module.dtype).train(module.training)
    migrate_network_weights(state, prefix, module.state_dict(prefix=prefix))


def _place_stages(module: NetworkModule, _: object) -> None:
    """Loading builds them on the CPU."""
    for chain in (module.before, module.after):
        chain.to(module.coordinates.unit)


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
