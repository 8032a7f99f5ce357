"""Time each interface of the manual beside a cheap peer or its floor, at a usual size and at ten times that.

The table is sorted by the worse gap. Growth is the large input's time over the small one's, and MB is the memory that
the large one adds at its peak. Commands run in this process, so their imports are not counted. It needs Linux, and
``pip install harmonypy scikit-image``.
"""

import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import ot
import pandas as pd
import torch
from _common import fit, parser, print_table, silence
from PIL import Image
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score
from torch import Tensor
from torch.nn.functional import normalize

import sw_lightning as sw
from sw_lightning import labelled, metrics
from sw_lightning.datamodules import CloudsDataModule, FlowDataModule
from sw_lightning.files import read_points
from sw_lightning.recipes._command import main as run_command

Job = Callable[[], Any]
DIM, STEPS = 24, 100
OUTPUTS = ("--output", "out.csv", "--overwrite")


def command(*arguments: object) -> None:
    folder = [] if arguments[0] in ("apply", "export") else ["--out", "out"]
    with patch.object(sys, "argv", ["sw-lightning", *map(str, arguments), *folder, "--overwrite"]):
        run_command()


class Inputs:
    """Two clouds of that many rows, as tensors, as a table and as files."""

    def __init__(self, rows: int) -> None:
        torch.manual_seed(0)
        mixing = torch.randn(DIM, DIM) / DIM**0.5
        self.x, self.y = torch.randn(rows, DIM) @ mixing, torch.randn(rows, DIM).exp().sqrt() @ mixing
        self.moving = self.x.clone().requires_grad_()
        self.labels = torch.arange(rows) % 5
        self.table = pd.DataFrame(self.x + 0.2 * self.labels[:, None]).add_prefix("x").astype(float).round(4)
        self.table["site"] = [f"s{label}" for label in self.labels.tolist()]
        self.table.to_csv("table.csv", index=False)
        for name in "xy":
            np.save(name, getattr(self, name))
            np.savez(name, points=getattr(self, name), labels=self.labels)

    def loss(self, function: Callable[..., Tensor], *others: Any, **settings: Any) -> Job:
        return lambda: function(self.moving, *others or [self.y], **settings).backward()

    def by_hand(self, weights: Any, made: Callable[[], Tensor], rows: int) -> None:
        optimizer = torch.optim.SGD(weights, 1e-3)
        for _ in range(STEPS):
            optimizer.zero_grad()
            lines = normalize(torch.randn(50, DIM))
            ((lines @ made().T).sort().values - (lines @ self.y[:rows].T).sort().values).square().mean().backward()
            optimizer.step()


def losses(on: Inputs) -> dict[str, tuple[Job, str, Job]]:
    pot, plain = on.loss(ot.sliced_wasserstein_distance), on.loss(sw.sliced_wasserstein)
    encoder = torch.nn.Sequential(torch.nn.Linear(DIM, 256), torch.nn.SiLU(), torch.nn.Linear(256, 128))
    features = sw.SlicedFeatureLoss(encoder).fit(on.y)

    def on_sphere(function: Callable[..., Tensor]) -> Job:
        return on.loss(lambda x, y: function(normalize(x), normalize(y)))

    return {
        "sliced_wasserstein": (plain, "POT", pot),
        "SlicedWassersteinLoss": (on.loss(sw.SlicedWassersteinLoss()), "POT", pot),
        "The learned slicer": (on.loss(sw.SlicedWassersteinLoss("learned")), "POT's uniform slices", pot),
        "The spherical loss": (
            on_sphere(sw.spherical_sliced_wasserstein),
            "POT",
            on_sphere(ot.sliced_wasserstein_sphere),
        ),
        "The unbalanced loss": (on.loss(sw.unbalanced_sliced_wasserstein), "POT's balanced loss", pot),
        "sliced_plan": (partial(sw.sliced_plan, on.x, on.y), "POT's loss", pot),
        "SlicedFeatureLoss": (
            lambda: features(on.moving).backward(),
            "POT on the features",
            on.loss(lambda x, y: ot.sliced_wasserstein_distance(encoder(x), encoder(y).detach())),
        ),
    }


def measures(on: Inputs) -> dict[str, tuple[Job, str, Job]]:
    x, y, labels, few = on.x, on.y, on.labels, len(on.x) // 4
    pot = partial(ot.sliced_wasserstein_distance, x, y, n_projections=500)
    sides = np.repeat([0, 1], len(x))

    def exact() -> Any:
        return ot.emd2([], [], ot.dist(x[:few].double().numpy(), y[:few].double().numpy()), numItermax=10**8)

    def linear() -> Any:
        matrix, shift = ot.gaussian.empirical_bures_wasserstein_mapping(x, y)
        return x @ matrix + shift

    def trees() -> Any:
        return cross_val_score(HistGradientBoostingClassifier(), torch.cat([x, y]), sides)

    return {
        "SlicedWassersteinDistance": (lambda: metrics.SlicedWassersteinDistance(num_slices=500)(x, y), "POT", pot),
        "WassersteinDistance": (lambda: metrics.WassersteinDistance()(x[:few], y[:few]), "POT", exact),
        "pair": (partial(sw.pair, x[:few], y[:few]), "POT's exact solver", exact),
        "c2st": (partial(sw.c2st, x, y), "Boosted trees", trees),
        "compare": (partial(sw.compare, x, y), "Boosted trees", trees),
        "effective_dimension": (partial(sw.effective_dimension, x), "An SVD", lambda: torch.linalg.svdvals(x.double())),
        "GaussianMap": (lambda: sw.GaussianMap(x, y)(x), "POT", linear),
        "SlicedMap": (lambda: sw.SlicedMap(x, y)(x), "POT's loss, 500 slices", pot),
        "dataset_distance": (partial(sw.dataset_distance, x, labels, y, labels), "POT, with no labels", pot),
        "rank_sources": (partial(labelled.rank_sources, {0: (x, labels)}, (y, labels)), "POT, with no labels", pot),
        "read_points": (partial(read_points, "table.csv"), "pandas", partial(pd.read_csv, "table.csv")),
    }


def modules(on: Inputs) -> dict[str, tuple[Job, str, Job]]:
    batch = len(on.x) // 4
    translator, generator = sw.ResidualTranslator(DIM, preset="small"), sw.SWGenerator(DIM, preset="small")

    def trained(kind: Any, source: Tensor | None) -> Job:
        return lambda: fit(kind(DIM, preset="small"), CloudsDataModule(source, on.y, batch_size=batch), STEPS)

    def by_hand(network: Any, width: int) -> Job:
        return lambda: on.by_hand(network.parameters(), lambda: network(on.x[:batch, :width]), batch)

    flow = partial(on.by_hand, [on.moving], lambda: on.moving, len(on.x))
    return {
        "ResidualTranslator": (trained(sw.ResidualTranslator, on.x), "A plain loop", by_hand(translator.network, DIM)),
        "SWGenerator": (trained(sw.SWGenerator, None), "A plain loop", by_hand(generator.network, 8)),
        "ParticleFlow": (lambda: fit(sw.ParticleFlow(on.x), FlowDataModule(on.x, on.y), STEPS), "A plain loop", flow),
        "DatasetFlow": (
            lambda: fit(sw.DatasetFlow(on.x, on.labels, on.y, on.labels), None, STEPS),
            "A plain loop, with no labels",
            flow,
        ),
    }


def tools(on: Inputs) -> dict[str, tuple[Job, str, Job]]:
    harmonizer = sw.Harmonizer(batch="site", progress=False)
    harmonizer.fit(on.table).save("harmonizer", overwrite=True)
    harmony = partial(
        import_module("harmonypy").run_harmony, on.table.iloc[:, :DIM].to_numpy(), on.table, "site", verbose=False
    )
    pot = partial(ot.sliced_wasserstein_distance, on.x, on.y, n_projections=500)

    def copy() -> None:
        pd.read_csv("table.csv").to_csv("out.csv", index=False)

    return {
        "Harmonizer": (partial(harmonizer.fit_transform, on.table), "Harmony", harmony),
        "harmonize": (partial(command, "harmonize", "table.csv", "--batch", "site", *OUTPUTS), "Harmony", harmony),
        "apply": (partial(command, "apply", "harmonizer", "--input", "table.csv", *OUTPUTS), "pandas' copy", copy),
        "compare, the command": (
            partial(command, "compare", "x.npy", "y.npy"),
            "compare",
            partial(sw.compare, on.x, on.y),
        ),
        "distance": (partial(command, "distance", "x.npz", "y.npz"), "POT, with no labels", pot),
        "flow": (
            partial(command, "flow", "--source", "x.npy", "--target", "y.npy", "--steps", STEPS),
            "A plain loop",
            partial(on.by_hand, [on.moving], lambda: on.moving, len(on.x)),
        ),
    }


def networks(on: Inputs) -> dict[str, tuple[Job, str, Job]]:
    """Their floor is the time that their own networks' steps take."""
    translator, synthesizer = sw.Translator(progress=False), sw.Synthesizer(progress=False)

    def steps_of(estimator: Any) -> Job:
        return lambda: Seconds(sum(estimator.summary_["phase_seconds"][name] for name in ("flow matching", "network")))

    return {
        "Translator": (partial(translator.fit, on.x, on.y), "Its network's steps", steps_of(translator)),
        "Synthesizer": (partial(synthesizer.fit, on.y), "Its network's steps", steps_of(synthesizer)),
    }


def photographs(rows: int, data: Path) -> dict[str, tuple[Job, str, Job]]:
    """Enlarged to 1,200 pixels for each row, with noise, as a camera gives."""
    side = round((100 * rows) ** 0.5)
    for name in ("astronaut", "coffee"):
        large = np.asarray(Image.open(data / f"photos/{name}.png").convert("RGB").resize((4 * side, 3 * side)))
        noise = np.random.default_rng(0).normal(0, 3, large.shape)
        Image.fromarray((large + noise).clip(0, 255).astype(np.uint8)).save(f"{name}.jpg", quality=92)

    def matched() -> None:
        source, target = (np.asarray(Image.open(f"{name}.jpg")) for name in ("astronaut", "coffee"))
        result = import_module("skimage.exposure").match_histograms(source, target, channel_axis=-1)
        Image.fromarray(result).save("matched.png", compress_level=1)

    ours = partial(command, "color", "--source", "astronaut.jpg", "--target", "coffee.jpg")
    return {"color": (ours, "Histogram matching", matched)}


class Seconds(float):
    """A job that returns this has timed itself."""


def seconds(job: Job, most: float = 0.3) -> float:
    """The least CPU time of as many calls as fit in ``most`` seconds, and of at least two, unless one is slow."""
    times: list[float] = []
    while sum(times) < most or (len(times) < 2 and times[0] < 20):
        started = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            result = job()
        times.append(result if isinstance(result, Seconds) else time.process_time() - started)
    return min(times)


def megabytes(line: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{line}:")[2].split()[0]) / 1000


GROUPS = {one.__name__: one for one in (losses, measures, modules, tools, networks)}


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--only", nargs="+", choices=[*GROUPS, "photographs"], default=[*GROUPS, "photographs"])
    flags.add_argument("--rows", type=int, default=1000, help="the usual size")
    options = flags.parse_args()
    data = options.data.resolve()
    silence()
    torch.set_num_threads(1)
    found: dict[tuple[str, str], list[float]] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for group, rows in ((group, times * options.rows) for group in options.only for times in (1, 10)):
            jobs = GROUPS[group](Inputs(rows)) if group in GROUPS else photographs(rows, data)
            for name, (ours, peer, theirs) in jobs.items():
                Path("/proc/self/clear_refs").write_text("5")
                before, taken = megabytes("VmRSS"), seconds(ours)
                found.setdefault((name, peer), []).extend([taken, megabytes("VmHWM") - before, taken / seconds(theirs)])
    print_table(
        ["Interface", "Beside", "Small, s", "Its ratio", "Large, s", "Its ratio", "Growth", "MB"],
        (
            [*names, one[0], one[2], one[3], one[5], one[3] / one[0], round(one[4])]
            for names, one in sorted(found.items(), key=lambda item: -max(item[1][2::3]))
        ),
    )


if __name__ == "__main__":
    main()
