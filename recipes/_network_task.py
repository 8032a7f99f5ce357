"""What the translator and generator recipes share with each other and with the sweep."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentParser
from torch import Tensor

from sw_lightning._checks import Array, check_count
from sw_lightning._runs._files import CONFIG, DECODER, read_config
from sw_lightning._runs._messages import is_first_rank, say
from sw_lightning._runs._options import Options, check_fits, import_object
from sw_lightning._runs._training import settle_devices, train
from sw_lightning.callbacks import DistanceMonitor, SamplePictures
from sw_lightning.datamodules import FFHQLatentsDataModule
from sw_lightning.encoders import Encoder, PCAEncoder, encode_pictures
from sw_lightning.modules import ResidualTranslator, SWGenerator
from sw_lightning.recipes import _report as report
from sw_lightning.recipes._options import (
    add_encoder_flags,
    add_image_size_flag,
    column_choice,
    loss_arguments,
    optimizer_arguments,
)
from sw_lightning.recipes._pictures import files_in, is_folder, make_encoder
from sw_lightning.recipes._rates import essf_callbacks, rate_results
from sw_lightning.recipes._run import Run
from sw_lightning.slicers import make_slicer
from sw_lightning.trained import SavedRun

Network = ResidualTranslator | SWGenerator
OUTPUTS = ("clouds.png", "images.png", "held_out.npz", DECODER)
# The paper's network has no preset in the classes, so its two sizes are here.
_PAPER_WIDTHS = {
    "small": {"translator": [256, 256], "generator": [128, 256, 256]},
    "paper": {"translator": [1024, 1024], "generator": [256, 512, 1024]},
}
_BATCH_AND_STEPS = {"small": (256, 1000), "paper": (2048, 10_000), "standard": (1024, 1500), "optimal": (256, 4000)}
_BATCH_AND_STEPS_WITH_FEATURES = (256, 7000)


def add_network_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=str | None, help="a folder with latents.npy, gender.npy and age.npy")
    parser.add_argument("--download", action="store_true", help="fetch the FFHQ latents, to --data if it is given")
    parser.add_argument("--mirror", type=str | None, help="a URL to fetch them from, in place of Google Drive")
    parser.add_argument("--held-out", type=float, default=1 / 7, help="the share of the rows kept for evaluation")
    parser.add_argument(
        "--preset",
        choices=["auto", *_BATCH_AND_STEPS],
        default="auto",
        help="standard, the default, corrects a closed form; optimal moves rows least; "
        "small and paper are the paper's method",
    )
    parser.add_argument("--batch-size", type=int | None, help="the global batch, over all devices")
    parser.add_argument("--hidden", type=int, nargs="+", help="the network's hidden widths")


def add_report_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--patience", type=int | None, help="stop after this many validations, 100 steps apart, with no gain"
    )
    parser.add_argument("--eval-every", type=int | None, help="steps between evaluations and checkpoints")
    parser.add_argument("--decoder", type=str | None, help="module:function from latents to images, or a decoder.npz")
    parser.add_argument("--decoder-range", type=float, nargs=2, default=[0.0, 1.0], help="its black and its white")
    add_encoder_flags(parser, "pca")
    add_image_size_flag(parser)


def settle_sizes(options: Options, generator: bool) -> None:
    """Fill in the sizes that were not given, so that the saved settings mean the same on any machine."""
    options.preset = "standard" if options.preset == "auto" else options.preset
    if generator and options.preset == "optimal":
        raise ValueError("--preset optimal is for translators, since noise has no place to stay near; leave it out")
    sizes = _BATCH_AND_STEPS[options.preset]
    if "slicer" in options:
        options.slicer = options.slicer or ("learned" if generator and options.preset == "standard" else "sw")
        has_features = make_slicer(loss_arguments(options)["slicer"], **options.slicer_options or {}).has_features
        sizes = _BATCH_AND_STEPS_WITH_FEATURES if has_features and options.preset == "standard" else sizes
    widths = _PAPER_WIDTHS.get(options.preset, {}).get("generator" if generator else "translator")
    for name, value in zip(("batch_size", "steps", "hidden"), (*sizes, widths), strict=True):
        if options[name] is None:
            options[name] = value
    check_count("--steps", options.steps)
    ranks = options.devices * options.num_nodes
    check_count(f"--batch-size, which {ranks} device(s) share,", options.batch_size, 2 * ranks)


def network_data(options: Options, task: str, steps_per_epoch: int, **given: Any) -> FFHQLatentsDataModule:
    names = ("batch_size", "download", "mirror", "target", "held_out", "seed")
    settings = {"data_dir": options.data, "source": None if task == "generate" else options.source}
    settings |= {name: options[name] for name in names} | {"choice": column_choice(options)} | given
    data = FFHQLatentsDataModule(task=task, steps_per_epoch=steps_per_epoch, **settings)
    if is_first_rank():
        data.prepare_data()
    data.setup()
    return data


def build_network(options: Options, data: FFHQLatentsDataModule, **settings: Any) -> Network:
    torch.manual_seed(options.seed)
    dim, hidden = data.target.train.shape[1], options.hidden or []
    check_fits(
        f"--hidden {hidden}", 4 * sum(a * b for a, b in zip([dim, *hidden], [*hidden, dim], strict=True)) * bool(hidden)
    )
    check_fits(
        f"--batch-size {options.batch_size}", 4 * options.batch_size // options.devices * (dim + sum(hidden or [512]))
    )
    settings = loss_arguments(options) | optimizer_arguments(options, nesterov=True) | settings
    settings |= {
        "preset": None if options.preset in _PAPER_WIDTHS else options.preset,
        "patience": options.get("patience"),
    }
    if options.get("optimizer") and options.lr == "auto":
        settings["schedule"] = True
    if data.source is None:
        return SWGenerator(dim, options.hidden, noise_dim=options.get("noise_dim"), **settings)
    return ResidualTranslator(dim, options.hidden, **settings)


def held_out(data: FFHQLatentsDataModule) -> tuple[Tensor | None, Tensor]:
    return None if data.source is None else data.source.held_out, data.target.held_out


def train_network(run: Run, task: str, save_outputs: Callable[[Any, FFHQLatentsDataModule], None]) -> None:
    options = run.options
    settle_devices(options)
    settle_sizes(options, task == "generate")
    if options.eval_every is None:
        options.eval_every = max(options.steps // 10, min(options.steps, 50))
    check_count("--eval-every", options.eval_every)
    data, encoder = _data_and_encoder(run, task)
    run.record.columns = data.columns
    module = build_network(options, data)
    monitor = DistanceMonitor(*held_out(data), data.target.train)
    pictures = SamplePictures(*held_out(data), _decoder(options, encoder), tuple(options.decoder_range))
    pictures.images(module)  # a decoder that does not fit fails now

    def save_inputs() -> None:
        run.save_arrays("held_out.npz", **{side: rows.numpy() for side, rows in data.held_out_rows.items()})
        if isinstance(encoder, PCAEncoder):
            run.claim(DECODER)
            encoder.save(run.folder / DECODER)

    trainer = train(
        run, run.options, module, data, [*essf_callbacks(options), monitor, pictures], options.eval_every, save_inputs
    )
    if not trainer.is_global_zero:
        return
    module.to(trainer.strategy.root_device)
    results = {"demo_data": data.is_demo, **rate_results(module, trainer), "kept_step": module.kept_step}
    results |= monitor.measure(module)
    save_outputs(module, data)
    run.save_figure("clouds.png", pictures.clouds(module))
    if (images := pictures.images(module)) is not None:
        run.save_image("images.png", images)
    if isinstance(module, SWGenerator):
        outputs = module.sample(len(data.target.held_out), torch.Generator().manual_seed(0)).cpu()
    else:
        outputs = module.predict(data.source.held_out if data.source else [])
    if trainer.global_step < options.steps:
        say(f"Stopped at step {trainer.global_step}, as validation had stopped improving.")
    found = report.qualities(data, outputs)
    results |= report.summary(found, data, outputs)
    report.log(trainer, found)
    run.finish(data.name, results, f"{report.table(found)}\n{report.verdict(found, results)}")


def _data_and_encoder(run: Run, task: str) -> tuple[FFHQLatentsDataModule, Encoder | None]:
    options = run.options
    given = {side: options[side] for side in ("source", "target") if options.get(side)}
    if (
        task == "generate"
        and not given
        and is_folder(options.data)
        and not options.download
        and not any(Path(options.data).expanduser().glob("*.npy"))
    ):
        given = {"target": options.data}
    elif options.data or not any(map(is_folder, given.values())):
        if options.encoder.lower() != "pca":
            raise ValueError(
                "--encoder is for folders of pictures; give them as --source and --target, or leave it out"
            )
        return network_data(options, task, options.eval_every), None
    if not all(map(is_folder, given.values())):
        raise ValueError("only one of --source and --target is a folder of pictures; give two folders, or two files")
    files = {side: files_in(folder) for side, folder in given.items()}
    if run.resumed and (run.folder / DECODER).exists():
        encoder: Encoder = PCAEncoder.read(run.folder / DECODER)
    else:
        encoder = make_encoder(options, [path for paths in files.values() for path in paths])
    run.record.picture_shape = list(encoder.shape)
    latents = {side: encode_pictures(paths, encoder, is_first_rank()) for side, paths in files.items()}
    data = network_data(options, task, options.eval_every, data_dir=None, **latents)
    data.name = f"{' to '.join(given.values())}, as {options.encoder} encodes them"
    return data, encoder


def _decoder(options: Options, encoder: Encoder | None) -> Callable[[Tensor], Array] | None:
    if options.decoder is not None:
        return (
            PCAEncoder.read(options.decoder).decode
            if options.decoder.endswith(".npz")
            else import_object(options.decoder)
        )
    if encoder is None and options.data:
        if (beside := Path(options.data) / DECODER).exists():
            encoder = PCAEncoder.read(beside)
        elif read_config(Path(options.data) / CONFIG) is not None:
            encoder = SavedRun(options.data).encoder()
    return encoder.decode if encoder is not None and encoder.decodes else None
