"""Whether moved rows keep their class, and whether their batch can still be told."""

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_points, as_tensor
from sw_lightning._common.gaussians import column_units
from sw_lightning._common.random import derived_generator, sample_rows

_NEIGHBOURS = 15
_LEAST_ROWS = 10
_MOST_ROWS = 5000
_FOLDS = 5


def _labelled(rows: Array, classes: Array) -> tuple[Tensor, Tensor]:
    rows = as_points("rows", rows).cpu().float()
    classes = as_tensor(classes).cpu().float()
    if classes.shape != rows.shape[:1]:
        raise ValueError(f"there are {len(rows)} rows, and classes of shape {tuple(classes.shape)}; give one for each")
    index = sample_rows((~classes.isnan()).nonzero()[:, 0], _MOST_ROWS, derived_generator("identity"))
    return rows[index], classes[index].long()


def _votes(rows: Tensor, known: Tensor, classes: Tensor) -> Tensor:
    centre = known.mean(0)
    nearest = (
        torch.cdist(rows - centre, known - centre).topk(min(_NEIGHBOURS, (len(known) // 2) | 1), largest=False).indices
    )
    return classes[nearest].mode(1).values


def kept_share(moved: Array, classes: Array, target: Array, target_classes: Array) -> float | None:
    """*Kept*: the proportion of ``moved`` rows (n, d) whose 15 nearest ``target`` rows (m, d) vote for their own class.

    Classes are whole numbers, of shapes (n,) and (m,), with NaN for a missing value. Rows of a class that the target
    lacks are left out, and the result is None if that leaves none.
    """
    (x, own) = _labelled(moved, classes)
    (y, theirs) = _labelled(target, target_classes)
    if not (shared := torch.isin(own, theirs)).any():
        return None
    units = column_units(y).float()
    return (_votes(x[shared] / units, y / units, theirs) == own[shared]).float().mean().item()


def apart(x: Array, x_classes: Array, y: Array, y_classes: Array) -> float | None:
    """*Apart*: how often 15 nearest neighbours tell ``x`` (n, d) from ``y`` (m, d) within a class. 0.5 is best.

    Each class gives equally many rows of both, in five folds. It is None if no class has 10 rows in both.
    """
    (x, own) = _labelled(x, x_classes)
    (y, theirs) = _labelled(y, y_classes)
    right = []
    for label in own.unique():
        count = int(min((own == label).sum(), (theirs == label).sum()))
        if count >= _LEAST_ROWS:
            rows = torch.cat(
                [sample_rows(one, count, derived_generator("apart")) for one in (x[own == label], y[theirs == label])]
            )
            rows = rows / column_units(rows).float()
            side = torch.arange(2 * count) // count
            fold = torch.arange(2 * count) % count % _FOLDS
            right += [
                _votes(rows[fold == k], rows[fold != k], side[fold != k]) == side[fold == k] for k in range(_FOLDS)
            ]
    return torch.cat(right).float().mean().item() if right else None


def batch_share(rows: Array, batches: Array, known: Array | None = None) -> float:
    """The share of the variance of ``rows`` (n, d) that their ``batches`` (n,) explain, as the mean over the columns.

    What the features ``known`` (n, k) explain is taken out first. The share is adjusted for the number of batches, so
    that it is about 0 for batches that do not differ.
    """
    values = as_points("rows", rows).cpu().double().numpy()
    members = as_tensor(batches).cpu().numpy()[:, None] == np.unique(as_tensor(batches).cpu().numpy())
    base = np.column_stack([np.ones(len(values)), *([] if known is None else [as_tensor(known).cpu().numpy()])])
    values = values - values.mean(0)
    variances = []
    for design in (base, np.column_stack([base, members])):
        slopes, _, rank, _ = np.linalg.lstsq(design, values, rcond=1e-9)
        variances.append(np.square(values - design @ slopes).sum(0) / max(1, len(values) - rank))
    varies = variances[0] > 1e-12 * values.var(0)
    if varies.any():
        return float(np.mean(1 - variances[1][varies] / variances[0][varies]))
    return 0.0
