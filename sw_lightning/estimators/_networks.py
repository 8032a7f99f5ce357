"""What ``Translator`` and ``Synthesizer`` share: their arguments, and the job from rows to a report."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
import torch
from lightning.pytorch import Trainer
from sklearn.base import clone
from torch import Tensor

from sw_lightning._common.checks import Array, check_count
from sw_lightning._common.modes import in_eval_mode
from sw_lightning._runs._cluster import is_launched
from sw_lightning._runs._messages import is_first_rank, say
from sw_lightning._runs._options import check_fits, loss_arguments, optimizer_arguments
from sw_lightning._runs._run import RunFolder
from sw_lightning._runs._training import rate_results, settle_devices, train
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback, SamplePictures
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.estimators._measuring import measured
from sw_lightning.estimators._report import POINTS
from sw_lightning.estimators._stored import StoredEstimator, kind_of
from sw_lightning.estimators._workers import other_ranks
from sw_lightning.files import Points
from sw_lightning.modules import Method
from sw_lightning.slicers import Slicer, make_slicer

COMMON_OUTPUTS = ("clouds.png", "images.png", "held_out.npz", POINTS)


@dataclass(kw_only=True, eq=False, repr=False)
class TrainingEstimator(StoredEstimator):
    module_type: ClassVar[Any]

    preset: str | Method = "auto"
    slicer: str | Slicer | None = None
    slicer_options: Mapping[str, Any] | None = None
    num_slices: int | None = None
    p: float = 2.0
    root: bool = False
    no_essf: bool = False
    steps: int | None = None
    batch_size: int | None = None
    hidden: Sequence[int] | None = None
    lr: float | str = "auto"
    optimizer: str | None = None
    momentum: float | None = None
    patience: int | None = None
    eval_every: int | None = None
    held_out: float = 1 / 7
    columns: Sequence[str | int] | None = None
    ignore: Sequence[str | int] | None = None
    label: str | int | None = None
    encoding: str | None = None
    header: bool | None = None
    use_lines: Sequence[str] | None = None
    missing: Sequence[str | float] | Mapping[str, object] | None = None
    kinds: Sequence[str] | Mapping[str, str] | None = None
    devices: int = 1
    num_nodes: int = 1
    accelerator: str = "auto"
    seed: int = 0
    progress: bool = True

    def settled(self) -> Self:
        """An unfitted copy, in which the preset has filled in all that was left to it."""
        own = clone(self)
        method = self.module_type.method_for(self.preset)
        own.preset, own.slicer = (
            self.preset if isinstance(self.preset, Method) else method.name,
            own.slicer or method.slicer,
        )
        slicer = loss_arguments(own)["slicer"]
        method = method.for_slicer(make_slicer(slicer, **(own.slicer_options or {}) if isinstance(slicer, str) else {}))
        own.batch_size = method.batch_size if own.batch_size is None else own.batch_size
        own.hidden = method.hidden if own.hidden is None else own.hidden
        # Where validation rows decide, no number stands in the settings: a given one would be obeyed.
        own.steps = method.steps if own.steps is None and method.stopping.patience is None else own.steps
        own._most_steps = steps = method.steps if own.steps is None else own.steps
        own._patience = method.stopping.patience if own.steps is None and own.patience is None else own.patience
        check_count("--seed", own.seed, 0)
        check_count("--steps", steps)
        if own.eval_every is None:
            own.eval_every = max(steps // 10, min(steps, 50))
        check_count("--eval-every", own.eval_every)
        ranks = own.devices * own.num_nodes
        check_count(f"--batch-size, which {ranks} device(s) share,", own.batch_size, 2 * ranks)
        return own

    def build_module(self, dim: int, **arguments: Any) -> Any:
        """The untrained LightningModule for rows of ``dim`` columns, for a Trainer of your own.

        It seeds torch. ``arguments`` go to the module, and replace the estimator's.
        """
        own: Any = self.settled()
        widths = [dim, *own.hidden, dim]
        check_fits(f"--hidden {list(own.hidden)}", 4 * sum(a * b for a, b in pairwise(widths)))
        check_fits(f"--batch-size {own.batch_size}", 4 * own.batch_size // own.devices * sum(widths[1:]))
        settings = loss_arguments(own) | optimizer_arguments(own, nesterov=True) | own._module_arguments()
        if own.optimizer and own.lr == "auto":
            settings["schedule"] = True
        torch.default_generator.manual_seed(own.seed)
        return self.module_type(
            dim, own.hidden, **{"preset": own.preset, "patience": own._patience} | settings | arguments
        )

    def _module_arguments(self) -> dict[str, Any]:
        return {}

    def _module_arguments_for(self, data: CloudsDataModule) -> dict[str, Any]:
        return {}

    def _held_out_inputs(self, data: CloudsDataModule, module: Any) -> Tensor:
        raise NotImplementedError

    def _save_outputs(self, run: RunFolder, data: CloudsDataModule, module: Any) -> None:
        raise NotImplementedError

    def _fit(
        self,
        source: Points | None,
        target: Points | CloudsDataModule,
        run: RunFolder | None = None,
        decoder: Callable[[Tensor], Array] | None = None,
        decoder_range: Sequence[float] = (0.0, 1.0),
    ) -> Self:
        given = clone(self)
        settle_devices(given)
        own: Any = given.settled()
        kind = "array" if run is None else None
        if not isinstance(target, CloudsDataModule):
            kind = kind_of(target)
            target = CloudsDataModule(
                source, target, held_out=own.held_out, choice=own._choice(), keep=getattr(own, "keep", None)
            )
        target.setup()
        data = copy(target)
        data.batch_size, data.steps_per_epoch, data.seed = own.batch_size, own.eval_every, own.seed
        with self._running(run) as folder:
            folder.record.columns, folder.record.kind = data.columns, kind
            module = own.build_module(data.schema.dim, **own._module_arguments_for(data))
            held = None if data.source is None else data.source.held_out, data.target.held_out
            pictures = SamplePictures(*held, decoder, (decoder_range[0], decoder_range[1]))
            pictures.images(module)  # a decoder that does not fit fails now
            monitor, threads = DistanceMonitor(*held, data.target.train), torch.get_num_threads()
            job = partial(own._train, folder, data, module, [monitor, pictures] if folder.is_logged else [monitor])
            ranks = own.devices * own.num_nodes
            starts_ranks = run is None and ranks > 1 and not is_launched()
            with other_ranks(job, ranks) if starts_ranks else nullcontext():
                trainer = job()
            self.module_, self.report_ = module.to(trainer.strategy.root_device).eval(), None
            if is_first_rank():
                torch.set_num_threads(threads)
                own._finish(folder, data, module, trainer, monitor, pictures)
                self._take(folder.folder, module)
        return self

    def _train(self, run: RunFolder, data: CloudsDataModule, module: Any, callbacks: list[Any]) -> Trainer:
        split: dict[str, Any] = {side: rows.numpy() for side, rows in data.held_out_rows.items()}
        run.at_begin("held_out.npz", lambda path: np.savez(path, **split))
        run.settle(self._as_flags())
        callbacks = [*([] if self.no_essf else [ESSFCallback()]), *callbacks]
        options = copy(self)
        options.steps = self._most_steps
        return train(run, options, module, data, callbacks, data.steps_per_epoch or 1)

    def _finish(
        self,
        run: RunFolder,
        data: CloudsDataModule,
        module: Any,
        trainer: Trainer,
        monitor: DistanceMonitor,
        pictures: SamplePictures,
    ) -> None:
        if trainer.global_step < trainer.max_steps:
            say(f"Stopped at step {trainer.global_step}, as validation had stopped improving.")
        results = {
            "demo_data": getattr(data, "is_demo", False),
            "kinds": module.schema.all_kinds,
            **rate_results(module, trainer),
        }
        results |= monitor.measure(module)
        self._save_outputs(run, data, module)
        run.save_figure("clouds.png", pictures.clouds(module))
        if (images := pictures.images(module)) is not None:
            run.save_image("images.png", images)
        with in_eval_mode(module):
            report = measured(data, module, self._held_out_inputs(data, module))
        run.save_arrays(POINTS, **report.points)
        for logger in trainer.loggers:
            report.log(logger, trainer.global_step)
        run.finish(data.name, results | report.summary(), str(report))
