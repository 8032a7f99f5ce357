"""MNIST to Fashion-MNIST k-shot accuracy, in per cent. Each seed has its own shots, flow and networks."""

import statistics
from itertools import product
from pathlib import Path

import numpy as np
from _common import fit, in_parallel, parser, print_table

from sw_lightning import DatasetFlow
from sw_lightning.datamodules import Labelled, open_labelled
from sw_lightning.recipes._kshot import kshot_accuracies

METHODS = ("swb1dg", "sotdd")


def run(
    mnist: Path, fashion: Path, steps: int, networks: int, device: str, k: int, method: str, seed: int
) -> dict[str, list[float]]:
    source, target = open_labelled(mnist, shots=200, seed=seed).train, open_labelled(fashion, shots=k, seed=seed)
    flow = DatasetFlow(*source, *target.train, distance=method, seed=seed)
    fit(flow, None, steps, device=device)
    flowed = Labelled(flow.particles.detach().cpu().clamp(0, 1), np.array(flow.matched_labels()))
    seeds = range(networks * seed, networks * (seed + 1))
    return kshot_accuracies(flowed, target.train, target.test, 50, seeds, device, baselines=method == METHODS[0])


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--fashion", type=Path, required=True, help="the IDX files of Fashion-MNIST, both splits")
    flags.add_argument("--shots", type=int, nargs="+", default=[1, 5, 10, 100])
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--networks", type=int, default=2)
    flags.add_argument("--steps", type=int, default=1000)
    options = flags.parse_args()
    shared = (options.data / "mnist", options.fashion, options.steps, options.networks, options.device)
    cases = product(options.shots, METHODS, options.seeds)
    results = in_parallel(run, [(*shared, *case) for case in cases], options.workers)

    def cell(k: int, method: str, name: str) -> str:
        values = [100 * value for seed in options.seeds for value in results[*shared, k, method, seed][name]]
        return f"{statistics.mean(values):.1f} ± {statistics.pstdev(values):.1f}"

    columns = [(METHODS[0], "shots_only"), (METHODS[0], "shots_only_equal_updates"), *product(METHODS, ["with_flowed"])]
    rows = ([k, *(cell(k, *column) for column in columns)] for k in options.shots)
    print_table(["k", "Shots only", "Shots only, equal updates", *METHODS], rows)


if __name__ == "__main__":
    main()
