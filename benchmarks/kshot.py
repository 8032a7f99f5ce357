"""Does flowing MNIST to k Fashion-MNIST images of each class help a classifier? Paired over draws of the shots.

The flow's length is chosen on 2,000 training images that are no shots. The figures are for the test split, in per cent.
"""

from itertools import product
from pathlib import Path

import numpy as np
import torch
from _common import fit, in_parallel, parser, print_table

from sw_lightning import DatasetFlow
from sw_lightning.datamodules import Labelled, open_labelled
from sw_lightning.labelled import classify

LENGTHS, UPDATES, VALIDATION_ROWS = (30, 200), 1600, 2000


def run(mnist: Path, fashion: Path, method: str, slicer: str, device: str, k: int, draw: int) -> np.ndarray:
    """Validation and test accuracy: of the shots alone, and then with each length of flow."""
    source, target = open_labelled(mnist, shots=200, seed=draw).train, open_labelled(fashion, shots=k, seed=draw)
    others = open_labelled(fashion, max_samples=VALIDATION_ROWS, seed=10**6).train
    fresh = (torch.cdist(others.points.flatten(1), target.train.points.flatten(1)).amin(1) > 0.1).numpy()
    rows, truth = torch.cat([others.points[fresh], target.test.points]), np.r_[others.labels[fresh], target.test.labels]
    sets = [target.train]
    for steps in LENGTHS:
        flow = DatasetFlow(*source, *target.train, distance=method, slicer=slicer, pair_by_name=False, seed=draw)
        fit(flow, None, steps, device=device)
        points = torch.cat([target.train.points, flow.particles.detach().cpu().clamp(0, 1)])
        sets.append(Labelled(points, np.r_[target.train.labels, np.array(flow.matched_labels())]))
    right = np.array([classify(train, rows, UPDATES, draw, device) == truth for train in sets])
    return 100 * np.stack([part.mean(1) for part in np.split(right, [fresh.sum()], axis=1)])


def with_error(values: np.ndarray) -> str:
    return f"{values.mean():.1f} ± {values.std(ddof=1) / len(values) ** 0.5:.1f}"


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--fashion", type=Path, required=True, help="the IDX files of Fashion-MNIST, both splits")
    flags.add_argument("--shots", type=int, nargs="+", default=[1, 5])
    flags.add_argument("--draws", type=int, default=10)
    flags.add_argument("--method", default="swb1dg")
    flags.add_argument("--slicer", default="sw")
    options = flags.parse_args()
    shared = (options.data / "mnist", options.fashion, options.method, options.slicer, options.device)
    cases = product(options.shots, range(options.draws))
    results, rows = in_parallel(run, [(*shared, *case) for case in cases], options.workers), []
    for k in options.shots:
        validation, test = np.stack([results[*shared, k, draw] for draw in range(options.draws)], axis=1)
        chosen = 1 + validation[:, 1:].mean(0).argmax()
        columns = (test[:, 0], test[:, chosen], test[:, chosen] - test[:, 0])
        rows.append([k, LENGTHS[chosen - 1], *map(with_error, columns), f"{test[:, chosen].std(ddof=1):.1f}"])
    print_table(
        ["k", "Steps", "Shots alone, equal updates", "With the flow", "Paired gain", "Spread of one draw"], rows
    )


if __name__ == "__main__":
    main()
