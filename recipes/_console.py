"""What a recipe shows on the terminal: its own messages, and one line for an error."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lightning
from lightning.pytorch.utilities import rank_zero_only

from sw_lightning.modules import DivergenceError

_LIGHTNING_FOLDER = str(Path(lightning.__file__).parent)
_LIGHTNING_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
# Internal to Lightning and torch, or about settings that the recipes choose on purpose.
_UNHELPFUL_WARNINGS = (
    ".*isinstance.treespec, LeafSpec.*",
    ".*there was no current CUDA context.*",
    ".*GPU available but not used.*",
    ".*`srun` command.*",
)


def is_first_rank() -> bool:
    return getattr(rank_zero_only, "rank", 0) == 0


def say(message: str) -> None:
    if is_first_rank():
        print(message, flush=True)


def _is_ours_or_serious(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO or not record.pathname.startswith(_LIGHTNING_FOLDER)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    handlers = [handler for name in _LIGHTNING_LOGGERS for handler in logging.getLogger(name).handlers]
    for handler in handlers:
        handler.addFilter(_is_ours_or_serious)
    try:
        with warnings.catch_warnings():
            for message in _UNHELPFUL_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(_is_ours_or_serious)


@contextmanager
def console() -> Iterator[None]:
    logging.getLogger("sw_lightning").disabled = not is_first_rank()
    try:
        with quiet_lightning():
            yield
    except (ValueError, OSError, DivergenceError) as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        raise SystemExit(1) from error
    except KeyboardInterrupt:
        raise SystemExit(130) from None
