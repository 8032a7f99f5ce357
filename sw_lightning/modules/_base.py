"""What all modules share: a seed, a divergence guard, and checkpoints that hold only plain values."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from sw_lightning._checks import check_count
from sw_lightning.modules._guard import DivergenceGuard, all_finite

CHECKPOINT_FORMAT = 1
_KEY = "sw_lightning"


class GuardedModule(LightningModule):
    def __init__(self, seed: int | None, on_divergence: str) -> None:
        super().__init__()
        if seed is not None:
            check_count("seed", seed, 0)
        self.seed = int(torch.randint(2**62, ())) if seed is None else int(seed)
        self._guard = DivergenceGuard(on_divergence)
        self._own_objects: list[str] = []
        # Whatever else a resumed run needs, as plain numbers.
        self._progress: dict[str, Any] = {}

    @property
    def back_offs(self) -> int:
        """How often the run began to diverge, and went back to good weights at a lower rate."""
        return self._guard.back_offs

    def _keep_settings(self, **settings: Any) -> None:
        """Record the arguments that rebuild this module from a checkpoint."""
        self.hparams.update(_plain({**settings, "seed": self.seed}))

    def _weights(self) -> dict[str, Tensor]:
        """The live tensors that training changes."""
        return {name: value.detach() for name, value in (*self.named_parameters(), *self.named_buffers())}

    def _total_steps(self) -> float:
        return self.trainer.estimated_stepping_batches

    def on_fit_start(self) -> None:
        self.seed = self.trainer.strategy.broadcast(self.seed)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not all_finite(self._weights()):
            # The checkpoint's tensors are views of the live ones, so this mends them too.
            self._guard.recover(self._weights(), self.global_step, "the weights are no longer finite")
        checkpoint[_KEY] = {
            "format": CHECKPOINT_FORMAT,
            "module": self._kind(),
            "own_objects": self._own_objects,
            "seed": self.seed,
            "guard": self._guard.state_dict(),
            "progress": dict(self._progress),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(_KEY, {})
        if saved.get("module") != self._kind():
            raise ValueError(f"this is a checkpoint of {saved.get('module', 'another program')}, not of {self._kind()}")
        if saved["format"] > CHECKPOINT_FORMAT:
            raise ValueError(
                f"the checkpoint has format {saved['format']}, and this version reads up to {CHECKPOINT_FORMAT}; "
                "upgrade sw-lightning"
            )
        for name in saved["own_objects"]:
            if name not in self._own_objects:
                raise ValueError(
                    f"this checkpoint was trained with your own {name}, and checkpoints hold no code; "
                    f"pass it again, as in load_from_checkpoint(path, {name}=...)"
                )
        self.seed = saved["seed"]
        self._guard.load_state_dict(saved["guard"])
        self._progress = dict(saved["progress"])

    def _kind(self) -> str:
        return next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith(f"{_KEY}."))


def _plain(value: Any) -> Any:
    """NumPy scalars would stop a checkpoint from loading with ``weights_only=True``."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.item() if hasattr(value, "item") and not isinstance(value, Tensor) else value
