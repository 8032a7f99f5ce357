"""Which cells are numbers, and their values."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "<na>")
_USUAL_GAPS = frozenset(("", "NA", "N/A", "null"))
_TRUTHS = {"true": "1", "false": "0"}
_PLAIN = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|inf(inity)?)", re.IGNORECASE)
# Money, per cent and grouped digits. They mark a column as numbers, so that it is refused rather than left out.
_DRESSED = re.compile(r"[-+(]?[$€£¥]?\s?\d+([.,'\s]\d{3})*([.,]\d+)?\s?[$€£¥%]?[-)]?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GROUPED_WITH_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2}([.,'\s])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")
_ACCOUNTANTS_MINUS = re.compile(r"\((\d[\d.,]*[.,]\d+)\)|(\d[\d.,]*[.,]\d+)-")
_TYPESET = {ord("\N{MINUS SIGN}"): ord("-")} | {full_width: full_width - 0xFEE0 for full_width in range(0xFF01, 0xFF5F)}
SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0_]+[!?])\s*")


def tidied(cell: str) -> str:
    """Without the typesetting that can mean only one thing."""
    cell = cell.strip().translate(_TYPESET)
    if negative := _ACCOUNTANTS_MINUS.fullmatch(cell):
        cell = f"-{negative[1] or negative[2]}"
    if grouped := _GROUPED_WITH_DECIMALS.fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    return cell


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_truth(cell: str) -> bool:
    return cell.strip().lower() in _TRUTHS


def is_whole(cell: str) -> bool:
    return re.fullmatch(r"[-+]?\d+", tidied(cell)) is not None


def looks_numeric(cell: str) -> bool:
    cell = tidied(cell)
    return bool(_PLAIN.fullmatch(cell) or _DRESSED.fullmatch(cell)) or is_truth(cell)


def is_numeric_column(cells: Iterable[str]) -> bool:
    found = [looks_numeric(cell) for cell in cells if not is_missing(cell)]
    return bool(found) and sum(found) >= len(found) / 2


def has_decimal_commas(cells: Sequence[str], separator: str) -> bool:
    with_comma = [cell for cell in map(tidied, cells) if "," in cell and _PLAIN.fullmatch(cell)]
    with_point = any("." in cell and _PLAIN.fullmatch(tidied(cell)) for cell in cells)
    if with_comma and (separator != ";" or with_point) and all(map(_GROUPED.fullmatch, with_comma)):
        raise ValueError(f"the comma in {with_comma[0]!r} may mark decimals or thousands; save plain numbers")
    return bool(with_comma)


def value_of(cell: str, decimal_commas: bool) -> float:
    """NaN for anything that is not plainly one number. Beside decimal commas, a point could mark thousands."""
    cell = _TRUTHS.get(cell.strip().lower()) or tidied(cell)
    if not _PLAIN.fullmatch(cell) or ("." if decimal_commas else ",") in cell:
        return np.nan
    return float(cell.replace(",", "."))


def values_of(cells: Sequence[str], decimal_commas: bool) -> np.ndarray:
    if not decimal_commas and "_" not in "".join(cells):  # Python would read 1_2 as 12
        for plain in (cells, (cell if cell not in _USUAL_GAPS else "nan" for cell in cells)):
            with suppress(ValueError):
                return np.fromiter(map(float, plain), float, len(cells))
    return np.array([value_of(cell, decimal_commas) for cell in cells], float)


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def number_in(cell: str) -> float:
    """``value_of`` a cell whose table is not known."""
    return value_of(cell, "," in cell)


def class_key(cell: str) -> str:
    """Equal for two spellings of one class, such as "Lab A" and "lab a ", or "1" and "1.0". A gap's is empty."""
    key = folded(cell)
    if key in MISSING and key != "none":  # "none" is a real class, as of a treatment
        return ""
    return repr(number_in(key)) if len(key) < 16 and np.isfinite(number_in(key)) else key
