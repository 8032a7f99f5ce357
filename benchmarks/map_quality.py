"""The recipes' translators and generators beside closed forms, with the defaults. Medians over the seeds.

C2ST is in per cent, on held-out rows, as "components / columns". Displacement is the mean of |T(x) - x|^2, over the
Gaussian map's. SlicedMap is the chain without the network. The known maps are scored by
UVP, which is 100 E|T(x) - T*(x)|^2 / Var(target), for the known optimal map T*.
"""

import contextlib
import io
import json
import statistics
import sys
import tempfile
from dataclasses import replace
from functools import cache
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _common import in_parallel, parser, print_table
from _flow_matching import ot_cfm
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from sw_lightning import GaussianMap, ResidualTranslator, Translator, load
from sw_lightning._common.figures import labelled_grid
from sw_lightning._common.paths import cache_folder, replacing
from sw_lightning.datamodules import CloudsDataModule, FFHQLatentsDataModule, Split, open_labelled
from sw_lightning.metrics import baselines, quality
from sw_lightning.modules import Teaching
from sw_lightning.pictures import PCAEncoder
from sw_lightning.recipes import ffhq_generate, ffhq_translate

TASKS = {
    "a2c": "Faces, adult to child",
    "m2f": "Faces, male to female",
    "demo": "The demo, male to female",
    "cells": "Cells, day 2 to 4",
    "cells-600": "600 of those cells a side",
    "cells-50": "50 of those cells a side",
    "clothes": "Clothes",
    "clothes-learned": "Clothes, --slicer learned",
    "clothes-maxksw": "Clothes, --slicer maxksw",
    "resnet": "ResNet-18 features, vehicles to animals",
    "lognormal": "Log-normal columns",
    "generate": "Generating clothes",
    **{f"known-{dim}": f"Known map, d = {dim}" for dim in (2, 16, 64)},
}
# A classifier grows stronger with its rows, and a seventh of these sets would flatter every method.
HELD_OUT = 0.25
KNOWN_ROWS, SHOWN = 30_000, 14


@cache
def clothes(folder: Path) -> tuple[Tensor, Tensor, PCAEncoder]:
    """Fashion-MNIST's 64 leading components, which rows are the translator's source, and the encoder."""
    images, labels = open_labelled(folder / "fashion_mnist").train
    encoder = PCAEncoder.fit(images, 64)
    return encoder.encode(images), torch.from_numpy(np.isin(labels, [0, 1, 5, 7, 8])), encoder


def resnet_features(folder: Path) -> tuple[Tensor, Tensor]:
    """The pooled outputs for CIFAR at 64 pixels, and which rows are vehicles. They need timm, and are cached."""
    data, kept = np.load(folder / "cifar10/train_10k.npz"), cache_folder() / "cifar-resnet18.pt"
    if not kept.exists():
        model = import_module("timm").create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
        mean, std = (torch.tensor(model.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
        with torch.no_grad(), replacing(kept) as partial:
            parts = torch.from_numpy(data["images"]).permute(0, 3, 1, 2).split(250)
            torch.save(
                torch.cat([model((interpolate(part / 255, 64, mode="bilinear") - mean) / std) for part in parts]),
                partial,
            )
    return torch.load(kept), torch.from_numpy(np.isin(data["labels"], [0, 1, 8, 9]))


def known_pairs(folder: Path, dim: int, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Rows of the source of Korotin et al. (2021), and their images under the optimal map, not yet scaled."""
    fixed, rng = np.random.RandomState(0), np.random.default_rng(seed)
    centres = np.stack([fixed.choice(3, 3, replace=False) - 1 for _ in range(dim)], axis=1)
    maps = fixed.normal(size=(3, dim, dim))
    maps /= np.linalg.norm(maps, axis=2, keepdims=True)
    parts, noise = rng.integers(3, size=count), rng.normal(size=(count, dim))
    points = centres[parts] + 0.4 * (noise @ maps.transpose(0, 2, 1))[parts, np.arange(count)]
    x = torch.from_numpy(points / np.sqrt((centres**2).sum(1).mean() / dim + 0.16)).float().requires_grad_()

    def potential(version: int) -> Tensor:
        saved = torch.load(folder / f"w2_benchmark/{dim}_v{version}.pt", map_location="cpu", weights_only=True)
        layers = [
            [saved[f"quadratic_layers.{i}.{part}"] for part in ("quadratic_decomposed", "weight", "bias")]
            for i in range(3)
        ]
        hidden, *later = ((x @ square[:, 0]) ** 2 + x @ weight.T + bias for square, weight, bias in layers)
        for depth, quadratic in enumerate(later):
            hidden = torch.celu(hidden @ saved[f"convex_layers.{depth}.weight"].T + quadratic)
        return (hidden @ saved["final_layer.weight"].T).sum() + 0.005 * x.square().sum()

    return x.detach(), torch.autograd.grad(potential(1) + potential(2), x)[0]


def peer_figures(flags: dict[object, object], seconds: float) -> dict[str, float]:
    """OT-CFM's C2ST on the rows of a run with these flags."""
    held_out = float(str(flags.get("--held-out", 1 / 7)))
    if "--target" in flags:
        paths = [flags.get(name) and str(flags[name]) for name in ("--source", "--target")]
        data = CloudsDataModule(*paths, held_out=held_out)  # type: ignore[arg-type]
    else:
        folder = str(flags["--data"]) if "--data" in flags else None
        data = FFHQLatentsDataModule(folder, str(flags.get("--task", "m2f")), demo="clusters", held_out=held_out)
    data.setup()
    target = data.target
    source = data.source or Split(torch.randn_like(target.train), torch.randn_like(target.held_out))
    line = quality(ot_cfm(source.train, target.train, source.held_out, seconds), target.held_out)
    return {"ot_cfm": 100 * (line.c2st_components or 0), "ot_cfm columns": 100 * (line.c2st_columns or 0)}


def run(
    folder: Path, picture: Path | None, peer_seconds: float, extra: tuple[str, ...], task: str, seed: int
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        out = Path(name)

        def files(**clouds: Tensor) -> list[object]:
            for side, rows in clouds.items():
                np.save(out / f"{side}.npy", rows)
            return [part for side in clouds for part in (f"--{side}", out / f"{side}.npy")]

        kind, _, variant = task.partition("-")
        if kind == "known":
            source, target = (
                known_pairs(folder, int(variant), KNOWN_ROWS, 1)[0],
                known_pairs(folder, int(variant), KNOWN_ROWS, 2)[1],
            )
            centre, spread = target.mean(0), target.var(0).mean().sqrt()
            flags = [*files(source=source, target=(target := (target - centre) / spread)), "--preset", "optimal"]
        elif kind in ("a2c", "m2f"):
            flags = ["--data", folder / "face_latents", "--task", kind, "--held-out", HELD_OUT]
        elif kind == "demo":
            flags = []
        elif kind == "cells":
            source, target = (torch.from_numpy(np.load(folder / f"cells/day_{day}.npy")) for day in (2, 4))
            # Every row that a small task leaves out judges it.
            held_out = 1 - int(variant) / 2100 if variant else HELD_OUT
            most = 2100 if variant else None
            flags = [*files(source=source[:most], target=target[:most]), "--held-out", held_out]
        elif kind == "resnet":
            rows, is_source = resnet_features(folder)
            flags = [*files(source=rows[is_source], target=rows[~is_source]), "--held-out", HELD_OUT]
        elif kind == "lognormal":
            source, target = torch.from_numpy(np.random.default_rng(0).lognormal([[[0]], [[1]]], 2, (2, 5000, 6)))
            flags = [*files(source=source, target=target), "--held-out", HELD_OUT]
        else:
            rows, is_source, encoder = clothes(folder)
            flags = files(target=rows) if kind == "generate" else files(source=rows[is_source], target=rows[~is_source])
            flags += ["--held-out", HELD_OUT, *["--slicer", variant] * bool(variant)]
        flags += ["--seed", seed, "--out", out / "run", "--eval-every", 10_000, "--logger", "none", *extra]
        with contextlib.redirect_stderr(io.StringIO()):
            (ffhq_generate if kind == "generate" else ffhq_translate).main(list(map(str, flags)))
        summary = json.loads((out / "run/summary.json").read_text())
        lines = {"model": summary, "untranslated": summary["untranslated"], **summary["baselines"]}
        found = {
            name + suffix: 100 * one[measure]
            for name, one in lines.items()
            for suffix, measure in (("", "c2st_components"), (" columns", "c2st_columns"))
            if one is not None
        }
        if summary["untranslated"]:
            found["moved"] = summary["squared_displacement"] / lines["gaussian_map"]["squared_displacement"]
        found |= {"seconds": summary["seconds"], "steps": summary["steps"], "kept_step": summary["kept_step"] or 0}
        for stage in summary["stages"]:
            found[f"stage {stage['name']} seconds"] = stage["seconds"]
            if stage["quality"]:
                found[f"stage {stage['name']}"] = 100 * stage["quality"]["c2st_components"]
        found["fit seconds"] = sum(stage["seconds"] for stage in summary["stages"])
        if peer_seconds and kind != "known" and seed == 0 and not (variant and kind == "clothes"):
            found |= peer_figures(dict(zip(flags[::2], flags[1::2], strict=False)), peer_seconds)
        if kind == "known":
            inputs, optimal = known_pairs(folder, int(variant), 10_000, 3)
            model = load(out / "run")
            assert isinstance(model, ResidualTranslator)
            made = {"model": model.predict(inputs), "gaussian_map": GaussianMap(source, target)(inputs)}
            made["mean_shift"] = inputs - source.mean(0)
            errors = {
                name: 100 * (rows - (optimal - centre) / spread).square().mean().item() for name, rows in made.items()
            }
            found = {name: found[name] for name in ("seconds", "fit seconds", "kept_step")} | errors
        elif kind == "generate":
            held = torch.zeros(len(rows), dtype=torch.bool).index_fill_(
                0, torch.from_numpy(np.load(out / "run/held_out.npz")["target"]), True
            )
            samples = torch.from_numpy(np.load(out / "run/samples.npy"))
            nearest = [
                torch.cdist(samples, real).amin(1).median().item()
                for real in (rows[~held][: int(held.sum())], rows[held])
            ]
            found["copying"] = nearest[0] / nearest[1]
            if picture is not None and (task, seed) == ("generate", 0):
                gaussian = baselines(None, rows[~held], None, SHOWN)["gaussian_map"]
                shown = {"Gaussian": gaussian, "sw-lightning": samples[:SHOWN], "real": rows[held][:SHOWN]}
                grid = labelled_grid([(label, encoder.decode(cloud)) for label, cloud in shown.items()])
                Image.fromarray(grid.numpy()).save(picture)
    print(task, seed, {name: round(value, 2) for name, value in found.items()}, file=sys.stderr, flush=True)
    return found


def without_sw(folder: Path, seed: int) -> tuple[float, float]:
    """C2ST on the clothes' components, and the seconds of flow matching, where that also gets the SW phase's time."""
    rows, is_source, _ = clothes(folder)
    method = replace(ResidualTranslator.presets["chain"], teaching=Teaching(steps=5400, steps_per_row=2), stand_in=())
    settings: dict[str, Any] = {"lr": 1e-12, "steps": 1800, "patience": 1, "held_out": HELD_OUT, "progress": False}
    summary = Translator(preset=method, seed=seed, **settings).fit(rows[is_source], rows[~is_source]).summary_
    return 100 * summary["c2st_components"], summary["phase_seconds"]["flow matching"]


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--tasks", choices=TASKS, nargs="+", default=list(TASKS))
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--picture", type=Path, help="where to save the generator's first samples beside the baseline's")
    flags.add_argument("--peer-seconds", type=float, default=40, help="of CPU time for OT-CFM, with seed 0; 0 skips it")
    flags.add_argument("--without-sw", action="store_true", help="give flow matching the SW phase's time instead")
    options, extra = flags.parse_known_args()
    if options.without_sw:
        found = in_parallel(without_sw, product([options.data], options.seeds), options.workers)
        return print_table(["Seed", "C2ST", "Seconds"], ([case[1], *figures] for case, figures in found.items()))
    shared = (options.data, options.picture, options.peer_seconds, ("--accelerator", options.device, *extra))
    results = in_parallel(
        run, [(*shared, task, seed) for seed, task in product(options.seeds, options.tasks)], options.workers
    )

    def column(task: str, name: str) -> list[float]:
        return [results[*shared, task, seed][name] for seed in options.seeds if name in results[*shared, task, seed]]

    def median(task: str, name: str) -> str:
        both = [f"{statistics.median(found):.1f}" for one in (name, f"{name} columns") if (found := column(task, one))]
        return " / ".join(both)

    lines = {"untranslated": "Untranslated", "mean_shift": "Mean shift", "gaussian_map": "Gaussian map"}
    lines |= {
        "gaussian_mixture": "Mixture",
        "sliced_map": "SlicedMap",
        "ot_cfm": "OT-CFM",
        "model": "Ours",
        "real_rows": "Real rows",
    }
    print_table(
        ["Task", *lines.values(), "Ours, each seed", "Displacement", "Seconds to fit"],
        (
            [
                TASKS[task],
                *(median(task, name) for name in lines),
                ", ".join(f"{value:.1f}" for value in column(task, "model")),
                statistics.median(column(task, "moved")) if column(task, "moved") else "",
                median(task, "fit seconds"),
            ]
            for task in options.tasks
        ),
    )
    print_table(
        ["Task", "Stage", "Seeds that kept it", "C2ST on components after it", "Seconds"],
        (
            [
                TASKS[task],
                stage.removeprefix("stage "),
                len(column(task, stage)),
                median(task, stage),
                median(task, name),
            ]
            for task in options.tasks
            for name in dict.fromkeys(name for seed in options.seeds for name in results[*shared, task, seed])
            if name.startswith("stage ") and (stage := name.removesuffix(" seconds")) != name
        ),
    )
    for task in options.tasks:
        if ratios := column(task, "copying"):
            print(
                f"\n{TASKS[task]}: samples are {min(ratios):.3f} times as far from training rows as from held-out ones."
            )
            if min(ratios) < 0.95:
                raise SystemExit("The generator copies its training rows.")


if __name__ == "__main__":
    main()
