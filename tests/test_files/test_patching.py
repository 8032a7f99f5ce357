"""Only moved cells are written anew, or the write is refused by name."""

from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from sw_lightning.files import ColumnChoice, _text, read_points, read_table
from sw_lightning.tables import Schema, move_file, write_table

openpyxl = pytest.importorskip("openpyxl")
TABLE = pd.DataFrame({"id": [f"p{at}" for at in range(40)], "a": np.arange(40) + 0.5, "lot": ["1.1", "1.10"] * 20})


def doubled(source, output):
    schema = Schema(1, ["a"], imputers=[None])
    return move_file(source, Path(output), lambda rows: 2 * rows.points, schema, ColumnChoice())


@pytest.mark.parametrize("block", [3, 500])
def test_text_comes_back_as_it_was_from_the_first_row_on(block, monkeypatch):
    monkeypatch.setattr(_text, "_BLOCK_LINES", block)
    table = TABLE.assign(a=TABLE.a.mask(TABLE.index == 0), note=["-ve (again)", "  indented", "two\nlines", "NA"] * 10)
    table.to_csv("in.csv", index=False)
    assert doubled("in.csv", "out.csv") == 40
    assert Path("out.csv").read_text() == table.assign(a=2 * table.a).to_csv(index=False)
    assert read_table("in.csv").index[:6].tolist() == [2, 3, 4, 6, 7, 8]


def test_a_workbook_keeps_its_types_formulas_title_and_other_sheets():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("rows")
    for row in (["A title"], [], ["a", "lot", "ok", "day", "sum", "note"]):
        sheet.append(row)
    for at in range(12):
        sheet.append([at + 0.5, "1.10", True, datetime(2024, 1, 5), f"=A{at + 4}+1", "two\nlines"])
    workbook.save("in.xlsx")
    doubled("in.xlsx", "out.xlsx")
    for (cell,) in sheet["A4:A15"]:
        cell.value *= 2
    found = openpyxl.load_workbook("out.xlsx")
    assert found.sheetnames == workbook.sheetnames
    assert list(found["rows"].values) == list(sheet.values)
    doubled("in.xlsx", "out.csv")
    assert pd.read_csv("out.csv", dtype=str).iloc[0].tolist()[1:5] == ["1.10", "True", "2024-01-05", "'=A4+1"]


def test_a_sheet_is_chosen_by_name_and_its_errors_are_refused():
    with pd.ExcelWriter("in.xlsx") as workbook:
        TABLE.to_excel(workbook, sheet_name="May", index=False)
        TABLE.assign(a=["#DIV/0!", *TABLE.a[1:]]).to_excel(workbook, sheet_name="June", index=False)
    with pytest.raises(ValueError, match="as in in.xlsx:May"):
        read_points("in.xlsx")
    assert read_points("in.xlsx:may", columns=["a"])[:, 0].tolist() == TABLE.a.tolist()
    with pytest.raises(ValueError, match="line 2 has '#DIV/0!' in column a"):
        doubled("in.xlsx:June", "out.csv")


def test_a_new_workbook_loses_no_digit_and_no_index():
    TABLE.to_csv("in.csv", index=False)
    doubled("in.csv", "out.xlsx")
    assert pd.read_excel("out.xlsx", dtype=object).lot[:2].tolist() == [1.1, "1.10"]
    TABLE.assign(order=2**60 + 1).set_index("id").to_parquet("in.parquet")
    doubled("in.parquet", "out.xlsx")
    assert pd.read_excel("out.xlsx", dtype=object).iloc[1].tolist() == ["p1", 3, "1.10", str(2**60 + 1)]


@pytest.mark.parametrize(
    ("table", "cause"), [(pd.DataFrame(np.zeros((1, 16_385))), "at most"), (TABLE.assign(note="a\vb"), "column note")]
)
def test_what_a_sheet_cannot_hold_is_refused(table, cause):
    with pytest.raises(ValueError, match=cause):
        write_table(Path("out.xlsx"), iter([table]))
    assert not list(Path().iterdir())


def test_a_partitioned_folder_keeps_its_partition_column():
    TABLE.assign(site=["x", "y"] * 20).to_parquet("parts", partition_cols=["site"])
    doubled("parts", "out.parquet")
    found = pd.read_parquet("out.parquet").sort_values("a", ignore_index=True)
    assert found.equals(TABLE.assign(a=2 * TABLE.a, site=["x", "y"] * 20))


def test_float8_is_read():
    save_file({"x": torch.tensor([[0.5, 2.0]]).to(torch.float8_e4m3fn)}, "x.safetensors")
    assert read_points("x.safetensors").tolist() == [[0.5, 2.0]]


@pytest.mark.parametrize(
    "text", ['a,b\n"1,234",0.5\n"2,500",1.5', "a;b\n1.234;0,5\n2.500;1,5", "a;b\n1'234;0.5\n2 500;1.5"]
)
def test_thousands_are_read_where_another_cell_shows_the_decimal_mark(text):
    Path("in.csv").write_text(text)
    assert read_points("in.csv").tolist() == [[1234, 0.5], [2500, 1.5]]
    Path("in.csv").write_text('a,b\n"1,234",5\n"2,500",7')
    with pytest.raises(ValueError, match="decimals or thousands"):
        read_points("in.csv")
