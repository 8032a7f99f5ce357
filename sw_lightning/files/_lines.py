"""From a text file's bytes to its lines, and from lines to cells."""

import bz2
import csv
import gzip
import io
import lzma
import math
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

MAX_TABLE_BYTES = 200 * 10**6
"""The largest text table that is read into memory, after any decompression."""

SPACES = " "
"""As a separator, this stands for any run of spaces and tabs."""

_SAMPLE_BYTES = 2**24
_LONGEST_CELL_LINES = 200
# What Excel writes: Unicode, or the code page of a Western, Central European, Cyrillic or East Asian Windows.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1250", "cp1251", "cp932", "gb18030"]


def _open_zip(path: Path) -> IO[bytes]:
    archive = zipfile.ZipFile(path)
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX") and not name.endswith("/")]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names)} files, where one table is needed; unpack it")
    return archive.open(names[0])


OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


def _open(path: Path) -> IO[bytes]:
    opener = OPENERS.get(path.suffix.lower())
    return path.open("rb") if opener is None else opener(path)


def find_encoding(path: Path, given: str | None, limited: bool) -> str:
    most = MAX_TABLE_BYTES if limited else _SAMPLE_BYTES
    too_large = ValueError(
        f"it is past the limit of {MAX_TABLE_BYTES // 10**6} MB for tables; save it as .npy or Parquet"
    )
    if limited and path.stat().st_size > most:
        raise too_large
    with _open(path) as file:
        data = file.read(most + 4)
    if len(data) > most:
        if limited:
            raise too_large
        data = data.rstrip(bytes(range(128, 256)))  # a character that was cut in two
    if given is not None:
        return given
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    if not matches:
        raise ValueError("it is not text in an encoding that can be recognised; name it with --encoding")
    # Tables hold too few words for the library's ranking to outweigh being valid UTF-8.
    return "utf_8" if any("utf_8" in match.could_be_from_charset for match in matches) else matches[0].encoding


def numbered_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    try:
        with io.TextIOWrapper(_open(path), encoding) as text:
            for number, line in enumerate(text, 1):
                yield number, line.rstrip("\n").removeprefix("\ufeff")
    except UnicodeError as error:
        raise ValueError(f"it is not {encoding} text ({error}); name its encoding with --encoding") from error
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is unknown; give one such as utf-8, utf-16 or cp1252") from error


def plain_cells(line: str, separator: str) -> list[str]:
    return re.split(r"[ \t]+", line.strip(" \t")) if separator == SPACES else line.split(separator)


def quoted_cells(text: str, separator: str) -> list[str] | None:
    """The cells of one record, if its quotes are in order, as Excel doubles them or as R escapes them."""
    text = text.strip(" \t") if separator == SPACES else text
    for escape in (None, "\\"):
        try:
            (cells,) = csv.reader([text], delimiter=separator, skipinitialspace=True, strict=True, escapechar=escape)
        except (csv.Error, ValueError):
            continue
        return cells
    return None


def cells_of(line: str, separator: str) -> list[str]:
    return ('"' in line and quoted_cells(line, separator)) or plain_cells(line, separator)


def records(lines: Iterable[tuple[int, str]], separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line number and cells.

    A quote that does not close on its line opens a cell of several lines, unless that line and the next are whole rows
    as they stand. Then it is part of a word, as in files of word vectors.
    """
    rest = iter(lines)
    following = next(rest, None)
    while following is not None:
        (number, line), following = following, next(rest, None)
        if '"' not in line:
            yield number, plain_cells(line, separator)
            continue
        cells, plain = quoted_cells(line, separator), plain_cells(line, separator)
        stands_alone = following is None or len(plain_cells(following[1], separator)) >= width
        if len(plain) == width and (stands_alone if cells is None else len(cells) != width):
            cells = plain
        taken: list[tuple[int, str]] = []
        while cells is None and following is not None and len(taken) < _LONGEST_CELL_LINES:
            taken.append(following)
            line, following = f"{line}\n{following[1]}", next(rest, None)
            cells = quoted_cells(line, separator)
        if cells is None:  # the quote never closes, so the lines that were taken are rows after all
            rest = chain(taken, [] if following is None else [following], rest)
            cells, following = plain, next(rest, None)
        yield number, cells


def standard_records(lines: Iterable[tuple[int, str]], separator: str) -> Iterator[tuple[int, list[str]]]:
    """``records`` for a file that quotes as RFC 4180 says, with no guesses."""
    taken: list[int] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            taken.append(number)
            yield line + "\n"

    try:
        for cells in csv.reader(texts(), delimiter=separator, skipinitialspace=True, strict=True):
            yield taken[0], cells
            taken.clear()
    except csv.Error as error:
        raise ValueError(f"the quotes from line {taken[0]} on are not in order ({error}); mend them") from error
