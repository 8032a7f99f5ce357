"""Time the loss and its backward pass beside POT, a plain torch.sort loss and the projections alone.

The contenders take turns in single calls, so that each follows other work, as it does in training. Their values are
checked against each other first.
"""

import argparse
import multiprocessing
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ot
import torch
from _common import interleaved_ms, print_table
from matplotlib.figure import Figure
from torch import Tensor

from sw_lightning import sliced_wasserstein


class Case(NamedTuple):
    n: int
    d: int
    slices: int
    weighted_against: int | None = None

    def __str__(self) -> str:
        size = f"{self.n} against {self.weighted_against}, weighted" if self.weighted_against else self.n
        return f"{size}, {self.d}, {self.slices}"


CASES = [
    Case(320, 90, 50),
    Case(3100, 3, 48),
    Case(2000, 500, 50),
    Case(2000, 500, 900),
    Case(100_000, 3, 50),
    Case(3000, 3, 50, 2000),
]
GPU_CASES = [Case(4096, 64, 256), Case(4097, 64, 256), Case(8192, 512, 1000), Case(1_000_000, 3, 50)]
_PARTS = ("speed", "batches", "graphs", "cliffs", "memory", "scaling")
Contender = Callable[[Tensor | None], Tensor]


def contenders(case: Case, device: str) -> tuple[Tensor, dict[str, Contender]]:
    """Each takes directions, or None to draw its own as it would in training."""
    torch.manual_seed(0)
    x = torch.randn(case.n, case.d, device=device, requires_grad=True)
    y = torch.randn(case.weighted_against or case.n, case.d, device=device).mul_(1.5).add_(0.5)
    a = b = None
    if case.weighted_against:
        a, b = (torch.rand(len(cloud), device=device).softmax(0) for cloud in (x, y))

    def project(given: Tensor | None) -> tuple[Tensor, Tensor]:
        if given is None:
            given = torch.nn.functional.normalize(torch.randn(case.slices, case.d, device=device))
        return given @ x.T, given @ y.T

    def ours(backend: str) -> Contender:
        return lambda given: sliced_wasserstein(
            x, y, num_slices=case.slices, x_weights=a, y_weights=b, directions=given, backend=backend
        )

    def pot(given: Tensor | None) -> Tensor:
        return (
            ot.sliced_wasserstein_distance(x, y, a, b, case.slices, projections=None if given is None else given.T) ** 2
        )

    def plain(given: Tensor | None) -> Tensor:
        left, right = project(given)
        return (left.sort().values - right.sort().values).square().mean()

    def projections(given: Tensor | None) -> Tensor:
        left, right = project(given)
        return left.sum() + right[0, 0]

    found = {"ours": ours("auto"), "portable": ours("portable"), "projections": projections, "POT": pot}
    return x, found if case.weighted_against else {**found, "torch.sort": plain}


def measure(case: Case, device: str, rounds: int, names: list[str] | None = None) -> dict[str, float]:
    x, found = contenders(case, device)
    found = {name: found[name] for name in names or found}
    given = torch.nn.functional.normalize(torch.randn(case.slices, case.d, device=device))
    values = {name: contender(given).item() for name, contender in found.items() if name != "projections"}
    # POT sums its quantile levels in float32, which drifts on long rows.
    tolerances = {"POT": 1e-2 if case.n >= 10**6 else 2e-3}
    if any(abs(value / values["ours"] - 1) > tolerances.get(name, 1e-4) for name, value in values.items()):
        raise SystemExit(f"the values disagree at {case}: {values}")
    # Quick cases get more rounds.
    more = max(1, min(8, 10**6 // (case.n * case.slices)))
    return interleaved_ms({name: partial(step, x, contender) for name, contender in found.items()}, rounds * more)


def step(x: Tensor, contender: Contender) -> None:
    x.grad = None
    contender(None).backward()


def peak_megabytes(case: Case, device: str, name: str) -> float:
    """Peak memory beyond the inputs. On a CPU it is read from the process's high-water mark, so start a new one."""
    small_x, small = contenders(Case(20_000, 2, 2, case.weighted_against), device)
    step(small_x, small[name])
    x, found = contenders(case, device)
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(x, found[name])
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    Path("/proc/self/clear_refs").write_text("5")
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    step(x, found[name])
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return (int(peak.split()[1]) * 1024 - before) / 1e6


def report_speed(device: str, rounds: int) -> None:
    columns = ["ours", "portable", "POT", "torch.sort", "projections"]
    print(f"| n, d, L | {' | '.join(columns)} | POT / ours | torch.sort / ours |\n{'|---' * 8}|")
    for case in CASES + (GPU_CASES if device == "cuda" else []):
        ms = measure(case, device, rounds)
        cells = [f"{ms[name]:.4g}" if name in ms else "" for name in columns]
        cells += [f"{ms[name] / ms['ours']:.1f}" if name in ms else "" for name in ("POT", "torch.sort")]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


def report_batches(device: str, rounds: int) -> None:
    def compare(pairs: int, n: int) -> list[object]:
        x, y = torch.randn(pairs, n, 3, device=device, requires_grad=True), torch.randn(pairs, n, 3, device=device)

        def plain(_: object) -> Tensor:
            directions = torch.nn.functional.normalize(torch.randn(100, 3, device=device))
            return ((directions @ x.mT).sort().values - (directions @ y.mT).sort().values).square().mean()

        ours = partial(step, x, lambda _: sliced_wasserstein(x, y, num_slices=100).mean())
        ms = interleaved_ms({"ours": ours, "plain": partial(step, x, plain)}, rounds)
        return [f"{pairs} of {n}", ms["ours"], ms["plain"], ms["plain"] / ms["ours"]]

    print_table(["Clouds (d = 3, L = 100)", "ours", "torch.sort", "Ratio"], [compare(32, 2000), compare(512, 60)])


def report_graphs(rounds: int) -> None:
    """In a CUDA graph the host launches nothing, so this is the card's own time."""

    def compare(shape: tuple[int, ...], slices: int) -> list[object]:
        x, y = torch.randn(shape, device="cuda", requires_grad=True), torch.randn(shape, device="cuda")

        def plain(_: object) -> Tensor:
            directions = torch.nn.functional.normalize(torch.randn(slices, shape[-1], device="cuda"))
            return ((directions @ x.mT).sort().values - (directions @ y.mT).sort().values).square().mean()

        def captured(loss: Contender) -> Callable[[], None]:
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                step(x, loss)
            with torch.cuda.graph(graph, stream=stream):
                step(x, loss)
            return graph.replay

        ours = captured(lambda _: sliced_wasserstein(x, y, num_slices=slices).mean())
        ms = interleaved_ms({"ours": ours, "plain": captured(plain)}, 8 * rounds)
        return [f"{shape}, L = {slices}", ms["ours"], ms["plain"], ms["plain"] / ms["ours"]]

    cases = [((2048, 512), 1000), ((32, 2000, 3), 100), ((512, 60, 3), 100)]
    print_table(["In CUDA graphs", "ours", "torch.sort", "Ratio"], [compare(*case) for case in cases])


def report_cliffs(device: str, rounds: int) -> None:
    def normal(n: int = 8192) -> Tensor:
        return torch.randn(n, 3, device=device)

    kinds: dict[str, Callable[[], Tensor]] = {
        "8,192 normal points": normal,
        "8,400 normal points": lambda: normal(8400),
        "Cauchy tails": lambda: normal() / normal().norm(dim=1, keepdim=True) / normal()[:, :1],
        "Log-normal, sigma 2": lambda: (2 * normal()).exp(),
        "One outlier at 1e6": lambda: normal().index_fill_(0, torch.tensor([7], device=device), 1e6),
        "Ties: whole numbers": lambda: normal().round(),
        "Ties: each point 8 times": lambda: normal(1024).repeat(8, 1)[torch.randperm(8192)],
    }
    torch.manual_seed(0)
    pairs = {name: (make().requires_grad_(), make()) for name, make in kinds.items()}
    calls = {name: lambda x=x, y=y: step(x, lambda _: sliced_wasserstein(x, y)) for name, (x, y) in pairs.items()}
    ms = interleaved_ms(calls, 8 * rounds)
    print_table(
        ["Data (d = 3, L = 50)", "ms", "Times the first"], ([name, t, t / ms[next(iter(ms))]] for name, t in ms.items())
    )


def report_memory(device: str) -> None:
    print("\n| n, d, L | Contender | Peak MB beyond the inputs |\n|---|---|---|")
    rows = [(Case(100_000, 16, 50), name) for name in ("POT", "torch.sort", "ours")]
    for case, name in [*rows, (Case(1_000_000, 16, 100), "ours"), (Case(1_000_000, 16, 1000), "ours")]:
        if device == "cuda":
            peak = peak_megabytes(case, device, name)
        else:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peak = pool.submit(peak_megabytes, case, device, name).result()
        print(f"| {case} | {name} | {peak:.0f} |", flush=True)


def report_scaling(device: str, rounds: int, plot: Path | None) -> None:
    sizes = [100, 1000, 10_000, 100_000, 1_000_000]
    times = [
        measure(Case(n, 16, 50), device, min(rounds, 5), ["ours", "torch.sort", "POT"] if n < 10**6 else ["ours"])
        for n in sizes
    ]
    print("\n| n (d = 16, L = 50) | ours, ms | Times the row above |\n|---|---|---|")
    for index, (n, ms) in enumerate(zip(sizes, times, strict=True)):
        growth = f"{ms['ours'] / times[index - 1]['ours']:.1f}" if index else ""
        print(f"| {n} | {ms['ours']:.4g} | {growth} |")
    if plot is not None:
        figure = Figure(figsize=(5.5, 3.6), layout="constrained")
        axes = figure.subplots()
        for name in ("POT", "torch.sort", "ours"):
            curve = [ms[name] for ms in times if name in ms]
            axes.loglog(sizes[: len(curve)], curve, "o-", label="sw-lightning" if name == "ours" else name)
        axes.set(xlabel="points (d = 16, L = 50)", ylabel="loss and backward, ms")
        axes.legend()
        figure.savefig(plot, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=_PARTS, nargs="+", default=_PARTS)
    parser.add_argument("--plot", type=Path, help="where to save the scaling plot")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}, POT {ot.__version__}, float32, median ms\n")
    if "speed" in options.only:
        report_speed(options.device, options.rounds)
    if "batches" in options.only:
        report_batches(options.device, options.rounds)
    if "graphs" in options.only and options.device == "cuda":
        report_graphs(options.rounds)
    if "cliffs" in options.only:
        report_cliffs(options.device, options.rounds)
    if "memory" in options.only:
        report_memory(options.device)
    if "scaling" in options.only:
        report_scaling(options.device, options.rounds, options.plot)


if __name__ == "__main__":
    main()
