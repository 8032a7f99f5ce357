"""Each recipe's flags, as a dataclass, and the parser that is made from one. Nothing here imports torch."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from jsonargparse import ArgumentParser

from sw_lightning._common.settings import ColumnChoice, flag
from sw_lightning.settings import (
    HarmonizerSettings,
    LossSettings,
    NetworkSettings,
    OnDevice,
    RateSettings,
    SynthesizerSettings,
    TranslatorSettings,
)

_RAW_TEXT = "do not escape text that a spreadsheet would run"
_RUN = "the folder of a translate, generate, harmonize or color run"
_METHODS = "swb1dg, swbg, sotdd, otdd or otdd-gaussian"
_LABELLED_SLICERS = "sw, qmc, or classes, which slices where the target's classes differ"
_ENCODER = "for pictures: pca, or a model's Hugging Face name or folder"
_TABLE_KINDS = ("missing", "kinds")


@dataclass(kw_only=True, eq=False, repr=False)
class Flags:
    """Subclasses give the recipe's name, describe it in their docstring, and may leave out inherited flags."""

    recipe: ClassVar[str]
    left_out: ClassVar[Sequence[str]] = ()


@dataclass(kw_only=True, eq=False, repr=False)
class RunFlags(Flags):
    out: str | None = flag(None, "the run's folder; by default a new one under runs")
    overwrite: bool = flag(False, "replace the run in --out")


@dataclass(kw_only=True, eq=False, repr=False)
class TrainingFlags(RunFlags):
    resume: bool = flag(False, "go on with the run in --out, or with the latest one")
    logger: str = flag("tensorboard", "tensorboard, csv, none, or module:Class")


@dataclass(kw_only=True, eq=False, repr=False)
class PictureFlags(OnDevice):
    download: bool = flag(False, "fetch a named data set, or the FFHQ latents, if they are missing")
    image_size: int | None = flag(None, "the side that a folder's pictures are resized to")


@dataclass(kw_only=True, eq=False, repr=False)
class EncoderFlags(PictureFlags):
    encoder: str | None = flag(None, _ENCODER)
    dim: int = flag(64, "the most components that pca keeps")


@dataclass(kw_only=True, eq=False, repr=False)
class LatentFlags(NetworkSettings, PictureFlags):
    source: str | None = flag(None, "your own source, a file or a folder of pictures, in place of --data")
    target: str | None = flag(None, "your own target")
    data: str | None = flag(None, "a folder with latents.npy, gender.npy and age.npy")
    mirror: str | None = flag(None, "a URL to fetch the FFHQ latents from, in place of Google Drive")


@dataclass(kw_only=True, eq=False, repr=False)
class NetworkFlags(TrainingFlags, LatentFlags, EncoderFlags):
    demo: str = flag("clusters", "the synthetic latents that stand in for data: clusters or gaussian")
    decoder: str | None = flag(None, "module:function from latents to images, or a decoder.npz")
    decoder_range: Sequence[float] = flag((0.0, 1.0), "its black and its white", type=float, nargs=2)
    encoder: str | None = flag("pca", _ENCODER)


@dataclass(kw_only=True, eq=False, repr=False)
class Translate(NetworkFlags, TranslatorSettings):
    """Train a translator between two sets of rows or pictures, and compare it with simpler maps."""

    recipe = "translate"
    task: str = flag("m2f", "m2f, f2m, a2c or c2a: male, female, adult, child")


@dataclass(kw_only=True, eq=False, repr=False)
class Generate(NetworkFlags, SynthesizerSettings):
    """Train a generator of rows or pictures, and compare it with simpler models."""

    recipe = "generate"
    left_out = ("source",)
    features: str | None = flag(None, "draw pictures like those of --data, by SW in this pretrained model's features")


@dataclass(kw_only=True, eq=False, repr=False)
class Harmonize(RunFlags, HarmonizerSettings):
    """Remove the differences between the batches of a table or an AnnData file."""

    recipe = "harmonize"
    table: str = flag(None, "a table, or an .h5ad file; cells.h5ad:X_pca picks its matrix", positional=True)
    output: str | None = flag(None, "where the harmonised rows go; --overwrite replaces it")
    extend: str | None = flag(None, "a run to add the table's new batches to, as a new run")
    raw_text: bool = flag(False, _RAW_TEXT)


@dataclass(kw_only=True, eq=False, repr=False)
class Apply(Flags, OnDevice, ColumnChoice):
    """Use a finished run: translate or recolour new data, or draw samples."""

    recipe = "apply"
    left_out = ("kinds",)
    run: str = flag(None, _RUN, positional=True)
    input: str | None = flag(None, "a file of rows, a picture, or a folder of pictures")
    output: str = flag(None, "a .npy, .csv, .tsv, .parquet or .h5ad file, a picture, or a folder", required=True)
    count: int | None = flag(None, "the number of samples, for a generator")
    strength: float | None = flag(None, "the fraction of the way to move, from 0 to 1")
    keep_luminance: bool = flag(False, "for a colour run: change hue and saturation only")
    raw_text: bool = flag(False, _RAW_TEXT)
    overwrite: bool = flag(False, "replace --output")


@dataclass(kw_only=True, eq=False, repr=False)
class Export(Flags):
    """Write a run's model as a file that works without this package."""

    recipe = "export"
    run: str = flag(None, _RUN, positional=True)
    output: str = flag(None, "a .pt2 or .onnx file or, for a colour run, a .cube file", required=True)
    with_context: bool = flag(False, "make a translator's kept columns a second input")
    overwrite: bool = flag(False, "replace --output")


@dataclass(kw_only=True, eq=False, repr=False)
class Compare(RunFlags, EncoderFlags, ColumnChoice):
    """Test whether two unlabelled sets are the same, and say where they differ. The demo is the digits' 3s and 8s."""

    recipe = "compare"
    left_out = ("download",)
    sets: Sequence[str] = flag((), "two arrays, tables or folders of pictures", positional=True, nargs="*")
    group: str | None = flag(None, "a column such as a person's id, whose rows change sides together")
    permutations: int = flag(999, "random divisions of the pooled rows")
    num_slices: int = flag(500, "for the distance and its floor")
    raw_units: bool = flag(False, "do not rescale columns, whatever their spreads")


@dataclass(kw_only=True, eq=False, repr=False)
class FlowFlags(TrainingFlags, LossSettings, PictureFlags, ColumnChoice):
    source: str | None = flag(None, "your own starting points")
    target: str | None = flag(None, "your own target points")
    shape: str = flag("swiss-roll", "the built-in target: swiss-roll, 8-gaussians or knot")
    dim: int = flag(2, "the dimension that the shape is embedded in")
    points: int | None = flag(None, "points on each side: 300 for a shape, 50 for images")
    images: str | None = flag(None, "flow images of this labelled file, folder or data set")
    source_class: str | None = flag(None, "the class to start from; by default noise")
    target_class: str | None = flag(None, "the class to flow to; by default any")
    source_weights: str | None = flag(None, "a file with one weight for each source point")
    target_weights: str | None = flag(None, "the same for the target")
    target_batch_size: int | None = flag(None, "target points for each update; by default all")
    raw_units: bool = flag(False, "do not rescale your columns, whatever their spreads")
    convention: str = flag("mean", "mean, or paper: the root of the summed cost")
    tolerance: float = flag(0.0, "stop once SW is this small")


@dataclass(kw_only=True, eq=False, repr=False)
class Flow(FlowFlags):
    """Flow one point cloud into another. With no --slicer, it slices inside the clouds' span if that is small."""

    recipe = "flow"
    left_out = _TABLE_KINDS
    steps: int | None = flag(5000, "the most updates")


@dataclass(kw_only=True, eq=False, repr=False)
class Color(TrainingFlags, LossSettings):
    """Give a photograph the colours of another."""

    recipe = "color"
    source: str | None = flag(None, "the picture to recolour")
    target: str | None = flag(None, "the picture whose colours it takes")
    strength: float = flag(1.0, "from 0, no change, to 1")
    smoothing: float = flag(12.0, "levels over which near colours move alike")
    keep_luminance: bool = flag(False, "change each pixel's hue and saturation only")
    colors: int = flag(1000, "k-means colours of each picture; 0 keeps all")
    equal_weights: bool = flag(False, "ignore the pixel counts, as the paper does")
    slicer: Any = flag("sw", "a slicer's name, or your own as module:Class", type=str)
    steps: int | None = flag(5000, "the most updates")


@dataclass(kw_only=True, eq=False, repr=False)
class Distance(RunFlags, EncoderFlags, ColumnChoice):
    """Measure the distances between two or more labelled data sets."""

    recipe = "distance"
    left_out = _TABLE_KINDS
    sets: Sequence[str] = flag(
        (), "files, folders or names such as mnist; by default variants of the digits", positional=True, nargs="*"
    )
    target: str | None = flag(None, "rank the sets as sources for this one, nearest first")
    method: str = flag("swb1dg", _METHODS)
    slicer: str = flag("sw", _LABELLED_SLICERS)
    num_slices: int = flag(1000, "more slices make the errors smaller")
    projection: str = flag("linear", "linear, or conv for images")
    reduced_dim: int = flag(10, "principal components for swbg's class moments")
    max_samples: int | None = flag(None, "random rows of each set; by default all")
    permutations: int | None = flag(None, "for the floor and the p-value: 99, or 3 for OTDD; 0 skips both")


@dataclass(kw_only=True, eq=False, repr=False)
class DatasetFlow(TrainingFlags, RateSettings, PictureFlags, ColumnChoice):
    """Flow one labelled data set into another, and test the result as training data. By default, the three rings."""

    recipe = "dataset-flow"
    left_out = _TABLE_KINDS
    source: str | None = flag(None, "a labelled file, a folder, or a name such as mnist")
    target: str | None = flag(None, "the same for the target")
    per_class: int | None = flag(None, "source rows of each class; by default all")
    shots: int | None = flag(None, "k, the target rows of each class; by default all")
    method: str = flag("swb1dg", _METHODS)
    slicer: str | None = flag(None, f"{_LABELLED_SLICERS}; by default classes with --shots, and otherwise sw")
    num_slices: int = flag(500, "slices for each update")
    projection: str = flag("linear", "linear, or conv for images")
    networks: int = flag(3, "classifiers for each k-shot accuracy; 0 skips them")
    epochs: int = flag(50, "each classifier's epochs")
    steps: int | None = flag(1000, "the most updates")


@dataclass(kw_only=True, eq=False, repr=False)
class Sweep(FlowFlags, LatentFlags):
    """Run slicers x learning rates x seeds on one task, beside the automatic rate, and draw the basins."""

    recipe = "sweep"
    left_out = (
        *_TABLE_KINDS,
        "slicer",
        "slicer_options",
        "lr",
        "optimizer",
        "momentum",
        "logger",
        "patience",
        "eval_every",
    )
    task: str = flag("flow", "flow, m2f, f2m, a2c, c2a, generate, or translate for your own files")
    slicers: Sequence[str] = flag(("sw",), "names, or module:Class", type=str, nargs="+", aliases=["--slicer"])
    rates: Sequence[float] | None = flag(
        None, "constant base rates; auto is always added", type=float, nargs="+", aliases=["--lr"]
    )
    seeds: Sequence[int] | None = flag(None, "by default only --seed", type=int, nargs="+")
    steps: int | None = flag(1000, "the most updates")


@dataclass(kw_only=True, eq=False, repr=False)
class Encode(RunFlags, EncoderFlags):
    """Turn pictures into latents, by principal components or a pretrained model, for the other recipes."""

    recipe = "encode"
    data: str = flag("digits", "a folder of pictures, a labelled file, or a data set's name")
    max_samples: int | None = flag(None, "encode only this many random images")
    encoder: str | None = flag("pca", _ENCODER)


def flag_names(kind: type[Flags]) -> list[str]:
    return [setting.name for setting in fields(kind) if setting.metadata and setting.name not in kind.left_out]


def parser_for(kind: type[Flags]) -> ArgumentParser:
    parser = ArgumentParser(
        prog=f"sw-lightning {kind.recipe}", description=kind.__doc__, print_config=None, allow_abbrev=False
    )
    if issubclass(kind, RunFlags):
        parser.add_argument("--config", action="config", help="a YAML file of settings, such as a run's config.yaml")
    names = flag_names(kind)
    for setting in (setting for setting in reversed(fields(kind)) if setting.name in names):
        parsing = dict(setting.metadata)
        if parsing.pop("positional", False):
            parser.add_argument(setting.name, **parsing)
            continue
        if setting.type is bool:
            parsing["action"] = "store_true"
        elif "nargs" not in parsing:
            parsing.setdefault("type", setting.type)
        if parsing.get("type", True) is None:
            del parsing["type"]
        default = list(setting.default) if isinstance(setting.default, tuple) else setting.default
        parser.add_argument(
            f"--{setting.name.replace('_', '-')}", *parsing.pop("aliases", []), default=default, **parsing
        )
    return parser


def answer_help(kind: type[Flags], arguments: Sequence[str] | None = None) -> None:
    """If ``--help`` was given, print it and exit, before anything heavy is imported."""
    if {"-h", "--help"} & set(sys.argv[1:] if arguments is None else arguments):
        parser_for(kind).parse_args(["--help"])
