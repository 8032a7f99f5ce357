"""The Swiss-roll flow in the paper's convention: its published cells, and basins with and without the callback."""

import math
import statistics
from itertools import product
from pathlib import Path

from _common import fit, in_parallel, parser, print_table
from matplotlib.figure import Figure

from sw_lightning import DivergenceError, ParticleFlow
from sw_lightning.callbacks import ESSFCallback
from sw_lightning.datamodules import ToyFlowDataModule
from sw_lightning.transport import exact_wasserstein

# W2 by dimension and rate, from the Vanilla-SWD paper's table.
PUBLISHED = {
    (2, 1e-3): 0.456,
    (2, 3e-3): 0.046,
    (2, 1.0): 0.017,
    (2, 100.0): 2.7,
    (100, 1e-2): 0.275,
    (100, 1.0): 0.018,
    (100, 100.0): 0.85,
}
RATES = [10 ** (exponent / 2) for exponent in range(-7, 5)]
SEEDS = (0, 1, 2)


def final_w2(dim: int, rate: float, steps: int, essf: bool, seed: int) -> float:
    data = ToyFlowDataModule("swiss-roll", dim, seed=seed)
    flow = ParticleFlow(data.source, convention="paper", lr=rate, seed=seed, on_divergence="stop")
    try:
        fit(flow, data, steps, [ESSFCallback()] if essf else [])
    except DivergenceError:
        return math.inf
    return exact_wasserstein(flow.particles.double(), data.target.double()).item()


def main() -> None:
    flags = parser(__doc__, data=False)
    flags.add_argument("--plot", type=Path, help="where to save the basin plot")
    options = flags.parse_args()
    cells = in_parallel(
        final_w2, [(*cell, 10_000, False, seed) for cell in PUBLISHED for seed in SEEDS], options.workers
    )
    medians = {cell: statistics.median(cells[*cell, 10_000, False, seed] for seed in SEEDS) for cell in PUBLISHED}
    rows = [[*cell, published, medians[cell], medians[cell] / published] for cell, published in PUBLISHED.items()]
    print_table(["d", "Rate", "Published W2", "Here", "Ratio"], rows)
    if options.plot:
        basins = in_parallel(final_w2, product((2, 100), RATES, [2000], (False, True), [0]), options.workers)
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        for axes, essf in zip(figure.subplots(1, 2, sharey=True), (False, True), strict=True):
            for dim in (2, 100):
                axes.loglog(RATES, [basins[dim, rate, 2000, essf, 0] for rate in RATES], "o-", label=f"d = {dim}")
            axes.set(title=f"with{'' if essf else 'out'} ESSFCallback", xlabel="rate", ylabel="W2 after 2,000 steps")
            axes.legend()
        figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
