"""The flags that recipes share."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from sw_lightning.slicers import Slicer, register_slicer, slicer_names

# Parsed flags. Their attributes are only known at run time.
Options = Any


def base_parser(name: str, description: str | None, *, accelerator: bool = True) -> ArgumentParser:
    parser = ArgumentParser(prog=f"sw-lightning {name}", description=description, print_config=None)
    parser.add_argument("--config", action="config", help="a YAML file of settings, such as a run's config.yaml")
    parser.add_argument("--out", type=str | None, help=f"the run's folder; by default a new one under runs/{name}")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    parser.add_argument("--seed", type=int, default=0, help="chooses everything that is random")
    if accelerator:
        parser.add_argument("--accelerator", choices=["auto", "cpu", "cuda"], default="auto", help="auto prefers a GPU")
    return parser


def add_training_flags(parser: ArgumentParser, steps: int | None, *, rate: bool = True) -> None:
    parser.add_argument("--steps", type=int | None, default=steps, help="the most updates")
    if rate:
        parser.add_argument("--lr", type=float | str, default="auto", help="auto, or a number")
    parser.add_argument("--devices", type=int, default=1, help="GPUs on each node, or CPU processes if there is none")
    parser.add_argument("--num-nodes", type=int, default=1, help="machines, under torchrun or SLURM")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out, or with the latest one")


def add_slicer_flags(parser: ArgumentParser, default: str | None = "sw") -> None:
    names = f"{', '.join(slicer_names())}, or your own as module:Class"
    parser.add_argument("--slicer", type=str | None, default=default, help=names)
    parser.add_argument("--slicer-options", type=dict[str, Any] | None, help="its arguments, as in '{kappa: 10}'")
    add_loss_flags(parser)


def add_loss_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--num-slices", type=int, default=50, help="directions for each update")
    parser.add_argument("--p", type=float, default=2.0, help="the cost's order")
    parser.add_argument("--root", action="store_true", help="descend SW_p, not SW_p^p")
    parser.add_argument("--no-essf", action="store_true", help="make a given rate the raw rate, not a base rate")


def add_labelled_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--download", action="store_true", help="fetch a named data set if it is missing")
    parser.add_argument("--image-size", type=int | None, help="the side that a folder's pictures are resized to")


def loss_arguments(options: Options) -> dict[str, Any]:
    """The arguments that all SW modules take."""
    if ":" in options.slicer:
        found = import_object(options.slicer)
        if not (isinstance(found, type) and issubclass(found, Slicer)):
            raise ValueError(f"{options.slicer} is not a subclass of sw_lightning.Slicer; name the slicer's class")
        register_slicer(options.slicer, found)
    return {name: options[name] for name in ("slicer", "slicer_options", "num_slices", "p", "root", "lr", "seed")}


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
