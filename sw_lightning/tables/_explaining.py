"""Finding the categories that explain the features within batches, such as a species or a cell type."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sw_lightning._common.names import Names, folded, shortened
from sw_lightning._common.settings import ColumnChoice, listed
from sw_lightning.files import Rows, texts_of
from sw_lightning.tables._classes import ABSENT, classes_of, coded
from sw_lightning.tables._kinds import infers_kinds, other_kinds

_JUDGED_ROWS = 5000
_JUDGED_COLUMNS = 1000
_MOST_CLASSES = 100
_MOST_KEPT = 3
_LEAST_SHARED = 0.25
# The fraction of the variance to explain, of all features together or of one, and its multiple of chance's.
_LEAST_OF_ALL = 0.02
_LEAST_OF_ONE = 0.15
_TIMES_CHANCE = 10


def named_to_keep(keep: Sequence[str] | None) -> list[str]:
    """The columns that ``keep`` names. "none" names none, and turns off the search for some."""
    return [name for name in listed(keep) if folded(name) != "none"]


def explaining_categories(
    clouds: Sequence[Rows], batches: np.ndarray, training: np.ndarray, choice: ColumnChoice, aside: Sequence[str] = ()
) -> list[str]:
    """Up to three columns that all ``clouds`` have, each explaining what the earlier ones leave.

    ``batches`` and ``training`` have an entry for each row of the clouds, one after the other. Only training rows
    count.
    """
    index = np.flatnonzero(training)[:: -(-int(training.sum()) // _JUDGED_ROWS)]
    candidates = {
        name: classes[index]
        for name, classes in _categories(clouds, choice, aside).items()
        if _is_shared(classes[index], batches[index])
    }
    if not candidates:
        return []
    rest = pd.DataFrame(np.concatenate([rows.points.flatten(1)[:, :_JUDGED_COLUMNS].numpy() for rows in clouds])[index])
    groups = [batches[index]]
    kept: list[str] = []
    while candidates and len(kept) < _MOST_KEPT:
        scores = {name: _explained(rest, groups, classes) for name, classes in candidates.items()}
        if scores[best := max(scores, key=scores.__getitem__)] <= 0:
            break
        kept.append(best)
        groups.append(candidates.pop(best))
    return kept


def kept_note(kept: Sequence[str]) -> str:
    return (
        f"Rows are matched only with rows of the same {shortened(kept)}, which explains much of their features. "
        "If that is an outcome that you will predict from the result, give --keep none or name other columns."
    )


def _categories(clouds: Sequence[Rows], choice: ColumnChoice, aside: Sequence[str]) -> dict[str, np.ndarray]:
    sides: dict[str, list[list[str]]] = {}
    spellings: dict[str, str] = {}
    for rows in clouds:
        if rows.table is None or not infers_kinds(choice):
            return {}
        names = Names(rows.table.columns)
        indices = [index for index, kind in other_kinds(rows, choice).items() if kind == "category"]
        if rows.roles is None:  # an AnnData's obs, or vectors beside an array
            indices = [index for index, dtype in enumerate(rows.table.dtypes) if dtype.kind in "Ob"]
        taken = {names.find(name) for name in (*aside, *listed(choice.label), *listed(choice.ignore, names.names))}
        for index in indices:
            if (name := names.names[index]) and index not in taken and names.names.count(name) == 1:
                sides.setdefault(spellings.setdefault(folded(name), name), []).append(
                    texts_of(rows.table.iloc[:, index])
                )
    classes = {name: classes_of(*cells) for name, cells in sides.items() if len(cells) == len(clouds)}
    return {
        name: coded([cell for side in sides[name] for cell in side], {"classes": own})
        for name, own in classes.items()
        if 2 <= len(own) <= _MOST_CLASSES
    }


def _is_shared(classes: np.ndarray, batches: np.ndarray) -> bool:
    """A category that each batch has to itself, such as a device, says nothing of which rows are alike."""
    counts = pd.crosstab(classes, batches).drop(index=ABSENT, errors="ignore")
    return bool(counts[(counts > 1).sum(axis=1) > 1].to_numpy().sum() >= _LEAST_SHARED * len(classes))


def _explained(rows: pd.DataFrame, groups: list[np.ndarray], classes: np.ndarray) -> float:
    """The mean fraction of the variance within ``groups`` that ``classes`` explain, or 0 if that is too little."""
    coarse = rows.groupby(groups)
    fine = rows.groupby([*groups, classes])
    before, after = (((rows - one.transform("mean")) ** 2).sum().to_numpy(float) for one in (coarse, fine))
    free = len(rows) - coarse.ngroups
    used = fine.ngroups - coarse.ngroups
    if not used or used >= free / 2 or not (before > 0).any():
        return 0.0
    fractions = 1 - after[before > 0] / before[before > 0] * free / (free - used)
    noise = _TIMES_CHANCE * used**0.5 / free
    explains_all = fractions.mean() > max(_LEAST_OF_ALL, noise / len(fractions) ** 0.25)
    return max(1e-9, fractions.mean()) if explains_all or fractions.max() > max(_LEAST_OF_ONE, 2 * noise) else 0.0
