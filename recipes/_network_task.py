"""What the translator and generator recipes share with each other and with the sweep."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_tensor, choose
from sw_lightning._common.figures import image_grid
from sw_lightning._common.settings import converted
from sw_lightning._runs._arguments import import_object
from sw_lightning._runs._cluster import is_launched
from sw_lightning._runs._messages import is_first_rank
from sw_lightning._runs._run import Run
from sw_lightning.callbacks import SamplePictures
from sw_lightning.datamodules import FFHQLatentsDataModule
from sw_lightning.estimators import Synthesizer, TrainingData, Translator
from sw_lightning.formats import CONFIG, DECODER, open_run, read_config
from sw_lightning.pictures import Encoder, PCAEncoder, encode_pictures
from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._console import at_exit, console
from sw_lightning.recipes._picture_task import train_pictures
from sw_lightning.recipes._pictures import files_in, is_folder, make_encoder
from sw_lightning.recipes._start import start
from sw_lightning.trained import encoder_of

_ROWS_VARIABLE = "SW_LIGHTNING_ROWS"


def estimator_for(options: flags.LatentFlags, task: str) -> Translator | Synthesizer:
    if task == "generate":
        return converted(options, Synthesizer)
    return converted(options, Translator)


def network_data(options: flags.LatentFlags, task: str, demo: str = "gaussian") -> TrainingData:
    """The user's own files, or else latents in the FFHQ layout."""
    estimator = estimator_for(options, task)
    sides = ["target"] if task == "generate" else ["source", "target"]
    files = {side: getattr(options, side) for side in sides if getattr(options, side)}
    if not files:
        latents = FFHQLatentsDataModule(
            options.data,
            task,
            download=options.download,
            mirror=options.mirror,
            demo=demo,
            held_out=options.held_out,
        )
        if is_first_rank():
            latents.prepare_data()
        return estimator.read(latents)
    if options.data or options.download:
        raise ValueError("give either --data (or --download), or your own --source and --target, not both")
    _check_both(sides, list(files))
    return estimator.read(files)


def _check_both(needed: Sequence[str], present: Sequence[str]) -> None:
    for side in set(needed) - set(present):
        raise ValueError(f"the {side} is missing; give --source and --target")


@console()
def train_network(kind: type[flags.Translate | flags.Generate], arguments: Sequence[str] | None) -> None:
    outputs = Translator.outputs if kind is flags.Translate else Synthesizer.outputs
    options, run = start(kind, arguments, [*outputs, DECODER], may_change=["samples"])
    if isinstance(options, flags.Generate) and options.features:
        return train_pictures(options, run)
    task = (
        choose("task", options.task, ("m2f", "f2m", "a2c", "c2a"))
        if isinstance(options, flags.Translate)
        else "generate"
    )
    estimator = estimator_for(options, task)
    estimator.resolve_defaults()  # a bad flag fails before the data is read
    data, encoder = _read_once(options, run, task)
    run.record.columns = data.schema.columns
    black, white = options.decoder_range
    source = data.source and data.source.held_out
    decoder = _decoder(options, encoder)
    if decoder is not None:
        with torch.no_grad():
            image_grid(as_tensor(decoder(data.target.held_out[:2])), 2)  # one that does not fit fails now
    pictures = SamplePictures(source, data.target.held_out, decoder, (black, white))

    _, results = estimator.train(data, run, [] if options.logger == "none" else [pictures])
    if not is_first_rank():
        return
    if isinstance(encoder, PCAEncoder):
        with run.writing(DECODER) as path:
            encoder.save(path)
    run.save_arrays("held_out.npz", **{side: rows.numpy() for side, rows in data.held_out_rows.items()})
    if source is not None:
        translated = estimator.module_.predict(source, data.context("source").held_out)
        if "source" in data.missing:
            translated = translated.masked_fill(data.missing["source"].held_out, torch.nan)
        run.save_array("translated.npy", translated)
    if (images := pictures.images(estimator.module_)) is not None:
        run.save_image("images.png", images)
    estimator.save_report(run)
    run.finish(data.name, results, str(estimator.report_))


def _read_once(options: flags.NetworkFlags, run: Run, task: str) -> tuple[TrainingData, Encoder | None]:
    """Ranks that the first one starts take its rows, from a private file that it has just written."""
    if not is_first_rank() and _ROWS_VARIABLE in os.environ:
        return torch.load(os.environ[_ROWS_VARIABLE], weights_only=False, mmap=True), None
    data, encoder = _data_and_encoder(options, run, task)
    if options.devices != 1 and not is_launched():
        folder = tempfile.TemporaryDirectory()
        at_exit(folder.cleanup)
        torch.save(data, path := Path(folder.name, "rows.pt"))
        os.environ[_ROWS_VARIABLE] = str(path)
        at_exit(partial(os.environ.pop, _ROWS_VARIABLE))
    return data, encoder


def _data_and_encoder(options: flags.NetworkFlags, run: Run, task: str) -> tuple[TrainingData, Encoder | None]:
    folders = {side: getattr(options, side) for side in ("source", "target") if getattr(options, side)}
    has_pictures = is_folder(options.data) and not any(Path(str(options.data)).expanduser().glob("*.npy"))
    if task == "generate" and has_pictures and not (folders or options.download):
        folders = {"target": options.data}
    elif options.data or not any(map(is_folder, folders.values())):
        if str(options.encoder).lower() != "pca":
            raise ValueError(
                "--encoder is for folders of pictures; give them as --source and --target, or leave it out"
            )
        return network_data(options, task, options.demo), None
    if not all(map(is_folder, folders.values())):
        raise ValueError("only one of --source and --target is a folder of pictures; give two folders, or two files")
    _check_both(["target"] if task == "generate" else ["source", "target"], list(folders))
    files = {side: files_in(folder) for side, folder in folders.items()}
    if run.resumed and (run.folder / DECODER).exists():
        encoder: Encoder = PCAEncoder.read(run.folder / DECODER)
    else:
        encoder = make_encoder(options, [path for paths in files.values() for path in paths])
    run.record.picture_shape = list(encoder.shape)
    latents = {side: encode_pictures(paths, encoder, is_first_rank()) for side, paths in files.items()}
    data = estimator_for(options, task).read(dict(latents))
    data.name = f"{' to '.join(folders.values())}, as {options.encoder} encodes them"
    return data, encoder


def _decoder(options: flags.NetworkFlags, encoder: Encoder | None) -> Callable[[Tensor], Array] | None:
    if options.decoder is not None:
        if options.decoder.endswith(".npz"):
            return PCAEncoder.read(options.decoder).decode
        return import_object(options.decoder)
    if encoder is None and options.data:
        if (beside := Path(options.data) / DECODER).exists():
            encoder = PCAEncoder.read(beside)
        elif read_config(Path(options.data) / CONFIG) is not None:
            encoder = encoder_of(open_run(options.data))
    return encoder.decode if encoder is not None and encoder.decodes else None
