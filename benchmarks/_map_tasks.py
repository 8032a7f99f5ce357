"""The tasks of ``map_quality.py``. Each is a source and a target to train on, and then held-out rows of both."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from _large_tasks import large_task
from torch import Tensor
from torch.nn.functional import interpolate

from sw_lightning._common.paths import cache_folder, replacing
from sw_lightning.datamodules import CloudsDataModule, FFHQLatentsDataModule, open_labelled
from sw_lightning.pictures import PCAEncoder

TASKS = {
    "latents": "Latents",
    "components": "Components",
    "demo": "The README's demo",
    "demo-16": "The demo's 16 leading components",
    "clothes": "Clothes",
    "cells": "Cells, day 2 to day 4",
    "cells-600": "600 of those cells",
    "cells-50": "50 of those cells",
    "a2c": "Faces, adult to child",
    "m2f": "Faces, male to female",
    "resnet": "ResNet-18 features, vehicles to animals",
    "lognormal": "Six log-normal columns",
    "generate": "Generating clothes",
    **{f"known-{dim}": f"Known map, d = {dim}" for dim in (2, 16, 64)},
}
# A classifier grows stronger with its rows, and a seventh of the smaller sets would flatter every method.
HELD_OUT = 0.25
_KNOWN_ROWS = 30_000


class Task(NamedTuple):
    """A generator has no ``source``, and its ``inputs`` are noise. For a known map, ``real`` is the inputs' images."""

    source: Tensor | None
    target: Tensor
    inputs: Tensor
    real: Tensor


@cache
def clothes(folder: Path) -> tuple[Tensor, Tensor, PCAEncoder]:
    """Fashion-MNIST's 64 leading components, which rows are the translator's source, and the encoder."""
    images, labels = open_labelled(folder / "fashion_mnist").train
    encoder = PCAEncoder.fit(images, 64)
    return encoder.encode(images), torch.from_numpy(np.isin(labels, [0, 1, 5, 7, 8])), encoder


@cache
def _resnet() -> Any:
    return import_module("timm").create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()


@torch.no_grad()
def resnet(pictures: Tensor) -> Tensor:
    """ResNet-18's pooled outputs for pictures from 0 to 1, at 64 pixels."""
    mean, std = (torch.tensor(_resnet().pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    return torch.cat([_resnet()((interpolate(part, 64, mode="bilinear") - mean) / std) for part in pictures.split(250)])


def resnet_features(folder: Path) -> tuple[Tensor, Tensor]:
    """The pooled outputs for CIFAR at 64 pixels, and which rows are vehicles. They need timm, and are cached."""
    data, kept = np.load(folder / "cifar10/train_10k.npz"), cache_folder() / "cifar-resnet18.pt"
    if not kept.exists():
        with replacing(kept) as partial:
            torch.save(resnet(torch.from_numpy(data["images"]).permute(0, 3, 1, 2) / 255), partial)
    return torch.load(kept), torch.from_numpy(np.isin(data["labels"], [0, 1, 8, 9]))


def known_pairs(folder: Path, dim: int, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Rows of the source of Korotin et al. (2021), and their images under the optimal map, not yet scaled."""
    fixed, rng = np.random.RandomState(0), np.random.default_rng(seed)
    centres = np.stack([fixed.choice(3, 3, replace=False) - 1 for _ in range(dim)], axis=1)
    maps = fixed.normal(size=(3, dim, dim))
    maps /= np.linalg.norm(maps, axis=2, keepdims=True)
    parts, noise = rng.integers(3, size=count), rng.normal(size=(count, dim))
    points = centres[parts] + 0.4 * (noise @ maps.transpose(0, 2, 1))[parts, np.arange(count)]
    x = torch.from_numpy(points / np.sqrt((centres**2).sum(1).mean() / dim + 0.16)).float().requires_grad_()

    def potential(version: int) -> Tensor:
        saved = torch.load(folder / f"w2_benchmark/{dim}_v{version}.pt", map_location="cpu", weights_only=True)
        layers = [
            [saved[f"quadratic_layers.{i}.{part}"] for part in ("quadratic_decomposed", "weight", "bias")]
            for i in range(3)
        ]
        hidden, *later = ((x @ square[:, 0]) ** 2 + x @ weight.T + bias for square, weight, bias in layers)
        for depth, quadratic in enumerate(later):
            hidden = torch.celu(hidden @ saved[f"convex_layers.{depth}.weight"].T + quadratic)
        return (hidden @ saved["final_layer.weight"].T).sum() + 0.005 * x.square().sum()

    return x.detach(), torch.autograd.grad(potential(1) + potential(2), x)[0]


def task_rows(name: str, data: Path, pictures: Path, classes: Sequence[int]) -> Task:
    kind, _, size = name.partition("-")
    if kind in ("latents", "components"):
        return Task(*large_task(kind, data, pictures, classes))
    if kind == "known":
        source, target = (known_pairs(data, int(size), _KNOWN_ROWS, side + 1)[side] for side in (0, 1))
        inputs, optimal = known_pairs(data, int(size), 10_000, 3)
        centre, spread = target.mean(0), target.var(0).mean().sqrt()
        return Task(source, (target - centre) / spread, inputs, (optimal - centre) / spread)
    module = _datamodule(kind, size, data)
    module.setup()
    target, real = module.target
    if module.source is None:
        return Task(None, target, torch.randn(real.shape, generator=torch.Generator().manual_seed(0)), real)
    clouds = [rows.float() for rows in (module.source.train, target, module.source.held_out, real)]
    if name == "demo-16":
        centred = (pooled := torch.cat(clouds)) - pooled.mean(0)
        axes = torch.linalg.eigh(centred.T.double().cov()).eigenvectors.flip(1)[:, :16].float()
        clouds = list((centred @ axes).split(list(map(len, clouds))))
    return Task(*clouds)


def _datamodule(kind: str, size: str, data: Path) -> CloudsDataModule:
    if kind == "demo":
        return FFHQLatentsDataModule(demo="clusters")
    if kind in ("a2c", "m2f"):
        return FFHQLatentsDataModule(data / "face_latents", kind, held_out=HELD_OUT)
    if kind == "cells":
        days = [np.load(data / f"cells/day_{day}.npy").astype(np.float32)[: 2100 if size else None] for day in (2, 4)]
        # Every row that a small task leaves out judges it.
        return CloudsDataModule(*days, held_out=1 - int(size) / 2100 if size else HELD_OUT)
    if kind == "lognormal":
        return CloudsDataModule(*np.random.default_rng(0).lognormal([[[0]], [[1]]], 2, (2, 5000, 6)), held_out=HELD_OUT)
    rows, is_source = resnet_features(data) if kind == "resnet" else clothes(data)[:2]
    clouds = (None, rows) if kind == "generate" else (rows[is_source], rows[~is_source])
    return CloudsDataModule(*clouds, held_out=HELD_OUT)
