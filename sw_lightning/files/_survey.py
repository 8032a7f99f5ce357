"""From the rows that were read to the ``Schema`` that a run stores."""

import logging
from collections.abc import Sequence

from sw_lightning.files._columns import ColumnChoice, as_settings
from sw_lightning.files._doubts import ranges_of
from sw_lightning.files._kinds import Column, feature_kinds, feature_names, kinds_as_text, limits_of
from sw_lightning.files._points import Sheet
from sw_lightning.files._schema import Schema


def surveyed(inputs: Sheet | None, outputs: Sheet, others: Sequence[Column], choice: ColumnChoice) -> Schema:
    """For a map from ``inputs`` to rows like ``outputs``. A generator has none, and keeps to the observed bounds."""
    points, kinds = outputs.rows.points.flatten(1), feature_kinds(outputs, choice)
    other_kinds, first = {column.name: column.kind for column in others}, (inputs or outputs).rows
    if is_inferred := outputs.table is not None and choice.infers_kinds:
        shown = dict(zip(feature_names(outputs), kinds, strict=True)) | other_kinds
        logging.getLogger("sw_lightning").info(kinds_as_text(shown))
    return Schema(
        points.shape[1],
        first.columns,
        key=first.key,
        kinds=kinds,
        other_kinds=other_kinds,
        missing=as_settings(choice.missing),
        limits=limits_of(points, kinds, observed=inputs is None and is_inferred),
        ranges=None if inputs is None else ranges_of(inputs.rows.points.flatten(1)),
    )
