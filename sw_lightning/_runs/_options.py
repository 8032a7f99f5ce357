"""Settings that name a device, a size or an object."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

# Parsed flags or an estimator. Their attributes are only known at run time.
Options = Any


def chosen_device(options: Options) -> str:
    if options.accelerator == "cuda" and not torch.cuda.is_available():
        raise ValueError("--accelerator cuda was given, but torch finds no GPU; leave the flag out to use the CPU")
    return "cuda" if options.accelerator != "cpu" and torch.cuda.is_available() else "cpu"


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
