"""Settings as dataclasses whose fields are also flags. Nothing here imports torch, so a command's help is quick."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

Settings = TypeVar("Settings")


def flag(default: Any, help: str, **parsing: Any) -> Any:
    """A field that is also a flag. ``parsing`` goes to ``add_argument``, where the field's type says too little."""
    return field(default=default, metadata={"help": help, **parsing})


def values_of(settings: Any) -> dict[str, Any]:
    return {setting.name: getattr(settings, setting.name) for setting in fields(settings)}


def converted(settings: Any, kind: type[Settings], **changes: Any) -> Settings:
    """A ``kind`` of settings, with the values of those fields that ``settings`` has too."""
    names = {setting.name for setting in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in values_of(settings).items() if name in names} | changes)


@dataclass(kw_only=True, eq=False, repr=False)
class ColumnChoice:
    """What settles any doubt about a table. A column is given by its name, or by its number counted from 1.

    Attributes:
        columns: The features, in this order. A pattern such as "PC*" stands for all that match it.
        ignore: Columns to leave out.
        label: The column of labels.
        encoding: A text file's. None recognises UTF-8, UTF-16 and the common Windows code pages.
        header: Whether a first row of numbers names the columns. None decides, or refuses if that is in doubt.
        use_lines: The lines of text files to read, as in "1-101" or "103-". "may.csv=1-101" holds for that file alone.
        missing: Codes for a missing value, as in -9999, or "chol=0" for one column. A mapping may give a column's.
        kinds: Kinds that replace the inferred ones, as in "zip=category" or ``{"zip": "category"}``. They are real,
            non-negative, count, integer and boolean, which are features, and category, time, text and id. "none"
            infers no kinds, so that outputs are neither rounded nor bounded, and a generator draws only features.
            Only the estimators and ``compare`` read this and ``missing``.
    """

    columns: Sequence[str | int] | None = flag(
        None, "a table's features, by name, number or pattern, as 'PC*'", nargs="+"
    )
    ignore: Sequence[str | int] | None = flag(None, "columns to leave out", nargs="+")
    label: str | int | None = flag(None, "the column of labels", type=None)
    encoding: str | None = flag(None, "a text table's, such as cp1252; by default it is recognised")
    header: bool | None = flag(None, "whether a first row of numbers names the columns")
    use_lines: Sequence[str] | None = flag(None, "the lines of a text table to read, as 1-101 or a.csv=9-", nargs="+")
    missing: Sequence[str | float] | Mapping[str, object] | None = flag(
        None, "codes for a missing value, as -9999, or chol=0 for one column", nargs="+"
    )
    kinds: Sequence[str] | Mapping[str, str] | None = flag(
        None,
        "columns' kinds in place of the inferred ones, as zip=category: "
        "real, non-negative, count, integer, boolean, category, time, text or id",
        nargs="+",
    )


def as_settings(given: object) -> list[str]:
    """One value, several, or a mapping, as a flag's texts of the form [NAME=]VALUE."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        return [f"{name}={value}" for name, values in given.items() for value in as_settings(values)]
    if isinstance(given, list | tuple | set):
        return list(map(str, given))
    return [str(given)]


def named_settings(given: object) -> list[tuple[str, str]]:
    """``as_settings``, as pairs of a name, which may be empty, and a value."""
    return [setting.rpartition("=")[::2] for setting in as_settings(given)]


def listed(given: Sequence[str | int] | str | int | None, names: Sequence[str] = ()) -> list[str]:
    """One name or several, which may also be typed with commas between them."""
    if given is None:
        return []
    known = set(names)
    items = map(str, [given] if isinstance(given, str | int) else given)
    return [part for item in items for part in ([item] if item in known else item.split(",")) if part.strip()]
