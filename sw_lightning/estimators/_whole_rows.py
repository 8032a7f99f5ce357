"""What a generator's report checks beyond the features' law: copies, and a table's other columns."""

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.random import derived_generator, sample_rows
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.files import Schema, drawn_classes
from sw_lightning.metrics import c2st, with_classes

_JUDGED_ROWS, _COMPARED_CELLS, _ROWS_AT_ONCE, _NEARER, _COPY_MARGIN = 1000, 2 * 10**7, 100, 1 / 3, 0.05


def checked_rows(data: CloudsDataModule, schema: Schema, outputs: Tensor) -> tuple[dict[str, float], list[str]]:
    """Figures for the summary, and sentences for the verdict."""
    parts, rng = [data.target.train, data.target.held_out, outputs], np.random.default_rng(0)
    classes = torch.empty(sum(map(len, parts)), 0)
    if schema.completion is not None and data.other_classes is not None:
        classes = torch.cat([*data.other_classes, torch.from_numpy(drawn_classes(schema.completion, outputs, rng))])
    train, held, made = with_classes(torch.cat(parts), list(classes.T.numpy())).split(list(map(len, parts)))
    found = {"copied": _copied_share(made, train), "copied_floor": _copied_share(held, train)}
    notes = [
        f"{found['copied']:.1%} of generated rows are copies or near copies of a training row, as are "
        f"{found['copied_floor']:.1%} of real held-out rows."
        + " The generator copies its training rows."
        * (found["copied"] > found["copied_floor"] + _COPY_MARGIN + len(held) ** -0.5)
    ]
    if not classes.shape[1] or (ours := c2st(made, held, features="columns")) is None:
        return found, notes
    # The baseline keeps the model's features, and draws each other column by itself.
    unrelated = classes.clone()
    unrelated[-len(made) :] = classes.gather(
        0, torch.from_numpy(rng.integers(len(train), size=(len(made), classes.shape[1])))
    )
    _, held, made = with_classes(torch.cat(parts), list(unrelated.T.numpy())).split(list(map(len, parts)))
    baseline = c2st(made, held, features="columns") or ours
    notes.append(
        f"The table above is of the numeric columns. Over all columns and gaps, C2ST is {ours}, and it would be "
        f"{baseline.value:.1%} if the other columns were drawn independently."
    )
    return found | {"c2st_all_columns": ours.value, "c2st_independent_columns": baseline.value}, notes


def _copied_share(rows: Tensor, training: Tensor) -> float:
    """A copy is three times as near to one training row as to any other (Yoon et al., 2023)."""
    training = (
        sample_rows(training, _COMPARED_CELLS // training.shape[1], derived_generator("copies")).unique(dim=0).double()
    )
    if len(training) < 2:
        return float((rows == training).all(1).float().mean())
    nearest = torch.cat(
        [
            torch.cdist(part.double(), training).topk(2, largest=False).values
            for part in rows[:_JUDGED_ROWS].split(_ROWS_AT_ONCE)
        ]
    )
    return float((nearest[:, 0] <= _NEARER * nearest[:, 1]).float().mean())
