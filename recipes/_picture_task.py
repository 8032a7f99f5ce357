"""``generate --features``: a convolutional generator of pictures, trained by SW in a pretrained model's features."""

from copy import copy

import torch

from sw_lightning._common.checks import check_count
from sw_lightning._common.figures import looks_like_images
from sw_lightning._runs._arguments import loss_arguments, optimizer_arguments
from sw_lightning._runs._messages import is_first_rank
from sw_lightning._runs._run import Run
from sw_lightning._runs._training import rate_results, resolve_devices, train
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback, SamplePictures
from sw_lightning.datamodules import CloudsDataModule, Split, held_out_mask, open_labelled
from sw_lightning.modules import SWGenerator
from sw_lightning.pictures import FeatureMaps
from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._start import settings_of

_MEASURED = 1000
_UNUSED = ("preset", "hidden", "patience", "encoder", "decoder")


def train_pictures(given: flags.Generate, run: Run) -> None:
    options = _resolved(given)
    run.settings = settings_of(options)
    name = str(options.data or options.target)
    pictures = open_labelled(name, download=options.download, image_size=options.image_size).train.points
    if not looks_like_images(shape := pictures.shape[1:]) or len(shape) != 3 or min(shape[1:]) < 4:
        raise ValueError(
            f"--features is for pictures of at least 4 by 4 pixels, and {name} has rows of shape {tuple(shape)}"
        )
    target = Split.by_mask(pictures, held_out_mask(len(pictures), options.held_out, "target"))
    encoder = FeatureMaps(str(options.features))
    torch.manual_seed(options.seed)
    arguments = loss_arguments(options) | optimizer_arguments(options, nesterov=True)
    module = SWGenerator(shape.numel(), picture_shape=shape, noise_dim=options.noise_dim, features=encoder, **arguments)
    epoch = options.eval_every or 1
    data = CloudsDataModule(None, target, batch_size=options.batch_size or 2, steps_per_epoch=epoch, seed=options.seed)
    held_out = target.held_out[:_MEASURED]
    monitor = DistanceMonitor(target=held_out, reference=target.train, features=encoder)
    grids = SamplePictures(target=held_out, decoder=lambda rows: rows.view(-1, *shape), every_n_epochs=1)
    trainer = train(module, data, options, [monitor, grids, *[ESSFCallback()] * (not options.no_essf)], run, epoch)
    if not is_first_rank():
        return
    run.record.picture_shape = list(shape)
    module.to(trainer.strategy.root_device)
    generator = torch.Generator().manual_seed(options.seed)
    samples = [module.sample(len(part), generator).cpu() for part in torch.arange(options.samples).split(256)]
    run.save_array("samples.npy", torch.cat(samples))
    if (images := grids.images(module)) is not None:
        run.save_image("images.png", images)
    found = monitor.measure(module)
    lines = [
        f"{key.upper():>5}: {found[f'{key}_start']:.4g} -> {found[key]:.4g}, "
        f"where real pictures have {found[f'{key}_floor']:.4g}"
        for key in ("w2", "sw2", "bures")
    ]
    caution = "These are of held-out pictures, but in the features that training matched, so they flatter the model."
    run.finish(name, rate_results(module, trainer) | found, "\n".join([*lines, caution]))


def _resolved(given: flags.Generate) -> flags.Generate:
    options, defaults = copy(given), flags.Generate()
    if bool(options.data) == bool(options.target):
        raise ValueError("--features needs one set of pictures; give --data, as cifar10, a folder or a labelled file")
    for name in (name for name in _UNUSED if getattr(options, name) != getattr(defaults, name)):
        raise ValueError(f"--features trains a convolutional network of its own; leave out --{name}")
    resolve_devices(options)
    check_count("--samples", options.samples)
    options.steps = round(700 * (options.effort or 1)) if options.steps is None else options.steps
    options.batch_size = 128 if options.batch_size is None else options.batch_size
    options.eval_every = max(1, options.steps // 5) if options.eval_every is None else options.eval_every
    return options
