"""The law, spherical and unbalanced losses, and the plan: their speed beside peers, and what they do for training.

SIGReg (Balestriero and LeCun, 2025) is written out here from its formula, with 17 knots.
"""

import statistics
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import ot
import torch
from _adam_projects import HELD_OUT, SelfSupervised, clothes
from _common import fit, in_parallel, interleaved_ms, parser, print_table
from torch import Tensor
from torch.distributions import Normal
from torch.nn.functional import mse_loss, normalize

from sw_lightning import (
    sampling_floor,
    sliced_plan,
    sliced_wasserstein,
    spherical_sliced_wasserstein,
    unbalanced_sliced_wasserstein,
)

ROWS, DIM, SLICES, SEEDS, NORMAL = 1000, 32, 100, (0, 1, 2), Normal(0.0, 1.0)


def sigreg(x: Tensor, slices: int = SLICES) -> Tensor:
    knots = torch.linspace(0, 3, 17)
    wanted = torch.exp(-knots.square() / 2)
    angles = (x @ normalize(torch.randn(x.shape[1], slices), dim=0))[..., None] * knots
    errors = (angles.cos().mean(0) - wanted).square() + angles.sin().mean(0).square()
    return 2 * len(x) * torch.trapezoid(errors * wanted, knots).mean()


def report_speed() -> None:
    torch.manual_seed(0)
    x, y, directions = (
        torch.randn(ROWS, DIM).requires_grad_(),
        1.5 * torch.randn(ROWS, DIM) + 0.5,
        normalize(torch.randn(SLICES, DIM)),
    )
    unbalanced = partial(unbalanced_sliced_wasserstein, x, y, rho=1.0, directions=directions)

    def pots_unbalanced(steps: int) -> Tensor:
        """It has no gradient, so only its value is timed."""
        return ot.sliced_unbalanced_ot(
            x.detach(), y, 1.0, projections=directions.T, n_projections=SLICES, numItermax=steps
        )

    exact = unbalanced().item()
    errors = {steps: abs(pots_unbalanced(steps).item() / exact - 1) for steps in (10, 100)}
    pairs: dict[str, tuple[Callable[[], Tensor], Callable[[], Tensor]]] = {
        "A normal law, and a sample of it": (
            lambda: sliced_wasserstein(x, NORMAL, num_slices=SLICES),
            lambda: sliced_wasserstein(x, torch.randn_like(x), num_slices=SLICES),
        ),
        "A normal law, and SIGReg": (lambda: sliced_wasserstein(x, NORMAL, num_slices=SLICES), lambda: sigreg(x)),
        "Spherical, and POT's": (
            lambda: spherical_sliced_wasserstein(normalize(x), normalize(y), num_slices=SLICES),
            lambda: ot.sliced_wasserstein_sphere(normalize(x), normalize(y), n_projections=SLICES),
        ),
        "The best slice's plan, and POT's": (
            lambda: sliced_plan(x.detach(), y, directions=directions).cost,
            lambda: ot.sliced.min_sliced_transport_plan(x.detach(), y, projections=directions.T)[1],
        ),
    }
    for steps, error in errors.items():
        pairs[f"Unbalanced, and POT's with {steps} steps, which is off by {error:.1e}"] = (
            unbalanced,
            partial(pots_unbalanced, steps),
        )

    def with_backward(loss: Callable[[], Tensor]) -> None:
        if (value := loss()).requires_grad:
            value.backward()

    rows = []
    for name, losses in pairs.items():
        calls = {side: partial(with_backward, loss) for side, loss in zip("ab", losses, strict=True)}
        ours, theirs = interleaved_ms(calls, 40 if "law" in name else 2).values()
        rows.append([name, ours, theirs, theirs / ours])
    print_table(["n = 1,000, d = 32, L = 100", "Ours, ms", "The other, ms", "Ratio"], rows)


# SIGReg has its published weight, and SW the weight 1. Neither was tuned.
REGULARISERS: dict[str, Callable[[Tensor], Tensor]] = {
    "None": lambda codes: 0 * codes.sum(),
    "The law in closed form": lambda codes: sliced_wasserstein(codes, NORMAL, num_slices=SLICES),
    "A sample of the law": lambda codes: sliced_wasserstein(codes, torch.randn_like(codes), num_slices=SLICES),
    "SIGReg": lambda codes: 0.05 * sigreg(codes),
}


def trained(folder: Path, name: str, seed: int) -> tuple[float, float]:
    class Project(SelfSupervised):
        def training_step(self, batch: object) -> Tensor:
            first, second = self.codes()
            return mse_loss(first, second) + REGULARISERS[name](first)

    torch.manual_seed(seed)
    fit(project := Project(folder, 1.0), None, 400)
    with torch.no_grad():
        codes = project.encoder(clothes(folder)[0][:HELD_OUT])
        return project.score(), sliced_wasserstein(codes, NORMAL, num_slices=1000).item()


def report_training(folder: Path, workers: int) -> None:
    results = in_parallel(trained, product([folder], REGULARISERS, SEEDS), workers)
    print_table(
        [
            "Regulariser",
            "A linear probe's accuracy, %",
            f"SW2 squared from the law (floor {sampling_floor(NORMAL, HELD_OUT, 16):.2g})",
        ],
        (
            [name, *map(statistics.median, zip(*(results[folder, name, seed] for seed in SEEDS), strict=True))]
            for name in REGULARISERS
        ),
    )


def report_outliers() -> None:
    """A shift and a scale are fitted to a target of which a twentieth lies far away."""

    def fitted(loss: Callable[[Tensor, Tensor], Tensor], seed: int) -> tuple[float, float]:
        torch.manual_seed(seed)
        target = torch.cat([torch.randn(285, 2) + 1, torch.randn(15, 2) + 20])
        shift, log_scale = torch.zeros(2, requires_grad=True), torch.zeros((), requires_grad=True)
        optimizer = torch.optim.Adam([shift, log_scale], 0.03)
        for _ in range(150):
            optimizer.zero_grad()
            loss(torch.randn(300, 2) * log_scale.exp() + shift, target).backward()
            optimizer.step()
        return (shift - 1).norm().item(), log_scale.exp().item()

    losses = {
        "Plain": partial(sliced_wasserstein, num_slices=10),
        "Unbalanced": partial(unbalanced_sliced_wasserstein, num_slices=10),
    }
    print_table(
        ["Loss", "Error of the centre", "Scale, where 1 is right"],
        (
            [name, *map(statistics.median, zip(*(fitted(loss, seed) for seed in SEEDS), strict=True))]
            for name, loss in losses.items()
        ),
    )


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    report_speed()
    report_outliers()
    report_training(options.data, options.workers)
