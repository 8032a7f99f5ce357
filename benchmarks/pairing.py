"""``pair`` beside POT's exact solver on the large tasks, after the Gaussian map, and its memory at 100,000 rows."""

import resource
import time
from pathlib import Path

import ot
import torch
from _common import interleaved_ms, parser, print_table
from _large_tasks import large_task
from torch import Tensor

from sw_lightning import GaussianMap, pair


def compared(x: Tensor, y: Tensor) -> list[float]:
    found: dict[str, float] = {}
    times = interleaved_ms(
        {
            "ours": lambda: found.update(ours=(x - y[pair(x, y)]).square().sum(1).mean().item()),
            "exact": lambda: found.update(
                exact=ot.emd2([], [], torch.cdist(x, y).square().double().numpy(), numItermax=10**9)
            ),
        },
        2,
    )
    random = (x - y.roll(1, 0)).square().sum(1).mean().item()
    return [
        times["ours"] / 1000,
        times["exact"] / times["ours"],
        100 * (found["ours"] / found["exact"] - 1),
        random / found["exact"],
    ]


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--pictures", type=Path, required=True, help="FASHION of docs/results.md")
    options = flags.parse_args()
    x, y = torch.randn(2, 100_000, 64)
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    pair(x, y)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(f"100,000 rows a side take {time.perf_counter() - started:.0f} s, and {grown:.0f} MiB more at the peak.")
    rows = []
    for kind in ("latents", "components"):
        source, target = large_task(kind, options.data, options.pictures)[:2]
        rows.append([kind, *compared(source[:4096], target[:4096])])
        rows.append(
            [f"{kind}, after the Gaussian map", *compared(GaussianMap(source, target)(source[:4096]), target[:4096])]
        )
    print_table(["4,096 rows a side", "Seconds", "Times as fast", "Cost, % more", "Random pairs' cost, times"], rows)


if __name__ == "__main__":
    main()
