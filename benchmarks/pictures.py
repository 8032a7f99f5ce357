"""One small generator of CIFAR pictures under several losses, judged by DINOv2, which training never sees.

The score is the Fréchet distance to 2,000 held-out pictures in DINOv2's features. Nearness is the median distance
from a sample to the nearest of 2,000 training pictures there, over that to the nearest held-out one. A copy would have
under 1.
"""

import time
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
import torch
from _common import fit, in_parallel, parser, print_table
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from sw_lightning import SlicedFeatureLoss, SWGenerator
from sw_lightning._common.figures import image_grid
from sw_lightning._common.modes import in_fast_precision
from sw_lightning.datamodules import CloudsDataModule, Split
from sw_lightning.maps import PictureNetwork
from sw_lightning.pictures import FeatureMaps
from sw_lightning.transport import covariance_factor, gaussian_cost

KINDS = ("features", "frechet", "pixels", "gaussian", "real")
SHAPE, BATCH, MODEL = (3, 32, 32), 128, "timm/resnet18.a1_in1k"


def frechet(x: Tensor, y: Tensor) -> Tensor:
    return gaussian_cost(x.mean(0), covariance_factor(x), y.mean(0), covariance_factor(y))


def by_frechet_loss(training: Tensor, seconds: float) -> Tensor:
    """The same network, features and whitening, with the means and covariances of the whole target."""
    end = time.process_time() + seconds
    features, network = SlicedFeatureLoss(FeatureMaps(MODEL)).fit(training), PictureNetwork(64, SHAPE)
    wanted = [(rows.mean(0), covariance_factor(rows)) for rows in (bank.flatten(0, 1) for bank in features._banks)]
    optimizer, step = torch.optim.Adam(network.parameters(), betas=(0.5, 0.99)), 0
    while (left := (end - time.process_time()) / seconds) > 0:
        step += 1
        optimizer.param_groups[0]["lr"] = 4e-3 * min(step / 50, 1, 2 * left)
        optimizer.zero_grad()
        for_each = zip(features.clouds(network(torch.randn(BATCH, 64)), step=step), wanted, strict=True)
        costs = [gaussian_cost(own.x.mean(0), covariance_factor(own.x), *law) / len(law[0]) for own, law in for_each]
        torch.stack(costs).sum().backward()
        optimizer.step()
    with torch.no_grad():
        return torch.cat([network.eval()(torch.randn(250, 64)) for _ in range(8)])


def samples(kind: str, training: Tensor, held_out: Tensor, seed: int, steps: int, seconds: float) -> Tensor:
    if kind == "real":
        return training[-2000:]
    if kind == "gaussian":
        mixing = torch.randn(2000, len(training)) / len(training) ** 0.5
        return (training.mean(0) + (mixing @ (training - training.mean(0)).flatten(1)).view(-1, *SHAPE)).clamp(0, 1)
    if kind == "frechet":
        return by_frechet_loss(training, seconds)
    module = SWGenerator(picture_shape=SHAPE, features=FeatureMaps(MODEL) if kind == "features" else None, seed=seed)
    fit(module, CloudsDataModule(None, Split(training, held_out), batch_size=BATCH, seed=seed), steps)
    return torch.cat([module.sample(250) for _ in range(8)])


def figures(kind: str, seed: int, data: Path, steps: int, seconds: float, out: Path | None) -> list[float]:
    pictures = torch.from_numpy(np.load(data / "cifar10/train_10k.npz")["images"]).permute(0, 3, 1, 2) / 255
    training, held_out = pictures[torch.randperm(10_000, generator=torch.Generator().manual_seed(0))].split(8000)
    torch.manual_seed(seed)
    started = time.process_time()
    made = samples(kind, training, held_out, seed, steps, seconds)
    taken = time.process_time() - started
    if out is not None:
        Image.fromarray(image_grid(made[:48], 16).numpy()).save(out / f"{kind}-{seed}.png")
    judge = import_module("transformers").AutoModel.from_pretrained("facebook/dinov2-small").eval()
    with torch.no_grad(), in_fast_precision(made.device, 384):
        parts = torch.cat([made, held_out, training[:2000]]).split(250)
        seen = torch.cat([judge(interpolate(4.4 * part - 2, 56, mode="bicubic")).pooler_output for part in parts])
    ours, real, known = seen.double().split(2000)
    near, far = (torch.cdist(ours, rows).amin(1).median().item() for rows in (known, real))
    return [frechet(ours, real).item(), near / far, taken]


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--kinds", choices=KINDS, nargs="+", default=list(KINDS))
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--steps", type=int, default=700)
    flags.add_argument("--seconds", type=float, default=300, help="of CPU time for the Fréchet loss")
    flags.add_argument("--out", type=Path, help="a folder for pictures of the samples")
    options = flags.parse_args()
    cases = [
        (*case, options.data, options.steps, options.seconds, options.out)
        for case in product(options.kinds, options.seeds)
    ]
    found = in_parallel(figures, cases, options.workers)
    print_table(
        ["Loss", "Seed", "Fréchet distance", "Nearness", "CPU seconds"],
        ([*case[:2], *one] for case, one in found.items()),
    )


if __name__ == "__main__":
    main()
