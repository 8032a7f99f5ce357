"""Projects on real data that train with Adam and add an SW term to others.

Each has a ``score`` on rows that it did not train on, in a measure that it did not optimise. Higher is better.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from sklearn.linear_model import RidgeClassifier
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, cross_entropy, mse_loss

from sw_lightning import SlicedWassersteinLoss
from sw_lightning.datamodules import open_labelled

BATCH, HELD_OUT = 128, 2000


def network(*widths: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(widths[0], widths[1]), nn.ReLU(), nn.Linear(widths[1], widths[2]))


@cache
def clothes(folder: Path) -> tuple[Tensor, Tensor]:
    """Fashion-MNIST at 14 by 14 pixels."""
    images, labels = open_labelled(folder / "fashion_mnist").train
    return avg_pool2d(images, 2), torch.as_tensor(labels)


def some(*tensors: Tensor) -> list[Tensor]:
    index = torch.randint(len(tensors[0]), (BATCH,))
    return [tensor[index] for tensor in tensors]


class AdamProject(LightningModule):
    """``scale`` multiplies both inputs of the SW term, as other units would."""

    def __init__(self, folder: Path, weight: float, scale: float = 1.0) -> None:
        super().__init__()
        self.folder, self.weight, self.scale, self.sw = folder, weight, scale, SlicedWassersteinLoss()

    def terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """The other terms, and the two clouds."""
        raise NotImplementedError

    def score(self) -> float:
        raise NotImplementedError

    def training_step(self, batch: object) -> Tensor:
        others, x, y = self.terms()
        return others + self.weight * self.sw(self.scale * x, self.scale * y)

    def train_dataloader(self) -> Any:
        return range(10**4)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), 2e-3)


@cache
def office(folder: Path) -> list[Tensor]:
    """Amazon's pictures with their labels, and Caltech's with theirs."""
    data = np.load(folder / "tables/office_surf.npz")
    shares = data["X"] / data["X"].sum(1, keepdims=True)
    rows, labels = torch.tensor((shares - shares.mean(0)) / shares.std(0)).float(), torch.tensor(data["label"]).long()
    return [part[data["domain"] == name] for name in ("amazon", "caltech") for part in (rows, labels - labels.min())]


class OfficeAdaptation(AdamProject):
    """SW aligns two domains' features. The score is the accuracy on the half of the second that it never saw."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.features, self.head = nn.Sequential(nn.Dropout(), network(800, 64, 32)), nn.Linear(32, 10)

    def terms(self) -> tuple[Tensor, Tensor, Tensor]:
        source, labels, target, _ = office(self.folder)
        (source, labels), (target,) = some(source, labels), some(target[::2])
        ours, theirs = self.features(source), self.features(target)
        return cross_entropy(self.head(ours), labels), ours, theirs

    def score(self) -> float:
        *_, target, labels = office(self.folder)
        return 100 * (self.head(self.features(target[1::2])).argmax(1) == labels[1::2]).float().mean().item()


class SelfSupervised(AdamProject):
    """Two views of a picture get like codes, and SW keeps the codes normal. The score is a linear probe's accuracy."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.encoder = nn.Sequential(nn.Flatten(), network(196, 128, 16))

    def codes(self) -> Tensor:
        """Of two views, shape (2, n, 16)."""
        (images,) = some(clothes(self.folder)[0][HELD_OUT:])
        views = images * (0.6 + 0.8 * torch.rand(2, BATCH, 1, 1, 1)) * (torch.rand(2, *images.shape) > 0.3)
        return torch.stack([self.encoder(view.roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))) for view in views])

    def terms(self) -> tuple[Tensor, Tensor, Tensor]:
        first, second = self.codes()
        return mse_loss(first, second), first, torch.randn_like(first)

    def score(self) -> float:
        images, labels = clothes(self.folder)
        codes = self.encoder(images)
        probe = RidgeClassifier().fit(codes[HELD_OUT:], labels[HELD_OUT:])
        return 100 * probe.score(codes[:HELD_OUT], labels[:HELD_OUT])
