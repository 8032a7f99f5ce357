"""The one warning for a fast path that does not work here."""

import warnings

from sw_lightning._common.paths import first_line


def warn_of_fallback(what: str, error: Exception) -> None:
    cause = f"{type(error).__name__}: {first_line(error)}"
    warnings.warn(f"{what} cannot be used here ({cause}), so a slower, portable path takes over.", stacklevel=3)
