"""Whether rows keep their class, beside harmonypy, ComBat and the Gaussian map. Medians over the seeds.

Kept and apart are in per cent, as "kept / apart". Every method sees the same rows, and is judged on the same ones.
Harmony and ComBat take no new rows, so they are fitted to the judged rows too. Ours and the Gaussian map are not.
The peer needs ``pip install harmonypy``.
"""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from _batches import clusters, combat, sites
from _common import in_parallel, parser, print_table, silence
from _map_tasks import HELD_OUT, clothes
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from sw_lightning import GaussianMap, Harmonizer, Translator, c2st
from sw_lightning.metrics import apart, batch_share, kept_share

Found = dict[str, tuple[float, ...]]


def translator(source: Any, target: Any, seed: int, **settings: Any) -> Any:
    return Translator(seed=seed, held_out=1e-9, progress=False, **settings).fit(source, target)


def held_out(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count) < HELD_OUT * count


def timed(methods: dict[str, Callable[[], Any]], score: Callable[[np.ndarray], tuple[float, ...]]) -> Found:
    found = {}
    for name, method in methods.items():
        started = time.perf_counter()
        moved = np.asarray(method(), np.float32)
        found[name] = (*score(moved), time.perf_counter() - started) if name != "Nothing" else score(moved)
    return found


def features(table: pd.DataFrame) -> np.ndarray:
    return table.drop(columns=["batch", "kind", "age"], errors="ignore").to_numpy(np.float32)


def harmony(table: pd.DataFrame, seed: int) -> np.ndarray:
    moved = np.asarray(
        import_module("harmonypy")
        .run_harmony(features(table), table, "batch", verbose=False, random_state=seed, ncores=1)
        .Z_corr
    )
    return moved if len(moved) == len(table) else moved.T


def all_batches(table: pd.DataFrame, held: np.ndarray, seed: int, keep: str | None) -> dict[str, Callable[[], Any]]:
    rows, batches = features(table), table.batch.to_numpy()

    def gaussian() -> np.ndarray:
        moved = rows.copy()
        for own in (batches == batch for batch in np.unique(batches)):
            moved[own] = GaussianMap(rows[own & ~held], rows[~held])(rows[own])
        return moved

    def ours(keep: str | None) -> np.ndarray:
        given = table.drop(columns=[] if keep == "kind" else ["kind"], errors="ignore")
        harmonizer = Harmonizer(batch="batch", keep=keep, held_out=0, seed=seed, progress=False)
        return features(harmonizer.fit(given[~held]).transform(given))

    known = table[["age"]].to_numpy() if keep == "age" else np.zeros((len(table), 0))
    methods = {
        "Nothing": lambda: rows,
        "Gaussian map": gaussian,
        "ComBat": lambda: combat(rows, batches, known),
        "Harmony": lambda: harmony(table, seed),
    }
    return (
        methods
        | ({} if keep == "age" else {"Ours": lambda: ours(None)})
        | ({"Ours, with the column": lambda: ours(keep)} if keep else {})
    )


def who_changed(table: pd.DataFrame, held: np.ndarray, judged: list[str]) -> Callable[[np.ndarray], tuple[float, ...]]:
    kinds = pd.factorize(table.kind)[0]

    def score(moved: np.ndarray) -> tuple[float, ...]:
        found = []
        for batch in judged:
            own, others = (table.batch == batch).to_numpy() & held, (table.batch != batch).to_numpy()
            kept = kept_share(moved[own], kinds[own], moved[others & ~held], kinds[others & ~held])
            found.append(
                (kept or 0, apart(moved[own], kinds[own], moved[others & held], kinds[others & held]) or np.nan)
            )
        return tuple(100 * np.nanmean(found, axis=0))

    return score


def cell_lines(folder: Path) -> pd.DataFrame:
    return pd.read_csv(folder / "tables/cell_lines.csv.gz").rename(columns={"dataset": "batch", "cell_type": "kind"})


def office(folder: Path) -> pd.DataFrame:
    data = np.load(folder / "tables/office_surf.npz")
    shares = data["X"] / data["X"].sum(1, keepdims=True)
    scores = PCA(50, random_state=0).fit_transform((shares - shares.mean(0)) / shares.std(0))
    return pd.DataFrame(scores).add_prefix("x").assign(batch=data["domain"], kind=[f"c{one}" for one in data["label"]])


def penguins(folder: Path) -> pd.DataFrame:
    table = pd.read_csv(folder / "tables/penguins.csv.gz").rename(columns={"island": "batch", "species": "kind"})
    sizes = table.drop(columns=["batch", "kind", "sex", "year"]).dropna()
    return ((sizes - sizes.mean()) / sizes.std()).join(table[["batch", "kind"]]).reset_index(drop=True)


def pair(folder: Path, name: str, seed: int) -> Found:
    table = cell_lines(folder).query("batch in (@name, 'half')")
    held, is_source = held_out(len(table), seed), (table.batch == name).to_numpy()
    source, target = table[is_source & ~held], table[~is_source & ~held]

    def moved(function: Callable[[Any], Any]) -> np.ndarray:
        rows = features(table).copy()
        result = function(table[is_source])
        rows[is_source] = features(result) if isinstance(result, pd.DataFrame) else result
        return rows

    methods = all_batches(table, held, seed, None) | {
        "Gaussian map": lambda: moved(GaussianMap(source, target)),
        "Ours": lambda: moved(translator(source, target, seed, shares="free", ignore=["batch", "kind"]).transform),
        "Ours, with the column": lambda: moved(
            translator(source, target, seed, keep=["kind"], ignore=["batch"]).transform
        ),
    }
    return timed(methods, who_changed(table, held, [name]))


def batches(folder: Path, name: str, seed: int) -> Found:
    real = {"lines": cell_lines, "office": office, "penguins": penguins}
    table = real[name](folder) if name in real else clusters(seed, float(name))
    held = held_out(len(table), seed)
    return timed(all_batches(table, held, seed, "kind"), who_changed(table, held, list(table.batch.unique())))


def real_table(folder: Path, name: str, seed: int) -> Found:
    """A table in its own units and with its gaps, by the harmoniser's own report."""
    table = pd.read_csv(folder / f"tables/{name}.csv.gz")
    settings: dict[str, Any]
    if name == "heart":
        table["ill"] = table.num > 0
        columns = ["trestbps", "chol", "thalach", "oldpeak"]
        settings = {"batch": "site", "keep": ["ill"], "columns": columns, "missing": ["chol=0"]}
    elif name == "penguins":
        settings = {"batch": "island", "keep": ["species"], "columns": list(table)[2:6]}
    else:
        settings = {"batch": "dataset", "keep": ["cell_type"]}
    shuffled = table.sample(frac=1, random_state=seed)
    report: Any = Harmonizer(**settings, held_out=0.3, seed=seed, progress=False).fit(shuffled).report_
    lines = {"Nothing": "start", "Gaussian map": "gaussian_map", "Ours": "model"}
    return {
        title: (100 * report.qualities[line].kept, 100 * report.qualities[line].apart) for title, line in lines.items()
    }


def ages(folder: Path, name: str, seed: int) -> Found:
    table, truth = sites(seed)
    held, age = held_out(len(table), seed), table.age.to_numpy()

    def score(moved: np.ndarray) -> tuple[float, ...]:
        errors = abs(np.polyfit(age[held], moved[held], 1)[0] / truth - 1)
        return (
            100 * errors.mean(),
            100 * errors.max(),
            100 * batch_share(moved[held], pd.factorize(table.batch)[0][held], age[held]),
        )

    return timed(all_batches(table, held, seed, "age"), score)


def faces(folder: Path, name: str, seed: int) -> Found:
    latents, gender, age = (np.load(folder / f"face_latents/{part}.npy") for part in ("latents", "gender", "age"))
    table, age = pd.DataFrame(latents.astype(np.float32)).add_prefix("x").assign(kind=gender), age.ravel()
    # NumPy's seed 0 shuffled the file, and would sort it by age again.
    held, quarter = held_out(len(table), seed + 1), held_out(len(table), seed + 101)
    young, old = (
        (age >= 17) & (age <= 39) & ((gender == "female") | quarter),
        (age >= 40) & ((gender == "male") | quarter),
    )
    source, target, new = table[young & ~held], table[old & ~held], table[young & held]
    judge = LogisticRegression(class_weight="balanced", C=0.1, max_iter=2000).fit(features(target), target.kind)
    methods = {
        "Nothing": lambda: features(new),
        "Gaussian map": lambda: GaussianMap(source, target)(new),
        "Ours, with keep": lambda: features(translator(source, target, seed, keep=["kind"]).transform(new)),
    }
    real = 100 * balanced_accuracy_score(table.kind[old & held], judge.predict(features(table[old & held])))
    return timed(methods, lambda moved: (100 * balanced_accuracy_score(new.kind, judge.predict(moved)),)) | {
        "Real rows": (real,)
    }


def halves(folder: Path, name: str, seed: int) -> Found:
    """One half is bent along its widest columns, stretched and shifted."""
    rows = clothes(folder)[0] if name == "clothes" else torch.from_numpy(np.load(folder / "cells/day_4.npy")).float()
    generator, spreads = torch.Generator().manual_seed(seed), rows.std(0)
    x, y = rows[torch.randperm(len(rows), generator=generator)][: len(rows) // 2 * 2].chunk(2)
    gains, offsets = torch.randn(2, rows.shape[1], generator=generator)
    x = (x + 0.5 * spreads * torch.tanh(x / spreads).roll(1, 1) * (spreads > spreads.median())) * (
        0.25 * gains
    ).exp() + 0.5 * spreads * offsets
    held = held_out(len(x), seed)
    methods = {
        "Nothing": lambda: x[held],
        "Gaussian map": lambda: GaussianMap(x[~held], y[~held])(x[held]),
        "Equal shares": lambda: translator(x[~held], y[~held], seed).transform(x[held]),
        "Ours": lambda: translator(x[~held], y[~held], seed, shares="free").transform(x[held]),
    }
    return timed(methods, lambda moved: (100 * (c2st(moved, y[held]) or [np.nan])[0],))


def speed(folder: Path, name: str, seed: int) -> Found:
    table = clusters(seed, 0.3, batches=10, rows=10_000, dim=50, kinds=8)
    harmonizer = Harmonizer(batch="batch", columns=["x*"], seed=seed, progress=False)
    ours = timed(
        {"Ours": lambda: features(harmonizer.fit_transform(table))},
        lambda moved: (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,),
    )
    return timed({"Harmony": lambda: harmony(table, seed)}, lambda moved: ()) | ours


TASKS: dict[str, tuple[Callable[[Path, str, int], Found], str, list[str]]] = {
    "pairs": (pair, "Cell lines to half: kept / apart / seconds", ["jurkat", "t293"]),
    "batches": (
        batches,
        "All batches, or a batch effect in gaps: kept / apart / seconds",
        ["lines", "office", "penguins", "0.3", "1", "3"],
    ),
    "tables": (real_table, "With the class kept: kept / apart", ["heart", "penguins", "cell_lines"]),
    "ages": (ages, "Mean and worst error of the slopes / variance that sites explain / seconds", ["20 sites"]),
    "faces": (faces, "Gender kept / seconds", ["young to old"]),
    "halves": (halves, "C2ST where shares are equal / seconds", ["cells", "clothes"]),
    "speed": (speed, "100,000 rows: GiB / seconds", ["ten batches"]),
}


def run(folder: Path, task: str, name: str, seed: int) -> Found:
    silence()
    found = TASKS[task][0](folder, name, seed)
    print(task, name, seed, {method: np.round(own, 1).tolist() for method, own in found.items()}, file=sys.stderr)
    return found


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--tasks", choices=TASKS, nargs="+", default=list(TASKS))
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = flags.parse_args()
    for task in options.tasks:
        _, title, names = TASKS[task]
        results = in_parallel(run, product([options.data], [task], names, options.seeds), options.workers)
        by_name = {name: [results[options.data, task, name, seed] for seed in options.seeds] for name in names}
        print_table(
            [title, *by_name[names[0]][0]],
            (
                [
                    name,
                    *(
                        " / ".join(
                            f"{statistics.median(part):.1f}"
                            for part in zip(*(one[method] for one in found), strict=True)
                        )
                        for method in found[0]
                    ),
                ]
                for name, found in by_name.items()
            ),
        )


if __name__ == "__main__":
    main()
