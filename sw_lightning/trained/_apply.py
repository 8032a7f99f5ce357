"""Using a finished run on new data."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from sw_lightning._common.checks import as_tensor, check_count, check_strength
from sw_lightning._common.paths import FileName, split_key
from sw_lightning.color import Look
from sw_lightning.encoders import Encoder, PCAEncoder, encode_pictures, read_pictures
from sw_lightning.files import (
    Cells,
    ColumnChoice,
    FarRows,
    is_picture,
    limited,
    map_rows,
    picture_files,
    read_photo,
    with_lists,
    write_frames,
    write_rows,
)
from sw_lightning.modules import ResidualTranslator, SWGenerator
from sw_lightning.stages import HarmonizingMap
from sw_lightning.trained._picture_output import as_images, wants_pictures, write_pictures
from sw_lightning.trained._run import SavedRun

RowMap = Callable[..., np.ndarray]
_PICTURES_AT_ONCE, _SAMPLES_AT_ONCE = 32, 8192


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
    saved, output = SavedRun(run), Path(output).expanduser()
    model = saved.model()
    if not isinstance(model, ResidualTranslator | SWGenerator | Look | HarmonizingMap):
        raise ValueError(f"a run of {saved.recipe} moves only its own points; train with translate to get a map")
    _check_arguments(model, source, count, strength, keep_luminance)
    check_place(source, output, overwrite)
    path = None if source is None else split_key(source)[0]
    with tqdm(unit=" rows", delay=1, mininterval=0.2 if sys.stderr.isatty() else 10) as bar:
        if isinstance(model, SWGenerator):
            return _generate(saved, model.to(device), output, count or 0, seed, raw_text, bar)
        assert source is not None and path is not None
        if isinstance(model, Look):
            files = _pictures_in(path, bar)
            recoloured = (model(read_photo(file), strength, keep_luminance).image() for file in files.values())
            return write_pictures(output, list(files), recoloured, bar)
        translator, share = model.to(device), 1.0 if strength is None else strength
        far, limits = FarRows(model.schema.ranges, model.schema.names), model.schema.limits

        def translate(rows: np.ndarray, cells: Cells | None = None) -> np.ndarray:
            moved = _moved(translator, rows, cells or {}).numpy()
            far.see(rows)
            if not (np.isfinite(moved) | np.isnan(rows)).all():
                raise ValueError(
                    f"some of the rows after row {bar.n} translate to values that are not finite; check their units"
                )
            if share in (0, 1):
                return moved if share else rows
            return limited(torch.from_numpy(rows + share * (moved - rows)), limits).numpy()

        if path.is_dir() or is_picture(path):
            return _translate_pictures(saved, translate, path, output, device, bar)
        on_start = partial(setattr, bar, "total")
        count = map_rows(
            source, output, _counted(translate, bar), model.schema, choice, raw_text=raw_text, on_start=on_start
        )
    far.warn()
    return count


def _moved(model: ResidualTranslator | HarmonizingMap, rows: np.ndarray, cells: Cells) -> Tensor:
    schema = model.schema
    context = schema.encoded(cells, len(rows))
    if isinstance(model, ResidualTranslator):
        return model.predict(rows, context)
    return model.moved(as_tensor(rows), schema.numbered_batches(schema.batch_cells(cells), len(rows)), context)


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
    model: object, source: FileName | None, count: int | None, strength: float | None, keep_luminance: bool | None
) -> None:
    if isinstance(model, SWGenerator):
        if source is not None or strength is not None or count is None:
            raise ValueError("a generator takes no --input and no --strength; give --count, the number of samples")
        check_count("--count", count)
    elif source is None or count is not None:
        raise ValueError("this run changes data that you give it; give --input, and no --count")
    if keep_luminance and not isinstance(model, Look):
        raise ValueError("--keep-luminance is for a run of color; leave it out")
    if strength is not None:
        check_strength(strength)


def _counted(function: RowMap, bar: tqdm) -> RowMap:
    def counting(*given: Any) -> np.ndarray:
        result = function(*given)
        bar.update(len(result))
        return result

    return counting


def _encoder(saved: SavedRun, output: Path, device: str) -> Encoder:
    if (encoder := saved.encoder(device)) is None:
        raise ValueError(f"{saved.folder} was not trained on pictures; give files of rows, such as .npy or .csv")
    if wants_pictures(output) and not encoder.decodes:
        raise ValueError("this run's encoder gives features and no pictures; name a .npy or .csv file as --output")
    return encoder


def _generate(
    saved: SavedRun, model: SWGenerator, output: Path, count: int, seed: int, raw_text: bool, bar: tqdm
) -> int:
    generator = torch.Generator().manual_seed(seed)
    sizes, bar.total = (min(_SAMPLES_AT_ONCE, count - start) for start in range(0, count, _SAMPLES_AT_ONCE)), count
    if model.schema.completion is not None and output.suffix.lower() != ".npy" and not wants_pictures(output):
        frames = map(_counted(partial(model.sample_table, generator=generator), bar), sizes)
        if output.suffix.lower() == ".parquet":
            frames = map(partial(with_lists, completion=model.schema.completion), frames)
        return write_frames(output, frames, raw_text)
    chunks = (model.sample(size, generator).cpu() for size in sizes)
    if not wants_pictures(output):
        return write_rows(
            output,
            map(_counted(np.asarray, bar), (chunk.numpy() for chunk in chunks)),
            saved.columns,
            raw_text=raw_text,
        )
    encoder = _encoder(saved, output, str(model.device))
    images = (
        image
        for chunk in chunks
        for part in chunk.split(_PICTURES_AT_ONCE)
        for image in as_images(encoder.decode(part))
    )
    return write_pictures(output, [Path(f"{index:0{len(str(count - 1))}}") for index in range(count)], images, bar)


def _translate_pictures(saved: SavedRun, translate: RowMap, path: Path, output: Path, device: str, bar: tqdm) -> int:
    encoder, files = _encoder(saved, output, device), _pictures_in(path, bar)
    paths = list(files.values())
    batches = (
        read_pictures(paths[at : at + _PICTURES_AT_ONCE], encoder.shape) / 255
        for at in range(0, len(paths), _PICTURES_AT_ONCE)
    )
    if not wants_pictures(output):
        return write_rows(
            output, (_counted(translate, bar)(encode_pictures(images, encoder, False).numpy()) for images in batches)
        )

    def translated(images: Tensor) -> Tensor:
        latents = encode_pictures(images, encoder, progress=False)
        result = encoder.decode(torch.from_numpy(translate(latents.numpy())))
        # The components leave a picture's fine detail out, so that part stays as it was.
        return result + images - encoder.decode(latents) if isinstance(encoder, PCAEncoder) else result

    return write_pictures(
        output, list(files), (image for images in batches for image in as_images(translated(images))), bar
    )


def _pictures_in(path: Path, bar: tqdm) -> dict[Path, Path]:
    files = {name: path / name for name in picture_files(path)} if path.is_dir() else {Path(path.name): path}
    bar.unit, bar.total = " pictures", len(files)
    return files
