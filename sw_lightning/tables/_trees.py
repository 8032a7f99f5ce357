"""Drawing columns of classes one after another, each given a row's numbers and the earlier classes (Reiter, 2005).

A column has a few decision trees. A row goes down one of them, and takes the class of a training row in its leaf.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.numerics import commonest_first

Forest = Mapping[str, Any]
"""One column's trees and its commonest classes, as tensors."""

_TREES = 4
_SPLIT_CLASSES = 32
_SHOWN_CLASSES = 16
_TRIED_COLUMNS = 60
_FITTED_CELLS = 200_000
_FITTED_ROWS = (1000, 20_000)


def fit_forests(numbers: np.ndarray, classes: Sequence[np.ndarray], ordered: Sequence[bool]) -> list[Forest]:
    """``numbers`` is (n, d). Each of ``classes`` is (n,), and is ``ordered`` if near numbers mean near values."""
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor  # slow to import

    rng = np.random.default_rng(0)
    rows = rng.permutation(len(numbers))[: int(np.clip(_FITTED_CELLS // max(1, len(classes)), *_FITTED_ROWS))]
    known = numbers[rows].astype(np.float32)
    forests = list[Forest]()
    for own, is_ordered in zip((one[rows] for one in classes), ordered, strict=True):
        common = commonest_first(own)
        wanted = own if is_ordered else np.where(np.isin(own, common[:_SPLIT_CLASSES]), own, -1)
        kind = DecisionTreeRegressor if is_ordered else DecisionTreeClassifier
        trees = []
        for seed in range(_TREES):
            model = kind(
                min_samples_leaf=max(2, round(len(rows) ** (1 / 3) / 2)),
                max_features=min(known.shape[1], _TRIED_COLUMNS),
                criterion="squared_error" if is_ordered else "entropy",
                random_state=seed,
            )
            # Each tree is shaped by its own half of the rows, so that the other half keeps a leaf from seeming pure.
            half = rng.permutation(len(rows))[: -(-len(rows) // 2)]
            trees.append(_as_tensors(model.fit(known[half], wanted[half]).tree_, model.apply(known), own))
        forests.append(
            {"trees": trees, "common": torch.from_numpy(common[: 0 if is_ordered else _SHOWN_CLASSES].copy())}
        )
        known = _with_column(known, own, forests[-1])
    return forests


def draw_classes(forests: Sequence[Forest], numbers: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """One array of classes (n,) for each of the ``forests``."""
    known = numbers.astype(np.float32)
    drawn = []
    for forest in forests:
        chosen = rng.integers(len(forest["trees"]), size=len(known))
        own = np.zeros(len(known), np.int64)
        for number, tree in enumerate(forest["trees"]):
            own[chosen == number] = _drawn(tree, known[chosen == number], rng)
        drawn.append(own)
        known = _with_column(known, own, forest)
    return drawn


def _with_column(known: np.ndarray, classes: np.ndarray, forest: Forest) -> np.ndarray:
    return np.column_stack([known, classes, classes[:, None] == forest["common"].cpu().numpy()]).astype(np.float32)


def _as_tensors(tree: Any, leaves: np.ndarray, classes: np.ndarray) -> dict[str, Tensor]:
    pairs, counts = np.unique(np.stack([leaves, classes]), axis=1, return_counts=True)
    totals = np.r_[0, counts.cumsum()]
    parts = {
        "column": tree.feature,
        "children": np.stack([tree.children_left, tree.children_right], axis=1),
        "classes": pairs[1],
        "totals": totals[1:],
        "starts": totals[np.searchsorted(pairs[0], np.arange(tree.node_count + 1))],
    }
    return {name: torch.tensor(part, dtype=torch.int32) for name, part in parts.items()} | {
        "threshold": torch.tensor(tree.threshold)
    }


def _drawn(stored: Mapping[str, Tensor], known: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    tree = {name: part.cpu().numpy() for name, part in stored.items()}
    nodes = np.zeros(len(known), np.int64)
    while len(rows := np.flatnonzero(tree["column"][nodes] >= 0)):
        at = nodes[rows]
        nodes[rows] = tree["children"][at, (known[rows, tree["column"][at]] > tree["threshold"][at]).astype(int)]
    picks = rng.integers(tree["starts"][nodes], tree["starts"][nodes + 1])
    return tree["classes"][np.searchsorted(tree["totals"], picks, side="right")]
