"""Seeing that the moving cloud of an SW term loses rank or scale."""

import math
from typing import NamedTuple

from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning.callbacks._watch import pooled_rows
from sw_lightning.loss import LossRecord
from sw_lightning.slicers import AxesSlicer

_MOST_ROWS = 512
_LEAST_ROWS = 8
# An untrained network has any rank and scale, so a low figure counts only once it has had time to rise.
_FIRST_VERDICT = 100
_FIRST_EARLY_VERDICT = 400
_RISING = 1.1
_LOW_RANK = 0.5
_LOW_SCALE = 0.25
_LOW_SHARED_SCALE = 0.1


class Sighting(NamedTuple):
    """The moving cloud's effective dimension and standard deviation, over the target's, and its own deviation."""

    batch: int
    rank_ratio: float
    scale_ratio: float
    scale: float
    moves_both: bool
    uses_axes: bool


def sighting_of(record: LossRecord, batch: int) -> Sighting | None:
    """All ranks must call this. The clouds are cut to one size, since fewer rows seem to have fewer dimensions."""
    trained = group.gather_integers([record.x.requires_grad, record.y.requires_grad], record.x.device)
    x_moves, y_moves = map(any, zip(*trained, strict=True))
    clouds = (record.y, record.x) if y_moves and not x_moves else (record.x, record.y)
    rows = [group.global_sample(pooled_rows(cloud), _MOST_ROWS).float() for cloud in clouds]
    if (count := min(map(len, rows))) < _LEAST_ROWS:
        return None
    (rank, scale), (target_rank, target_scale) = (_rank_and_scale(cloud[:count]) for cloud in rows)
    if not (math.isfinite(rank + scale + target_rank) and target_scale > 0):
        return None
    uses_axes = isinstance(record.slicer, AxesSlicer)
    return Sighting(batch, rank / target_rank, scale / target_scale, scale, x_moves and y_moves, uses_axes)


def _rank_and_scale(rows: Tensor) -> tuple[float, float]:
    centred = rows - rows.mean(0)
    if not 0 < (size := centred.norm().item()) < math.inf:
        return 0.0, size
    centred = centred / size
    gram = centred @ centred.T if len(rows) < rows.shape[1] else centred.T @ centred
    return 1 / gram.square().sum().item(), size / rows.numel() ** 0.5


def collapse_message(seen: list[Sighting], has_ended: bool) -> str | None:
    """What is being lost, and what helps. None for a healthy run."""
    if not seen or (last := seen[-1]).batch < (_FIRST_VERDICT if has_ended else _FIRST_EARLY_VERDICT):
        return None
    earlier = [seen[0], *(one for one in seen if one.batch <= last.batch / 2)][-1]

    def is_low(now: float, before: float, limit: float) -> bool:
        return now < limit and (has_ended or now < _RISING * before)

    if last.moves_both:
        if last.scale >= _LOW_SHARED_SCALE * seen[0].scale:
            return None
        return (
            f"Both clouds have shrunk to {last.scale / seen[0].scale:.0%} of their first spread, which lowers the SW "
            "term without aligning them. Normalise the features before the term, or lower its weight."
        )
    if is_low(last.scale_ratio, earlier.scale_ratio, _LOW_SCALE):
        return (
            f"The moving cloud has collapsed to {last.scale_ratio:.0%} of its target's spread. "
            "Raise the SW term's weight, or lower what pulls against it, such as weight decay."
        )
    if not is_low(last.rank_ratio, earlier.rank_ratio, _LOW_RANK):
        return None
    found = f"The moving cloud has collapsed to {last.rank_ratio:.0%} of its target's effective dimension."
    if last.uses_axes:
        return f"{found} Raise the SW term's weight, train for longer, or give the cloud fewer dimensions."
    return f'{found} Random slices hardly see that; use SlicedWassersteinLoss(slicer="axes").'
