"""Small pictures, and a judge of them that no training uses."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, cross_entropy

from sw_lightning.datamodules import open_labelled
from sw_lightning.metrics import BuresDistance

HELD_OUT = 2000


@cache
def pictures(folder: Path, name: str) -> tuple[Tensor, Tensor]:
    """In a fixed random order. The first 2,000 are held out."""
    images, labels = open_labelled(folder / name).train
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return images[order], torch.as_tensor(labels).long()[order]


def small(images: Tensor) -> Tensor:
    return adaptive_avg_pool2d(images, 14).flatten(1)


@cache
def judge(folder: Path, name: str) -> nn.Sequential:
    """A classifier of 14 by 14 pictures. Its first three layers give 48 features."""
    images, labels = (part[HELD_OUT:] for part in pictures(folder, name))
    rows = small(images)
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(99)
        layers = [nn.Linear(rows.shape[1], 128), nn.ReLU(), nn.Linear(128, 48), nn.ReLU(), nn.Linear(48, 10)]
        network = nn.Sequential(*layers)
        optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)
        for index in torch.randint(len(rows), (600, 128)):
            optimizer.zero_grad()
            cross_entropy(network(rows[index]), labels[index]).backward()
            optimizer.step()
    return network.requires_grad_(False)


def frechet(folder: Path, name: str, rows: Tensor) -> float:
    """Between Gaussians fitted to the judge's features of ``small`` rows and of held-out pictures. It is squared."""
    features = judge(folder, name)[:3]
    return BuresDistance()(features(rows), features(small(pictures(folder, name)[0][:HELD_OUT]))).item() ** 2
