"""Values that were read rightly, and are probably no measurements."""

import logging
import re
from collections.abc import Sequence

import torch
from torch import Tensor

_LEAST_SUMMED_ROWS, _CODE_GAP = 8, 2
_CODE = re.compile(r"-?9{3,}(\.9+)?|-99")
_log = logging.getLogger("sw_lightning")


def refuse_a_total(points: Tensor) -> None:
    """A last row that is the sum of the others, and is far from them, was added by a spreadsheet."""
    if len(points) <= _LEAST_SUMMED_ROWS:
        return
    last, rest = points[-1], points[:-1]
    is_sum = torch.allclose(rest.sum(0, dtype=torch.float64), last.double(), rtol=1e-4, atol=0)
    if is_sum and (last.abs() > 3 * rest.abs().amax(0)).any():
        raise ValueError("its last row is the total of the others, and no measurement; remove it")


def warn_of_codes(points: Tensor, names: Sequence[str], title: str) -> None:
    """Warn of a value such as -9999 at the far end of a column of ``points`` (n, d), which likely stands for a gap."""
    for ends in points.aminmax(dim=0):
        for place in (ends.abs() >= 99).nonzero()[:, 0].tolist():
            code, column = ends[place], points[:, place]
            if not _CODE.fullmatch(text := f"{code:.7g}") or len(rest := column[column != code]) < _LEAST_SUMMED_ROWS:
                continue
            if (rest - code).abs().min() > _CODE_GAP * (rest.max() - rest.min()):
                _log.warning(
                    f"{title}: column {names[place]} holds {text} in {len(column) - len(rest):,} row(s), far from its "
                    "other values. If that is a code for a gap, it hides everything else, so remove those rows."
                )
