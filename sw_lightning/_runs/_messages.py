"""What the first rank says, and what Lightning is kept from saying."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from lightning_utilities.core.rank_zero import rank_zero_only

_LIGHTNING_FOLDER = str(Path(str(getattr(find_spec("lightning"), "origin", ""))).parent)  # importing it takes seconds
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
    """Commands print what is logged here. In a program, its own logging decides."""
    if is_first_rank():
        logging.getLogger("sw_lightning").info(message)


@contextmanager
def quiet_lightning(ours_too: bool = False) -> Iterator[None]:
    def is_wanted(record: logging.LogRecord) -> bool:
        is_serious = record.levelno > logging.INFO or "terminated with code" in record.getMessage()
        is_chatter = record.name.startswith(_LIGHTNING_LOGGERS) and ours_too
        return is_serious or not (is_chatter or record.pathname.startswith(_LIGHTNING_FOLDER))

    handlers = [handler for name in ("", *_LIGHTNING_LOGGERS) for handler in logging.getLogger(name).handlers]
    for handler in handlers:
        handler.addFilter(is_wanted)
    try:
        with warnings.catch_warnings():
            for message in _UNHELPFUL_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_wanted)
