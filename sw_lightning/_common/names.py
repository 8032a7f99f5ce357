"""Columns by name. This is all that the losses, maps and modules know of DataFrames, and it imports no pandas."""

import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from torch import Tensor

from sw_lightning._common.checks import as_points, as_tensor

LABEL_NAME = re.compile(r"labels?|class|target|category", re.IGNORECASE)
ID_NAME = re.compile(r"(?i:#|unnamed.*|idx|index|row|(.*[_ .-])?(id|uid|uuid))|.*[a-z0-9](ID|Id)")


def is_frame(given: object) -> bool:
    return "pandas" in sys.modules and isinstance(given, sys.modules["pandas"].DataFrame)


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def shortened(names: Sequence[str], most: int = 12) -> str:
    """Names for a message, with the middle of a long list left out."""
    return ", ".join(names if len(names) <= most else [*names[: most - 2], f"... {names[-1]} ({len(names)} in all)"])


def meaningful(names: Sequence[str] | None) -> list[str] | None:
    """None for no names, and for the numbering that pandas and R give to columns that have none."""
    if names is None or not all(names):
        return None
    numberings = ([f"{prefix}{place + first}" for place in range(len(names))] for prefix, first in (("", 0), ("V", 1)))
    return None if list(names) in numberings else list(names)


class Names:
    """Finds a column by its name as it is written, or else in any letter case, or else by its number from 1."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._folded: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(self.names):
            self._exact[name].append(index)
            self._folded[folded(name)].append(index)

    def find(self, wanted: str, by_number: bool = True) -> int | None:
        matches = self._exact.get(wanted) or self._folded.get(folded(wanted), [])
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} of its columns are named {wanted!r}; rename them, or give them by number")
        if matches:
            return matches[0]
        if by_number and wanted.isdecimal() and 1 <= int(wanted) <= len(self.names):
            return int(wanted) - 1
        return None

    def matches(self, wanted: str) -> list[int]:
        """The column that ``find`` gives, or else those that match a pattern such as ``PC*``."""
        if (index := self.find(wanted)) is not None:
            return [index]
        pattern = folded(wanted).replace("[", "[[]")
        named = enumerate(self.names if "*" in wanted or "?" in wanted else [])
        return [index for index, name in named if fnmatchcase(folded(name), pattern)]

    def require(self, flag: str, wanted: Sequence[str]) -> list[int]:
        indices = {name: self.matches(name) for name in wanted}
        if absent := [name for name, found in indices.items() if not found]:
            if any(self.names):
                raise ValueError(f"{flag} names {shortened(absent)}, but its columns are {shortened(self.names)}")
            raise ValueError(f"{flag} names {shortened(absent)}, but it has {len(self.names)} columns, with no names")
        return list(dict.fromkeys(index for found in indices.values() for index in found))

    def of_model(self, columns: Sequence[str]) -> list[int]:
        """Where a model's features are among these columns."""
        indices = {name: self.find(name, by_number=False) for name in columns}
        if absent := [name for name, index in indices.items() if index is None]:
            raise ValueError(
                f"it lacks the model's columns {shortened(absent)}, and has {shortened(self.names)}; "
                "rename them, or give its own in the model's order with --columns"
            )
        return [index for index in indices.values() if index is not None]

    def title(self, index: int) -> str:
        """A column's name, or its number if it has none."""
        return self.names[index] or str(index + 1)


def names_of(frame: Any) -> list[str]:
    return [str(name).strip() for name in frame.columns]


def ordered_rows(rows: Any, columns: Sequence[str] | None) -> Tensor:
    """An array as it is, or a DataFrame's ``columns`` in that order. Only unnamed columns go by their position."""
    if not is_frame(rows):
        return as_tensor(rows)
    if columns is None or meaningful(names_of(rows)) is None:
        chosen = rows.iloc[:, _features(rows)]
    else:
        try:
            chosen = rows.iloc[:, Names(names_of(rows)).of_model(columns)]
        except ValueError as error:
            raise ValueError(f"cannot use the DataFrame: {error}") from error
    is_single = all(dtype == np.float32 for dtype in chosen.dtypes)
    return as_tensor(chosen.to_numpy(np.float32 if is_single else float, na_value=np.nan))


def _features(frame: Any) -> list[int]:
    """The columns of numbers, less labels and ids."""
    return [
        index
        for index, (name, dtype) in enumerate(zip(names_of(frame), frame.dtypes, strict=True))
        if dtype.kind in "biuf" and not LABEL_NAME.fullmatch(name)
        if not (dtype.kind != "f" and ID_NAME.fullmatch(name))
    ]


def matched_clouds(**clouds: Any) -> tuple[list[str] | None, list[Tensor]]:
    """The features' names, if there are any, and each cloud as rows (n, d) in their order. Keywords name the clouds."""
    named = {
        role: names_of(frame.iloc[:0, _features(frame)])
        for role, frame in clouds.items()
        if is_frame(frame) and meaningful(names_of(frame))
    }
    columns = next(iter(named.values()), None)
    if len({frozenset(map(folded, names)) for names in named.values()}) > 1:
        listing = ", and ".join(f"{role} has {shortened(names)}" for role, names in named.items())
        raise ValueError(f"the columns do not match: {listing}. Rename them, or pass .to_numpy() to go by position")
    return columns, [as_points(role, ordered_rows(cloud, columns)) for role, cloud in clouds.items()]
