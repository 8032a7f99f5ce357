"""The ``axes`` slicer at one weight for each project, beside other terms at their best weights. Medians of three seeds.

The other terms' weights are chosen on the reported score, which favours them. That of ``axes`` was chosen once,
on MNIST at d = 64 with another seed.
"""

import statistics
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
from _adam_projects import AdamProject, OfficeAdaptation, network, some
from _common import fit, in_parallel, interleaved_ms, parser, print_table
from _digits import HELD_OUT, frechet, pictures, small
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize

from sw_lightning import SlicedWassersteinLoss, sliced_wasserstein
from sw_lightning.callbacks import ESSFCallback

STEPS = 400
RATE = 4e-3


@cache
def rows_of(folder: Path, name: str) -> Tensor:
    return small(pictures(folder, name)[0])


class Autoencoder(AdamProject):
    """The score is the Frechet distance of decoded noise, so lower is better."""

    weights = (0.01, 0.1, 1.0)
    axes_weight = 0.1

    def __init__(self, folder: Path, name: str, dim: int) -> None:
        super().__init__(folder, 1.0)
        self.name = name
        self.dim = dim
        self.encoder = network(196, 96, dim)
        self.decoder = nn.Sequential(network(dim, 96, 196), nn.Sigmoid())

    def terms(self) -> tuple[Tensor, Tensor, Tensor]:
        (rows,) = some(rows_of(self.folder, self.name)[HELD_OUT:])
        codes = self.encoder(rows)
        return mse_loss(self.decoder(codes), rows), codes, torch.randn_like(codes)

    def score(self) -> float:
        return frechet(self.folder, self.name, self.decoder(torch.randn(HELD_OUT, self.dim)))


class Encoder(Autoencoder):
    """Two views get like codes. The score is the error, in per cent, of ten nearest neighbours among 1,000 codes."""

    weights = (1.0, 10.0, 100.0)
    axes_weight = 10.0

    def terms(self) -> tuple[Tensor, Tensor, Tensor]:
        (rows,) = some(rows_of(self.folder, self.name)[HELD_OUT:])
        views = torch.stack([rows.view(-1, 14, 14).roll(torch.randint(-1, 2, (2,)).tolist(), (1, 2)) for _ in range(2)])
        views = views * (0.6 + 0.8 * torch.rand(2, len(rows), 1, 1)) * (torch.rand_like(views) > 0.2)
        first, second = self.encoder(views.flatten(2))
        return mse_loss(first, second), first, torch.randn_like(first)

    def score(self) -> float:
        codes = self.encoder(rows_of(self.folder, self.name)[: HELD_OUT + 1000])
        labels = pictures(self.folder, self.name)[1]
        codes = normalize(codes - codes.mean(0))
        votes = labels[HELD_OUT:][(codes[:HELD_OUT] @ codes[HELD_OUT:].T).topk(10).indices].mode(1).values
        return 100 * (votes != labels[:HELD_OUT]).float().mean().item()


def with_covariance(x: Tensor, y: Tensor) -> Tensor:
    penalty = (x.T.cov() - torch.eye(x.shape[1])).square().sum() / x.shape[1] / 4
    return (sliced_wasserstein(x, y) + penalty) / 2


def sigreg(x: Tensor, y: Tensor) -> Tensor:
    """Epps and Pulley's statistic on 50 slices (Balestriero and LeCun, 2025), without its factor of n."""
    points = torch.linspace(0, 3, 9)
    normal = torch.exp(-points.square() / 2)
    phases = (x @ normalize(torch.randn(50, x.shape[1])).T)[..., None] * points
    errors = (phases.cos().mean(0) - normal).square() + phases.sin().mean(0).square()
    return 4 * torch.trapezoid(errors * normal, points).mean()


def run(folder: Path, project: str, name: str, dim: int, term: str, weight: float, seed: int) -> tuple[float, ...]:
    """The score, the last rank ratio, and whether the callback spoke of a collapse."""
    torch.manual_seed(seed)
    module: Any = OfficeAdaptation(folder, 1.0) if project == "Adaptation" else PROJECTS[project](folder, name, dim)
    module.weight = weight
    del module.sw
    module.sw = {"covariance": with_covariance, "SIGReg": sigreg}.get(term) or SlicedWassersteinLoss(term)
    optimizer = torch.optim.Adam(module.parameters(), RATE, fused=True)
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / STEPS)))
    module.configure_optimizers = lambda: ([optimizer], [{"scheduler": decay, "interval": "step"}])
    callback = ESSFCallback()
    trainer = fit(module, None, STEPS, [callback] if term in ("sw", "axes") else [])
    with torch.no_grad():
        score = module.eval().score()
    return score, float(trainer.callback_metrics.get("essf/rank_ratio", torch.nan)), callback.saw_collapse


def speed() -> None:
    def call(loss: Callable[..., Tensor], x: Tensor, y: Tensor) -> Callable[[], object]:
        return lambda: [loss(x, y).backward() for _ in range(16)]

    rows = []
    for dim in (64, 512):
        x, y = torch.randn(2, 256, dim)
        losses: dict[str, Any] = {name: SlicedWassersteinLoss(name) for name in ("sw", "axes")}
        losses["function"] = lambda x, y: sliced_wasserstein(x, y, slicer="axes")
        times = interleaved_ms({name: call(loss, x.clone().requires_grad_(), y) for name, loss in losses.items()}, 15)
        rows.append([dim, times["axes"] / times["sw"], times["function"] / times["sw"]])
    print_table(["d", "axes over sw, as a module", "As a function, which keeps no axes"], rows)


PROJECTS: dict[str, type[Autoencoder]] = {"Autoencoder": Autoencoder, "Self-supervised": Encoder}


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = flags.parse_args()
    speed()
    swept = {}
    for project, name, dim in product(PROJECTS, ("mnist", "fashion_mnist"), (16, 64)):
        kind = PROJECTS[project]
        terms = {"axes": (kind.axes_weight,)} | dict.fromkeys(("sw", "covariance", "SIGReg"), kind.weights)
        swept[options.data, project, name, dim] = terms
    swept[options.data, "Adaptation", "office", 32] = {"axes": (1.0,), "sw": (1.0,)}
    cases = [(*task, term, weight) for task, terms in swept.items() for term in terms for weight in terms[term]]
    first, *others = options.seeds
    results = in_parallel(run, [(*case, first) for case in cases], options.workers)
    best = {
        (task, term): min(((*task, term, weight) for weight in weights), key=lambda case: results[*case, first][0])
        for task, terms in swept.items()
        for term, weights in terms.items()
    }
    results |= in_parallel(run, [(*case, seed) for case in best.values() for seed in others], options.workers)
    rows = []
    for (task, term), case in best.items():
        scores, ratios, spoke = zip(*(results[*case, seed] for seed in options.seeds), strict=True)
        rows.append([*task[1:], term, case[-1], statistics.median(scores), statistics.median(ratios), sum(spoke)])
    print_table(["Project", "Data", "d", "Term", "Weight", "Score", "Rank ratio", "Seeds that warned"], rows)


if __name__ == "__main__":
    main()
