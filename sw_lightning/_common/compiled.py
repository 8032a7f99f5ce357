"""How loops are compiled by Numba. Import this only where one is about to run, as Numba is slow to import."""

from collections.abc import Callable
from typing import Any

import numba

# Sums may be reordered so that they vectorise; NaN and infinity keep their meaning.
_FAST_SUMS = {"reassoc", "contract"}

inlined = numba.njit(inline="always")


def compiled(function: Callable[..., Any]) -> Any:
    """A function that Python calls. With no folder to write its cache to, it is compiled again in each process."""
    try:
        return numba.njit(nogil=True, cache=True, error_model="numpy")(function)
    except RuntimeError:
        return numba.njit(nogil=True, error_model="numpy")(function)


def inner(function: Callable[..., Any], **options: object) -> Any:
    """A function that only compiled code calls. It allocates nothing, so its arrays' references need no counting."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, **options)(
        function
    )


def inner_sums(function: Callable[..., Any]) -> Any:
    return inner(function, fastmath=_FAST_SUMS)
