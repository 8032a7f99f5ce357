"""Progress bars for long work outside a Trainer's steps. They are hidden unless a caller asks for them."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")
_is_shown = ContextVar("is_shown", default=False)


@contextmanager
def showing_progress(wanted: bool) -> Iterator[None]:
    """Bars are shown inside the block if it, or a block around it, wants them."""
    token = _is_shown.set(wanted or _is_shown.get())
    try:
        yield
    finally:
        _is_shown.reset(token)


def bar(name: str, items: Iterable[Any] | None = None, **settings: Any) -> Any:
    """A log file gets a line every two seconds, where a terminal is redrawn five times a second."""
    form: dict[str, Any] = {"mininterval": 0.2} if sys.stderr.isatty() else {"mininterval": 2, "position": 0}
    return tqdm(items, name, disable=not _is_shown.get(), **form, **settings)


def tracked(name: str, items: Iterable[T], total: int | None = None) -> Iterable[T]:
    return bar(name, items, total=total, leave=False) if _is_shown.get() else items
