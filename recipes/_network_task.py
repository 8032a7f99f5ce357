"""What the translator and generator recipes share with each other and with the sweep."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser
from torch import Tensor

from sw_lightning._common.checks import Array
from sw_lightning._runs._files import CONFIG, DECODER, read_config
from sw_lightning._runs._messages import is_first_rank
from sw_lightning._runs._options import Options, import_object
from sw_lightning.datamodules import CloudsDataModule, FFHQLatentsDataModule
from sw_lightning.encoders import Encoder, PCAEncoder, encode_pictures
from sw_lightning.estimators import Synthesizer, Translator
from sw_lightning.modules import TRANSLATOR_PRESETS
from sw_lightning.recipes._options import add_encoder_flags, add_image_size_flag, column_choice
from sw_lightning.recipes._pictures import files_in, is_folder, make_encoder
from sw_lightning.recipes._run import Run
from sw_lightning.trained import SavedRun


def add_network_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=str | None, help="a folder with latents.npy, gender.npy and age.npy")
    parser.add_argument("--download", action="store_true", help="fetch the FFHQ latents, to --data if it is given")
    # Released command lines could shorten it to --mi, which --missing would now make ambiguous.
    parser.add_argument("--mirror", "--mi", type=str | None, help="a URL to fetch them from, in place of Google Drive")
    parser.add_argument("--held-out", type=float, default=1 / 7, help="the share of the rows kept for evaluation")
    parser.add_argument(
        "--preset",
        choices=["auto", *TRANSLATOR_PRESETS],
        default="auto",
        help="chain, the default, keeps the stages that help; standard adds a network to the Gaussian map; "
        "optimal moves rows least; "
        "small and paper are the paper's method",
    )
    parser.add_argument("--batch-size", type=int | None, help="the global batch, over all devices")
    parser.add_argument("--hidden", type=int, nargs="+", help="the network's hidden widths")


def add_report_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--patience", type=int | None, help="stop after this many validations, 100 steps apart, with no gain"
    )
    parser.add_argument(
        "--demo",
        choices=["clusters", "gaussian"],
        default="clusters",
        help="the synthetic latents that stand in for data",
    )
    parser.add_argument("--eval-every", type=int | None, help="steps between evaluations and checkpoints")
    parser.add_argument("--decoder", type=str | None, help="module:function from latents to images, or a decoder.npz")
    parser.add_argument("--decoder-range", type=float, nargs=2, default=[0.0, 1.0], help="its black and its white")
    add_encoder_flags(parser, "pca")
    add_image_size_flag(parser)


def estimator_for(options: Options, task: str) -> Translator | Synthesizer:
    kind = Synthesizer if task == "generate" else Translator
    return kind(**{name: options[name] for name in kind().get_params() if name in options})


def network_data(options: Options, task: str, **given: Any) -> CloudsDataModule:
    """The user's own clouds, or else latents in the FFHQ layout."""
    clouds = {"source": None if task == "generate" else options.source, "target": options.target} | given
    settings = {"held_out": options.held_out, "choice": column_choice(options), "keep": options.get("keep")}
    data = CloudsDataModule(**clouds, **settings)
    if all(cloud is None for cloud in clouds.values()):
        data = FFHQLatentsDataModule(
            options.data,
            task,
            download=options.download,
            mirror=options.mirror,
            demo=options.get("demo", "gaussian"),
            **settings,
        )
    elif (options.data and not given) or options.download:
        raise ValueError("give either --data (or --download), or your own --source and --target, not both")
    elif clouds["target"] is None or (clouds["source"] is None and task != "generate"):
        raise ValueError(
            f"the {'target' if clouds['target'] is None else 'source'} is missing; give --source and --target"
        )
    if is_first_rank():
        data.prepare_data()
    data.setup()
    return data


def train_network(run: Run, task: str) -> None:
    estimator = estimator_for(run.options, task)
    estimator.settled()  # a bad flag fails before the data is read
    data, encoder = _data_and_encoder(run, task)
    if isinstance(encoder, PCAEncoder):
        run.at_begin(DECODER, encoder.save)
    estimator.fit(data, run=run, decoder=_decoder(run.options, encoder), decoder_range=run.options.decoder_range)


def _data_and_encoder(run: Run, task: str) -> tuple[CloudsDataModule, Encoder | None]:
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
        return network_data(options, task), None
    if not all(map(is_folder, given.values())):
        raise ValueError("only one of --source and --target is a folder of pictures; give two folders, or two files")
    files = {side: files_in(folder) for side, folder in given.items()}
    if run.resumed and (run.folder / DECODER).exists():
        encoder: Encoder = PCAEncoder.read(run.folder / DECODER)
    else:
        encoder = make_encoder(options, [path for paths in files.values() for path in paths])
    run.record.picture_shape = list(encoder.shape)
    latents = {side: encode_pictures(paths, encoder, is_first_rank()) for side, paths in files.items()}
    data = network_data(options, task, **latents)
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
