"""SW_p^p of two k-dimensional Gaussians in R^d, over its value in R^k, against C_k / C_d."""

import argparse
from pathlib import Path

import torch
from _common import print_table
from matplotlib.figure import Figure
from torch import Tensor

from sw_lightning import essf
from sw_lightning.transport import wasserstein_1d

POINTS, SLICES = 500, 1000
SIZES = (10, 20, 50, 100, 200, 500, 1000)


def mean_and_relative_error(x: Tensor, y: Tensor, p: float) -> tuple[float, float]:
    directions = torch.nn.functional.normalize(torch.randn(SLICES, x.shape[1]))
    costs = wasserstein_1d(directions @ x.T, directions @ y.T, p=p)
    return costs.mean().item(), (costs.std() / costs.mean()).item() / SLICES**0.5


def measured_ratio(d: int, k: int, p: float) -> tuple[float, float]:
    """The ratio, and its Monte Carlo standard error."""
    x, y = torch.randn(POINTS, k), 1.5 * torch.randn(POINTS, k) + 1
    basis = torch.linalg.qr(torch.randn(d, k)).Q.T
    inside, ambient = mean_and_relative_error(x, y, p), mean_and_relative_error(x @ basis, y @ basis, p)
    ratio = ambient[0] / inside[0]
    return ratio, ratio * (inside[1] ** 2 + ambient[1] ** 2) ** 0.5


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--plot", type=Path, help="where to save the plot")
    options = flags.parse_args()
    torch.manual_seed(0)
    figure, rows = Figure(figsize=(9, 3.4), layout="constrained"), []
    series = {"d, with k = 2": [(d, 2) for d in SIZES], "k, with d = 1000": [(1000, k) for k in SIZES]}
    for axes, (name, cases) in zip(figure.subplots(1, 2), series.items(), strict=True):
        for p in (1, 2):
            ratios, errors = torch.tensor([measured_ratio(d, k, p) for d, k in cases]).T
            predicted = torch.tensor([essf(d, k, p) for d, k in cases])
            rows.append([name, p, ((ratios - predicted) / errors).abs().max().item()])
            axes.loglog(SIZES, predicted, color=f"C{p}", label=f"$C_k / C_d$, p = {p}")
            axes.errorbar(SIZES, ratios, 2 * errors, fmt="o", ms=4, color=f"C{p}", label="measured")
        axes.set(xlabel=name, ylabel="$SW_p^p$ in $R^d$ over $SW_p^p$ in $R^k$")
        axes.legend()
    print_table(["Varying", "p", "Largest deviation, in standard errors"], rows)
    if options.plot:
        figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
