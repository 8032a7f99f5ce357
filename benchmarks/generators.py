"""A small convolutional generator, trained for 700 steps with ``SWGenerator``'s defaults. Medians over the seeds."""

import statistics
from itertools import product
from pathlib import Path
from typing import Any

import torch
from _common import fit, in_parallel, parser, print_table
from _digits import HELD_OUT, frechet, judge, pictures, small
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader, TensorDataset

from sw_lightning import SWGenerator
from sw_lightning.callbacks import SamplePictures

WAYS: dict[str, dict[str, Any]] = {
    "Untrained": {},
    "A Gaussian for each class": {},
    "Real pictures": {},
    "SGD and uniform slices": {"preset": "paper"},
    "Adam and uniform slices": {"slicer": "sw"},
    "The defaults": {},
    "The defaults, by class": {"num_classes": 10},
}
NOISE = 32


class Decoder(nn.Sequential):
    def __init__(self, channels: int, side: int, classes: int) -> None:
        side //= 4
        dense = [nn.Linear(NOISE + classes, 128), nn.ReLU(), nn.Linear(128, 16 * side**2), nn.ReLU()]
        first = [nn.Unflatten(1, (16, side, side)), nn.Conv2d(16, 32, 3, padding=1), nn.PixelShuffle(2), nn.ReLU()]
        super().__init__(*dense, *first, nn.Conv2d(8, 4 * channels, 3, padding=1), nn.PixelShuffle(2), nn.Sigmoid())

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        return super().forward(noise if labels is None else torch.cat([noise, one_hot(labels, 10)], 1))


def class_gaussians(images: Tensor, labels: Tensor, wanted: Tensor) -> Tensor:
    made = torch.empty(len(wanted), *images.shape[1:])
    for label in range(10):
        rows = images[labels == label].flatten(1)
        mixing = torch.randn(int((wanted == label).sum()), len(rows)) / len(rows) ** 0.5
        made[wanted == label] = (rows.mean(0) + mixing @ (rows - rows.mean(0))).view(-1, *images.shape[1:])
    return made.clamp(0, 1)


def run(folder: Path, out: Path | None, name: str, way: str, seed: int) -> tuple[float, float]:
    """The Frechet distance, and the per cent of samples that the judge gives the class that was asked for."""
    images, labels = (part[HELD_OUT:] for part in pictures(folder, name))
    torch.manual_seed(seed)
    wanted = torch.arange(HELD_OUT) % 10
    network = Decoder(images.shape[1], images.shape[2], WAYS[way].get("num_classes", 0))
    module = SWGenerator(network=network, noise_dim=NOISE, **WAYS[way])
    if way == "Real pictures":
        made, wanted = images[:HELD_OUT], labels[:HELD_OUT]
    elif way == "A Gaussian for each class":
        made = class_gaussians(images, labels, wanted)
    else:
        if way != "Untrained":
            loader = DataLoader(TensorDataset(images, labels), 128, shuffle=True, drop_last=True)
            module.train_dataloader = lambda: loader  # type: ignore[method-assign]
            fit(module, None, 700)
        made = module.sample(HELD_OUT)
    if out is not None and seed == 0 and (grid := SamplePictures().images(module)) is not None:
        Image.fromarray(grid.numpy()).save(out / f"by-class-{Path(name).parts[0]}.png")
    right = judge(folder, name)(small(made)).argmax(1) == wanted
    return frechet(folder, name, small(made)), 100 * right.float().mean().item()


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--sets", nargs="+", default=["mnist", "cifar10/train_10k.npz"])
    flags.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--pictures", type=Path, help="a folder for a picture of each class")
    options = flags.parse_args()
    shared = options.data, options.pictures
    cases = [(*shared, *case) for case in product(options.sets, options.ways, options.seeds)]
    results = in_parallel(run, cases, options.workers)
    print_table(
        ["Data", "Training", "Frechet distance", "Right class, per cent"],
        (
            [
                name,
                way,
                *map(
                    statistics.median, zip(*(results[*shared, name, way, seed] for seed in options.seeds), strict=True)
                ),
            ]
            for name, way in product(options.sets, options.ways)
        ),
    )


if __name__ == "__main__":
    main()
