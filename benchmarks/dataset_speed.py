"""The sliced data-set distances' time beside that of their projections, and their peak memory. Linux only."""

import resource
from collections.abc import Callable
from functools import partial

import torch
from _common import interleaved_ms, parser, print_table

from sw_lightning import dataset_distance
from sw_lightning.datamodules import open_labelled


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--memory", action="store_true", help="instead, 50,000 against 50,000 with 10,000 slices")
    options = flags.parse_args()
    if options.memory:
        # Memory depends on the sizes alone, so random images stand in for the whole of CIFAR.
        sets = [part for _ in range(2) for part in (torch.rand(50_000, 3, 32, 32), torch.randint(10, (50_000,)))]
        dataset_distance(*sets, num_slices=10_000)
        print(f"Peak of the whole process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
        return
    images, labels = open_labelled(options.data / "cifar10/train_10k.npz").train
    x, y = (
        images[::2].flatten(1).contiguous().to(options.device),
        images[1::2].flatten(1).contiguous().to(options.device),
    )
    directions = torch.randn(1000, x.shape[1], device=options.device)
    contenders: dict[str, Callable[[], object]] = {"projections alone": lambda: (directions @ x.T, directions @ y.T)}
    for method in ("swb1dg", "swbg", "sotdd"):
        contenders[method] = partial(dataset_distance, x, labels[::2], y, labels[1::2], method=method)
    ms = interleaved_ms(contenders, rounds=5)
    print_table(
        ["Method", "ms", "Times the projections"],
        ([name, round(ms[name]), ms[name] / ms["projections alone"]] for name in ms),
    )


if __name__ == "__main__":
    main()
