"""What a recipe shows on the terminal: its own messages, and one line for an error."""

import errno
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from sw_lightning._common.cores import sharing_cores
from sw_lightning._common.paths import first_line
from sw_lightning._runs._messages import is_first_rank, quiet_lightning
from sw_lightning.rates import DivergenceError

_OUT_OF_MEMORY = re.compile("can't allocate memory|not enough memory|out of memory|size calculation overflowed")
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_clean_up = ExitStack()


def at_exit(action: Callable[[], object]) -> None:
    """Do this when the recipe ends, however it ends."""
    _clean_up.callback(action)


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_first_rank():
            print(record.getMessage(), flush=True)


def _show_library_messages() -> None:
    logger = logging.getLogger("sw_lightning")
    handler = _Say()
    level = logger.level
    propagate = logger.propagate
    report_thread = threading.excepthook
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    # A logger's thread that meets a full disk raises again in the main one, which reports it.
    logger.propagate = False
    threading.excepthook = lambda hook: isinstance(hook.exc_value, OSError) or report_thread(hook)

    def restore() -> None:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        threading.excepthook = report_thread

    at_exit(restore)


def _one_line(error: Exception) -> str | None:
    if isinstance(error, OSError) and error.errno in _FULL_DISK:
        return (
            f"the disk is full ({error.strerror}). Earlier files and checkpoints are intact; "
            "free some space, and try again or --resume"
        )
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))):
        return f"this does not fit in memory ({first_line(error)[-160:]}); use a smaller batch, network or data set"
    if isinstance(error, ValueError | OSError | DivergenceError):
        return " ".join(str(error).splitlines())
    return None


@contextmanager
def console() -> Iterator[None]:
    try:
        with _clean_up, sharing_cores(), quiet_lightning():
            _show_library_messages()
            yield
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except Exception as error:
        if (line := _one_line(error)) is None:
            raise
        print(f"error: {line}", file=sys.stderr)
        raise SystemExit(1) from error
