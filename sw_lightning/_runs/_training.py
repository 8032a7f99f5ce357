"""The Trainer of the recipes: devices, a progress bar, logs and checkpoints."""

import inspect
import io
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

from sw_lightning._common.checks import check_count
from sw_lightning._common.paths import replacing
from sw_lightning._runs import _cluster as cluster
from sw_lightning._runs._files import CHECKPOINT
from sw_lightning._runs._logging import logger_maker
from sw_lightning._runs._messages import is_first_rank, say
from sw_lightning._runs._options import Options, chosen_device
from sw_lightning._runs._run import RunFolder
from sw_lightning.formats import CHECKPOINT_KEY
from sw_lightning.modules import SWModule

_LOG_EVERY = 10
_STOPPED = "Stopped. Add --resume to go on from the last checkpoint."
_LOST_RANK = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


def settle_devices(options: Options) -> None:
    """Check the devices, and say which are used."""
    check_count("--devices", options.devices)
    check_count("--num-nodes", options.num_nodes)
    cluster.follow_launcher(options)
    if chosen_device(options) == "cuda":
        if options.devices > torch.cuda.device_count() and not cluster.is_launched():
            say(f"--devices {options.devices} was given, but this machine has {torch.cuda.device_count()} GPU(s).")
            options.devices = torch.cuda.device_count()
        say(f"Running on {options.devices} x {torch.cuda.get_device_name()}.")
    else:
        reason = "No GPU was found. " if options.accelerator == "auto" else ""
        ranks = options.devices * options.num_nodes
        say(f"{reason}Running on {'the CPU' if ranks == 1 else f'{ranks} CPU processes'}.")


def bare_trainer(run: RunFolder, options: Options, callbacks: Sequence[Callback], **settings: Any) -> Trainer:
    """A Trainer that writes and shows nothing, unless ``settings`` say so."""
    check_count("--steps", options.steps)
    device, ranks = chosen_device(options), options.devices * options.num_nodes
    return Trainer(
        accelerator=device,
        devices=options.devices,
        num_nodes=options.num_nodes,
        strategy=_ddp(DDPStrategy if run.owns_process else _StartedRanks) if ranks > 1 else "auto",
        sync_batchnorm=device == "cuda" and ranks > 1,
        max_steps=options.steps,
        max_epochs=-1,
        limit_val_batches=0,
        callbacks=[*callbacks, *[_PromptTermination()] * run.owns_process],
        enable_progress_bar=False,
        enable_model_summary=False,
        # Under SLURM, Lightning would load any hpc_ckpt file that it finds in this folder.
        default_root_dir=(run.folder / CHECKPOINT).parent,
        plugins=[_AtomicCheckpoints(), *filter(None, [cluster.environment()])],
        **{"logger": False, "enable_checkpointing": False, "log_every_n_steps": _LOG_EVERY, **settings},
    )


class _StartedRanks(DDPStrategy):
    """The ranks are running already. A launcher would make Lightning refuse a notebook."""

    def _configure_launcher(self) -> None:
        pass


def _ddp(kind: type[DDPStrategy]) -> DDPStrategy:
    """Only rank 0's batch-norm statistics are ever used, so they need not be sent at every step."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return kind(forward_sync_buffers=False) if renamed else kind(broadcast_buffers=False)


def fit(
    trainer: Trainer, module: LightningModule, data: LightningDataModule | None, checkpoint: Path | None = None
) -> None:
    try:
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as stop:  # Lightning's answer to Ctrl-C, which would end a notebook's kernel
        raise stop.__context__ if isinstance(stop.__context__, KeyboardInterrupt) else stop from None
    except RuntimeError as error:
        if _LOST_RANK.search(str(error)):
            raise OSError(f"{_lost_rank(trainer)}; any message of its own is above") from error
        _kill_other_ranks(trainer)
        raise
    except (ValueError, OSError, MemoryError):
        # The other ranks would wait, and then bury this message under their lost connections.
        _kill_other_ranks(trainer)
        raise


def _lost_rank(trainer: Trainer) -> str:
    """The first rank knows how the processes that it started have ended."""
    ended = []
    for rank, process in enumerate(getattr(trainer.strategy.launcher, "procs", []), trainer.global_rank + 1):
        with suppress(subprocess.TimeoutExpired):
            ended.append((process.wait(1), rank))
    _kill_other_ranks(trainer)
    if not ended:
        return f"rank {trainer.global_rank} lost its connection to another rank of this job"
    code, rank = min(ended)
    if code >= 0:
        return f"rank {rank} stopped with status {code}"
    return f"rank {rank} was killed by signal {-code}, as happens when memory runs out"


def _kill_other_ranks(trainer: Trainer) -> None:
    if trainer.strategy.launcher is not None and is_first_rank():
        trainer.strategy.launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has no SIGKILL


class _PromptTermination(Callback):
    """On SIGTERM, Lightning starts a broadcast that can cross the loss's collectives and hang. So ranks just exit."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def stop(*_: Any) -> None:
            _kill_other_ranks(trainer)
            say(_STOPPED)
            os._exit(128 + signal.SIGTERM)

        if trainer.world_size > 1:
            signal.signal(signal.SIGTERM, stop if trainer.is_global_zero else signal.SIG_DFL)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt | SIGTERMException):
            say(_STOPPED)


def train(
    run: RunFolder,
    options: Options,
    module: LightningModule,
    data: LightningDataModule | None,
    callbacks: Sequence[Callback],
    epoch: int = _LOG_EVERY,
) -> Trainer:
    """Begin the run, or go on with it. A checkpoint is written after every ``epoch`` batches."""
    check_count("--steps", options.steps)
    make_logger = logger_maker(run.logger)
    resuming = run.resumed and (run.folder / CHECKPOINT).exists()
    if resuming:
        step, has_finished = _saved_step(run.folder / CHECKPOINT, options.steps)
        say(f"Resuming from step {step}.")
    elif run.resumed:
        say("The run stopped before its first checkpoint, so it starts again.")
    run.begin()
    if is_first_rank():
        run.claim(CHECKPOINT)
    trainer = bare_trainer(
        run,
        options,
        [*callbacks, *[_Progress()] * getattr(options, "progress", True), _LastCheckpoint(run.folder / CHECKPOINT)],
        logger=make_logger(run.folder),
        enable_checkpointing=True,
        log_every_n_steps=min(_LOG_EVERY, epoch),
    )
    if resuming and has_finished:  # validation ended it, and the run was then killed while it wrote its results
        trainer.fit_loop.epoch_loop.max_steps = step
    fit(trainer, module, data, run.folder / CHECKPOINT if resuming else None)
    return trainer


def rate_results(module: SWModule, trainer: Trainer) -> dict[str, Any]:
    dimensions = [one.effective_dim for one in trainer.callbacks if hasattr(one, "effective_dim")]  # type: ignore[attr-defined]
    return {
        "steps": trainer.global_step,
        "effective_dim": next(iter(dimensions), None),
        "lr": module.base_lr,
        "effective_lr": module.effective_lr,
        "back_offs": module.back_offs,
    }


def _saved_step(checkpoint: Path, steps: int) -> tuple[int, bool]:
    try:
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True)
        step, progress = saved["global_step"], saved[CHECKPOINT_KEY]["progress"]
    except (RuntimeError, OSError, KeyError, pickle.UnpicklingError) as error:
        raise ValueError(f"{checkpoint} is damaged; restore it, or start again with --overwrite") from error
    if step > steps:
        raise ValueError(f"the run is already at step {step}, past --steps {steps}; give more steps")
    return step, progress.get("finished_within") == steps


class _AtomicCheckpoints(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as partial:
            torch.save(checkpoint, packed := io.BytesIO())  # torch would hide a full disk behind an error of its own
            partial.write_bytes(packed.getbuffer())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        """Before version 2.6, Lightning would unpickle anything."""
        return torch.load(path, map_location="cpu", weights_only=True)


class _LastCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        self._path = path

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(self._path, weights_only=False)


class _Progress(Callback):
    """One bar over all updates. Lightning's own counts batches, epoch by epoch."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar: Any = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._bar is None:  # after the first batch's messages
            self._bar = tqdm(
                total=trainer.max_steps,
                initial=trainer.global_step,
                unit="step",
                disable=not trainer.is_global_zero,
                mininterval=0.2 if sys.stderr.isatty() else 10,
            )
        if self._bar.update(trainer.global_step - self._bar.n):
            metrics = trainer.callback_metrics
            self._bar.set_postfix(
                {name: f"{metrics[name]:.3g}" for name in ("loss", "sw2", "w2") if name in metrics}, False
            )

    def on_train_end(self, *_: Any) -> None:
        if getattr(self, "_bar", None) is not None:
            self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end()
