"""What the first rank says, and what Lightning is kept from saying."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lightning
from lightning.pytorch.utilities import rank_zero_only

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
    names_a_dead_rank = "terminated with code" in record.getMessage()
    return names_a_dead_rank or record.levelno > logging.INFO or not record.pathname.startswith(_LIGHTNING_FOLDER)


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
