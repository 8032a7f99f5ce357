"""Which columns of a table are features, which is the label, and which are neither."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from sw_lightning._common.checks import choose
from sw_lightning.files import _numbers as numbers
from sw_lightning.files._numbers import folded
from sw_lightning.files._tables import Table

LABEL_NAME = re.compile(r"labels?|class|target|category", re.IGNORECASE)
_INDEX_NAME = re.compile(r"(?i:#|unnamed.*|idx|index|row|(.*[_ .-])?(id|uid|uuid))|.*[a-z0-9](ID|Id)")
_MAYBE_INDEX_NAME = re.compile(r"(.*[_ .-])?(idx|index|row|no|nr|number|key)\.?|.*id", re.IGNORECASE)
_MAYBE_LABEL_NAME = re.compile(
    r"(.*[_ .-])?(labels?|class|target|category|cluster|group)|(label|class)[_ .-].*|species|diagnosis|outcome|digit",
    re.IGNORECASE,
)
_AXIS_NAME = re.compile(r"[txyz]|.*(time|stamp|date|year|day|step|frame|epoch|second).*", re.IGNORECASE)
_FILE_NAME = re.compile(r".*\w\.[A-Za-z]\w{1,4}")
WHOLE_KINDS, PASSING_KINDS = ("count", "integer", "boolean"), ("text", "id")
NUMERIC_KINDS = ("real", "non-negative", *WHOLE_KINDS)
KINDS = (*NUMERIC_KINDS, "category", "time", *PASSING_KINDS)
_LEAST_ROWS_TO_DOUBT, _MOST_CODES = 10, 50


@dataclass(frozen=True)
class ColumnChoice:
    """What settles any doubt about a table. A column is given by its name, or by its number counted from 1.

    Attributes:
        columns: The features, in this order. None takes the columns of numbers that are no index and no label.
        ignore: Columns to leave out.
        label: The column of labels.
        encoding: A text file's. None recognises UTF-8, UTF-16 and the common Windows code pages.
        header: Whether a first row of numbers names the columns. None decides, or refuses if that is in doubt.
        use_lines: The lines of text files to read, as in "1-101" or "103-". "may.csv=1-101" holds for that file alone.
        missing: Values that stand for a gap, as in -9999, or "chol=0" for one column. A mapping may give a column's.
        kinds: Kinds that replace the inferred ones, as in "zip=category" or ``{"zip": "category"}``. They are real,
            non-negative, count, integer and boolean, which are features, and category, time, text and id. "none"
            infers no kinds, so that outputs are neither rounded nor bounded, and a generator draws only features.
    """

    columns: Sequence[str | int] | None = None
    ignore: Sequence[str | int] | None = None
    label: str | int | None = None
    encoding: str | None = None
    header: bool | None = None
    use_lines: Sequence[str] | None = None
    missing: Sequence[str | float] | Mapping[str, object] | None = None
    kinds: Sequence[str] | Mapping[str, str] | None = None

    def also_missing(self, codes: Sequence[str]) -> Self:
        """A copy that knows these codes too."""
        return replace(self, missing=[*codes, *as_settings(self.missing)]) if codes else self

    @property
    def infers_kinds(self) -> bool:
        """Whether ``kinds`` leaves the other columns' kinds to be inferred."""
        return "none" not in map(folded, as_settings(self.kinds))

    def given_kinds(self, names: Sequence[str]) -> dict[int, str]:
        """``kinds``, by the places of those columns that are among ``names``."""
        given = {}
        for name, _, kind in (setting.rpartition("=") for setting in as_settings(self.kinds)):
            if not name and folded(kind) == "none":
                continue
            if not name:
                raise ValueError(f"--kinds has {kind!r}; give a column and its kind, as in {kind}=category")
            given[place_of(name, names)] = choose(f"kind for {name},", kind.strip(), KINDS)
        return {place: kind for place, kind in given.items() if place is not None}


def as_settings(given: object) -> list[str]:
    """One value, several, or a mapping, as a flag's texts of the form [NAME=]VALUE."""
    if isinstance(given, Mapping):
        return [f"{name}={one}" for name, values in given.items() for one in as_settings(values)]
    return [] if given is None else list(map(str, given)) if isinstance(given, list | tuple | set) else [str(given)]


class Roles(NamedTuple):
    features: list[int]
    label: int | None
    left_out: list[int]
    others: list[int]


def listed(given: Sequence[str | int] | str | int | None, names: Sequence[str] = ()) -> list[str]:
    """One name or several, which may also be typed with commas between them."""
    items = map(str, [] if given is None else [given] if isinstance(given, str | int) else given)
    return [part for item in items for part in ([item] if item in names else item.split(",")) if part.strip()]


def place_of(wanted: str, names: Sequence[str], by_number: bool = True) -> int | None:
    for same in (str, folded):
        places = [place for place, name in enumerate(names) if same(name) == same(wanted)]
        if len(places) > 1:
            raise ValueError(f"{len(places)} of its columns are named {wanted!r}; rename them, or give them by number")
        if places:
            return places[0]
    return int(wanted) - 1 if by_number and wanted.isdecimal() and 1 <= int(wanted) <= len(names) else None


def places_of(flag: str, wanted: Sequence[str | int] | str | int | None, names: Sequence[str]) -> list[int]:
    places = {name: place_of(name, names) for name in listed(wanted, names)}
    if missing := [name for name, place in places.items() if place is None]:
        have = f"its columns are {shortened(names)}" if any(names) else f"it has {len(names)} columns, with no names"
        raise ValueError(f"{flag} names {shortened(missing)}, but {have}")
    return [place for place in places.values() if place is not None]


def shortened(names: Sequence[str], most: int = 12) -> str:
    """Names for a message, with the middle of a long list left out."""
    return ", ".join(names if len(names) <= most else [*names[: most - 2], f"... {names[-1]} ({len(names)} in all)"])


def assign_roles(
    table: Table, choice: ColumnChoice, needs_label: bool, lenient: bool = False, words: bool = False
) -> Roles:
    """A column that may be an id or a label is refused or, if ``lenient``, taken as a feature with a warning.

    With ``words``, ``choice.columns`` may also name columns that hold no numbers. They are then among the ``others``.
    """
    ignored = {*places_of("--ignore", choice.ignore, table.names), *table.row_names}
    given = None if choice.columns is None else places_of("--columns", choice.columns, table.names)
    label = next(iter(places_of("--label", choice.label, table.names)), None)
    free = [place for place in range(len(table.names)) if place not in {*ignored, *(given or ())} and place != label]
    if label is None and needs_label:
        label = _find_label(table, free)
    kinds = choice.given_kinds(table.names)
    if given is None:
        inferred = [at for at in free if at != label and at not in kinds and table.numeric[at]]
        stated = [at for at in free if at != label and at in kinds and (table.numeric[at] or kinds[at] != "boolean")]
        given, rest = sorted([*stated, *(at for at in inferred if _is_feature(table, at, lenient))]), free
    else:
        given, rest = [at for at in given if table.numeric[at] or at in kinds or not words], given
    given = [at for at in given if kinds.get(at, "real") in NUMERIC_KINDS]
    if not given:
        raise ValueError("it has no column of features, only an index, labels or text; name some with --columns")
    filled = [place for place, cells in enumerate(table.sample) if table.names[place] or "".join(cells).strip()]
    unused = {*filled} - {*given, label}
    return Roles(given, label, sorted(unused), [place for place in rest if place in unused])


def _find_label(table: Table, free: Sequence[int]) -> int:
    def is_classes(place: int) -> bool:
        cells = [folded(cell) for cell in table.sample[place]]
        repeats = len(set(cells)) < len(cells) * 0.75 and any(cells)
        return repeats and not table.numeric[place] and not all(map(_FILE_NAME.fullmatch, cells))

    for found in (
        [place for place in free if LABEL_NAME.fullmatch(table.names[place])],
        list(filter(is_classes, free)),
    ):
        if len(found) == 1:
            return found[0]
        if found:
            titles = " or ".join(map(table.title, found))
            raise ValueError(f"its labels could be in column {titles}; choose one with --label")
    titles = shortened([table.title(place) for place in free])
    raise ValueError(f"it has no column named 'labels', or of words that repeat; choose one of {titles} with --label")


def is_id(name: str) -> bool:
    return bool(_INDEX_NAME.fullmatch(name))


def _is_feature(table: Table, place: int, lenient: bool) -> bool:
    """A name alone never makes a column an index: its values must be whole numbers too."""
    name, values = table.names[place], numbers.values_of(table.sample[place], table.decimal_commas)
    if LABEL_NAME.fullmatch(name):
        return False
    if not len(values := values[np.isfinite(values)]) or (values % 1).any():
        return True
    steps, enough = np.diff(values), len(values) >= _LEAST_ROWS_TO_DOUBT
    counts, distinct = len(values) > 2 and bool((steps == 1).all()), len(set(values))
    unnamed_first = not name and place == 0 and sum(table.numeric) > 1
    maybe_index = unnamed_first or _MAYBE_INDEX_NAME.fullmatch(name)
    if is_id(name) or (maybe_index and counts and values[0] in (0, 1)):
        return False
    doubt = None
    if enough and sum(table.numeric) > 1 and not _AXIS_NAME.fullmatch(name):
        unique = distinct == len(values) and ((steps > 0).all() or (name and values.min() >= 1000))
        doubt = "an id" if counts or (maybe_index and unique and (name or values.max() < 10**8)) else None
    lone_y = name.lower() == "y" and "x" not in map(folded, table.names)
    if (_MAYBE_LABEL_NAME.fullmatch(name) or lone_y) and distinct <= min(_MOST_CODES, len(values) / 2):
        doubt = "a label"
    title = table.title(place)
    if doubt is not None and lenient:
        warnings.warn(f"column {title} is used as a feature; if it is {doubt}, drop it first", stacklevel=2)
    elif doubt is not None:
        raise ValueError(
            f"column {title} may be {doubt} or a feature; leave it out with --ignore {title}"
            f"{f' or --label {title}' if doubt == 'a label' else ''}, or list the features with --columns"
        )
    return True
