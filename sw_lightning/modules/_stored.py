"""What a module keeps in checkpoints besides its weights: plain values only, so that they load safely."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import lightning
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from sw_lightning._common.checks import check_count
from sw_lightning._common.spawned import ReturnsResults
from sw_lightning.formats import CHECKPOINT_KEY, FORMAT, migrate_checkpoint
from sw_lightning.rates import DivergenceGuard, RateController

# These matter only to training, so a checkpoint that was made with them still predicts without.
_FOR_TRAINING = ("optimizer", "scheduler", "features")


@dataclass
class Progress:
    batches: int = 0
    measured_at: int = -1
    converged: bool = False
    stuck: bool = False
    finished_within: int | None = None
    marks: dict[str, float] = field(default_factory=dict)


class StoredModule(LightningModule, ReturnsResults):
    def __init__(self, seed: int | None, on_divergence: str) -> None:
        super().__init__()
        if seed is not None:
            check_count("seed", seed, 0)
        self.seed = int(torch.randint(2**62, ())) if seed is None else int(seed)
        self._guard = DivergenceGuard(on_divergence)
        self.controller = RateController(guard=self._guard)
        self._own_objects: list[str] = []
        self._progress = Progress()
        self._expect_results()

    def _keep_settings(self, **settings: object) -> None:
        """Record the arguments that rebuild this module from a checkpoint."""
        self.hparams.update({name: _plain(value) for name, value in {**settings, "seed": self.seed}.items()})

    def _weights(self) -> dict[str, Tensor]:
        """The live tensors that training changes."""
        return {name: value.detach() for name, value in (*self.named_parameters(), *self.named_buffers())}

    def _own_names(self) -> dict[str, str]:
        """For the logs: what the user gave that no setting can describe."""
        return {}

    def on_fit_start(self) -> None:
        self.seed = self.trainer.strategy.broadcast(self.seed)
        if not self._log_hyperparams:  # a subclass that calls save_hyperparameters has Lightning log them
            for logger in self.loggers:
                logger.log_hyperparams(_loggable({**self._own_names(), **self.hparams}))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The checkpoint's tensors are views of the live ones, so this mends them too.
        if not self.controller.mend(self._weights(), self.global_step):
            for optimizer in checkpoint.get("optimizer_states", []):
                optimizer["state"] = {}
        checkpoint[CHECKPOINT_KEY] = self._stored()

    def _stored(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "module": self._kind(),
            "own_objects": self._own_objects,
            "seed": self.seed,
            "controller": self.controller.state_dict(),
            "progress": asdict(self._progress),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        kind = checkpoint.get(CHECKPOINT_KEY, {}).get("module", "another program")
        if kind != self._kind():
            raise ValueError(f"this is a checkpoint of {kind}, not of {self._kind()}")
        migrate_checkpoint(checkpoint)
        resuming = self._trainer is not None and self.trainer.state.fn == "fit"
        for name in checkpoint[CHECKPOINT_KEY]["own_objects"]:
            if name not in self._own_objects and (resuming or name not in _FOR_TRAINING):
                raise ValueError(
                    f"this checkpoint was trained with your own {name}, and checkpoints hold no code; "
                    f"pass it again, as in load_from_checkpoint(path, {name}=...)"
                )
        self._take_results(checkpoint[CHECKPOINT_KEY])

    def _take_results(self, results: dict[str, Any]) -> None:
        self.seed = results["seed"]
        self._progress = Progress(**results["progress"])
        self.controller.load_state_dict(results["controller"])

    def as_checkpoint(self) -> dict[str, Any]:
        """What ``load_from_checkpoint`` needs, with no Trainer. It holds no optimiser, so it cannot be resumed."""
        weights = {name: value.cpu() for name, value in self.state_dict().items()}
        return {
            "pytorch-lightning_version": lightning.__version__,
            "hyper_parameters": dict(self.hparams),
            "state_dict": weights,
            CHECKPOINT_KEY: self._stored(),
        }

    def teardown(self, stage: str) -> None:
        self.controller.detach()
        if stage == "fit":
            self._send_results(self.trainer, self._stored)

    def _kind(self) -> str:
        return next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("sw_lightning."))

    def __getstate__(self) -> dict[str, Any]:
        return self._with_origin(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._expect_results()


def _plain(value: object) -> object:
    """NumPy scalars would stop a checkpoint from loading with ``weights_only=True``."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "item") and not isinstance(value, Tensor):
        return value.item()
    return value


def _loggable(settings: Mapping[str, object]) -> dict[str, object]:
    """Settings without the data that some modules keep among them, and with keys that any logger takes."""
    return {
        re.sub(r"[^\w.\- ]", "_", name): _loggable(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if not isinstance(value, Tensor) and name != "source_labels"
    }
