"""The estimators that train a network: their job, from rows to a report."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Self

import pandas as pd
import torch
from lightning.pytorch import Callback
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from sw_lightning._common.checks import check_count
from sw_lightning._common.modes import in_eval_mode
from sw_lightning._common.names import is_frame
from sw_lightning._common.progress import showing_progress
from sw_lightning._common.settings import converted
from sw_lightning._runs._arguments import check_fits, chosen_device, loss_arguments, optimizer_arguments
from sw_lightning._runs._cluster import is_launched
from sw_lightning._runs._messages import is_first_rank, say
from sw_lightning._runs._run import Run, summary_of
from sw_lightning._runs._training import rate_results, resolve_devices, train
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.estimators._base import Estimator, Transformer, kind_of
from sw_lightning.estimators._data import TrainingData
from sw_lightning.estimators._measuring import measured
from sw_lightning.estimators._workers import beside_users_group, other_ranks
from sw_lightning.files import Points
from sw_lightning.modules import Method, ResidualTranslator, SWGenerator
from sw_lightning.reports import POINTS
from sw_lightning.settings import NetworkSettings, SynthesizerSettings, TrainerSettings, TranslatorSettings
from sw_lightning.slicers import make_slicer
from sw_lightning.tables import as_fitted
from sw_lightning.trained import moved_by

_OUTPUTS = ("clouds.png", "images.png", "held_out.npz", POINTS)


class NetworkEstimator(NetworkSettings, Estimator):
    module_type: ClassVar[Any]
    picture = "clouds.png"

    def _method(self, rows: float = math.inf) -> Method:
        """With its effort, for that many training rows in the smaller cloud."""
        method = self.module_type.method_for(self.preset)
        slicer = loss_arguments(self).get("slicer", method.slicer)
        options = self.slicer_options if isinstance(slicer, str) else None
        return method.for_slicer(make_slicer(slicer, **options or {})).with_effort(self._effort(), rows)

    def _effort(self) -> float:
        default = self.module_type.method_for(self.preset).default_effort(chosen_device(self), self.ranks)
        return default if self.effort is None else self.effort

    def resolve_defaults(self, rows: float = math.inf, dim: int | None = None) -> Self:
        """An unfitted copy, in which the preset has filled in all that was left to it, for data of that size."""
        resolved = clone(self)
        method = self._method(rows)
        if not isinstance(self.preset, Method):
            resolved.preset = method.name
        defaults: dict[str, Any] = {"slicer": method.slicer, "batch_size": method.batch_size, "effort": self._effort()}
        if dim is not None or not callable(method.hidden):
            defaults["hidden"] = method.hidden_widths(dim or 0)
        # Where validation rows decide, no number stands in the settings: a given one would be obeyed.
        if method.stopping.patience is None:
            defaults["steps"] = method.steps
        steps = method.steps if self.steps is None else self.steps
        check_count("--steps", steps)
        defaults["eval_every"] = max(steps // 10, min(steps, 50))
        resolved.set_params(**{name: value for name, value in defaults.items() if getattr(self, name) is None})
        check_count("--seed", resolved.seed, 0)
        check_count("--eval-every", resolved.eval_every)
        check_count(f"--batch-size, which {self.ranks} device(s) share,", resolved.batch_size, 2 * self.ranks)
        return resolved

    def build_module(self, dim: int, **arguments: Any) -> Any:
        """The untrained LightningModule for rows of ``dim`` columns, for a Trainer of your own.

        It seeds torch. ``arguments`` go to the module, and replace the estimator's.
        """
        resolved: Any = self.resolve_defaults(dim=dim)
        hidden = resolved.hidden
        widths = [dim, *hidden, dim]
        check_fits(f"--hidden {list(hidden)}", 4 * sum(a * b for a, b in pairwise(widths)))
        check_fits(f"--batch-size {resolved.batch_size}", 4 * resolved.batch_size // self.ranks * sum(widths[1:]))
        settings = loss_arguments(resolved) | optimizer_arguments(resolved, nesterov=True) | self._module_arguments()
        settings |= {"preset": resolved.preset, "patience": self.patience, "effort": resolved.effort}
        if resolved.steps is None and self.patience is None:
            settings["patience"] = self._method().stopping.patience
        if self.optimizer and self.lr == "auto":
            settings["schedule"] = True
        torch.default_generator.manual_seed(self.seed)
        return self.module_type(dim, hidden, **settings | arguments)

    def _module_arguments(self) -> dict[str, Any]:
        raise NotImplementedError

    def read(self, clouds: dict[str, Points] | CloudsDataModule) -> TrainingData:
        """The rows of a fit, from its "source" and "target" or from a datamodule."""
        if isinstance(clouds, CloudsDataModule):
            return TrainingData.of_datamodule(clouds, self)
        return TrainingData.read(clouds, self)

    def _fit(self, clouds: dict[str, Points] | CloudsDataModule) -> Self:
        started = time.perf_counter()
        self.resolve_defaults()  # a bad argument fails before the data is read
        with self._leaving_no_trace(), beside_users_group(self.ranks) as has_group:
            data = self.read(clouds)
            flags, results = self.train(data, has_group=has_group)
            self._saves = is_first_rank()
        self._fitted_to = "array" if isinstance(clouds, CloudsDataModule) else kind_of(clouds["target"])
        self.summary_ = summary_of(self.recipe, data.name, results, data.schema.columns, started, flags)
        if self.report_ is not None:
            say(f"\nData: {data.name}\n{self.report_}")
        return self

    def train(
        self, data: TrainingData, run: Run | None = None, callbacks: Sequence[Callback] = (), has_group: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Set ``module_`` and ``report_``, and return the settings that were used and the results for a summary.

        Only a command gives a ``run``, which then gets logs and checkpoints. Ranks after the first get no report.
        """
        resolved = clone(self)
        resolve_devices(resolved, follows_launcher=not has_group)
        resolved = resolved.resolve_defaults(min(len(split.train) for split in data.splits.values()), data.schema.dim)
        if resolved._method().gpu_effort != 1:
            say(f"The effort is {resolved.effort:g}. A higher --effort takes longer, for a better map.")
        if run is not None:
            run.settings |= resolved.flags()
        steps = converted(resolved, TrainerSettings, steps=resolved.steps or self._method().steps)
        loaders = data.datamodule(batch_size=resolved.batch_size, steps_per_epoch=resolved.eval_every, seed=self.seed)
        with self._leaving_no_trace():
            covariates = {"keep": data.schema.covariates} if data.schema.covariates else {}
            module = resolved.build_module(data.schema.dim, **covariates)
            module.map.columns, module.map.table_schema = data.schema.columns, asdict(data.schema)
            module.learner.limits = data.schema.limits
            rows = data.source and data.source.held_out, data.target.held_out, data.target.train
            monitor = DistanceMonitor(*rows, every_n_epochs=1)
            callbacks = [monitor, *callbacks] if self.no_essf else [ESSFCallback(), monitor, *callbacks]
            job = partial(train, module, loaders, steps, callbacks, run, resolved.eval_every, self.progress)
            threads = torch.get_num_threads()
            starts_ranks = run is None and steps.ranks > 1 and not (has_group or is_launched())
            with other_ranks(job, steps.ranks) if starts_ranks else nullcontext():
                trainer = job()
            torch.set_num_threads(threads)
            self.module_ = module.to(trainer.strategy.root_device).eval()
            self.report_ = None
            self._after_fit()
            if not is_first_rank():
                return resolved.flags(), {}
            if trainer.global_step < trainer.max_steps:
                say(f"Stopped at step {trainer.global_step}, as the validation rows promised no more gain.")
            results = {"demo_data": data.is_demo, "kinds": data.schema.all_kinds, **rate_results(module, trainer)}
            started = time.perf_counter()
            results |= monitor.measure(module)
            with in_eval_mode(module), showing_progress(self.progress):
                self.report_ = measured(data, module.learner)
            results["phase_seconds"] = module.learner.seconds | {"report": time.perf_counter() - started}
            for logger in trainer.loggers:
                self.report_.log(logger, trainer.global_step)
        return resolved.flags(), results | self.report_.summary()


@dataclass(kw_only=True, eq=False, repr=False)
class Translator(TranslatorSettings, Transformer, NetworkEstimator):
    """Learns to move rows of a source so that they look like a target's. It is the command ``translate`` as an object.

    Its arguments are those of ``TranslatorSettings``, which are that command's flags. With the same rows and seed, both
    give the same map.

    Attributes:
        module_: After ``fit``, the trained ``ResidualTranslator``.
        report_: Its ``Report`` on the held-out rows.
        summary_: What the run's ``summary.json`` holds.
    """

    recipe = "translate"
    outputs = ("translated.npy", *_OUTPUTS)
    module_type = ResidualTranslator

    def fit(self, source: Points | CloudsDataModule, target: Points | None = None) -> Self:
        """Train, and measure the result on held-out rows. It writes no file.

        Args:
            source: An array, a tensor, a DataFrame or a file, of shape (n, d). It may also be a ``CloudsDataModule``
                with both clouds, whose own split is then used.
            target: The same, of shape (m, d). Named columns are matched by name.
        """
        if isinstance(source, CloudsDataModule) and target is None:
            return self._fit(source)
        if isinstance(source, CloudsDataModule) or target is None:
            raise ValueError("give fit a source and a target, or one CloudsDataModule that holds both")
        self._fit({"source": source, "target": target})
        if is_frame(source):
            self._note_columns(source.columns)  # type: ignore[union-attr]
        return self

    def transform(self, rows: Points) -> Any:
        """Translate rows (n, d). They come back as the same kind, and a DataFrame keeps its index and other columns."""
        encoded = self._encoded(rows := self._in_fitted_order(rows))
        return self.schema_.decode(moved_by(self.module_.map, self.schema_, encoded), encoded, rows)

    def _module_arguments(self) -> dict[str, Any]:
        return {"shares": self.shares}


@dataclass(kw_only=True, eq=False, repr=False)
class Synthesizer(SynthesizerSettings, NetworkEstimator):
    """Learns to draw new rows like given ones. It is the command ``generate`` as an object.

    Its arguments are those of ``SynthesizerSettings``. Its attributes are as for ``Translator``, and its ``module_`` is
    an ``SWGenerator``.
    """

    recipe = "generate"
    outputs = ("samples.npy", *_OUTPUTS)
    module_type = SWGenerator

    def fit(self, rows: Points | CloudsDataModule, y: None = None) -> Self:
        """Train on an array, a tensor, a DataFrame or a file of shape (m, d), and measure on held-out rows."""
        return self._fit(rows if isinstance(rows, CloudsDataModule) else {"target": rows})

    def resolve_defaults(self, rows: float = math.inf, dim: int | None = None) -> Self:
        check_count("--samples", self.samples)
        check_fits(f"--samples {self.samples}", 16 * self.samples)
        return super().resolve_defaults(rows, dim)

    def sample(self, count: int, seed: int | None = None) -> Any:
        """Draw ``count`` rows, as the kind that was fitted to. A file with named columns gives a DataFrame.

        A DataFrame has every column but ids and free text, with whole counts, known categories and missing values.
        With no ``seed``, each call gives new rows, from a stream that the estimator's own seed began.
        """
        check_is_fitted(self)
        generator = self._stream if seed is None else torch.Generator().manual_seed(seed)
        schema = self.schema_
        features = self.module_.sample(count, generator).cpu()
        if self._fitted_to == "tensor":
            return features
        if not (self._fitted_to == "frame" or (self._fitted_to == "file" and schema.columns)):
            return features.numpy()
        if schema.category_sampler is None:
            return pd.DataFrame(features.numpy(), columns=schema.columns)
        return as_fitted(schema.whole_rows(features, generator), schema.category_sampler)

    def save_report(self, run: Run) -> None:
        super().save_report(run)
        run.save_array("samples.npy", self.module_.sample(self.samples, torch.Generator().manual_seed(self.seed)))

    def _after_fit(self) -> None:
        self._stream = torch.Generator().manual_seed(self.seed)

    def _module_arguments(self) -> dict[str, Any]:
        return {"noise_dim": self.noise_dim}
