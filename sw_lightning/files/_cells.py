"""The cells of a table: which are numbers, their values, and labels as people save them."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pandas as pd

_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "<na>")
USUAL_MISSING = frozenset(("", "NA", "N/A", "null", "nan", "NaN"))
_JUDGED_CELLS = 200
_LEAST_SPELT_ROWS = 4
_LEAST_SPELT_FRACTION = 0.02
_TRUTHS = {"true": "1", "false": "0"}
_PLAIN = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|inf(inity)?)", re.IGNORECASE)
# Money, per cent and grouped digits. They mark a column as numbers, so that it is refused rather than left out.
_DRESSED = re.compile(r"[-+(]?[$€£¥]?\s?\d+([.,'\s]\d{3})*([.,]\d+)?\s?[$€£¥%]?[-)]?")
# Whole numbers with a mark between thousands, by whether the table has decimal commas.
_GROUPED = [re.compile(rf"[-+]?[1-9]\d{{0,2}}([{mark}'\s]\d{{3}})+") for mark in ",."]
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
    return cell.strip().lower() in _MISSING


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
    if "," not in "".join(cells):
        return False
    cells = list(map(tidied, cells))
    with_comma = [cell for cell in cells if "," in cell and _PLAIN.fullmatch(cell)]
    if not all(map(_GROUPED[False].fullmatch, with_comma)):
        return True
    # 1,234 could be either, unless another cell shows which mark is the decimal one.
    with_point = [cell for cell in cells if "." in cell and _PLAIN.fullmatch(cell)]
    has_millions = any(cell.count(",") > 1 and _GROUPED[False].fullmatch(cell) for cell in cells)
    if not with_comma or has_millions or (separator != ";" and not all(map(_GROUPED[True].fullmatch, with_point))):
        return False
    if separator != ";" or with_point:
        raise ValueError(f"the comma in {with_comma[0]!r} may mark decimals or thousands; save plain numbers")
    return True


def value_of(cell: str, decimal_commas: bool) -> float:
    """NaN for anything that is not plainly one number. Beside decimal commas, a point marks thousands."""
    cell = _TRUTHS.get(cell.strip().lower()) or tidied(cell)
    if _GROUPED[decimal_commas].fullmatch(cell):
        cell = re.sub(r"[^-\d]", "", cell)
    if not _PLAIN.fullmatch(cell) or ("." if decimal_commas else ",") in cell:
        return np.nan
    return float(cell.replace(",", "."))


def values_of(cells: Sequence[str], decimal_commas: bool) -> np.ndarray:
    if not decimal_commas and "_" not in "".join(cells):  # Python would read 1_2 as 12
        for plain in (cells, (cell if cell not in USUAL_MISSING else "nan" for cell in cells)):
            with suppress(ValueError):
                return np.fromiter(map(float, plain), float, len(cells))
    return np.array([value_of(cell, decimal_commas) for cell in cells], float)


def number_in(cell: str) -> float:
    """``value_of`` a cell whose table is not known."""
    return value_of(cell, "," in cell)


def texts_of(column: pd.Series) -> list[str]:
    """A column's cells as text. A missing value is empty."""
    cells = ["" if absent else str(cell) for cell, absent in zip(column.tolist(), column.isna().tolist(), strict=True)]
    is_parsed = column.dtype.kind == "f" and "separator" in column.attrs
    return [cell.removesuffix(".0") for cell in cells] if is_parsed else cells


def cells_of(column: pd.Series) -> list[str]:
    """``texts_of``, as names of classes. A text file spells a missing value as NA, and a DataFrame's "NA" is a word."""
    cells = texts_of(column)
    is_numeric = holds_numbers(column)
    if not (is_numeric or "separator" in column.attrs):
        return cells
    spelt = {cell: "" for cell in set(cells) if is_missing(cell) and (is_numeric or cell.strip().lower() != "none")}
    if is_numeric and not column.attrs.get("decimal_commas"):
        spelt |= {cell: cell.replace(",", "") for cell in set(cells) if _GROUPED[False].fullmatch(cell.strip())}
    return [spelt.get(cell, cell) for cell in cells]


def numbers_of(column: pd.Series) -> np.ndarray:
    """A column as float64, with NaN for all that is no number."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    decimal_commas = column.attrs.get("decimal_commas", False)
    if decimal_commas:  # a part of the column may have been converted already
        column = column.map(lambda cell: cell if isinstance(cell, str) else str(cell).replace(".", ","))
    return values_of(texts_of(column), decimal_commas)


def holds_numbers(column: pd.Series) -> bool:
    """Judged by its first values, however many missing ones come before those."""
    if column.dtype.kind in "biuf":
        return bool(column.notna().any())
    if column.dtype != object and not isinstance(column.dtype, pd.StringDtype):
        return False
    present = (str(cell) for cell in column.to_numpy() if not is_missing(str(cell)))
    return is_numeric_column(islice(present, _JUDGED_CELLS))


def common_spellings(counts: Mapping[str, int], key: Callable[[str], str]) -> set[str]:
    """Those that share their ``key`` with another, where both are too common to be slips, as "AA" and "Aa" may be."""
    groups = defaultdict(list)
    for spelling in counts:
        groups[key(spelling)].append(spelling)
    found = set()
    for spellings in groups.values():
        least = max(_LEAST_SPELT_ROWS, _LEAST_SPELT_FRACTION * sum(counts[one] for one in spellings))
        if len(common := [one for one in spellings if counts[one] >= least]) > 1:
            found.update(common)
    return found


def tidy_labels(labels: np.ndarray, count: int) -> np.ndarray:
    """One label for each of ``count`` rows. Text is stripped, and is in lower case unless case tells classes apart.

    Raises:
        ValueError: If their shape is neither (count,) nor (count, 1).
    """
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"its labels have shape {labels.shape}, but there are {count:,} rows; give one label a row")
    labels = labels.reshape(count)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8")
    if labels.dtype.kind != "U":
        return labels
    names, codes = np.unique(labels, return_inverse=True)
    stripped = np.array([unicodedata.normalize("NFKC", name).strip() for name in names])
    distinct = common_spellings(Counter(stripped[codes].tolist()), str.lower)
    return np.array([name if name in distinct else name.lower() for name in stripped])[codes]


def plain_labels(labels: np.ndarray) -> np.ndarray:
    """Whole numbers as integers, however they were saved."""
    missing = labels == "" if labels.dtype.kind == "U" else labels != labels
    if missing.any():
        raise ValueError(f"row {missing.argmax()} (counted from 0) has no label; fill it in, or remove the row")
    if labels.dtype.kind == "U" and all(label.lstrip("-").removesuffix(".0").isdecimal() for label in set(labels)):
        labels = labels.astype(float) if np.char.str_len(labels).max() < 16 else labels
    if labels.dtype.kind == "f" and not (labels % 1).any():
        return labels.astype(np.int64)
    return labels
