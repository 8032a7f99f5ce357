"""Settings that name a device, a size or an object, and the arguments that they give a module."""

import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from sw_lightning._common.checks import check_share, choose
from sw_lightning.settings import LossSettings, OnDevice, RateSettings
from sw_lightning.slicers import Slicer, register_slicer

_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def chosen_device(settings: OnDevice) -> str:
    """The type of device: "cpu", "cuda" or "mps". Apple's MPS is used only when it, or "gpu", is asked for."""
    accelerator = choose("accelerator", settings.accelerator, ("auto", "cpu", "gpu", "cuda", "mps"))
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return "cuda"
    if accelerator in ("gpu", "mps") and torch.backends.mps.is_available():
        return "mps"
    if accelerator not in ("auto", "cpu"):
        raise ValueError(
            f"--accelerator {accelerator} was given, but torch finds no GPU; leave the flag out to use the CPU"
        )
    return "cpu"


def check_fits(what: str, values: int) -> None:
    """Refuse at once what would exhaust the memory only later, when the folder has been changed."""
    if hasattr(os, "sysconf") and 4 * values > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise ValueError(
            f"{what} needs about {4 * values / 2**30:,.0f} GiB of memory, "
            f"and this machine has {memory / 2**30:.0f}; make it smaller"
        )


def import_object(name: str) -> Any:
    """Import ``module:attribute``, from the working directory too."""
    module, _, attribute = name.rpartition(":")
    if not module:
        raise ValueError(f"{name!r} must have the form module:name")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(import_module(module.removesuffix(".py")), attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {name}: {error}; run from the folder that holds the module") from error


def optimizer_arguments(settings: RateSettings, nesterov: bool = False) -> dict[str, Any]:
    """``optimizer`` or ``momentum`` for a module, as far as the settings give them."""
    momentum = settings.momentum
    if momentum is not None:
        check_share("--momentum", momentum)
    if settings.optimizer is None:
        return {} if momentum is None else {"momentum": momentum}
    kind = _OPTIMIZERS[choose("optimizer", settings.optimizer, _OPTIMIZERS)]
    if kind is torch.optim.SGD:
        return {"optimizer": partial(kind, momentum=momentum or 0.0, nesterov=nesterov and bool(momentum))}
    return {"optimizer": partial(kind, betas=(0.9 if momentum is None else momentum, 0.999))}


def loss_arguments(settings: LossSettings) -> dict[str, Any]:
    """The arguments that all SW modules take."""
    if isinstance(settings.slicer, str) and ":" in settings.slicer:
        found = import_object(settings.slicer)
        if not (isinstance(found, type) and issubclass(found, Slicer)):
            raise ValueError(f"{settings.slicer} is not a subclass of sw_lightning.Slicer; name the slicer's class")
        register_slicer(settings.slicer, found)
    names = ("slicer", "slicer_options", "num_slices", "p", "root", "lr", "seed")
    return {name: value for name in names if (value := getattr(settings, name)) is not None}
