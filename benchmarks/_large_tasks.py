"""Two tasks of FFHQ's size on real pictures, and the perceptron that judges every task of ``map_quality.py``.

The perceptron shares no code with the product's own classifiers, so that a change to those cannot move these figures.
"""

import gzip
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

SOURCE_CLASSES = (0, 1, 5, 7, 8)
TRAINING_ROWS = 25_000


@cache
def fashion(folder: Path) -> tuple[Tensor, Tensor]:
    """All 70,000 pictures of Fashion-MNIST, shape (n, 1, 28, 28) in [0, 1], and their classes."""

    def joined(kind: str, header: int) -> Tensor:
        files = (folder / f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k"))
        contents = b"".join(gzip.decompress(file.read_bytes())[header:] for file in files)
        return torch.tensor(np.frombuffer(contents, np.uint8))

    return joined("images-idx3", 16).reshape(-1, 1, 28, 28) / 255, joined("labels-idx1", 8).long()


def _with_activations(*layers: nn.Module) -> nn.Sequential:
    """A SiLU follows each layer that has weights, but for the last."""
    joined: list[nn.Module] = []
    for layer in layers[:-1]:
        joined += [layer, nn.SiLU()] if list(layer.parameters()) else [layer]
    return nn.Sequential(*joined, layers[-1])


def _encoder(weights: Path, pictures: Tensor) -> nn.Module:
    """Of an autoencoder with 512 latents. It is trained for three epochs if its weights are not there yet."""
    torch.manual_seed(0)
    down = [nn.Conv2d(1, 16, 4, 2, 1), nn.Conv2d(16, 32, 4, 2, 1), nn.Flatten()]
    up = [nn.Unflatten(1, (32, 7, 7)), nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.ConvTranspose2d(16, 1, 4, 2, 1)]
    encoder = _with_activations(*down, nn.Linear(1568, 128), nn.Linear(128, 512), nn.Linear(512, 512))
    decoder = _with_activations(nn.Linear(512, 256), nn.Linear(256, 1568), *up)
    autoencoder = nn.ModuleDict({"encoder": encoder, "decoder": decoder})
    if not weights.exists():
        optimizer = torch.optim.Adam(autoencoder.parameters(), 2e-3)
        for index in torch.cat([torch.randperm(len(pictures)) for _ in range(3)]).split(128):
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(decoder(encoder(pictures[index])), pictures[index]).backward()
            optimizer.step()
        weights.parent.mkdir(parents=True, exist_ok=True)
        save_file(autoencoder.state_dict(), weights)
    autoencoder.load_state_dict(load_file(weights))
    return encoder.requires_grad_(False)


def _leading_axes(centred: Tensor, count: int) -> Tensor:
    return torch.linalg.eigh(centred.T.double() @ centred.double()).eigenvectors.flip(1)[:, :count].float()


@cache
def fashion_rows(kind: str, data: Path, pictures_folder: Path) -> Tensor:
    """The pictures as an autoencoder's 512 "latents", or as their 64 principal "components"."""
    pictures = fashion(pictures_folder)[0]
    if kind == "latents":
        encoder = _encoder(data / "fashion_autoencoder/weights.safetensors", pictures)
        return torch.cat([encoder(part) for part in pictures.split(1000)])
    centred = pictures.flatten(1) - pictures.flatten(1).mean(0)
    return centred @ _leading_axes(centred, 64)


def large_task(kind: str, data: Path, pictures_folder: Path, classes: Sequence[int] = SOURCE_CLASSES) -> list[Tensor]:
    """25,000 training rows of these ``classes`` and of the other five, and then 10,000 held-out rows of each."""
    rows = fashion_rows(kind, data, pictures_folder)
    is_source = torch.isin(fashion(pictures_folder)[1], torch.tensor(classes))
    clouds = rows[is_source], rows[~is_source]
    return [cloud[:TRAINING_ROWS] for cloud in clouds] + [cloud[TRAINING_ROWS:] for cloud in clouds]


def perceptron_c2st(made: Tensor, real: Tensor, steps: int = 900, checks: int = 6) -> float:
    """The per cent of unseen rows that a perceptron assigns to the right cloud.

    It sees the standardised columns and 64 whitened components. It trains on 60% of the rows, 10% choose among its
    checkpoints, and the other 30% score that one.
    """
    count = min(len(made), len(real))
    centred = (pooled := torch.cat([made[:count], real[:count]]).float()) - pooled.mean(0)
    shown = torch.cat([centred, centred @ _leading_axes(centred, 64)], dim=1)
    shown /= shown.std(0) + 1e-9
    is_made = (torch.arange(2 * count) < count).float()[:, None]
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(0)
        training, *unseen = torch.randperm(2 * count).tensor_split([12 * count // 10, 14 * count // 10])
        network = _with_activations(nn.Linear(shown.shape[1], 256), nn.Linear(256, 256), nn.Linear(256, 1))
        optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), weight_decay=0.1, fused=True)
        best = (-1.0, 0.0)
        for step, picks in enumerate(training[torch.randint(len(training), (steps, 256))], 1):
            optimizer.param_groups[0]["lr"] = 3e-3 * min(step / 50, 1, (1 - step / (steps + 1)) / 0.7)
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(network(shown[picks]), is_made[picks]).backward()
            optimizer.step()
            if step % (steps // checks) == 0:
                chooses, scores = (((network(shown[own]) > 0) == is_made[own]).float().mean().item() for own in unseen)
                best = (chooses, scores) if chooses > best[0] else best
    return 100 * best[1]
