"""What the translator and generator recipes share with each other and with the sweep."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentParser
from torch import Tensor

from sw_lightning._checks import check_count
from sw_lightning.callbacks import DistanceMonitor, SamplePictures
from sw_lightning.datamodules import FFHQLatentsDataModule
from sw_lightning.modules import ResidualTranslator, SWGenerator
from sw_lightning.recipes._console import is_first_rank, say
from sw_lightning.recipes._options import Options, import_object, loss_arguments
from sw_lightning.recipes._pca import DECODER_FILE, PCADecoder
from sw_lightning.recipes._run import Run
from sw_lightning.recipes._training import chosen_device, essf_callbacks, rate_results, settle_devices, train

PICTURES = ("clouds.png", "images.png")
_PRESETS: dict[str, dict[str, Any]] = {
    "small": {"batch_size": 256, "steps": 1000, "translator": [256, 256], "generator": [128, 256, 256]},
    "paper": {"batch_size": 2048, "steps": 10_000, "translator": [1024, 1024], "generator": [256, 512, 1024]},
}


def add_network_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=str | None, help="a folder with latents.npy, gender.npy and age.npy")
    parser.add_argument("--download", action="store_true", help="fetch the FFHQ latents, to --data if it is given")
    parser.add_argument("--mirror", type=str | None, help="a URL to fetch them from, in place of Google Drive")
    parser.add_argument("--held-out", type=float, default=1 / 7, help="the share of the rows kept for evaluation")
    parser.add_argument("--preset", choices=["auto", *_PRESETS], default="auto", help="sizes; auto is paper on a GPU")
    parser.add_argument("--batch-size", type=int | None, help="the global batch, over all devices")
    parser.add_argument("--hidden", type=int, nargs="+", help="the network's hidden widths")


def add_report_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--eval-every", type=int | None, help="steps between evaluations and checkpoints")
    parser.add_argument("--decoder", type=str | None, help="module:function from latents to images, or a decoder.npz")
    parser.add_argument("--decoder-range", type=float, nargs=2, default=[0.0, 1.0], help="its black and its white")


def settle_sizes(options: Options, generator: bool) -> None:
    """Fill in the sizes that were not given, so that the saved settings mean the same on any machine."""
    if options.preset == "auto":
        options.preset = "paper" if chosen_device(options) == "cuda" else "small"
        if options.preset == "small":
            say("Using the small default network and batch; --preset paper gives the paper's sizes.")
    preset = _PRESETS[options.preset]
    for name, key in (("batch_size",) * 2, ("steps",) * 2, ("hidden", "generator" if generator else "translator")):
        if options[name] is None:
            options[name] = preset[key]
    check_count("--steps", options.steps)
    ranks = options.devices * options.num_nodes
    check_count(f"--batch-size, which {ranks} device(s) share,", options.batch_size, 2 * ranks)


def network_data(options: Options, task: str, steps_per_epoch: int) -> FFHQLatentsDataModule:
    data = FFHQLatentsDataModule(
        options.data,
        task,
        source=None if task == "generate" else options.source,
        steps_per_epoch=steps_per_epoch,
        **{name: options[name] for name in ("batch_size", "download", "mirror", "target", "held_out", "seed")},
    )
    if is_first_rank():
        data.prepare_data()
    data.setup()
    return data


def build_network(options: Options, data: FFHQLatentsDataModule, **settings: Any) -> ResidualTranslator | SWGenerator:
    torch.manual_seed(options.seed)
    dim, settings = data.target.train.shape[1], loss_arguments(options) | settings
    if data.source is None:
        return SWGenerator(dim, options.hidden, noise_dim=options.get("noise_dim", 8), **settings)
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
    data = network_data(options, task, options.eval_every)
    module = build_network(options, data)
    monitor = DistanceMonitor(*held_out(data), data.target.train)
    pictures = SamplePictures(*held_out(data), _decoder(options), tuple(options.decoder_range))
    pictures.images(module)  # a decoder that does not fit fails now
    trainer = train(run, module, data, [*essf_callbacks(options), monitor, pictures], options.eval_every)
    if trainer.is_global_zero:
        module.to(trainer.strategy.root_device)
        save_outputs(module, data)
        run.save_figure("clouds.png", pictures.clouds(module))
        if (images := pictures.images(module)) is not None:
            run.save_image("images.png", images)
        run.finish(data.name, {"demo_data": data.is_demo, **rate_results(module, trainer), **monitor.measure(module)})


def _decoder(options: Options) -> Callable[[Tensor], Any] | None:
    if options.decoder is None:
        beside = Path(options.data or "") / DECODER_FILE
        return PCADecoder.read(beside) if options.data and beside.exists() else None
    return (
        PCADecoder.read(Path(options.decoder)) if options.decoder.endswith(".npz") else import_object(options.decoder)
    )
