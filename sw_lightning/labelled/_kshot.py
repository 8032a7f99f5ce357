"""k-shot transfer: does a flowed data set help a classifier that has only a few real examples?"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sw_lightning.labelled._sets import Labelled

_BATCH = 64
_LENET_SIDES = range(28, 65)


def kshot_accuracies(
    flowed: Labelled,
    shots: Labelled,
    test: Labelled,
    epochs: int,
    seeds: Sequence[int],
    device: str,
    baselines: bool = True,
) -> dict[str, list[float]]:
    """``classify``'s accuracy on ``test``, from 0 to 1, for each seed: with the flowed rows, and as baselines without.

    At equal epochs the shots alone get far fewer updates, so they are also trained for as many as the larger set.
    """
    both = Labelled(torch.cat([shots.points, flowed.points]), np.concatenate([shots.labels, flowed.labels]))
    few, many = (epochs * math.ceil(len(data.labels) / _BATCH) for data in (shots, both))
    plans = {"with_flowed": (both, many)}
    if baselines:
        plans |= {"shots_only": (shots, few), "shots_only_equal_updates": (shots, many)}
    return {
        name: [float((classify(data, test.points, updates, seed, device) == test.labels).mean()) for seed in seeds]
        for name, (data, updates) in plans.items()
    }


def classify(train: Labelled, rows: Tensor, updates: int, seed: int = 0, device: str = "cpu") -> np.ndarray:
    """The labels that a small network gives to ``rows``, after that many AdamW updates on batches of 64 from ``train``.

    It is the LeNet-5 variant of Bonet et al. (2025) for images of 28 to 64 pixels, and its dense layers for other rows.
    """
    classes, codes = np.unique(train.labels, return_inverse=True)
    points = train.points.to(device)
    targets = torch.from_numpy(codes).to(device)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        network = _classifier(points.shape[1:], len(classes)).to(device)
    order = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-4, weight_decay=1e-4, fused=True)
    batches: list[Tensor] = []
    for _ in range(updates):
        batches = batches or list(torch.randperm(len(points), generator=order).to(device).split(_BATCH))
        batch = batches.pop()
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(points[batch]), targets[batch]).backward()
        optimizer.step()
    with torch.no_grad():
        guesses = torch.cat([network(part.to(device)).argmax(1) for part in rows.split(1024)])
    return classes[guesses.cpu().numpy()]


def _classifier(shape: Sequence[int], classes: int) -> nn.Module:
    features: list[nn.Module] = []
    if len(shape) == 3 and shape[0] <= 4 and shape[1] in _LENET_SIDES and shape[2] in _LENET_SIDES:
        features += [
            nn.Conv2d(shape[0], 6, 1),
            nn.ReLU(),
            nn.AvgPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.ReLU(),
            nn.AvgPool2d(2),
        ]
    body = nn.Sequential(*features, nn.Flatten())
    width = body(torch.zeros(1, *shape)).shape[1]
    return nn.Sequential(body, nn.Linear(width, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes))
