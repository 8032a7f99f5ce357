"""The flags that recipes share."""

from typing import Any

from jsonargparse import ArgumentParser

from sw_lightning._runs._options import OPTIMIZERS, Options
from sw_lightning.files import ColumnChoice
from sw_lightning.slicers import slicer_names

COLUMN_FLAGS = ("columns", "ignore", "label", "encoding", "header", "use_lines", "missing", "kinds")


def base_parser(name: str, description: str | None, accelerator: bool = True) -> ArgumentParser:
    parser = ArgumentParser(prog=f"sw-lightning {name}", description=description, print_config=None)
    parser.add_argument("--config", action="config", help="a YAML file of settings, such as a run's config.yaml")
    parser.add_argument("--out", type=str | None, help=f"the run's folder; by default a new one under runs/{name}")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    parser.add_argument("--seed", type=int, default=0, help="chooses everything that is random")
    if accelerator:
        add_accelerator_flag(parser)
    return parser


def add_accelerator_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--accelerator", choices=["auto", "cpu", "cuda"], default="auto", help="auto prefers a GPU")


def add_column_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--columns", nargs="+", help="a table's features, by name or by number from 1")
    parser.add_argument("--ignore", nargs="+", help="columns to leave out")
    parser.add_argument("--label", help="the column of labels")
    parser.add_argument("--encoding", help="a text table's, such as cp1252; by default it is recognised")
    parser.add_argument("--header", type=bool | None, help="whether a first row of numbers names the columns")
    parser.add_argument("--use-lines", nargs="+", help="the lines of a text table to read, as 1-101 or may.csv=103-")


def add_missing_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--missing", nargs="+", help="values that stand for a gap, as -9999, or chol=0 for one column")


def add_kinds_flags(parser: ArgumentParser) -> None:
    add_missing_flag(parser)
    kinds = "real, non-negative, count, integer, boolean, category, time, text or id"
    parser.add_argument(
        "--kinds", nargs="+", help=f"columns' kinds in place of the inferred ones, as zip=category: {kinds}"
    )


def add_keep_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--keep", nargs="+", help="columns, such as a class or an age, in which matched rows are alike")


def column_choice(options: Options) -> ColumnChoice:
    return ColumnChoice(**{name: options.get(name) for name in COLUMN_FLAGS})


def add_encoder_flags(parser: ArgumentParser, default: str | None) -> None:
    parser.add_argument(
        "--encoder",
        type=str | None,
        default=default,
        help="for pictures: pca, or a model's Hugging Face name or folder",
    )
    parser.add_argument("--dim", type=int, default=64, help="the most components that pca keeps")


def add_training_flags(parser: ArgumentParser, steps: int | None, *, rate: bool = True) -> None:
    parser.add_argument("--steps", type=int | None, default=steps, help="the most updates")
    if rate:
        parser.add_argument("--lr", type=float | str, default="auto", help="auto, or a number")
        parser.add_argument(
            "--optimizer", choices=list(OPTIMIZERS), help="by default SGD, or Adam where a preset needs it"
        )
        parser.add_argument("--momentum", type=float | None, help="from 0 to below 1; for Adam, its first beta")
        parser.add_argument("--logger", type=str, default="tensorboard", help="tensorboard, csv, none, or module:Class")
    parser.add_argument("--devices", type=int, default=1, help="GPUs on each node, or CPU processes if there is none")
    parser.add_argument("--num-nodes", type=int, default=1, help="machines, under torchrun or SLURM")
    parser.add_argument("--resume", action="store_true", help="go on with the run in --out, or with the latest one")


def add_slicer_flags(parser: ArgumentParser, default: str | None = "sw") -> None:
    names = f"{', '.join(slicer_names())}, or your own as module:Class"
    parser.add_argument("--slicer", type=str | None, default=default, help=names)
    parser.add_argument("--slicer-options", type=dict[str, Any] | None, help="its arguments, as in '{kappa: 10}'")
    add_loss_flags(parser)


def add_loss_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--num-slices", type=int | None, help="directions for each update: 50, or the preset's")
    parser.add_argument("--p", type=float, default=2.0, help="the cost's order")
    parser.add_argument("--root", action="store_true", help="descend SW_p, not SW_p^p")
    parser.add_argument("--no-essf", action="store_true", help="make a given rate the raw rate, not a base rate")


def add_labelled_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--download", action="store_true", help="fetch a named data set if it is missing")
    add_image_size_flag(parser)


def add_image_size_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--image-size", type=int | None, help="the side that a folder's pictures are resized to")
