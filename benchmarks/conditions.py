"""Translating each of five classes of the large latents to a target class of its own, and what that costs.

"Right class" is the per cent of translated rows that a classifier of real rows takes for their target class.
"""

import contextlib
import io
import time
from pathlib import Path

import torch
from _common import fit, in_parallel, parser, print_table, silence
from _large_tasks import SOURCE_CLASSES, TRAINING_ROWS, fashion, large_task, perceptron_c2st
from sklearn.neural_network import MLPClassifier
from torch import Tensor

from sw_lightning import GaussianMap, ResidualTranslator, Translator
from sw_lightning.callbacks import ESSFCallback
from sw_lightning.datamodules import CloudsDataModule

WAYS = (
    "With classes",
    "Without classes",
    "Five separate fits",
    "A Gaussian map for each class",
    "Doing nothing",
    "Real rows",
)


def translated(way: str, clouds: list[Tensor], labels: list[Tensor], seed: int, separate_effort: float) -> Tensor:
    source, target, inputs, real = clouds
    if way in WAYS[:2]:
        torch.manual_seed(seed)
        module = ResidualTranslator(
            source.shape[1], preset="chain", num_classes=5 if way == WAYS[0] else None, seed=seed
        )
        data = CloudsDataModule(source, target, batch_size=module.method.batch_size, contexts=labels[:2], seed=seed)
        fit(module, data, module.method.steps, [ESSFCallback()])
        return module.predict(inputs, labels[2] if module.num_classes else None)
    made = (real if way == "Real rows" else inputs).clone()
    for label in range(5) if way in WAYS[2:4] else ():
        x, y, new = (cloud[own == label] for cloud, own in zip(clouds[:3], labels, strict=False))
        if way == WAYS[3]:
            made[labels[2] == label] = GaussianMap(x, y)(new)
            continue
        estimator = Translator(effort=separate_effort, seed=seed).resolve_defaults(len(x), x.shape[1])
        data = CloudsDataModule(x, y, batch_size=estimator.batch_size or 0, seed=seed)
        fit(module := estimator.build_module(x.shape[1]), data, module.method.steps, [ESSFCallback()])
        made[labels[2] == label] = module.predict(new)
    return made


def figures(way: str, seed: int, data: Path, pictures: Path, separate_effort: float) -> list[float]:
    silence()
    clouds = large_task("latents", data, pictures)
    classes = fashion(pictures)[1]
    is_source = torch.isin(classes, torch.tensor(SOURCE_CLASSES))
    sides = [classes[own].unique(return_inverse=True)[1] for own in (is_source, ~is_source)]
    labels = [side[:TRAINING_ROWS] for side in sides] + [side[TRAINING_ROWS:] for side in sides]
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        made = translated(way, clouds, labels, seed, separate_effort)
    seconds = time.process_time() - started
    unit = clouds[1].std()
    classifier = MLPClassifier((128,), max_iter=8, random_state=0).fit(clouds[1] / unit, labels[1])
    right = classifier.score(made / unit, labels[3 if way == "Real rows" else 2])
    return [100 * right, perceptron_c2st(clouds[1] if way == "Real rows" else made, clouds[3]), seconds]


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--pictures", type=Path, required=True, help="FASHION of docs/results.md")
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--separate-effort", type=float, default=0.3, help="gives five fits about the time of one")
    options = flags.parse_args()
    cases = [(way, options.seed, options.data, options.pictures, options.separate_effort) for way in WAYS]
    found = in_parallel(figures, cases, options.workers)
    print_table(["", "Right class", "C2ST", "CPU seconds"], ([case[0], *values] for case, values in found.items()))


if __name__ == "__main__":
    main()
