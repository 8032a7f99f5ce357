"""The callback that a recipe trains under, and the rates that its summary gives."""

from typing import Any

from lightning.pytorch import Trainer

from sw_lightning._runs._options import Options
from sw_lightning.callbacks import ESSFCallback
from sw_lightning.modules import SWModule


def essf_callbacks(options: Options) -> list[ESSFCallback]:
    return [] if options.no_essf else [ESSFCallback()]


def rate_results(module: SWModule, trainer: Trainer) -> dict[str, Any]:
    callback = next((found for found in trainer.callbacks if isinstance(found, ESSFCallback)), None)  # type: ignore[attr-defined]
    return {
        "steps": trainer.global_step,
        "effective_dim": None if callback is None else callback.effective_dim,
        "lr": module.base_lr,
        "effective_lr": module.effective_lr,
        "back_offs": module.back_offs,
    }
