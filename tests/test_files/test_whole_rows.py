"""No row is lost, and no cell but the features is changed."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sw_lightning import compare
from sw_lightning.files import ColumnChoice, _tables, read_points
from sw_lightning.tables import Schema, move_file

RNG, ROW = np.random.default_rng(0), np.arange(300)
PLAIN = pd.DataFrame(
    {"sample": [f"s{i}" for i in ROW], "a": 50 + RNG.normal(size=300), "b": RNG.normal(size=300)}
).round(3)
NOTES = [
    'said "no", twice',
    "Flat 2\n12 High St, Leeds, UK",
    "a\n" * 8 + "b",
    "11; 4; 27; 9",
    "11|4|27|9",
    "# 5",
    "x\ty",
    "é",
]


def doubled(source, output):
    return move_file(source, Path(output), lambda rows: 2 * rows.points, Schema(2, ["a", "b"]), ColumnChoice(), True)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from(NOTES), min_size=1, max_size=3),
    st.sampled_from([{"sep": ","}, {"sep": "\t"}, {"sep": ";", "decimal": ","}, {"sep": "|"}]),
    st.permutations(["note", "a", "b", "late", "sample"]),
    st.sampled_from([0, 1, 100]),
    st.sampled_from([5, 300]),
)
def test_random_tables_come_back_whole(notes, dialect, order, gaps, count):
    frame = PLAIN.assign(note=np.resize(notes, 300), late=np.where(gaps > ROW, np.nan, 1.5))[order][:count]
    frame.to_csv("in.csv", index=False, **dialect)
    assert doubled("in.csv", "out.csv") == count
    pd.testing.assert_frame_equal(pd.read_csv("out.csv", **dialect), frame.assign(a=2 * frame.a, b=2 * frame.b))


def test_first_rows_with_gaps_are_read_or_refused():
    PLAIN.assign(**dict.fromkeys("pqr", np.where(ROW < 100, np.nan, 1.5))).to_csv("late.csv", index=False)
    assert len(read_points("late.csv", columns=["a", "b"])) == 300
    PLAIN.assign(a=PLAIN.a.mask(ROW < 50), b=PLAIN.b.mask(ROW < 50)).to_csv("gaps.csv", index=False)
    with pytest.raises(ValueError, match="line 2 has nothing in column a"):
        read_points("gaps.csv")


def test_lines_that_are_no_rows_are_counted_or_refused(caplog):
    text, path = PLAIN.to_csv(index=False), Path("t.csv")
    path.write_text(f"A title\n\n{text}\n# the end\n")
    with caplog.at_level(logging.INFO, "sw_lightning"):
        assert len(read_points(path)) == 300 and "left out 4 empty" in caplog.text and "1, 2, 304, 305" in caplog.text
    for below, cause in [
        ("\nsample,2023,2024\nx,1,2\n", "second table"),
        (f"All,{PLAIN.a.sum()},{PLAIN.b.sum()}", "total"),
    ]:
        path.write_text(text + below)
        with pytest.raises(ValueError, match=cause):
            read_points(path)


@pytest.mark.parametrize("tail", ["", "\nlast,1,2\n", '"a, b",1,2\n', "# 7,1,2\n"])
def test_a_large_file_reads_as_a_small_one(tail, monkeypatch):
    Path("t.csv").write_text("A title\n" + PLAIN.to_csv(index=False) + tail)
    expected = read_points("t.csv")
    monkeypatch.setattr(_tables, "_CHUNK_CELLS", 90)
    assert read_points("t.csv").equal(expected) and len(expected) == 300 + bool(tail)


def test_parquet_keeps_its_index_and_its_types():
    frame = PLAIN.sample(frac=1, random_state=0).assign(
        a=pd.array(ROW, "Int64"),
        b=lambda table: table.b.astype("float32"),
        ids=pd.array([None if i % 7 else 2**60 + i for i in range(300)], "Int64"),
        flag=pd.array([True, None, False] * 100, "boolean"),
        kind=pd.Categorical(["x", "y"] * 150),
        vectors=RNG.normal(size=(300, 3)).tolist(),
        ragged=[None, [0.5, 1.5], [2.5]] * 100,
    )
    frame.to_parquet("in.parquet")
    doubled("in.parquet", "out.parquet")
    expected = pd.read_parquet("in.parquet").assign(a=2.0 * ROW, b=2 * frame.b)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected)


def test_compare_covers_categories_and_names_what_it_left_out_and_likely_codes(caplog):
    x = PLAIN.assign(region=["north", "south"] * 150, plan=["free", "gold", None] * 100)
    y = x.assign(region=["north", "south", "south", "south"] * 75, sample=[f"t{i}" for i in ROW])
    found = compare(x, y, permutations=199)
    assert found.p_value < 0.05 < compare(x, y.assign(region=x.region), permutations=199).p_value
    assert [one.name for one in found.columns if one.p_value < 0.05] == ["region"] and found.not_compared == ["sample"]
    assert "code" not in caplog.text
    coded = PLAIN[["a", "b"]].mask(np.c_[ROW < 6, ROW < 0], -9999)
    assert compare(coded, coded, permutations=9).gaps == {"a": (0.02, 0.02)}
    assert "a=-9999" in caplog.text
