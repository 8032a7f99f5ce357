"""Generating a mixed table beside a Gaussian copula, false alarms of compare on one, and the speed of reading."""

import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from _common import in_parallel, interleaved_ms, parser, print_table, silence
from scipy.stats import norm
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score

from sw_lightning import Synthesizer, compare
from sw_lightning.files import read_points

PARTS, SEEDS, HELD_OUT, SPLITS = ("generate", "alarms", "reading"), (0, 1, 2), 4000, 400


def as_numbers(frames: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    """Words become categories that all the frames share, which the trees take as they are."""
    pooled = pd.concat(frames, keys=range(len(frames)))
    typed = pooled.astype(
        {name: float if pd.api.types.is_numeric_dtype(own) else "category" for name, own in pooled.items()}
    )
    return [typed.loc[key] for key in range(len(frames))]


def copula(train: pd.DataFrame, count: int, rng: np.random.Generator, independent: bool = False) -> pd.DataFrame:
    """Each column keeps its own values. A category's classes are ranked by how common they are, and ties at random."""
    keys = [
        own if pd.api.types.is_numeric_dtype(own) else own.map(own.value_counts().rank(method="first"))
        for _, own in train.items()
    ]
    orders = np.array([np.lexsort((rng.random(len(train)), key.to_numpy(float))) for key in keys])
    correlation = np.eye(len(keys)) if independent else np.corrcoef(norm.ppf((orders.argsort() + 0.5) / len(train)))
    ranks = (norm.cdf(rng.multivariate_normal(np.zeros(len(keys)), correlation, count)) * len(train)).astype(int)
    return pd.DataFrame(
        {name: train[name].to_numpy()[order[own]] for name, order, own in zip(train, orders, ranks.T, strict=True)}
    )


def generated(folder: Path, seed: int, develop: bool) -> dict[str, tuple[float, float, float]]:
    silence()
    rows, rng = pd.read_csv(folder / "tables/adult.csv.gz").sample(frac=1, random_state=0), np.random.default_rng(seed)
    rows = rows[HELD_OUT:] if develop else rows
    held, train = rows[:HELD_OUT], rows[HELD_OUT:]
    made = {
        "Independent columns": copula(train, len(train), rng, independent=True),
        "Gaussian copula": copula(train, len(train), rng),
        "Ours": Synthesizer(seed=seed, progress=False).fit(train).sample(len(train)),
        "The training rows": train,
    }
    found = {}
    for name, frame in made.items():
        own, real, known = as_numbers([frame, held, train])
        trees = HistGradientBoostingClassifier(categorical_features="from_dtype", random_state=0)
        both, folds = pd.concat([own[:HELD_OUT], real]), StratifiedKFold(3, shuffle=True, random_state=0)
        told = cross_val_score(trees, both, np.arange(len(both)) >= HELD_OUT, cv=folds).mean()
        useful = trees.fit(own.drop(columns="income"), own.income).score(real.drop(columns="income"), real.income)
        hashes = [pd.util.hash_pandas_object(one, index=False) for one in (own, known)]
        found[name] = 100 * told, 100 * useful, 100 * hashes[0].isin(hashes[1]).mean()
    return found


def report_generated(folder: Path, workers: int, develop: bool) -> None:
    results = list(in_parallel(generated, product([folder], SEEDS, [develop]), workers).values())
    print_table(
        ["Rows", "C2ST over all columns", "Accuracy for `income`", "Equal to a training row"],
        ([name, *map(statistics.median, zip(*(one[name] for one in results), strict=True))] for name in results[0]),
    )


def false_alarms(folder: Path, name: str) -> float:
    silence()
    rows, alarms = pd.read_csv(folder / f"tables/{name}.csv.gz"), 0
    for seed in range(SPLITS):
        drawn = rows.sample(min(600, len(rows)), random_state=seed)
        third = len(drawn) // 3
        found = compare(drawn[:third], drawn[third:], columns=list(rows), permutations=199, num_slices=64, seed=seed)
        alarms += found.p_value < 0.05
    return 100 * alarms / SPLITS


def report_reading() -> None:
    rng = np.random.default_rng(0)
    tables = {
        "100,000 by 20, one decimal": rng.normal(50, 9, (100_000, 20)).round(1),
        "100,000 by 20, all digits": rng.normal(size=(100_000, 20)),
        "100,000 by 20, counts": rng.poisson(30, (100_000, 20)),
        "200,000 by 50, six decimals": rng.normal(size=(200_000, 50)).round(6),
    }
    silence()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, values in tables.items():
            pd.DataFrame(values).add_prefix("c").to_csv(path := Path(folder, "table.csv"), index=False)
            readers = {"ours": partial(read_points, path), "pandas": partial(pd.read_csv, path)}
            ours, theirs = interleaved_ms(readers, 5).values()
            rows.append([name, ours / 1000, theirs / 1000, ours / theirs])
    print_table(["CSV file", "Ours, s", "pandas, s", "Ratio"], rows)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    flags.add_argument("--develop", action="store_true", help="judge on training rows, to choose settings on those")
    options = flags.parse_args()
    if "generate" in options.only:
        report_generated(options.data, options.workers, options.develop)
    if "alarms" in options.only:
        shares = in_parallel(false_alarms, product([options.data], ("adult", "heart", "penguins")), options.workers)
        print_table(
            ["Table", f"False alarms in {SPLITS} splits, %"], ([name, share] for (_, name), share in shares.items())
        )
    if "reading" in options.only:
        report_reading()
