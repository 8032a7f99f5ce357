"""A base rate tuned at d = 2 and reused at d = 50 and 512, with the callback and without. Mean SW2 of three seeds."""

import statistics
from itertools import product

from _common import in_parallel, parser, print_table
from rates import held_out_sw2

from sw_lightning.datamodules import ToyFlowDataModule

DIMS, SEEDS = (2, 50, 512), (0, 1, 2)
BASE_RATES = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1)


def run(steps: int, device: str, dim: int, rate: float, essf: bool, seed: int) -> float:
    toy = ToyFlowDataModule("8-gaussians", dim, 14_000)
    sw2, _ = held_out_sw2(toy.source, toy.target, rate, seed, steps, device, essf, schedule=True)
    return sw2 * (dim / 2) ** 0.5  # as it would be in the data's own plane


def main() -> None:
    flags = parser(__doc__, data=False)
    flags.add_argument("--steps", type=int, default=1000)
    options = flags.parse_args()

    def mean_sw2(cases: list[tuple[int, float, bool]]) -> dict[tuple[int, float, bool], float]:
        shared = (options.steps, options.device)
        results = in_parallel(run, [(*shared, *case, seed) for case in cases for seed in SEEDS], options.workers)
        return {case: statistics.mean(results[*shared, *case, seed] for seed in SEEDS) for case in cases}

    swept = mean_sw2([(dim, rate * dim / 2, False) for dim, rate in product(DIMS, BASE_RATES)])
    best = {dim: min((case for case in swept if case[0] == dim), key=swept.__getitem__) for dim in DIMS}
    tuned = best[2][1]
    reused = mean_sw2(list(product(DIMS, [tuned], (True, False))))
    rows = [[dim, best[dim][1], swept[best[dim]], reused[dim, tuned, True], reused[dim, tuned, False]] for dim in DIMS]
    print_table(["d", "Best raw rate", "Its SW2", f"Rate {tuned:g} with the callback", "Without it"], rows)


if __name__ == "__main__":
    main()
