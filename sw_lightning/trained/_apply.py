"""Using a finished run on new data."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from sw_lightning._common.checks import check_count, check_strength
from sw_lightning._common.numerics import clipped
from sw_lightning._common.paths import FileName, split_key
from sw_lightning.color import Look
from sw_lightning.files import ColumnChoice, is_picture, is_table, picture_files, read_photo, read_pictures
from sw_lightning.formats import StoredRun, open_run
from sw_lightning.harmonize import HarmonizingMap
from sw_lightning.maps import Generation, Translation
from sw_lightning.pictures import Encoder, PCAEncoder, as_images, encode_pictures, wants_pictures, write_pictures
from sw_lightning.tables import Encoded, FarRows, move_file, with_lists, write_rows, write_table
from sw_lightning.trained._load import encoder_of, model_of, moved_by, schema_of

_PICTURES_AT_ONCE = 32
_SAMPLES_AT_ONCE = 8192


def apply(
    run: FileName,
    source: FileName | None,
    output: FileName,
    *,
    count: int | None = None,
    strength: float | None = None,
    keep_luminance: bool | None = None,
    choice: ColumnChoice | None = None,
    raw_text: bool = False,
    overwrite: bool = False,
    seed: int = 0,
    device: str = "cpu",
) -> int:
    """Translate or recolour ``source``, or draw samples, in bounded memory. A failure leaves no output.

    Args:
        run: The folder of a translate, generate, harmonize or color run.
        source: A file of rows, a picture, or a folder of pictures. None for a generator.
        output: A .npy, .csv, .tsv, .parquet or .h5ad file for rows, and a picture or a folder for pictures.
        count: The number of samples that a generator draws.
        strength: The share of the way that rows or colours move, from 0 to 1. None is 1, or a colour run's own.
        keep_luminance: For a colour run. None takes the run's own setting.
        choice: For a table whose features cannot be found by their names.
        raw_text: Leave a table's text as it is, even where a spreadsheet would run it as a formula.
        overwrite: Replace an output that exists.
        seed: Chooses a generator's samples.
        device: Where the model runs.

    Returns:
        The number of rows or pictures written.

    Raises:
        ValueError: If the arguments do not suit the run, or the input does not fit the model.
    """
    saved = open_run(run)
    output = Path(output).expanduser()
    model: Any = model_of(saved)
    if saved.recipe in ("flow", "dataset-flow"):
        raise ValueError(f"a run of {saved.recipe} moves only its own points; train with translate to get a map")
    _check_arguments(saved.recipe, source, count, strength, keep_luminance)
    check_place(source, output, overwrite)
    with tqdm(unit=" rows", delay=1, mininterval=0.2 if sys.stderr.isatty() else 10) as bar:
        if saved.recipe == "generate":
            return _generate(saved, model.to(device), output, count or 0, seed, raw_text, bar)
        assert source is not None
        path = split_key(source)[0]
        if isinstance(model, Look):
            files = _pictures_in(path, bar)
            recoloured = (model(read_photo(file), strength, keep_luminance).image() for file in files.values())
            return write_pictures(output, list(files), recoloured, bar)
        mover = _Mover(model.to(device), 1.0 if strength is None else strength)
        if (path.is_dir() and not is_table(path)) or is_picture(path):
            return _translate_pictures(saved, mover, path, output, device, bar)

        def counted(rows: Encoded) -> Tensor:
            bar.update(len(rows.points))
            return mover(rows)

        count = move_file(source, output, counted, mover.schema, choice or ColumnChoice(), raw_text)
    mover.far_rows.warn()
    return count


class _Mover:
    """Moves chunks of rows a part of the way, and keeps count of those that lie far from the training rows."""

    def __init__(self, model: Translation | HarmonizingMap, strength: float) -> None:
        self.schema = schema_of(model)
        self.far_rows = FarRows(self.schema.ranges, self.schema.names)
        self._model = model
        self._strength = strength
        self._done = 0

    def __call__(self, rows: Encoded) -> Tensor:
        moved = moved_by(self._model, self.schema, rows)
        self.far_rows.see(rows.points.numpy())
        if not (moved.isfinite() | rows.points.isnan()).all():
            raise ValueError(
                f"some of the rows after row {self._done} translate to values that are not finite; check their units"
            )
        self._done += len(moved)
        if self._strength == 1:
            return moved
        if self._strength == 0:
            return rows.points
        return clipped(rows.points + self._strength * (moved - rows.points), self.schema.limits)


def check_place(source: FileName | None, output: Path, overwrite: bool) -> None:
    """Raise if ``apply`` would refuse to write ``output``, because it overlaps ``source`` or is there already."""
    path = None if source is None else split_key(source)[0]
    if path is not None and (
        output.resolve().is_relative_to(path.resolve()) or path.resolve().is_relative_to(output.resolve())
    ):
        raise ValueError(f"the output {output} overlaps the input {path}; give another --output")
    if not overwrite and output.exists() and (output.is_file() or any(output.iterdir())):
        raise ValueError(f"{output} exists; give --overwrite to replace it, or another --output")


def _check_arguments(
    recipe: str, source: FileName | None, count: int | None, strength: float | None, keep_luminance: bool | None
) -> None:
    if recipe == "generate":
        if source is not None or strength is not None or count is None:
            raise ValueError("a generator takes no --input and no --strength; give --count, the number of samples")
        check_count("--count", count)
    elif source is None or count is not None:
        raise ValueError("this run changes data that you give it; give --input, and no --count")
    if keep_luminance and recipe != "color":
        raise ValueError("--keep-luminance is for a run of color; leave it out")
    if strength is not None:
        check_strength(strength)


def _encoder(saved: StoredRun, output: Path, device: str) -> Encoder:
    if (encoder := encoder_of(saved, device)) is None:
        raise ValueError(f"{saved.folder} was not trained on pictures; give files of rows, such as .npy or .csv")
    if wants_pictures(output) and not encoder.decodes:
        raise ValueError("this run's encoder gives features and no pictures; name a .npy or .csv file as --output")
    return encoder


def _generate(
    saved: StoredRun, model: Generation, output: Path, count: int, seed: int, raw_text: bool, bar: tqdm
) -> int:
    generator = torch.Generator().manual_seed(seed)
    schema = schema_of(model)
    bar.total = count

    def chunks() -> Iterator[Tensor]:
        at_once = 8 * _PICTURES_AT_ONCE if model.dim is None else _SAMPLES_AT_ONCE
        for start in range(0, count, at_once):
            yield (samples := model.sample(min(at_once, count - start), generator).cpu())
            bar.update(0 if wants_pictures(output) else len(samples))

    if schema.category_sampler is not None and output.suffix.lower() != ".npy" and not wants_pictures(output):
        frames = (schema.whole_rows(features, generator) for features in chunks())
        if output.suffix.lower() == ".parquet":
            frames = (with_lists(frame, schema.category_sampler) for frame in frames)
        return write_table(output, frames, raw_text)
    if not wants_pictures(output):
        return write_rows(output, (chunk.flatten(1).numpy() for chunk in chunks()), model.columns)
    decode = torch.clone if model.dim is None else _encoder(saved, output, str(model.like.device)).decode
    images = (
        image for chunk in chunks() for part in chunk.split(_PICTURES_AT_ONCE) for image in as_images(decode(part))
    )
    return write_pictures(output, [Path(f"{index:0{len(str(count - 1))}}") for index in range(count)], images, bar)


def _translate_pictures(saved: StoredRun, mover: _Mover, path: Path, output: Path, device: str, bar: tqdm) -> int:
    encoder = _encoder(saved, output, device)
    files = _pictures_in(path, bar)
    paths = list(files.values())
    batches = (
        read_pictures(paths[at : at + _PICTURES_AT_ONCE], encoder.shape) / 255
        for at in range(0, len(paths), _PICTURES_AT_ONCE)
    )

    def translate(images: Tensor) -> tuple[Tensor, Tensor]:
        latents = encode_pictures(images, encoder, progress=False)
        return latents, mover(Encoded(latents, pd.DataFrame()))

    if not wants_pictures(output):
        return write_rows(output, (translate(images)[1].numpy() for images in batches))

    def translated(images: Tensor) -> Tensor:
        latents, moved = translate(images)
        result = encoder.decode(moved)
        # The components leave a picture's fine detail out, so that part stays as it was.
        if isinstance(encoder, PCAEncoder):
            return result + images - encoder.decode(latents)
        return result

    return write_pictures(
        output, list(files), (image for images in batches for image in as_images(translated(images))), bar
    )


def _pictures_in(path: Path, bar: tqdm) -> dict[Path, Path]:
    files = {name: path / name for name in picture_files(path)} if path.is_dir() else {Path(path.name): path}
    bar.unit = " pictures"
    bar.total = len(files)
    return files
