"""Values that were read rightly, and are probably no measurements."""

import logging
import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sw_lightning.files._columns import shortened

_LEAST_ROWS, _LEAST_VALUES, _JUDGED_ROWS, _LONG_CODE_GAP = 8, 20, 2000, 2
_LONG_CODE, _SHORT_CODE = re.compile(r"-?9{3,}(\.9+)?|-99"), re.compile(r"0|-1|-9|99")
_log = logging.getLogger("sw_lightning")


def refuse_a_total(points: Tensor, last_line: int | None) -> None:
    """A last row that is the sum of the others, and is far from them, was added by a spreadsheet."""
    if len(points) <= _LEAST_ROWS:
        return
    given = ~points[-1].isnan()
    last, sums = points[-1, given].double(), points[:-1].nansum(0, dtype=torch.float64)[given]
    if (
        torch.allclose(sums, last, rtol=1e-4, atol=0)
        and (last.abs() > 3 * points[:-1, given].nan_to_num().abs()).all(0).any()
    ):
        ways = "--use-lines" if last_line is None else f"--use-lines 1-{last_line - 1}, or keep it with 1-{last_line}"
        raise ValueError(
            f"its last row is the total of the others, and no measurement; remove it, or skip it with {ways}"
        )


def warn_of_codes(points: Tensor, names: Sequence[str], title: str) -> None:
    """Warn of a value such as -9999 or 0 that stands apart at the end of a column of ``points`` (n, d), as codes do."""
    for ends in ranges_of(points):
        for place, text in enumerate(f"{end:.7g}" for end in ends.tolist()):
            if not (is_long := _LONG_CODE.fullmatch(text)) and not _SHORT_CODE.fullmatch(text):
                continue
            code, rest = ends[place], points[:: -(-len(points) // _JUDGED_ROWS), place]
            if len(rest := rest[(rest != code) & ~rest.isnan()]) < _LEAST_ROWS:
                continue
            gap, (low, high) = (rest - code).abs().min(), rest.quantile(torch.tensor([0.25, 0.75]).to(rest))
            stands_apart = gap > high - low > 0 and len(rest.unique()) > _LEAST_VALUES
            if stands_apart or (is_long and gap > _LONG_CODE_GAP * (rest.max() - rest.min())):
                _log.warning(
                    f"{title}: column {names[place]} holds {text} in {int((points[:, place] == code).sum()):,} row(s), "
                    f"far from its other values. If that is a code for a gap, give --missing {names[place]}={text}."
                )


class FarRows:
    """Counts the rows that lie further outside the ``ranges`` (2, d) that training saw than those are wide."""

    def __init__(self, ranges: Tensor | None, names: Sequence[str]) -> None:
        self._ranges, self._names, self._rows, self._columns = ranges, names, 0, np.zeros(len(names), bool)

    def see(self, rows: np.ndarray) -> None:
        if self._ranges is None or rows.shape[1:] != self._columns.shape:
            return
        low, high = self._ranges.cpu().numpy()
        width = np.where(high > low, high - low, np.fmax.reduce(high - low))
        far = (rows < low - width) | (rows > high + width)
        self._rows, self._columns = self._rows + int(far.any(1).sum()), self._columns | far.any(0)

    def warn(self) -> None:
        if self._rows:
            names = shortened([name for name, far in zip(self._names, self._columns, strict=True) if far])
            _log.warning(
                f"{self._rows:,} row(s) lie far outside what the run was trained on, in column(s) {names}. Their "
                "results are guesses. Check the units, and name any code for a gap with --missing."
            )


def ranges_of(points: Tensor) -> Tensor:
    """The least and the greatest value in each column of ``points`` (n, d), gaps aside, shape (2, d)."""
    return torch.from_numpy(np.stack([end.reduce(points.numpy(), axis=0) for end in (np.fmin, np.fmax)]))
