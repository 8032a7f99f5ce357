"""A DataFrame gives the same result as its file."""

import numpy as np
import pandas as pd
import pytest
import torch

from sw_lightning import GaussianMap, c2st
from sw_lightning.files import ColumnChoice, read_rows
from sw_lightning.tables import Schema

NAMES = ["height", "weight", "pulse"]


def people(shift=0, count=120):
    return pd.DataFrame(np.random.default_rng(shift).normal(np.add([170, 70, 65], shift), 9, (count, 3)), columns=NAMES)


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.assign(id=frame.index, note="fine"),
        lambda frame: frame.assign(tall=frame.height > 170, label=1.5),
        lambda frame: frame.assign(visits=frame.pulse.round()).convert_dtypes(),
        lambda frame: frame.assign(typed=frame.pulse.round(2).astype(str), empty=np.nan),
        lambda frame: frame.assign(site=pd.Categorical(["a", "b"] * 60), day=pd.Timestamp("2020-01-01")),
    ],
)
def test_a_frame_is_read_as_its_file(change):
    (frame := change(people())).to_csv("a.csv", index=False)
    ours, files = read_rows(frame), read_rows("a.csv")
    assert ours.columns == files.columns and torch.equal(ours.points, files.points)


def test_columns_are_matched_by_name():
    x, y, other = people(), people(20), ["pulse", "height", "weight"]
    right = GaussianMap(x.to_numpy(), y.to_numpy())(x.to_numpy())
    assert torch.equal(GaussianMap(x, y[other])(x[other].rename(columns=str.upper).assign(note="a")), right)
    assert c2st(x, y[other]) == c2st(x.to_numpy(), y.to_numpy())
    with pytest.raises(ValueError, match="lacks the model's columns pulse"):
        GaussianMap(x, y)(x.rename(columns={"pulse": "rate"}))
    with pytest.raises(ValueError, match="do not match.*to_numpy"):
        GaussianMap(x, y.add_prefix("b_"))


def test_a_doubtful_column_is_refused_only_where_there_is_a_choice_to_settle_it():
    frame = people().assign(group=[0, 1] * 60)
    with pytest.warns(UserWarning, match="group is used as a feature"):
        assert len(read_rows(frame).columns) == 4
    with pytest.raises(ValueError, match="--ignore group"):
        read_rows(frame, ColumnChoice())


def test_rows_go_back_where_they_came_from():
    frame = people().assign(note="a", weight=70).astype({"pulse": "float32"})[["pulse", "note", "weight", "height"]]
    frame.index, schema = frame.index[::-1] // 2, Schema(3, NAMES)
    expected = frame.assign(pulse=frame.pulse + 2, weight=71.0)
    encoded = schema.encode(frame)
    pd.testing.assert_frame_equal(schema.decode(encoded.points + torch.arange(3), encoded, frame), expected)
    with pytest.raises(ValueError, match="row 1 has nothing in column height"):
        schema.encode(frame.assign(height=np.nan))
