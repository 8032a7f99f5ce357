"""The Trainer of the recipes: devices, a progress bar, logs and checkpoints."""

import inspect
import os
import re
import signal
import subprocess
import tempfile
import uuid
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

from sw_lightning._common.checks import check_count
from sw_lightning._common.progress import bar, showing_progress
from sw_lightning._runs import _cluster as cluster
from sw_lightning._runs._arguments import chosen_device
from sw_lightning._runs._logging import logger_maker
from sw_lightning._runs._messages import is_first_rank, say
from sw_lightning._runs._run import FOLDER_VARIABLE, Run
from sw_lightning.formats import CHECKPOINT, CHECKPOINT_KEY, read_checkpoint
from sw_lightning.modules import SWModule
from sw_lightning.rates import DivergenceError
from sw_lightning.settings import TrainerSettings

READY = b"ready\n"
READY_VARIABLE = "SW_LIGHTNING_READY_PIPE"
_LOG_EVERY = 10
_STOPPED = "Stopped. Add --resume to go on from the last checkpoint."
_LOST_RANK = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


def resolve_devices(settings: TrainerSettings, follows_launcher: bool = True) -> None:
    """Check the devices, and say which are used."""
    device = chosen_device(settings)
    present = torch.cuda.device_count() if device == "cuda" else 1
    if isinstance(settings.devices, Sequence):
        chosen = list(settings.devices)
        if not chosen or len(set(chosen)) < len(chosen) or (device != "cpu" and not set(chosen) <= set(range(present))):
            raise ValueError(f"--devices {chosen} must name different devices from 0 to {present - 1}")
        settings.devices = chosen if device == "cuda" else len(chosen)
    elif settings.devices == -1:
        settings.devices = present
    else:
        check_count("--devices", settings.devices)
    check_count("--num-nodes", settings.num_nodes)
    if follows_launcher:
        cluster.follow_launcher(settings)
    if device == "cpu":
        reason = "No GPU was found. " if settings.accelerator == "auto" else ""
        say(f"{reason}Running on {'the CPU' if settings.ranks == 1 else f'{settings.ranks} CPU processes'}.")
        return
    if isinstance(settings.devices, int) and settings.devices > present and not cluster.is_launched():
        say(f"--devices {settings.devices} was given, but this machine has {present} GPU(s).")
        settings.devices = present
    name = torch.cuda.get_device_name() if device == "cuda" else "Apple's GPU"
    say(f"Running on {settings.ranks // settings.num_nodes} x {name}.")


def bare_trainer(settings: TrainerSettings, callbacks: Sequence[Callback], run: Run | None, **more: Any) -> Trainer:
    """A Trainer that writes and shows nothing, unless ``more`` arguments say so.

    Only a command has a ``run``. Its process may be started again for the other ranks, and takes signals.
    """
    steps = settings.steps or 0
    check_count("--steps", steps)
    device = chosen_device(settings)
    if run is not None and is_first_rank():
        os.environ[FOLDER_VARIABLE] = str(run.folder)
    if run is not None and settings.ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        # Lightning would share out all the machine's cores, whatever the quota.
        torch.set_num_threads(max(1, torch.get_num_threads() * settings.num_nodes // settings.ranks))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    # Under SLURM, Lightning would load any hpc_ckpt file that it finds in this folder.
    root = Path(tempfile.gettempdir(), uuid.uuid4().hex) if run is None else (run.folder / CHECKPOINT).parent
    return Trainer(
        accelerator=device,
        devices=list(settings.devices) if isinstance(settings.devices, Sequence) else settings.devices,
        num_nodes=settings.num_nodes,
        strategy=_ddp(DDPStrategy if run else _StartedRanks) if settings.ranks > 1 else "auto",
        sync_batchnorm=device == "cuda" and settings.ranks > 1,
        max_steps=steps,
        max_epochs=-1,
        limit_val_batches=0,
        callbacks=[*callbacks, _PromptTermination()] if run else list(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=root,
        plugins=[_RunCheckpoints(run), *filter(None, [cluster.environment(settings.ranks)])],
        **{"logger": False, "enable_checkpointing": False, "log_every_n_steps": _LOG_EVERY, **more},
    )


class _StartedRanks(DDPStrategy):
    """The ranks are running already. A launcher would make Lightning refuse a notebook."""

    def _configure_launcher(self) -> None:
        pass

    def setup_distributed(self) -> None:
        """This rank now has its device. Had it failed before, the first would wait for it for half an hour."""
        if pipe := os.environ.pop(READY_VARIABLE, None):
            os.write(int(pipe), READY)
        super().setup_distributed()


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
    except DivergenceError:  # every rank has it, and a sweep goes on
        raise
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
    module: SWModule,
    data: LightningDataModule | None,
    settings: TrainerSettings,
    callbacks: Sequence[Callback],
    run: Run | None,
    epoch: int = _LOG_EVERY,
    progress: bool = True,
) -> Trainer:
    """Begin the ``run``, or go on with it, with a checkpoint after every ``epoch`` batches.

    With none, write nothing.
    """
    check_count("--steps", settings.steps or 0)
    callbacks = [*callbacks, _Progress()] if progress else callbacks
    if run is None:
        with showing_progress(progress and is_first_rank()):
            fit(trainer := bare_trainer(settings, callbacks, None), module, data)
        return trainer
    make_logger = logger_maker(run.settings["logger"])
    checkpoint = None
    finished_at = None
    if run.resumed and (run.folder / CHECKPOINT).exists():
        checkpoint = run.folder / CHECKPOINT
        finished_at = _check_resumable(checkpoint, module, settings.steps or 0)
    elif run.resumed:
        say("The run stopped before its first checkpoint, so it starts again.")
    run.begin()
    trainer = bare_trainer(
        settings,
        [*callbacks, _LastCheckpoint(run.folder / CHECKPOINT)],
        run,
        logger=make_logger(run.folder),
        enable_checkpointing=True,
        log_every_n_steps=min(_LOG_EVERY, epoch),
    )
    if finished_at is not None:  # validation ended it, and the run was then killed while it wrote its results
        trainer.fit_loop.epoch_loop.max_steps = finished_at
    with showing_progress(progress and is_first_rank()):
        try:
            fit(trainer, module, data, checkpoint)
        finally:
            with suppress(OSError):  # a full disk must not hide the error that ended the fit
                run.claim_logs()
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


def _check_resumable(checkpoint: Path, module: SWModule, steps: int) -> int | None:
    """Returns the step at which training ended, if it did so within this number of ``steps``."""
    saved = read_checkpoint(checkpoint)
    step = saved["global_step"]
    if step > steps:
        raise ValueError(f"the run is already at step {step}, past --steps {steps}; give more steps")
    if (dim := saved["hyper_parameters"].get("dim")) != module.hparams.get("dim"):
        raise ValueError(
            f"the run was trained on {dim} features, and {module.hparams['dim']} are read now; name its own with "
            "--columns"
        )
    say(f"Resuming from step {step}.")
    return step if saved[CHECKPOINT_KEY]["progress"]["finished_within"] == steps else None


class _RunCheckpoints(TorchCheckpointIO):
    def __init__(self, run: Run | None) -> None:
        self._run = run

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        assert self._run is not None
        self._run.save_checkpoint(checkpoint)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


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
            self._bar = bar("SW training", total=trainer.max_steps, initial=trainer.global_step, unit="step")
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
